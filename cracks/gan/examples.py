"""Turns crops of real cracks into training examples, on the device."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from cracks.gan import generator, renderer
from cracks.gan.generator import Growth
from cracks.gan.layers import blur
from cracks.growth import discs, tips, walk
from cracks.growth.discs import Plane, distance_to
from rsnet import ops, parallel
from rsnet.pipeline.augment import Crop


class Example(NamedTuple):
    growth: Growth  # An earlier crack, to be grown to the statistics of `canvas.mask`.
    is_paired: Array  # Whether that earlier crack was made from this very mask.
    spread: Array  # How much the width of `canvas.mask` varies, as a share of its mean.
    canvas: renderer.Canvas
    image: renderer.Colours
    inside: Plane


def crop_statistics(mask: Bool[Array, "h w"], inside: Bool[Array, "h w"]) -> Float[Array, " 3"]:
    """`Growth`'s two statistics, and the standard deviation of the half-thickness as a share of its mean."""
    skeleton, depth = ops.skeletonize(mask), distance_to(~mask & inside)
    totals = jnp.stack([(depth * skeleton).sum(), mask.sum(), (depth**2 * skeleton).sum()])
    half, area, square = jnp.maximum(totals / jnp.maximum(skeleton.sum(), 1), 1)
    return jnp.stack([half, area, jnp.sqrt(jnp.maximum(square / half**2 - 1, 0))])


def _example(key: PRNGKeyArray, crop: Crop, partner: Crop) -> Example:
    cut_key, share_key, walk_key, noise_key, canvas_key = jax.random.split(key, 5)
    image, mask, inside = crop.image.astype(jnp.float32), crop.label[..., 0] > 0.5, crop.valid[..., 0] > 0.5
    target, skeleton = crop_statistics(mask, inside), tips.backbone(mask)
    thinning, extension, partly = jax.random.uniform(share_key, (3,))

    # A thinner real crack is translated to this one's stage. Failing that, this one is thinned and shortened.
    other, other_inside = partner.label[..., 0] > 0.5, partner.valid[..., 0] > 0.5
    other_skeleton, other_statistics = tips.backbone(other), crop_statistics(other, other_inside)
    is_paired = (other_statistics[0] > 0.8 * target[0]) | ~other.any()
    # The thinned crack lacks the real one's narrowest stretches, which teaches that new ones are narrow and that a
    # crack opens most where it is widest.
    depth = distance_to(~mask & inside)
    total, length = (blur(skeleton * part, 15, has_channels=False) for part in (depth, 1.0))
    older = skeleton & (total > (0.4 + 0.6 * extension) * target[0] * length)
    thinned = mask & jnp.greater(*discs.cover(older, jnp.maximum(depth * (0.2 + 0.5 * thinning), 0.5)))
    gap, size = 0.6 * extension * other_skeleton.sum(), jnp.array(mask.shape)
    paths = walk.draw(walk.walk(walk_key, other, size, gap, other_statistics[0]), mask.shape) > 0
    source = jnp.where(is_paired, thinned, other & inside)
    lengthened = jnp.where(is_paired, skeleton, (other_skeleton | paths) & inside)
    before = jnp.where(is_paired, crop_statistics(thinned, inside), other_statistics)
    growth = generator.describe(noise_key, source, lengthened, before[:2], target[:2])

    repaint, look = _half_plane(cut_key, mask.shape) | (partly < 0.8), renderer.look_of(image, mask)
    canvas = renderer.make_canvas(canvas_key, image, mask, mask, repaint, inside, look)
    return Example(growth, is_paired, target[2], canvas, image, inside.astype(jnp.float32))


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
