"""The counts of a whole set of images, and the summary that `evaluate` and `score` give of them."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from rsnet.evaluation import metrics, threshold
from rsnet.evaluation.counts import DEFAULT_TOLERANCE, DEFAULT_WIDTHS, LEVELS, Counts, Widths, check_tolerance
from rsnet.evaluation.metrics import Scores

# What `counts.count` gives for one class. A plain mask has no histograms, and so no AUC.
Counted = tuple[Counts, Int[np.ndarray, "2 levels"] | None]


class ImageCounts(NamedTuple):
    counts: list[Counts]  # One per class.
    aucs: list[float | None]
    extra: Scores  # The user's own metrics.


@dataclasses.dataclass
class ConfusionCounts:
    """Counts by image and class."""

    classes: tuple[str, ...] = ()  # Empty for a set of one class.
    widths: Widths = DEFAULT_WIDTHS
    tolerance: float = DEFAULT_TOLERANCE
    images: dict[str, ImageCounts] = dataclasses.field(default_factory=dict)
    has_probabilities: bool = True

    def __post_init__(self) -> None:
        check_tolerance(self.tolerance)
        # The fine histograms are too large to keep for each image, so only their sum is kept.
        self._histograms = np.zeros((len(self.classes) or 1, 2, LEVELS), np.int64)

    def add(self, name: str, classes: Sequence[Counted], extra: Scores | None = None) -> None:
        aucs = [None if histograms is None else metrics.auc(histograms) for _, histograms in classes]
        self.images[name] = ImageCounts([counts for counts, _ in classes], aucs, extra or {})
        self.has_probabilities &= all(histograms is not None for _, histograms in classes)
        if self.has_probabilities:
            self._histograms += np.array([histograms for _, histograms in classes])

    @staticmethod
    def merge(parts: Sequence["ConfusionCounts"]) -> "ConfusionCounts":
        """The counts of all parts, sorted by name so that no mean depends on who counted which image."""
        merged = dataclasses.replace(
            parts[0],
            images=dict(sorted(item for part in parts for item in part.images.items())),
            has_probabilities=all(part.has_probabilities for part in parts),
        )
        merged._histograms = np.sum([part._histograms for part in parts], axis=0)
        return merged

    def curves(self) -> Int[np.ndarray, "images classes 7 128"]:
        return np.array([[counts.curve for counts in image.counts] for image in self.images.values()])

    def rows(self) -> list[Scores]:
        """One row per image and class."""
        return [
            {"image": name}
            | ({"class": self.classes[index]} if self.classes else {})
            | metrics.scores(counts, image.aucs[index], self.widths.definition)
            | image.extra
            for name, image in sorted(self.images.items())
            for index, counts in enumerate(image.counts)
        ]

    def extra_means(self) -> Scores:
        """The mean over images of each of the user's metrics."""
        rows = [image.extra for image in self.images.values()]
        return {name: metrics.mean_of(row[name] for row in rows) for name in rows[0]}

    def summary(self) -> Scores:
        """Pooled and mean scores. With several classes, those at the top are means over the classes."""
        classes = [self._summary_of_class(index) for index in range(len(self.classes) or 1)]
        averaged = ("pooled", "mean", *["tuned_on_scored_images"] * self.has_probabilities)
        summary: Scores = {"images": len(self.images)}
        summary |= {part: metrics.over_classes([own[part] for own in classes]) for part in averaged}
        summary["mean"] |= self.extra_means()
        rows = self.rows()
        summary["images_in_mean"] = {
            name: len({row["image"] for row in rows if row[name] is not None}) for name in summary["mean"]
        }
        summary["false_alarm_rate"] = metrics.false_alarm_rate(image.counts for image in self.images.values())
        if self.classes:
            summary["classes"] = dict(zip(self.classes, classes, strict=True))
        return summary | {"widths": dataclasses.asdict(self.widths), "tolerance": self.tolerance}

    def _summary_of_class(self, index: int) -> Scores:
        definition = self.widths.definition
        counts = [image.counts[index] for image in self.images.values()]
        rows = [metrics.scores(image.counts[index], image.aucs[index], definition) for image in self.images.values()]
        area = metrics.auc(self._histograms[index]) if self.has_probabilities else None
        summary = {
            "pooled": metrics.scores(metrics.total(counts), area, definition),
            "mean": {name: metrics.mean_of(row[name] for row in rows) for name in metrics.NAMES},
            "false_alarm_rate": metrics.false_alarm_rate([own] for own in counts),
        }
        if self.has_probabilities:
            summary["tuned_on_scored_images"] = threshold.ods_and_ois([own.curve for own in counts])
        return summary
