"""Scores at other thresholds, from histograms of probability."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Int

from rsnet.evaluation.counts import CURVE_LEVELS
from rsnet.evaluation.intervals import pseudo_values

Curve = Int[np.ndarray, "7 128"]
THRESHOLDS = np.arange(1, CURVE_LEVELS) / CURVE_LEVELS
_CONFIDENCE = 0.9  # One-sided, that a threshold other than 0.5 gains what it is credited with.


def confusions(curve: Curve) -> Int[np.ndarray, "127 7 2"]:
    """The confusion at each of `THRESHOLDS`."""
    below = curve.cumsum(axis=1)[:, :-1].T
    return np.stack([below, curve.sum(axis=1) - below], axis=2)


def _dice_terms(curves: Int[np.ndarray, "*batch 7 128"]) -> Int[np.ndarray, "*batch 2 127"]:
    """Dice's numerator and denominator at each of `THRESHOLDS`. Like all counts, they add up over images."""
    label = curves[..., 1:, :].sum(axis=-2)

    def from_each_threshold(histogram: np.ndarray) -> np.ndarray:
        return histogram.sum(axis=-1, keepdims=True) - histogram.cumsum(axis=-1)[..., :-1]

    predicted, labelled = from_each_threshold(curves.sum(axis=-2)), label.sum(axis=-1, keepdims=True)
    return np.stack([2 * from_each_threshold(label), predicted + labelled], axis=-2)


def _dice(terms: Int[np.ndarray, "*batch 2 thresholds"]) -> Float[np.ndarray, "*batch thresholds"]:
    overlap, size = terms[..., 0, :], terms[..., 1, :]
    return np.where(size > 0, overlap / np.maximum(size, 1), 1.0)


def dice_curve(curve: Curve) -> Float[np.ndarray, " 127"]:
    """Dice at each of `THRESHOLDS`."""
    return _dice(_dice_terms(curve))


def _nearest_best(scores: Float[np.ndarray, " 127"]) -> float:
    best = THRESHOLDS[scores == scores.max()]
    return float(best[np.abs(best - 0.5).argmin()])


def best_threshold(curve: Curve) -> float:
    """The threshold with the highest Dice; among equals, the nearest to 0.5."""
    return _nearest_best(dice_curve(curve))


def supported_threshold(curves: Int[np.ndarray, "subjects classes 7 128"]) -> float:
    """The threshold that is surest to gain Dice over 0.5, or 0.5 itself if none is likely to.

    On a few images the best threshold is mostly noise. So each threshold is judged by a lower confidence bound on its
    gain, from how much the subjects disagree about it. With several classes the gain is that of their mean Dice.
    """
    from scipy import special

    if len(curves) < 2:
        return 0.5

    def gains(terms: np.ndarray) -> np.ndarray:
        dice = _dice(terms).mean(axis=0)
        return dice - dice[THRESHOLDS == 0.5]

    gain, values = pseudo_values(gains, _dice_terms(curves))
    error = values.std(axis=0, ddof=1) / np.sqrt(len(values))
    return _nearest_best(gain - special.stdtrit(len(values) - 1, _CONFIDENCE) * error)


def confusion_at(curve: Curve, threshold: float) -> Int[np.ndarray, "7 2"]:
    """The confusion at the nearest of `THRESHOLDS`."""
    return confusions(curve)[np.abs(THRESHOLDS - threshold).argmin()]


def confusion_at_precision(curve: Curve, precision: float) -> Float[np.ndarray, "7 2"] | None:
    """The confusion where precision first reaches the given value, interpolated. None if it never passes it."""
    table = confusions(curve)
    reached = table[:, 1:, 1].sum(axis=1) / np.maximum(table[:, :, 1].sum(axis=1), 1)
    above = int((reached >= precision).argmax())
    if above == 0:
        return None
    share = (precision - reached[above - 1]) / (reached[above] - reached[above - 1])
    return (1 - share) * table[above - 1] + share * table[above]


def ods_and_ois(curves: Sequence[Curve]) -> dict[str, float]:
    """Pooled Dice at the best single threshold (ODS), and with the best threshold for each image (OIS).

    Both are tuned on the scored images. OIS has more freedom, so it is never below ODS.
    """
    terms = _dice_terms(np.asarray(curves))
    ois = ods = float(_dice(terms.sum(axis=0)).max())
    # Dinkelbach's method for the largest ratio of two sums: each image takes the threshold that adds the most to
    # numerator - ratio × denominator, which raises the ratio until it is the largest.
    while True:
        choices = (terms[:, 0] - ois * terms[:, 1]).argmax(axis=1)
        reached = _dice(np.take_along_axis(terms, choices[:, None, None], axis=2).sum(axis=0)).item()
        if reached <= ois:
            return {"ods": ods, "ois": ois}
        ois = reached
