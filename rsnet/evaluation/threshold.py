"""Scores at other thresholds, from histograms of probability."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Int

from rsnet.evaluation.counts import CURVE_LEVELS

Curve = Int[np.ndarray, "7 128"]
THRESHOLDS = np.arange(1, CURVE_LEVELS) / CURVE_LEVELS


def confusions(curve: Curve) -> Int[np.ndarray, "127 7 2"]:
    """The confusion at each of `THRESHOLDS`."""
    below = curve.cumsum(axis=1)[:, :-1].T
    return np.stack([below, curve.sum(axis=1) - below], axis=2)


def dice_curve(curve: Curve) -> Float[np.ndarray, " 127"]:
    table = confusions(curve)
    false, (missed, found) = table[:, 0, 1], table[:, 1:].sum(axis=1).T
    whole = 2 * found + false + missed
    return np.where(whole > 0, 2 * found / np.maximum(whole, 1), 1.0)


def best_threshold(curve: Curve) -> float:
    """The threshold with the highest Dice; among equals, the nearest to 0.5."""
    dice = dice_curve(curve)
    best = THRESHOLDS[dice == dice.max()]
    return float(best[np.abs(best - 0.5).argmin()])


def confusion_at(curve: Curve, threshold: float) -> Int[np.ndarray, "7 2"]:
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
    """Dice at the set's best threshold, and the mean of each image's best. Both are tuned on the scored images."""
    return {
        "ods": float(dice_curve(np.sum(curves, axis=0)).max()),
        "ois": float(np.mean([dice_curve(curve).max() for curve in curves])),
    }
