import numpy as np
import pytest
from helpers import photo
from PIL import Image, ImageDraw

from rsnet import read_mask, read_photo
from rsnet.data import fov, synthetic


def with_text(pixels, region):
    image = Image.fromarray(pixels)
    ImageDraw.Draw(image).text((4, 4), "ID 0042\n2020-01-01\nOD", fill="white", font_size=len(pixels) // 25)
    return np.asarray(image), region


VARIANTS = {
    "as is": lambda pixels, region: (pixels, region),
    "dark": lambda pixels, region: (pixels // 6, region),
    "reddish": lambda pixels, region: (pixels // np.uint8([1, 4, 9]), region),
    "cropped": lambda pixels, region: tuple(plane[len(plane) // 4 :, : -len(plane) // 3] for plane in (pixels, region)),
    "on white": lambda pixels, region: (np.where(region[..., None], pixels, np.uint8(255)), region),
    "text": with_text,
}


def dice(pixels, region):
    found = fov.estimate_fov(pixels)
    return 2 * (found & region).sum() / (found.sum() + region.sum())


@pytest.mark.parametrize("variant", VARIANTS)
def test_drawn_photos(variant):
    pixels, _ = synthetic.draw_vessels(0)
    assert dice(*VARIANTS[variant](pixels, pixels.any(axis=2))) >= 0.99


@pytest.mark.parametrize("name", ["01_dr.JPG", "04_g.jpg", "07_h.jpg"])
def test_against_hrf_masks(real_data, name):
    pixels, region = (
        read_photo(real_data / "HRF/images" / name),
        read_mask(real_data / f"HRF/mask/{name[:-4]}_mask.tif", "bright"),
    )
    for variant, change in VARIANTS.items():
        assert dice(*change(pixels, region)) >= 0.99, variant


@pytest.mark.parametrize("pixels", [photo(0), photo(0, (1, 1))])
def test_a_photo_without_a_surround_is_all_field_of_view(pixels):
    assert fov.estimate_fov(pixels).all()
