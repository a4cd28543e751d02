"""A model with a pyramid copes with scale by itself."""

import dataclasses
import io

import numpy as np
import pytest
from PIL import Image, ImageDraw
from scipy import ndimage

import rsnet
from cracks.demo import draw_crack
from rsnet.inference import pyramid

PHOTO, MASK = draw_crack(2, (250, 410))


def enlarged(pixels, factor):
    return Image.fromarray(pixels).resize(
        (factor * pixels.shape[1], factor * pixels.shape[0]), Image.Resampling.BICUBIC
    )


@pytest.mark.parametrize("factor", [1, 2, 4])
def test_an_enlarged_photo_shrinks_back_also_as_a_jpeg(factor):
    enlarged(PHOTO, factor).save(saved := io.BytesIO(), "JPEG", quality=90)
    assert pyramid.levels(np.array(Image.open(saved))) == [1 / factor]


def test_one_hairline_on_a_smooth_wall_keeps_the_full_size():
    wall = Image.new("RGB", (3300, 900), (180, 180, 180))
    ImageDraw.Draw(wall).line((0, 300, 3300, 600), fill=(160, 160, 160))
    assert pyramid.levels(np.array(wall)) == [1, 1 / 4]
    assert pyramid.levels(np.zeros((3, 5000, 3), np.uint8))[0] == 1


def test_only_wide_findings_count_at_a_coarse_level():
    probabilities = np.random.default_rng(0).random((20, 30, 2), np.float32)
    expected = ndimage.grey_opening(probabilities, (5, 5, 1), mode="nearest")
    np.testing.assert_array_equal(pyramid.keep_wide(probabilities), expected)


def test_the_crack_model_gives_the_same_mask_for_an_enlarged_photo(tmp_path):
    model = rsnet.load_model(rsnet.export("cracks", tmp_path / "copy.rsnet"))
    large = model.predict(np.array(enlarged(PHOTO, 4)))
    assert rsnet.score(large[2::4, 2::4], model.predict(PHOTO))["dice"] > 0.85


def test_the_crack_model_finds_a_very_wide_crack_in_a_sharp_photo():
    mask = np.array(enlarged(np.uint8(255) * ndimage.binary_dilation(MASK[40:168], iterations=13), 4)) > 127
    photo = (np.tile(PHOTO[:64, :41], (8, 40, 1)) * np.where(mask, 0.25, 1)[..., None]).astype(np.uint8)
    model = rsnet.load_model("cracks")
    with_levels, without = (dataclasses.replace(model, pyramid=is_on).predict(photo) for is_on in (True, False))
    assert rsnet.score(with_levels, mask)["dice"] > 0.85 and with_levels[without].all()
