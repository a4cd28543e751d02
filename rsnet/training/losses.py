"""Segmentation losses. Every mean is over the global batch, so the loss is the same on any number of devices."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from rsnet import parallel
from rsnet.ops.fusion import stored
from rsnet.pipeline.augment import Crop

Maps = Float[Array, "b h w"]
_SMOOTH = 1e-5
_THINNING_STEPS = 5


@dataclasses.dataclass(frozen=True)
class LossWeights:
    """The `loss` section of a config."""

    bce: float = 1.0
    dice: float = 1.0
    thin_weight: float = 1.0
    skeleton_recall: float = 0.0
    cl_dice: float = 0.0
    extra: object = dataclasses.field(default=None, compare=False)


def _means(*maps: Maps) -> Array:
    return parallel.mean(jnp.stack([values.mean() for values in maps]))


def _share(part: Maps, whole: Maps) -> Array:
    """The share of `whole` that `part` covers; 1 if there is nothing to cover."""
    covered, total = _means(part * whole, whole)
    return (covered + _SMOOTH) / (total + _SMOOTH)


def cross_entropy(logits: Maps, label: Maps) -> Maps:
    """Written with `log`, because a CPU computes the usual `log1p` one value at a time."""
    return jnp.maximum(logits, 0) - logits * label + jnp.log(1 + jnp.exp(jnp.minimum(logits, -logits)))


def soft_skeleton(mask: Maps) -> Maps:
    """A differentiable skeleton: what opening removes from each erosion (Shit et al., CVPR 2021)."""

    def spread(x: Maps, diagonal: bool) -> Maps:
        padded = jnp.pad(x, ((0, 0), (1, 1), (1, 1)), mode="edge")
        rows = jnp.maximum(jnp.maximum(padded[:, :-2], padded[:, 2:]), padded[:, 1:-1])
        sides = rows if diagonal else padded[:, 1:-1]
        return jnp.maximum(jnp.maximum(sides[..., :-2], sides[..., 2:]), rows[..., 1:-1])

    skeleton = jnp.zeros_like(mask)
    for _ in range(_THINNING_STEPS):
        eroded = stored(lambda x: -spread(-x, diagonal=False), mask)
        ridge = jax.nn.relu(mask - spread(eroded, diagonal=True))
        skeleton, mask = skeleton + ridge * (1 - skeleton), eroded
    return skeleton


def segmentation_loss(logits: Maps, batch: Crop, weights: LossWeights) -> tuple[Array, Array]:
    """The loss, and the soft Dice."""
    region, label = batch.valid.astype(jnp.float32), batch.label.astype(jnp.float32)
    probability, label = jax.nn.sigmoid(logits) * region, label * region
    emphasis = region * (1 + (weights.thin_weight - 1) * batch.thin) if weights.thin_weight != 1 else region
    errors = cross_entropy(logits, label) * emphasis
    error, area, overlap, mass = _means(errors, region, probability * label, probability + label)
    dice = (2 * overlap + _SMOOTH) / (mass + _SMOOTH)
    loss = weights.bce * error / jnp.maximum(area, _SMOOTH) + weights.dice * (1 - dice)
    if weights.skeleton_recall:
        loss += weights.skeleton_recall * (1 - _share(probability, batch.skeleton * region))
    if weights.cl_dice:
        precision, sensitivity = _share(label, soft_skeleton(probability)), _share(probability, soft_skeleton(label))
        loss += weights.cl_dice * (1 - 2 * precision * sensitivity / (precision + sensitivity))
    return loss, dice
