import jax
import numpy as np
import pytest
from scipy import ndimage

from rsnet.pipeline import contrast

standardise = jax.jit(contrast.standardise)
SHAPE = (150, 203)


def photo(seed):
    return np.random.default_rng(seed).uniform(0.2, 0.7, (*SHAPE, 2)).astype(np.float32)


def test_it_is_the_log_brightness_less_a_smooth_weighted_mean():
    image, region = photo(0), np.ones((*SHAPE, 1), np.float32)
    region[:40, :70] = 0
    logarithm = np.log(image + contrast.FLOOR)

    def around(values):
        padded = np.pad(values, ((16, 16 + 10), (16, 16 + 5), (0, 0)))
        cells = padded.reshape(12, 16, 15, 16, -1).sum(axis=(1, 3))
        return ndimage.convolve(cells, np.outer(contrast.WINDOW, contrast.WINDOW)[..., None], mode="constant")

    cells = around(logarithm * region) / np.maximum(around(region), 1e-6)
    mean = ndimage.zoom(cells, (16, 16, 1), order=1, grid_mode=True, mode="nearest")[16:166, 16:219]
    np.testing.assert_allclose(standardise(image, region), (logarithm - mean) * region / contrast.UNIT, atol=1e-4)


@pytest.mark.parametrize("sky", [0.0, 1.0])
def test_what_lies_far_away_changes_nothing(sky):
    image, region = photo(1), np.ones((*SHAPE, 1), np.float32)
    changed = image.copy()
    changed[:47] = sky
    far = np.s_[47 + contrast.REACH :]
    np.testing.assert_array_equal(standardise(changed, region)[far], standardise(image, region)[far])
