"""Scores from counts. A score that is undefined, such as the sensitivity of an empty bin, is None."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Int

from rsnet.evaluation.counts import CLASS_BINS, Counts, Matches
from rsnet.ops import BIN_NAMES

Scores = dict[str, Any]
NAMES = (
    *("dice", "iou", "precision", "sensitivity", "specificity"),
    *(f"{name}_sensitivity" for name in BIN_NAMES),
    *("cl_dice", "auc", "two_class_iou", "tolerant_f1", "cl_iou"),
)
_FALSE_ALARM_SHARE = 0.0005  # Of the scored region.


def _ratio(part: float, whole: float, if_empty: float | None = None) -> float | None:
    return float(part / whole) if whole else if_empty


def total(counts: Iterable[Counts]) -> Counts:
    return Counts(*(np.sum(field, axis=0) for field in zip(*counts, strict=True)))


def pixel_scores(confusion: Int[np.ndarray, "7 2"], definition: str = "disc") -> Scores:
    """The scores that compare pixel with pixel. Predicting nothing where there is nothing has a Dice of 1."""
    true_negatives, false_positives = confusion[0]
    false_negatives, true_positives = confusion[1:].sum(axis=0)
    errors = false_positives + false_negatives
    iou, background_iou = (_ratio(right, right + errors, 1.0) for right in (true_positives, true_negatives))
    bins = {name: confusion[CLASS_BINS[definition] == index].sum(axis=0) for index, name in enumerate(BIN_NAMES, 1)}
    return {
        "dice": _ratio(2 * true_positives, 2 * true_positives + errors, 1.0),
        "iou": iou,
        "precision": _ratio(true_positives, true_positives + false_positives),
        "sensitivity": _ratio(true_positives, true_positives + false_negatives),
        "specificity": _ratio(true_negatives, true_negatives + false_positives),
        **{f"{name}_sensitivity": _ratio(pixels[1], pixels.sum()) for name, pixels in bins.items()},
        "two_class_iou": (iou + background_iou) / 2,  # type: ignore[operator]
        **{f"{name}_pixels": int(pixels.sum()) for name, pixels in bins.items()},
    }


def matched_f1(matches: Matches) -> float | None:
    """The harmonic mean of the label's and the prediction's matched shares: clDice, or the tolerant F1."""
    if np.isnan(matches).any():
        return None
    if not matches[:, 1].any():
        return 1.0
    sensitivity, precision = matches[:, 0] / np.maximum(matches[:, 1], 1)
    return _ratio(2 * sensitivity * precision, sensitivity + precision, 0.0)


def matched_iou(matches: Matches) -> float | None:
    """The label's matched pixels, over all of its pixels and the prediction's unmatched ones."""
    if np.isnan(matches).any():
        return None
    (true_positives, labelled), (matched, predicted) = matches
    return _ratio(true_positives, labelled + predicted - matched, 1.0)


def auc(histograms: Int[np.ndarray, "2 levels"]) -> float | None:
    """The chance that a label pixel outranks a background pixel, ties counting half."""
    background, label = histograms.astype(float)
    return _ratio((label * (background.cumsum() - background / 2)).sum(), background.sum() * label.sum())


def scores(counts: Counts, area: float | None = None, definition: str = "disc") -> Scores:
    """Every score in `NAMES`, in that order, then the pixels in each width bin. `area` is the AUC."""
    found = pixel_scores(counts.confusion, definition) | {
        "cl_dice": matched_f1(counts.centrelines),
        "auc": area,
        "tolerant_f1": matched_f1(counts.near),
        "cl_iou": matched_iou(counts.near_centrelines),
    }
    return {name: found[name] for name in NAMES} | found


def false_alarm_rate(images: Iterable[Sequence[Counts]]) -> float | None:
    """Among images whose label is empty, the share in which more than a speck of some class is predicted.

    Args:
        images: For each image, the counts of each class.
    """
    alarms = [
        any(counts.confusion[0, 1] > _FALSE_ALARM_SHARE * counts.confusion.sum() for counts in classes)
        for classes in images
        if not any(counts.confusion[1:].any() for counts in classes)
    ]
    return mean_of(alarms)


def mean_of(values: Iterable[float | None]) -> float | None:
    """The mean of the values that are defined."""
    defined = [value for value in values if value is not None]
    return float(np.mean(defined)) if defined else None


def over_classes(classes: Sequence[Scores]) -> Scores:
    """Each score's mean over the classes, and the sum of their pixel counts."""
    return {
        name: (sum if name.removesuffix("_pixels") in BIN_NAMES else mean_of)(own[name] for own in classes)
        for name in classes[0]
    }
