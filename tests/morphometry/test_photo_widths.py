"""Widths from photos that are rendered as a camera makes them, with none of the Gaussians that the method assumes."""

import io

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage, signal

import rsnet

SIDE, FINE = 380, 5  # The scene is drawn with this many samples to a pixel's side.


def photograph(widths, degrees, defocus=1.3, seed=0, shade=0.15, opening=0):
    """A JPEG of gently curved lines on a rough surface, and a mask that is too wide and off, as a model's is."""
    rng = np.random.default_rng(seed)
    y, x = (np.indices((SIDE * FINE,) * 2, np.float32) + 0.5) / FINE - SIDE / 2
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    along = x * np.float32(cos) + y * np.float32(sin)
    across = np.hypot(along, y * np.float32(cos) - x * np.float32(sin) + 700) - 700  # Arcs of radius 700.
    lane = np.clip(np.rint(across / 40 + (len(widths) - 1) / 2), 0, len(widths) - 1).astype(int)
    off_centre = np.abs(across - 40 * (lane - (len(widths) - 1) / 2))
    half = np.maximum(np.float32(widths)[lane], opening * ((lane == 0) & (np.abs(along) < 6))) / 2
    is_line, mask = ((off_centre < half + extra) & (np.abs(along) < 120) for extra in (0, 1.2))

    def sensor(scene):
        return scene.reshape(SIDE, FINE, SIDE, FINE).mean(axis=(1, 3))

    aperture = np.hypot(*np.indices((41, 41)) - 20) <= defocus * FINE
    cover = sensor(signal.fftconvolve(is_line.astype(np.float32), np.float32(aperture / aperture.sum()), "same"))
    grain = sum(ndimage.zoom(rng.normal(size=(cells, cells)), SIDE / cells, order=1) for cells in (19, 76, 190))
    light = np.exp(0.05 * grain) * np.linspace(0.25, 0.55, SIDE) * (1 - cover + shade * cover)
    light = rng.poisson(2000 * light[..., None] * [1, 0.9, 0.75]) / 2000
    encoded = io.BytesIO()
    srgb = np.where(light > 0.0031308, 1.055 * light ** (1 / 2.4) - 0.055, 12.92 * light)
    Image.fromarray(np.rint(255 * srgb.clip(0, 1)).astype(np.uint8)).save(encoded, "JPEG", quality=90)
    return np.asarray(Image.open(encoded)), np.roll(sensor(mask) > 0.5, 1, axis=1)


@pytest.mark.parametrize(
    ("degrees", "defocus", "shade"), [(0, 1, 0.15), (17, 2, 0.3), (45, 1.3, 0.1), (72, 3, 0.2), (128, 1.6, 0.45)]
)
def test_widths_from_1_to_20_pixels(degrees, defocus, shade):
    widths = [3, 20, 1, 7, 1.6, 12]
    photo, mask = photograph(widths, degrees, defocus, degrees, shade)
    found = rsnet.measure(mask, photo=photo).segments
    assert sorted(found.mean_width_px) == pytest.approx(sorted(widths), abs=0.3)
    assert set(found.width_basis) == {"photo"}


def test_narrow_lines_alone_give_an_upper_bound():
    photo, mask = photograph([1, 2], 30)
    found = rsnet.measure(mask, photo=photo).segments
    assert set(found.width_basis) == {"upper bound"}
    assert (np.sort(found.mean_width_px) >= [1, 2]).all() and (found.mean_width_px < 3).all()


def test_a_short_opening_keeps_its_width():
    photo, mask = photograph([2], 60, opening=12)
    found = rsnet.measure(mask, photo=photo)
    assert found["max_width_px"] == pytest.approx(12, abs=0.7) and found["max_width_basis"] == "photo"


def test_bright_lines_in_raw_counts_and_lines_that_the_photo_lacks():
    photo, mask = photograph([1.5, 9], 100)
    light = ((photo[..., 1] / 255 + 0.055) / 1.055) ** 2.4
    counts = np.rint(400 + 3000 * (1.5 - light / np.linspace(0.25, 0.55, SIDE))).astype(np.uint16)
    assert sorted(rsnet.measure(mask, photo=counts).segments.mean_width_px) == pytest.approx([1.5, 9], abs=0.3)
    blank = rsnet.measure(mask, photo=np.full(mask.shape, 128, np.uint8))
    assert blank["width_basis"] == "mask" and blank["mean_width_px"] == rsnet.measure(mask)["mean_width_px"]
