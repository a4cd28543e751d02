"""Scores from counts. A score that is undefined, such as the sensitivity of an empty bin, is None."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Int

from rsnet.evaluation.counts import CLASS_BINS, LEVELS, Counts, Widths
from rsnet.ops import BIN_NAMES

Scores = dict[str, Any]
NAMES = (
    *("dice", "iou", "precision", "sensitivity", "specificity"),
    *(f"{name}_sensitivity" for name in BIN_NAMES),
    *("cl_dice", "auc", "two_class_iou"),
)


def _ratio(part: float, whole: float, if_empty: float | None = None) -> float | None:
    return float(part / whole) if whole else if_empty


def total(counts: Iterable[Counts]) -> Counts:
    return Counts(*(np.sum(field, axis=0) for field in zip(*counts, strict=True)))


def pixel_scores(confusion: Int[np.ndarray, "7 2"], definition: str = "disc") -> Scores:
    """Predicting nothing where there is nothing has a Dice and an IoU of 1."""
    (rejected, false), (missed, found) = confusion[0], confusion[1:].sum(axis=0)
    iou, background_iou = (_ratio(right, right + false + missed, 1.0) for right in (found, rejected))
    bins = {name: confusion[CLASS_BINS[definition] == index].sum(axis=0) for index, name in enumerate(BIN_NAMES, 1)}
    return {
        "dice": _ratio(2 * found, 2 * found + false + missed, 1.0),
        "iou": iou,
        "precision": _ratio(found, found + false),
        "sensitivity": _ratio(found, found + missed),
        "specificity": _ratio(rejected, rejected + false),
        **{f"{name}_sensitivity": _ratio(pixels[1], pixels.sum()) for name, pixels in bins.items()},
        "two_class_iou": (iou + background_iou) / 2,  # type: ignore[operator]
        **{f"{name}_pixels": int(pixels.sum()) for name, pixels in bins.items()},
    }


def cl_dice(centrelines: Int[np.ndarray, "2 2"]) -> float | None:
    if not centrelines[:, 1].any():
        return 1.0
    sensitivity, precision = centrelines[:, 0] / np.maximum(centrelines[:, 1], 1)
    return _ratio(2 * sensitivity * precision, sensitivity + precision, 0.0)


def auc(histograms: Int[np.ndarray, "2 levels"]) -> float | None:
    """The chance that a label pixel outranks a background pixel, ties counting half."""
    background, label = histograms.astype(float)
    return _ratio((label * (background.cumsum() - background / 2)).sum(), background.sum() * label.sum())


def scores(counts: Counts, area: float | None, definition: str) -> Scores:
    found = pixel_scores(counts.confusion, definition) | {"cl_dice": cl_dice(counts.centrelines), "auc": area}
    return {name: found[name] for name in NAMES} | found


def mean_of(rows: Sequence[Scores], name: str) -> float | None:
    values = [row[name] for row in rows if row[name] is not None]
    return float(np.mean(values)) if values else None


@dataclasses.dataclass
class Tally:
    """The counts of a set of images."""

    widths: Widths = dataclasses.field(default_factory=Widths)
    images: dict[str, Counts] = dataclasses.field(default_factory=dict)
    areas: dict[str, float | None] = dataclasses.field(default_factory=dict)
    histograms: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros((2, LEVELS), np.int64))
    has_probabilities: bool = True

    def add(self, name: str, counts: Counts, histograms: np.ndarray | None) -> None:
        """`histograms` is None for a plain mask, which has no AUC."""
        self.images[name], self.areas[name] = counts, None if histograms is None else auc(histograms)
        self.histograms += 0 if histograms is None else histograms
        self.has_probabilities &= histograms is not None

    def merge(self, other: "Tally") -> "Tally":
        both = self.has_probabilities and other.has_probabilities
        return Tally(
            self.widths, self.images | other.images, self.areas | other.areas, self.histograms + other.histograms, both
        )

    def rows(self) -> list[Scores]:
        definition = self.widths.definition
        return [
            {"image": name} | scores(self.images[name], self.areas[name], definition) for name in sorted(self.images)
        ]

    def summary(self) -> Scores:
        rows, area = self.rows(), auc(self.histograms) if self.has_probabilities else None
        return {
            "images": len(rows),
            "pooled": scores(total(self.images.values()), area, self.widths.definition),
            "mean": {name: mean_of(rows, name) for name in NAMES},
            "images_in_mean": {name: sum(row[name] is not None for row in rows) for name in NAMES},
            "widths": dataclasses.asdict(self.widths),
        }
