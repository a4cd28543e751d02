import numpy as np
import pytest
from helpers import save
from scipy import ndimage

from cracks.demo import draw_crack


@pytest.fixture(scope="session")
def crack_set(tmp_path_factory):
    """Image 0 has no crack, 1 is the test image, and the rest grow thicker and longer."""
    folder = tmp_path_factory.mktemp("cracks")
    for seed in range(7):
        photo, mask = draw_crack(seed, (100, 120))
        mask = ndimage.binary_dilation(mask, iterations=seed) if seed else mask & False
        split = "test" if seed == 1 else "train"
        save(folder / f"{split}/images/{seed}.png", photo)
        save(folder / f"{split}/masks/{seed}.png", mask & (np.arange(120) < 20 + 15 * seed))
    return folder
