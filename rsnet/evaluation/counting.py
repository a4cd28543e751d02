"""Runs a model over a data set and counts its pixels: the one path for validation, `evaluate`, `compare` and sweeps."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Array, Bool, Float

from rsnet import parallel
from rsnet.data.dataset import Dataset
from rsnet.data.examples import Example
from rsnet.data.images import Photo
from rsnet.data.masks import Mask
from rsnet.errors import RsnetError
from rsnet.evaluation import metrics
from rsnet.evaluation.confusion import ConfusionCounts
from rsnet.evaluation.counts import DEFAULT_TOLERANCE, DEFAULT_WIDTHS, Widths, count
from rsnet.inference.model import Model
from rsnet.runtime import files, plugins

# A user's metric of one image: `metric(probabilities, labels, valid)`, each (h, w, classes).
Metric = Callable[[np.ndarray, np.ndarray, np.ndarray], float | None]
Inspect = Callable[[int, Example, Bool[np.ndarray, "classes h w"]], None]


def load_metrics(config: Mapping[str, Any]) -> Mapping[str, Metric]:
    """Imports the metrics that a config names in `eval.extra`."""
    return plugins.load_section("eval.extra", config["eval"].get("extra", {}), "probabilities, labels, valid")


def count_model(
    model: Model,
    dataset: Dataset,
    indices: Sequence[int],
    widths: Widths = DEFAULT_WIDTHS,
    tolerance: float = DEFAULT_TOLERANCE,
    *,
    with_centrelines: bool = True,
    extra: Mapping[str, Metric] = {},
    inspect: Inspect | None = None,
) -> ConfusionCounts:
    """Counts each image exactly once. Every process takes a share, and gets the counts of all.

    Args:
        model: The segmenter.
        dataset: The photos and labels. It alone decides which pixels are scored.
        indices: The images to score.
        widths: How label pixels are binned.
        tolerance: The distance within which pixels match, for `tolerant_f1`.
        with_centrelines: Whether to count what `cl_dice`, `cl_iou` and `tolerant_f1` need.
        extra: The user's own metrics, by name.
        inspect: Is shown each image's index, example and predicted masks, in some thread.
    """
    if taken := sorted(extra.keys() & {*metrics.NAMES, "image", "class", "threshold"}):
        raise RsnetError(f"eval.extra: {taken[0]} is one of rsnet's own columns; give your metric another key")
    to_classes, counted = _class_matcher(model, dataset), ConfusionCounts(dataset.classes, widths, tolerance)

    def read(index: int) -> tuple[tuple[int, Example], Photo, Mask | None]:
        example = dataset[index]
        # A model sees a photo as `predict` would show it, whichever region the data is scored in.
        is_its_region = dataset.samples[index].fov is not None or dataset.is_fundus == model.spec.preprocessing.fundus
        return (index, example), example.photo, example.region if is_its_region else model.default_region(example.photo)

    def score(predicted: tuple[tuple[int, Example], Array]) -> tuple:
        (index, example), padded = predicted[0], to_classes(predicted[1])
        valid, (_, height, width) = example.valid, example.labels.shape
        classes = [
            count(own, label, valid, model.threshold, widths, with_centrelines, tolerance)
            for own, label in zip(padded, example.labels, strict=True)
        ]
        if inspect:
            inspect(index, example, np.asarray(padded >= model.threshold)[:, :height, :width])
        own_scores = _apply(extra, np.asarray(padded)[:, :height, :width], example) if extra else {}
        return dataset.samples[index].name, classes, own_scores

    # Decoding and counting both overlap the network. Few threads do either, since each holds a whole image.
    threads = 4 if parallel.on_accelerator() else 1
    predictions = model.stream(files.or_raise(files.map_ahead(read, parallel.process_share(indices), 2 * threads)))
    for outcome in files.or_raise(files.map_ahead(score, predictions, threads)):
        counted.add(*outcome)
    return ConfusionCounts.merge(parallel.gather(counted))


def _class_matcher(model: Model, dataset: Dataset) -> Callable[[Array], Array]:
    """A function from the model's probabilities to those of the data's classes."""
    own = model.spec.classes
    if own == dataset.classes or (not own and len(dataset.classes) == 1):
        return lambda probabilities: probabilities
    if not dataset.classes:  # Labels of one class mark whatever belongs to any of the model's.
        return lambda probabilities: probabilities.max(axis=0, keepdims=True)
    if not set(dataset.classes) <= set(own):
        advice = "use those names with --class" if own else "choose its label values with --foreground, not --class"
        raise RsnetError(
            f"the labels have the classes {', '.join(dataset.classes)}, but the model predicts"
            f" {', '.join(own) or 'a single class'}; {advice}"
        )
    order = np.array([own.index(name) for name in dataset.classes])
    return lambda probabilities: probabilities[order]


def _apply(
    extra: Mapping[str, Metric], probabilities: Float[np.ndarray, "classes h w"], example: Example
) -> metrics.Scores:
    valid = np.broadcast_to(True if example.valid is None else example.valid, example.labels.shape)
    scores: metrics.Scores = {}
    for name, metric in extra.items():
        # Copies, so that a metric that works in place cannot change the labels that the data set keeps.
        value = metric(*(np.moveaxis(part, 0, -1).copy() for part in (probabilities, example.labels, valid)))
        if value is not None and (np.ndim(value) or np.asarray(value).dtype.kind not in "biuf"):
            raise RsnetError(f"eval.extra.{name} must return one number or None, not {type(value).__name__}")
        scores[name] = float(value) if value is not None and math.isfinite(value) else None
    return scores
