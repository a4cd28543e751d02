"""Turns crops of real cracks into training examples, on the device."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from cracks.gan import generator, renderer
from cracks.gan.generator import Growth, Plane
from cracks.growth import walk
from rsnet import ops, parallel
from rsnet.pipeline.augment import Crop


class Example(NamedTuple):
    growth: Growth  # An earlier crack, to be grown to the statistics of `canvas.mask`.
    is_paired: Array  # Whether that earlier crack was made from this very mask.
    canvas: renderer.Canvas
    image: renderer.Colours
    inside: Plane


def crop_statistics(
    mask: Bool[Array, "h w"], inside: Bool[Array, "h w"]
) -> tuple[Bool[Array, "h w"], Float[Array, " 2"]]:
    """The skeleton, and `Growth`'s statistics."""
    skeleton, depth = ops.skeletonize(mask), generator.distance_to(~mask & inside)
    return skeleton, jnp.maximum(jnp.stack([(depth * skeleton).sum(), mask.sum()]) / jnp.maximum(skeleton.sum(), 1), 1)


def _example(key: PRNGKeyArray, crop: Crop, partner: Crop) -> Example:
    cut_key, share_key, walk_key, noise_key, canvas_key = jax.random.split(key, 5)
    image, mask, inside = crop.image.astype(jnp.float32), crop.label[..., 0] > 0.5, crop.valid[..., 0] > 0.5
    size = jnp.array(mask.shape)
    skeleton, target = crop_statistics(mask, inside)
    thinning, extension, partly = jax.random.uniform(share_key, (3,))
    kept = _half_plane(cut_key, mask.shape)

    # A thinner real crack is translated to this one's stage. Failing that, this one is thinned and shortened.
    other = partner.label[..., 0] > 0.5
    other_skeleton, other_statistics = crop_statistics(other, partner.valid[..., 0] > 0.5)
    is_paired = (other_statistics[0] > 0.9 * target[0]) | ~other.any()
    thinned = mask & kept & (generator.distance_to(skeleton) < target[0] * (0.15 + 0.45 * thinning))
    paths = walk.walk(walk_key, other, size, 0.4 * extension * other_skeleton.sum(), other_statistics[0])
    source = jnp.where(is_paired, thinned, other)
    lengthened = jnp.where(is_paired, skeleton, other_skeleton | walk.draw(paths, mask.shape))
    before = jnp.where(is_paired, crop_statistics(thinned, inside)[1], other_statistics)
    growth = generator.describe(noise_key, source, lengthened, before, target)

    colour = renderer.crack_colour(image, mask)
    canvas = renderer.make_canvas(canvas_key, image, mask, kept | (partly < 0.7), inside, size, colour)
    return Example(growth, is_paired, canvas, image, inside.astype(jnp.float32))


def _half_plane(key: PRNGKeyArray, shape: tuple[int, ...]) -> Bool[Array, "h w"]:
    """A random side of a line, which holds the centre."""
    angle, offset = jax.random.uniform(key, (2,))
    down, across = jnp.meshgrid(*(jnp.linspace(-1, 1, length) for length in shape), indexing="ij")
    return down * jnp.cos(2 * jnp.pi * angle) + across * jnp.sin(2 * jnp.pi * angle) < 0.1 + 1.3 * offset


def make_examples(crops: Crop, slots: Int[Array, " slots"], seed: int, step: int) -> Example:
    """For one device's crops, with the axes (step, slot). Neighbouring slots are partners, on any device count."""

    def one_step(step: Array, batch: Crop) -> Example:
        keys = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.fold_in(jax.random.key(~seed), step), slots)
        return jax.vmap(_example)(keys, batch, jax.tree.map(lambda part: part[jnp.arange(len(slots)) ^ 1], batch))

    return jax.vmap(one_step)(step + jnp.arange(len(crops.label)), crops)


on_devices = parallel.pmap(make_examples, in_axes=(0, 0, None, None))
