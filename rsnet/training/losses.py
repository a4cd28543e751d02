"""Segmentation losses, and the weighted sum of them that a config asks for.

A loss is a function `loss(logits, labels, valid, **args)` that returns a scalar. Its three inputs are float32 arrays of
the shape (b, h, w, classes). The built-in losses take their means over the global batch, so they are the same on any
number of devices. They also work outside `pmap`.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from rsnet import parallel
from rsnet.errors import RsnetError
from rsnet.ops.fusion import stored
from rsnet.pipeline.augment import Crop
from rsnet.runtime import plugins

Maps = Float[Array, "b h w classes"]
Planes = Float[Array, "classes b h w"]
Scalar = Float[Array, ""]
BUILT_IN = {name: f"{__name__}:{name}" for name in ("bce", "dice", "skeleton_recall", "cl_dice")}
_MARKS = ("thin", "skeleton")  # A loss with a parameter of one of these names gets that map of the labels too.
_SMOOTH = 1e-5
_THINNING_STEPS = 5


def bce(logits: Maps, labels: Maps, valid: Maps, thin: Maps | None = None, thin_weight: float = 1.0) -> Scalar:
    """Binary cross-entropy, averaged over the valid pixels of all classes.

    Args:
        logits: The network's output, (b, h, w, classes).
        labels: From 0 to 1, of the same shape.
        valid: 1 where a pixel counts and 0 elsewhere, of the same shape.
        thin: 1 on the labels' thin structures, of the same shape.
        thin_weight: How many times those pixels count.
    """
    weights = valid if thin is None or thin_weight == 1 else valid * (1 + (thin_weight - 1) * thin)
    logits, labels, valid, weights = _planes(logits, labels, valid, weights)
    error, area = _class_means(cross_entropy(logits, labels) * weights, valid).sum(axis=1)
    return error / jnp.maximum(area, _SMOOTH)


def dice(logits: Maps, labels: Maps, valid: Maps) -> Scalar:
    """One less the soft Dice. Each class is scored over the whole batch, and the classes count equally."""
    probabilities, labels = _where_valid(logits, labels, valid)
    overlap, mass = _class_means(probabilities * labels, probabilities + labels)
    return 1 - ((2 * overlap + _SMOOTH) / (mass + _SMOOTH)).mean()


def skeleton_recall(logits: Maps, labels: Maps, valid: Maps, skeleton: Maps) -> Scalar:
    """The share of the labels' `skeleton` that the prediction misses (Kirchhoff et al., ECCV 2024)."""
    probabilities, centreline = _where_valid(logits, skeleton, valid)
    return 1 - _covered_share(probabilities * centreline, centreline).mean()


def cl_dice(logits: Maps, labels: Maps, valid: Maps) -> Scalar:
    """One less the soft centreline Dice (Shit et al., CVPR 2021)."""
    probabilities, labels = _where_valid(logits, labels, valid)
    predicted, labelled = soft_skeleton(probabilities), soft_skeleton(labels)
    precision = _covered_share(labels * predicted, predicted)
    recall = _covered_share(probabilities * labelled, labelled)
    return 1 - (2 * precision * recall / (precision + recall)).mean()


def cross_entropy(logits: Array, labels: Array) -> Array:
    """`optax.sigmoid_binary_cross_entropy`, written with `log` because a CPU computes `log1p` one value at a time."""
    return jnp.maximum(logits, 0) - logits * labels + jnp.log(1 + jnp.exp(jnp.minimum(logits, -logits)))


def soft_skeleton(masks: Planes) -> Planes:
    """A differentiable skeleton: all that an opening removes from each of a few erosions."""

    def dilate(planes: Planes, with_diagonals: bool) -> Planes:
        padded = jnp.pad(planes, ((0, 0), (0, 0), (1, 1), (1, 1)), mode="edge")
        rows = jnp.maximum(jnp.maximum(padded[:, :, :-2], padded[:, :, 2:]), padded[:, :, 1:-1])
        sides = rows if with_diagonals else padded[:, :, 1:-1]
        return jnp.maximum(jnp.maximum(sides[..., :-2], sides[..., 2:]), rows[..., 1:-1])

    skeleton = jnp.zeros_like(masks)
    for _ in range(_THINNING_STEPS):
        eroded = stored(lambda planes: -dilate(-planes, with_diagonals=False), masks)
        ridge = jax.nn.relu(masks - dilate(eroded, with_diagonals=True))
        skeleton, masks = skeleton + ridge * (1 - skeleton), eroded
    return skeleton


def _planes(*maps: Maps) -> list[Planes]:
    """A CPU vectorises along the last axis, and is several times slower if that is as short as the classes."""
    return [jnp.moveaxis(values, 3, 0) for values in maps]


def _where_valid(logits: Maps, labels: Maps, valid: Maps) -> tuple[Planes, Planes]:
    """The probabilities and the labels, both 0 where pixels do not count."""
    logits, labels, valid = _planes(logits, labels, valid)
    return jax.nn.sigmoid(logits) * valid, labels * valid


def _class_means(*maps: Planes) -> Float[Array, "maps classes"]:
    return parallel.mean(jnp.stack([values.mean(axis=(1, 2, 3)) for values in maps]))


def _covered_share(part: Planes, whole: Planes) -> Float[Array, " classes"]:
    """The ratio of the two sums, which is 1 where there is nothing to cover."""
    covered, total = _class_means(part, whole)
    return (covered + _SMOOTH) / (total + _SMOOTH)


class Term(NamedTuple):
    """One loss of the sum."""

    loss: plugins.Plugin
    weight: float
    log_as: str | None


@dataclasses.dataclass(frozen=True)
class Objective:
    """The weighted sum of losses in a config's `loss` section."""

    terms: tuple[Term, ...]

    @classmethod
    def from_config(cls, section: Mapping[str, Any]) -> "Objective":
        """Finds the losses, and checks that they take the right arguments."""

        def term(field: str, entry: Mapping[str, Any], log_as: str | None = None) -> Term:
            if entry.get("weight", 1) < 0 or log_as in ("loss", "soft_dice"):
                raise RsnetError(f"{field} needs a weight of at least 0, and a key other than loss and soft_dice")
            loss = plugins.Plugin.load(field, entry, "logits, labels, valid", BUILT_IN, on_request=_MARKS)
            return Term(loss, entry.get("weight", 1.0), log_as)

        args = {"bce": {"thin_weight": section["thin_weight"]}}
        terms = [
            term(f"loss.{name}", {"name": name, "weight": section[name], "args": args.get(name, {})})
            for name in BUILT_IN
            if section[name]
        ]
        terms += [term(f"loss.extra.{key}", entry, key) for key, entry in section["extra"].items()]
        if not any(term.weight for term in terms):
            raise RsnetError("every loss has a weight of 0; set loss.bce or loss.dice")
        return cls(tuple(terms))

    @property
    def needs_marks(self) -> bool:
        """Whether a loss looks at the labels' thin structures or skeleton, which take time to find."""
        losses = [term.loss for term in self.terms]
        return any(loss.args.get("thin_weight", 1) != 1 if loss.function is bce else loss.requests for loss in losses)

    def __call__(self, logits: Maps, batch: Crop) -> tuple[Scalar, dict[str, Scalar]]:
        """The sum, and the values to log: the soft Dice, and each loss of `loss.extra` before its weight."""
        logits = logits.astype(jnp.float32)
        labels, valid, thin, skeleton = (
            jnp.broadcast_to(part.astype(jnp.float32), logits.shape)
            for part in (batch.label, batch.valid, batch.thin, batch.skeleton)
        )
        total, logged = jnp.zeros(()), {"soft_dice": 1 - dice(logits, labels, valid)}
        for loss, weight, log_as in self.terms:
            value = loss(logits, labels, valid, thin=thin, skeleton=skeleton)
            if not isinstance(value, Array) or value.shape:
                found = f"the shape {value.shape}" if isinstance(value, Array) else f"a {type(value).__name__}"
                raise RsnetError(f"{loss.field} must return a scalar array, such as a mean over pixels, not {found}")
            if weight:
                total += weight * value
            if loss.function is dice:  # XLA would compute it twice, and now drops the first.
                logged["soft_dice"] = 1 - value
            if log_as:
                logged[log_as] = value.astype(jnp.float32)
        return total, logged
