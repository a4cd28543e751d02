import crack_edits
import numpy as np
import pytest
from scipy import ndimage

from cracks.demo import draw_crack


@pytest.mark.parametrize("seed", range(3))
def test_a_crack_that_is_bent_along_joints_keeps_to_the_mortar_and_darkens_its_label(seed):
    rows, columns = np.indices((384, 544))
    mortar = (rows % 48 < 8) | ((columns + rows // 48 * 48) % 96 < 8)
    photo, mask = draw_crack(seed, (200, 300))
    pair = crack_edits.Pair("", "", photo, mask * crack_edits.CRACK)
    light, label = crack_edits.along_joints(np.random.default_rng(seed), pair, np.where(mortar, 200.0, 110.0))
    assert max(np.ptp(np.argwhere(label), axis=0)) > 300
    assert ndimage.binary_dilation(mortar, iterations=3)[label].mean() > 0.9  # Such pixels are 39% of the wall.
    assert light[label].mean() < 0.75 and (light[~ndimage.binary_dilation(label, iterations=40)] == 1).all()
