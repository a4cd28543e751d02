"""What the generator and the renderer are trained for. Means are over the global batch."""

import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from cracks.gan.examples import Example, crop_statistics
from cracks.gan.generator import Outline, mean_on
from cracks.gan.layers import Maps, blur
from cracks.gan.renderer import FLOOR_DEPTH
from rsnet import parallel

_EMPTY_PATCH_WEIGHT = 0.02
# The squares of small relative errors are tiny. These factors give each loss its due at the config's default weight.
SCALES = {"thickness": 120, "saturation": 12, "paired": 2, "photo": 5}
_BLURS = (3, 7, 15)


class Verdict(NamedTuple):
    """What a discriminator makes of a batch, at each of its scales."""

    scores: list[Maps]
    features: list[Maps]
    focus: Array  # The pixels where real and generated examples can differ.


def _weighted_mean(values: Array, weights: Array | float = 1.0) -> Array:
    weights = jnp.broadcast_to(weights, values.shape)
    total, weight = parallel.mean(jnp.stack([(values * weights).mean(), weights.mean()]))
    return total / jnp.maximum(weight, 1e-6)


def _per_patch(focus: Array, like: Maps) -> Maps:
    """Weights that favour the patches with some of `focus` in them: elsewhere real and fake are the same."""
    batch, rows, columns, _ = like.shape
    blocks = focus.reshape(batch, rows, -1, columns, focus.shape[2] // columns)
    return lax.stop_gradient(jnp.maximum(blocks.max(axis=(2, 4)), _EMPTY_PATCH_WEIGHT))[..., None]


def _straight_through(value: Array, stand_in: Array) -> Array:
    """`value`, which has no gradient, with the gradient of `stand_in`."""
    return stand_in + lax.stop_gradient(value - stand_in)


def _log_strength(values: Maps, weights: Maps) -> Array:
    """The logarithm of each crop's and channel's mean magnitude."""
    return jnp.log((jnp.abs(values) * weights).sum(axis=(1, 2)) / (weights.sum(axis=(1, 2)) + 1e-3) + 1e-2)


def hardened(margin: Array) -> Array:
    """0 or 1 like a real label, so that the discriminator cannot win on softness, with a sigmoid's gradient."""
    return _straight_through(margin > 0, jax.nn.sigmoid(1.5 * margin))


def least_squares(verdict: Verdict, goal: float) -> Array:
    """The LSGAN loss, averaged over a discriminator's scales."""
    errors = [_weighted_mean((score - goal) ** 2, _per_patch(verdict.focus, score)) for score in verdict.scores]
    return jnp.mean(jnp.stack(errors))


def feature_loss(fake: Verdict, real: Verdict) -> Array:
    """How far the mean strengths of a discriminator's features differ between each crop and its real counterpart."""
    gaps = [
        _log_strength(a, _per_patch(fake.focus, a)) - _log_strength(b, _per_patch(real.focus, b))
        for a, b in zip(fake.features, real.features, strict=True)
    ]
    return jnp.mean(jnp.stack([_weighted_mean(jnp.abs(gap)) for gap in gaps]))


def pretrained_loss(fake: Verdict, real: Verdict) -> Array:
    """How far the means of fixed features around the crack differ from the real ones, in each crop and over all.

    A crop's own gap is mostly chance, since debris has no right place. What is left over the batch is the paint's.
    """
    gaps = []
    for ours, theirs in zip(fake.features, real.features, strict=True):
        weights = _per_patch(fake.focus, ours)
        ours, theirs = ((own * weights).sum(axis=(1, 2)) / weights.sum(axis=(1, 2)) for own in (ours, theirs))
        gap = (ours - theirs) / (parallel.mean(theirs.mean(axis=0)) + 0.1 * parallel.mean(theirs.mean()))
        gaps.append(_weighted_mean(jnp.abs(gap)) + 2 * jnp.abs(parallel.mean(gap.mean(axis=0))).mean())
    return jnp.mean(jnp.stack(gaps))


def _roughness(mask: Array) -> Array:
    """The logarithm of the outline's length over that of the smoothed outline."""

    def outline(plane: Array) -> Array:
        down, across = jnp.diff(plane, axis=1)[:, :, 1:], jnp.diff(plane, axis=2)[:, 1:]
        return (jnp.sqrt(down**2 + across**2 + 1e-4) - 1e-2).sum(axis=(1, 2)) + 1

    near = blur(mask, 3, has_channels=False)
    return jnp.log(outline(near) / outline(hardened(6 * (blur(near, 5, has_channels=False) - 0.5))))


def shape_losses(batch: Example, coarse: Outline, fine: Outline, mask: Array) -> dict[str, Array]:
    """The losses on the generator's hardened `mask`, by the names of their weights in the config."""
    growth, target = batch.growth, batch.growth.target_statistics
    skeleton = growth.distance == 0
    length = skeleton.sum(axis=(1, 2))
    # The mask is measured as a real one is, by thinning it. The radii only lend that a gradient: as a loss of their
    # own, they would be met by a ragged mask that is far too thin.
    found = jax.vmap(crop_statistics)(mask > 0.5, batch.inside > 0.5)
    mean, square = (mean_on(skeleton, fine.radius**power).ravel() + 1e-3 for power in (1, 2))
    thickness = _straight_through(jnp.log(found[:, 0]), jnp.log(mean)) - jnp.log(target[:, 0])
    spread = _straight_through(found[:, 2], jnp.sqrt(jnp.maximum(square / mean**2 - 1, 1e-3))) - batch.spread
    area = jnp.log((mask.sum(axis=(1, 2)) + 1) / (length * target[:, 1] + 1))

    rough = _roughness(mask) - _roughness(batch.canvas.mask)

    left_out = jax.nn.relu(0.5 - fine.margin)
    sketch, real = jax.nn.sigmoid(coarse.margin) * batch.inside, batch.canvas.mask
    dice = (2 * (sketch * real).sum(axis=(1, 2)) + 1) / ((sketch + real).sum(axis=(1, 2)) + 1)
    is_long = length > 2 * target[:, 1]  # A stub's statistics are those of its round ends.
    return {
        "thickness": _weighted_mean(thickness**2 + 0.5 * spread**2 + jnp.minimum(rough**2, 0.02), is_long),
        "saturation": _weighted_mean(area**2, is_long),
        "coverage": _weighted_mean(left_out, skeleton),
        "containment": _weighted_mean(left_out, growth.source),
        "paired": _weighted_mean(1 - dice, batch.is_paired),
    }


def photo_loss(batch: Example, image: Maps) -> Array:
    """The error in what can be predicted, and in the strength of what cannot.

    The pixels at the edges teach how soft those are. Debris has no right place, and a loss on pixels would smooth it
    away, so only the floor's mean counts, and each band of detail must be as strong as the real crack's.
    """
    hole = batch.canvas.hole[..., None]
    floor = hole * (batch.canvas.depth[..., None] > FLOOR_DEPTH)

    def bands(colours: Maps) -> list[Maps]:
        grey = colours.mean(axis=3)
        levels = [grey, *(blur(grey, side, has_channels=False) for side in _BLURS)]
        return [(finer - coarser)[..., None] for finer, coarser in itertools.pairwise(levels)]

    gaps = [
        _weighted_mean(jnp.abs(_log_strength(fake, where) - _log_strength(real, where)), where.mean(axis=(1, 2)))
        for fake, real in zip(bands(image), bands(batch.image), strict=True)
        for where in (hole - floor, floor)
    ]
    error = image - batch.image
    floor_error = (error * floor).sum(axis=(1, 2)) / (floor.sum(axis=(1, 2)) + 1e-3)
    edges, floors = (
        _weighted_mean(jnp.abs(blur(error, 3)), hole - floor),
        _weighted_mean(jnp.abs(floor_error), floor.mean(axis=(1, 2))),
    )
    return (edges + floors) / 2 + jnp.mean(jnp.stack(gaps))
