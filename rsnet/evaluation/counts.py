"""Counts one image's pixels by width class and predicted probability. Every score derives from these counts."""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, Shaped

from rsnet import ops
from rsnet.data.masks import Mask
from rsnet.errors import RsnetError, unknown
from rsnet.ops import tiles
from rsnet.ops.widths import DEFINITIONS
from rsnet.pipeline.preprocessing import upload_region

LEVELS = 2**14  # Probability resolution, for the AUC.
CURVE_LEVELS = 128  # The thresholds that are kept per image: k / 128.
# A pixel's own bin is never above its disc's, which leaves seven classes, given here by their bin in each definition.
CLASS_BINS = {"disc": np.array([0, 1, 2, 2, 3, 3, 3]), "pixel": np.array([0, 1, 1, 2, 1, 2, 3])}
_CLASSES = 7


@dataclasses.dataclass(frozen=True)
class Widths:
    """How label pixels are binned. See `rsnet.ops.width_bins`."""

    definition: str = "disc"
    thin: float = 3
    thick: float = 7

    def __post_init__(self) -> None:
        if self.definition not in DEFINITIONS:
            raise unknown("width definition", self.definition, DEFINITIONS)
        if not 0 < self.thin <= self.thick <= 100:
            raise RsnetError(f"the half-widths must satisfy 0 < thin <= thick <= 100, not {self.thin} and {self.thick}")


class Counts(NamedTuple):
    """Counts add up over images."""

    confusion: Int[np.ndarray, "7 2"]  # Per class, the pixels below and at or above the threshold.
    curve: Int[np.ndarray, "7 128"]  # Per class, a histogram of probability.
    centrelines: Int[np.ndarray, "2 2"]  # For the label's and the prediction's skeleton: covered by the other, and all.


def count(
    padded_prediction: Shaped[Array | np.ndarray, "h w"],
    label: Mask,
    region: Mask | None,
    threshold: float,
    widths: Widths,
    with_centrelines: bool = True,
) -> tuple[Counts, Int[np.ndarray, "2 levels"]]:
    """Also gives fine probability histograms of the background and the label. The prediction is bucket-padded."""
    size = label.shape[0], label.shape[1]
    truth, scored = jnp.asarray(tiles.pad_to_bucket(label)), upload_region(region, size)
    prediction, cut = jnp.asarray(padded_prediction), min(max(math.ceil(threshold * LEVELS), 1), LEVELS - 1)
    histogram = _histogram(
        prediction, truth, scored, upload_region(None, size), threshold, cut, widths.thin, widths.thick
    )
    centrelines = _centrelines(prediction, truth, scored, threshold) if with_centrelines else np.zeros((2, 2))
    fine = np.asarray(histogram).astype(np.int64)
    confusion = np.stack([fine[:, :cut].sum(axis=1), fine[:, cut:].sum(axis=1)], axis=1)
    counts = Counts(
        confusion, fine.reshape(_CLASSES, CURVE_LEVELS, -1).sum(axis=2), np.asarray(centrelines).astype(np.int64)
    )
    return counts, np.stack([fine[0], fine[1:].sum(axis=0)])


@functools.partial(jax.jit, static_argnames=("thin", "thick"))
def _histogram(
    prediction: Array, label: Array, scored: Array, inside: Array, threshold: float, cut: int, thin: float, thick: float
) -> Int[Array, "7 levels"]:
    disc, pixel = (ops.width_bins(label, name, thin, thick, inside).astype(jnp.int32) for name in DEFINITIONS)
    classes = disc * (disc - 1) // 2 + pixel
    level = jnp.minimum((prediction.astype(jnp.float32) * LEVELS).astype(jnp.int32), LEVELS - 1)
    # A threshold can fall inside a level; moving its pixels to the right side keeps the confusion exact.
    level = jnp.where(prediction >= threshold, jnp.maximum(level, cut), jnp.minimum(level, cut - 1))
    index = jnp.where(scored, classes * LEVELS + level, _CLASSES * LEVELS)
    return jnp.zeros(_CLASSES * LEVELS, jnp.int32).at[index.ravel()].add(1, mode="drop").reshape(_CLASSES, LEVELS)


@jax.jit
def _centrelines(prediction: Array, label: Bool[Array, "h w"], scored: Array, threshold: float) -> Int[Array, "2 2"]:
    truth, found = label & scored, (prediction >= threshold) & scored
    lines = ops.skeletonize(truth), ops.skeletonize(found)
    return jnp.array([[(line & other).sum(), line.sum()] for line, other in zip(lines, (found, truth), strict=True)])
