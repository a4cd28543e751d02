import io

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

from rsnet.data import synthetic
from rsnet.pipeline.frames import find_picture, is_blank


def surface(seed, shape=(90, 130)):
    grain = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=shape), 1)
    return (np.array([150, 145, 135]) + 40 * grain[..., None]).astype(np.uint8)


def as_jpeg(pixels):
    stream = io.BytesIO()
    Image.fromarray(pixels).save(stream, "JPEG", quality=80)
    return np.asarray(Image.open(stream))


def framed(pixels, margins, colour):
    return np.pad(pixels, (*margins, (0, 0)), constant_values=colour)


@pytest.mark.parametrize("store", [np.asarray, as_jpeg])
@pytest.mark.parametrize("colour", [0, 114, 245])
@pytest.mark.parametrize("margins", [((21, 35), (0, 0)), ((0, 0), (0, 300)), ((200, 180), (150, 19))])
def test_bars_are_found_exactly(store, colour, margins):
    picture = find_picture(store(framed(surface(0), margins, colour)))
    (top, _), (left, _) = margins
    assert picture == ((slice(top, top + 90), slice(left, left + 130)), None, False)


def test_bars_inside_bars_and_in_sixteen_bits():
    nested = framed(framed(surface(0), ((0, 0), (9, 9)), 128), ((5, 5), (0, 0)), 0)
    for photo in (nested, nested[..., :1].astype(np.uint16) * 200):
        assert find_picture(photo).box == (slice(5, 95), slice(9, 139))


@pytest.mark.parametrize("store", [np.asarray, as_jpeg])
@pytest.mark.parametrize(("angle", "expand"), [(4, False), (12, False), (-40, True)])
def test_the_corners_of_a_turned_photo_are_padding(store, angle, expand):
    image = Image.fromarray(surface(0, (300, 400)))
    turned, inside = (np.asarray(part.rotate(angle, expand=expand)) for part in (image, Image.new("1", image.size, 1)))
    picture = find_picture(store(turned))
    found = picture.place(picture.inside, turned.shape)
    assert (found & ~inside).sum() < 0.01 * (~inside).sum() and found.sum() > 0.97 * inside.sum()


def scenes():
    line, ramp = (
        np.full((90, 400, 3), 200, np.uint8),
        np.repeat(np.arange(40, 220, 2, np.uint8), 130 * 3).reshape(90, 130, 3),
    )
    line[44:47] = ramp[44] = 20
    # A burnt-out wall above a floor is no bar if a crack runs down it, however few samples that meets.
    wall = framed(surface(0, (90, 600)), ((60, 0), (0, 0)), 255)
    wall[:60, 301] = 90
    return [line, ramp, wall, surface(1), *(synthetic.draw_vessels(0, side)[0] for side in (48, 96, 200))]


@pytest.mark.parametrize("photo", scenes())
def test_plain_backgrounds_and_round_surrounds_are_no_padding(photo):
    picture = find_picture(photo)
    assert picture.place(picture.inside, photo.shape) is None and not is_blank(photo)


@pytest.mark.parametrize(("level", "noise"), [(0, 0), (3, 1), (128, 4), (250, 2)])
def test_a_frame_is_blank_until_it_shows_a_faint_line(level, noise):
    frame = np.random.default_rng(0).normal(level, noise, (200, 300, 3)).clip(0, 255)
    assert is_blank(frame.astype(np.uint8))
    frame[:, 7] = np.abs(frame[:, 7] - 25)
    assert not is_blank(frame.astype(np.uint8))
