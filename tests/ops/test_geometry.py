import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import SHAPES
from hypothesis import given, strategies
from PIL import Image

from rsnet import ops
from rsnet.ops import tiles


@given(strategies.sampled_from(SHAPES), strategies.tuples(strategies.integers(1, 90), strategies.integers(1, 90)))
def test_resize_matches_pillow(shape, size):
    image = np.random.default_rng(0).random(shape, np.float32)
    expected = Image.fromarray(image).resize(size[::-1], Image.Resampling.BILINEAR)
    np.testing.assert_allclose(ops.resize(image, size), expected, atol=1e-5)


def test_resize_of_colour_under_jit_and_vmap():
    batch = np.random.default_rng(0).integers(0, 256, (2, 33, 47, 3), np.uint8)
    expected = [np.asarray(Image.fromarray(image).resize((20, 9), Image.Resampling.BILINEAR)) for image in batch]
    np.testing.assert_allclose(jax.jit(jax.vmap(lambda image: ops.resize(image, (9, 20))))(batch), expected, atol=1.01)


@pytest.mark.parametrize("factor", [1, 2, 4])
def test_fold_gathers_blocks_and_unfold_inverts_it(factor):
    image = jnp.arange(2 * 8 * 12 * 3).reshape(2, 8, 12, 3)
    folded = jax.jit(jax.vmap(lambda one: ops.fold(one, factor)))(image)
    np.testing.assert_array_equal(folded[1, 1, 2], image[1, factor : 2 * factor, 2 * factor : 3 * factor].ravel())
    np.testing.assert_array_equal(ops.unfold(folded, factor), image)


def test_fold_refuses_odd_sides():
    with pytest.raises(ValueError, match="multiples of 2"):
        ops.fold(jnp.zeros((3, 4, 1)), 2)


@given(strategies.integers(1, 32_000), strategies.sampled_from([256, 384, 1536]))
def test_tiles_cover_a_bucket_with_weights_that_sum_to_one(side, limit):
    length = tiles.bucket(side)
    assert side <= length <= max(side + 127, 1.125 * side)
    total = np.zeros(length)
    for start, weights in zip(*tiles.plan_tiles(length, limit), strict=True):
        assert len(weights) <= limit and start % tiles.QUANTUM == 0
        total[start : start + len(weights)] += weights
    np.testing.assert_allclose(total, 1, rtol=1e-5)
