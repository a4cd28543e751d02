import functools

import jax
import numpy as np
import pytest
import scipy.fft
from scipy import ndimage

from rsnet.pipeline import camera, draws
from rsnet.pipeline.lesions import lesions

SHAPE = (40, 48)
KEYS = jax.random.split(jax.random.key(0), 64)
LINE = np.zeros((*SHAPE, 1), np.float32)
LINE[20] = 1
PHOTO = (np.array([0.7, 0.4, 0.2]) * (1 - 0.5 * LINE)).astype(np.float32)


def many(augment, **args):
    return jax.device_get(jax.jit(jax.vmap(functools.partial(augment, **args), (0, None, None)))(KEYS, PHOTO, LINE))


def test_blur_is_scipys():
    plane = np.random.default_rng(0).random(SHAPE, np.float32)
    inner = np.s_[8:-8, 8:-8]
    blurred = jax.jit(camera.gaussian_blur)(plane, 1.3)
    np.testing.assert_allclose(blurred[inner], ndimage.gaussian_filter(plane, 1.3, truncate=6)[inner], atol=1e-5)


def test_compression_leaves_whole_steps_in_each_blocks_cosine_transform():
    planes = np.random.default_rng(0).random((1, *SHAPE), np.float32)
    block = (jax.jit(camera.compress)(planes, 0.03) - planes.mean())[0, 8:16, 24:32]
    steps = scipy.fft.dctn(block, norm="ortho") / (0.03 * (1 + 0.5 * np.add.outer(range(8), range(8))))
    np.testing.assert_allclose(steps, steps.round(), atol=1e-3)
    assert np.abs(steps).max() > 1


def test_textures_have_unit_variance_and_their_grain():
    fine, coarse = jax.jit(jax.vmap(lambda key: draws.textures(key, SHAPE, [3, 12]), out_axes=1))(KEYS)
    assert [fine.std(), coarse.std()] == pytest.approx([1, 1], abs=0.05)
    assert np.diff(fine).std() / np.diff(coarse).std() == pytest.approx(4, rel=0.1)


@pytest.mark.parametrize("width", [0.3, 1.0, 4.5])
def test_a_line_covers_its_width_wherever_it_lies(width):
    offsets = np.arange(-8, 9) + np.linspace(0, 1, 7)[:, None]
    np.testing.assert_allclose(draws.line_cover(offsets, width).sum(axis=1), width, atol=1e-5)


@pytest.mark.parametrize("augment", [camera.camera, lesions])
def test_the_line_stays_where_its_label_is(augment):
    images, labels = many(augment)
    green = images[..., 1].mean(axis=2)
    assert (labels == LINE).all() and images.min() >= 0 and images.max() <= 1
    assert (green[:, 20] < np.minimum(green[:, 17], green[:, 23])).all()
    assert len({image.tobytes() for image in images}) > 32


def test_a_coarse_photo_is_blurred_and_keeps_a_one_pixel_label():
    images, labels = many(camera.low_resolution, share=1.0)
    assert (images[:, 20, :, 1] > PHOTO[20, :, 1] + 0.05).all()
    assert (labels[:, 20] == 1).all() and (labels.sum(axis=1) > 1).all() and not labels[:, :18].any()
