"""Counts one image's pixels by width class and predicted probability. Every score derives from these counts."""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Shaped, UInt32

from rsnet import ops
from rsnet.data.masks import Mask
from rsnet.errors import RsnetError, unknown
from rsnet.ops import bits, tiles
from rsnet.ops.skeleton import thin_words
from rsnet.ops.widths import DEFINITIONS
from rsnet.pipeline.preprocessing import upload_region
from rsnet.runtime import executables

LEVELS = 2**14  # Probability resolution, for the AUC.
CURVE_LEVELS = 128  # The thresholds that are kept per image: k / 128.
# A pixel's own bin is never above its disc's, which leaves seven classes, given here by their bin in each definition.
CLASS_BINS = {"disc": np.array([0, 1, 2, 2, 3, 3, 3]), "pixel": np.array([0, 1, 1, 2, 1, 2, 3])}
DEFAULT_TOLERANCE = 2.0  # Of `tolerant_f1`, in pixels.
CENTRELINE_TOLERANCE = 4.0  # Of `cl_iou`, as in OmniCrack30k (Benz and Rodehorst, 2024).
_CLASSES = 7
_MAX_REACH = 100

# One row for the label and one for the prediction: how many of its pixels the other matches, and how many it has.
# Matches that were not counted are NaN, which stays NaN in every sum.
Matches = Float[np.ndarray, "2 2"]
NOT_COUNTED: Matches = np.full((2, 2), np.nan)
_Pair = UInt32[Array, "2 rows w"]  # The label and the prediction, with a bit for each pixel.


@dataclasses.dataclass(frozen=True)
class Widths:
    """How label pixels are binned. See `rsnet.ops.width_bins`.

    Attributes:
        definition: `disc` or `pixel`.
        thin: The half-width below which a structure is thin, in pixels.
        thick: The half-width above which it is thick.
    """

    definition: str = "disc"
    thin: float = 3
    thick: float = 7

    def __post_init__(self) -> None:
        if self.definition not in DEFINITIONS:
            raise unknown("width definition", self.definition, DEFINITIONS)
        if not 0 < self.thin <= self.thick <= _MAX_REACH:
            raise RsnetError(
                f"the half-widths must satisfy 0 < thin <= thick <= {_MAX_REACH}, not {self.thin} and {self.thick}"
            )


DEFAULT_WIDTHS = Widths()


def check_tolerance(tolerance: float) -> None:
    if not 0 <= tolerance <= _MAX_REACH:
        raise RsnetError(f"the tolerance must be from 0 to {_MAX_REACH} pixels, not {tolerance}")


class Counts(NamedTuple):
    """The counts of one image and class. They add up over images."""

    confusion: Int[np.ndarray, "7 2"]  # Per width class, the pixels below and at or above the threshold.
    curve: Int[np.ndarray, "7 128"]  # Per width class, a histogram of probability.
    centrelines: Matches = NOT_COUNTED  # Centreline pixels that lie on the other mask.
    near: Matches = NOT_COUNTED  # Pixels within the tolerance of the other mask.
    near_centrelines: Matches = NOT_COUNTED  # Centreline pixels within `CENTRELINE_TOLERANCE` of the other centreline.


def count(
    padded_prediction: Shaped[Array | np.ndarray, "padded_h padded_w"],
    label: Mask,
    region: Mask | None,
    threshold: float,
    widths: Widths,
    with_centrelines: bool = True,
    tolerance: float = DEFAULT_TOLERANCE,
) -> tuple[Counts, Int[np.ndarray, "2 levels"]]:
    """Counts a prediction against its label.

    Args:
        padded_prediction: Probabilities or a mask, padded by `tiles.pad_to_bucket`.
        label: The true mask, (h, w).
        region: The pixels that count, or None for all.
        threshold: Probabilities from this value up are foreground.
        widths: How label pixels are binned.
        with_centrelines: Whether to count the matches too, which takes most of the time.
        tolerance: The distance within which pixels match, for `tolerant_f1`.

    Returns:
        The counts, and fine histograms of the background's and the label's probabilities, for the AUC.
    """
    size = label.shape[0], label.shape[1]
    truth, scored = jnp.asarray(tiles.pad_to_bucket(label)), upload_region(region, size)
    prediction, cut = jnp.asarray(padded_prediction), min(max(math.ceil(threshold * LEVELS), 1), LEVELS - 1)
    histogram = _histogram(
        prediction, truth, scored, upload_region(None, size), threshold, cut, widths.thin, widths.thick
    )
    matches = _matches(prediction, truth, scored, threshold, float(tolerance)) if with_centrelines else ()
    fine = np.asarray(histogram).astype(np.int64)
    confusion = np.stack([fine[:, :cut].sum(axis=1), fine[:, cut:].sum(axis=1)], axis=1)
    curve = fine.reshape(_CLASSES, CURVE_LEVELS, -1).sum(axis=2)
    return Counts(confusion, curve, *np.asarray(matches, np.int64)), np.stack([fine[0], fine[1:].sum(axis=0)])


@executables.jit("thin", "thick")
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


@executables.jit("tolerance")
def _matches(
    prediction: Array, label: Bool[Array, "h w"], scored: Array, threshold: float, tolerance: float
) -> Int[Array, "3 2 2"]:
    """The last three fields of `Counts`."""
    masks = jnp.stack([label, prediction >= threshold]) & scored
    words = jax.vmap(bits.pack)(masks)
    lines = jax.vmap(thin_words)(words)

    def matched(own: _Pair, other: _Pair) -> Int[Array, "2 2"]:
        # Reversing `other` sets the label against the prediction, and the prediction against the label.
        return jnp.stack([jax.vmap(bits.count)(some) for some in (own & other[::-1], own)], axis=1)

    def within(targets: _Pair, distance: float) -> _Pair:
        return jax.vmap(functools.partial(bits.within, squared_distance=math.floor(distance**2)))(targets)

    near_masks, near_lines = within(words, tolerance), within(lines, CENTRELINE_TOLERANCE)
    return jnp.stack([matched(lines, words), matched(words, near_masks), matched(lines, near_lines)])
