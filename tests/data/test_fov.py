import numpy as np
import pytest
from helpers import photo
from PIL import Image, ImageDraw
from scipy import ndimage

from rsnet import read_mask, read_photo
from rsnet.data import fov, synthetic


def with_text(pixels, region):
    image = Image.fromarray(pixels)
    ImageDraw.Draw(image).text((4, 4), "ID 0042\n2020-01-01\nOD", fill="white", font_size=len(pixels) // 25)
    return np.asarray(image), region


def on(colour):
    return lambda pixels, region: (np.where(region[..., None], pixels, np.uint8(colour)), region)


def padded(widths, value):
    return lambda pixels, region: (np.pad(pixels, (*widths, (0, 0)), constant_values=value), np.pad(region, widths))


def two_eyes(axis):
    return lambda pixels, region: (np.concatenate([pixels, pixels // 2], axis), np.concatenate([region] * 2, axis))


def with_caption_box(pixels, region):
    boxed = pixels.copy()
    boxed[: len(boxed) // 6, : boxed.shape[1] // 3] = 255
    return boxed, region


VARIANTS = {
    "as is": lambda pixels, region: (pixels, region),
    "dark": lambda pixels, region: (pixels // 6, region),
    "reddish": lambda pixels, region: (pixels // np.uint8([1, 4, 9]), region),
    "cropped": lambda pixels, region: tuple(plane[len(plane) // 4 :, : -len(plane) // 3] for plane in (pixels, region)),
    "red cast": lambda pixels, region: (np.minimum(pixels, 220) + np.uint8([35, 0, 0]), region),
    "16 bits, grey": lambda pixels, region: (pixels[..., :1] * np.uint16(16), region),
    "on white": on(255),
    "on grey": on(128),
    "on blue": on((20, 30, 110)),
    "turned, on blue": lambda pixels, region: on((0, 110, 110))(
        *(ndimage.rotate(plane[len(plane) // 8 : -len(plane) // 8], 30, order=0) for plane in (pixels, region))
    ),
    "side by side": two_eyes(1),
    "one above the other": two_eyes(0),
    "small in its frame": padded(((400, 300), (600, 200)), 0),
    "on a page": padded(((60, 60), (150, 150)), 255),
    "caption": with_caption_box,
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
    assert dice(pixels, region) >= 0.995
    for variant, change in VARIANTS.items():
        assert dice(*change(pixels[::4, ::4], region[::4, ::4])) >= 0.99, variant


@pytest.mark.parametrize(
    "name", ["CHASE_DB1/Image_05R.jpg", "STARE/stare-images/im0001.ppm.gz", "FIVES/test/Original/3_A.png"]
)
def test_changes_to_real_photos_leave_their_estimate(real_data, name):
    pixels = read_photo(real_data / name)
    pixels = pixels[:: len(pixels) // 450, :: len(pixels) // 450]
    region = fov.estimate_fov(pixels)
    assert fov.find_outline(pixels).is_round
    for variant in ("red cast", "on grey", "side by side", "text"):
        assert dice(*VARIANTS[variant](pixels, region)) >= 0.99, variant
    middle = pixels[len(pixels) // 4 : -len(pixels) // 4, pixels.shape[1] // 4 : -pixels.shape[1] // 4]
    assert fov.estimate_fov(middle).all() and fov.estimate_fov(middle // 4).all()


def test_the_diameter_is_that_of_one_eye():
    disc = np.hypot(*(np.indices((120, 130)) - 60)) < 50.5
    assert {fov.diameter(np.tile(disc, grid)) for grid in ((1, 1), (1, 2), (2, 1), (2, 2))} == {101}


@pytest.mark.parametrize(("level", "noise"), [(0, 0), (3, 1), (20, 8), (128, 4), (255, 0)])
def test_a_blank_frame_has_no_field_of_view(level, noise):
    pixels = np.random.default_rng(0).normal(level, noise, (300, 320, 3)).clip(0, 255).astype(np.uint8)
    assert not fov.estimate_fov(pixels).any()


@pytest.mark.parametrize("pixels", [photo(0), photo(0, (1, 1))])
def test_a_photo_without_a_surround_is_all_field_of_view(pixels):
    assert fov.estimate_fov(pixels).all()
