"""Compares two models on the same images and the same pixels."""

import math
from collections.abc import Sequence
from typing import Any

from rsnet.data import provenance
from rsnet.data.dataset import Dataset, DataSource
from rsnet.errors import RsnetError
from rsnet.evaluation import intervals, metrics
from rsnet.evaluation.confusion import ConfusionCounts
from rsnet.evaluation.counting import count_model
from rsnet.evaluation.counts import DEFAULT_TOLERANCE, DEFAULT_WIDTHS, Counts, Widths, check_tolerance
from rsnet.evaluation.evaluate import choose, describe_region, open_for
from rsnet.evaluation.folder import TableFolder, origin_of
from rsnet.inference.bundle import ModelSource, load_model
from rsnet.inference.model import Model
from rsnet.inference.predict import configure
from rsnet.runtime import files, tables

# The AUC is left out, since it needs finer histograms than are kept for each image.
_COMPARED = [name for name in metrics.NAMES if name != "auc"]
_TABLES = "comparison.json", "comparison.csv"


def compare(
    a: ModelSource,
    b: ModelSource,
    data: DataSource,
    split: str = "test",
    *,
    out: files.PathLike | None = None,
    widths: Widths = DEFAULT_WIDTHS,
    tolerance: float = DEFAULT_TOLERANCE,
    threshold: float | None = None,
    flips: bool | None = None,
    trust_code: bool = False,
    **reading: Any,
) -> tables.Result:
    """Paired differences between two models' pooled scores, with 95% intervals over subjects.

    The images are those that `evaluate` would score for both models, so that neither has learnt from them.

    Args:
        a: The model to compare against, or anything that `load_model` takes.
        b: The other model. Differences are `b` less `a`.
        data: As for `evaluate`.
        split: test, val, train or all.
        out: A folder for `comparison.json` and `comparison.csv`.
        widths: How label pixels are binned.
        tolerance: The distance in pixels within which `tolerant_f1` counts a match.
        threshold: Replaces both models' own.
        flips: Whether to average four flips. By default, as each model does.
        trust_code: Whether to import a network from outside rsnet.
        **reading: How to read the data, as for `evaluate`.

    Returns:
        A dict whose `scores` gives `a`, `b`, `difference`, `low` and `high` under each score's name, and whose
        `classes` does so for each class. Its `to_frame()` has a row per score.
    """
    check_tolerance(tolerance)
    folder = None if out is None else TableFolder(out, origin_of(a, b, data), _TABLES)
    models = [configure(load_model(source, trust_code), threshold, flips) for source in (a, b)]
    dataset = open_for(models, data, **reading)
    selection = _shared_images(models, dataset, split)
    counted = [count_model(model, dataset, selection.scored, widths, tolerance) for model in models]
    subjects = provenance.subjects_of(dataset, counted[0].images)
    summaries = [own.summary() for own in counted]
    classes = {
        name: _differences(counted, [index], subjects, [summary["classes"][name] for summary in summaries])
        for index, name in enumerate(dataset.classes)
    }
    scores = _differences(counted, range(len(classes) or 1), subjects, summaries)
    fields = {
        "images": len(subjects),
        "subjects": len(set(subjects)),
        "scores": scores,
        **({"classes": classes} if classes else {}),
        **{
            key: {"threshold": model.threshold, "flips": model.flips, "false_alarm_rate": summary["false_alarm_rate"]}
            for key, model, summary in zip("ab", models, summaries, strict=True)
        },
        "split": split,
        "region": describe_region(dataset, selection.scored),
        "widths": summaries[0]["widths"],
        "tolerance": tolerance,
        **selection.counts(),
    }
    headline = {"images": len(subjects)} | {f"dice_{key}": scores["dice"][key] for key in ("difference", "low", "high")}
    result = tables.Result(files.stamp("comparison", fields), rows_of(fields), headline)
    if folder:
        folder.write(result, rows_of(fields))
    return result


def rows_of(comparison: metrics.Scores) -> list[metrics.Scores]:
    """A comparison as a table. With several classes, their mean comes first."""
    if "classes" not in comparison:
        return [{"score": name} | found for name, found in comparison["scores"].items()]
    parts = [("(mean)", comparison["scores"]), *comparison["classes"].items()]
    return [{"class": part, "score": name} | found for part, scores in parts for name, found in scores.items()]


def _shared_images(models: Sequence[Model], dataset: Dataset, split: str) -> provenance.Selection:
    first, second = (choose(model, dataset, split) for model in models)
    shared = set(first.scored) & set(second.scored)
    if not shared:
        raise RsnetError(
            f"no {split} image is held out by both models (the first has {len(first.scored)}, the second"
            f" {len(second.scored)}); compare them on other data, or train both with the same split"
        )
    left_out = {*first.scored, *first.left_out, *second.scored, *second.left_out} - shared
    overlaps = {*first.overlaps, *second.overlaps} & shared
    selection = provenance.Selection(sorted(shared), sorted(left_out), sorted(overlaps))
    provenance.announce(dataset, selection, "one of the models")
    return selection


def _differences(
    counted: Sequence[ConfusionCounts],
    classes: Sequence[int],
    subjects: Sequence[int],
    summaries: Sequence[metrics.Scores],
) -> metrics.Scores:
    """For each score, both models' values and their difference, as means over the given classes."""

    def scores(counts: Counts) -> metrics.Scores:
        found = metrics.scores(counts, None, counted[0].widths.definition)
        return {name: found[name] for name in _COMPARED}

    def describe(name: str, interval: intervals.Interval | None) -> metrics.Scores:
        a, b = (summary["pooled"][name] for summary in summaries)
        low, high = (None, None) if interval is None or math.isnan(interval.low) else interval[1:]
        return {"a": a, "b": b, "difference": None if None in (a, b) else b - a, "low": low, "high": high}

    terms = [
        (sign / len(classes), [image.counts[index] for image in own.images.values()])
        for index in classes
        for sign, own in zip((-1, 1), counted, strict=True)
    ]
    return {name: describe(name, interval) for name, interval in intervals.contrast(terms, subjects, scores).items()}
