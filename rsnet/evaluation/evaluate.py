"""Scores a model on a data set, at native size."""

import logging
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from etils import epath

from rsnet import parallel
from rsnet.data import provenance
from rsnet.data.dataset import Dataset, DataSource, open_dataset
from rsnet.data.examples import Example
from rsnet.data.labels import Meaning
from rsnet.data.options import DataOptions, Patterns
from rsnet.errors import RsnetError, unknown
from rsnet.evaluation.counting import Metric, count_model, load_metrics
from rsnet.evaluation.counts import DEFAULT_TOLERANCE, DEFAULT_WIDTHS, Widths, check_tolerance
from rsnet.evaluation.folder import ScoresFolder, conclude, first_free, origin_of
from rsnet.inference.bundle import ModelSource, load_model
from rsnet.inference.model import Model
from rsnet.inference.predict import configure
from rsnet.runtime import files, tables
from rsnet.runtime.workdir import Workdir

log = logging.getLogger(__name__)
# The options that say what label values mean. One of them replaces all that the model was trained with.
_MEANING = ("foreground", "classes")
_INHERITED = (*_MEANING, "ignore", "line_width", "skip_unlabelled")
_INVERTED_FROM = 0.75  # No thin structure covers this share of its photos.


def open_for(models: Sequence[Model], data: DataSource, **reading: Any) -> Dataset:
    """Opens data to score models on.

    Labels are read as `reading` says, and otherwise as the models' own were. If those options do not fit, as on a set
    with another convention, the labels decide for themselves. Whether photos have a field of view is never taken from
    a model, so that all models are scored on the same pixels.
    """
    given = {name: value for name, value in reading.items() if value is not None}
    for name in given.keys() - DataOptions.__dataclass_fields__:
        raise unknown("option", name, DataOptions.__dataclass_fields__)
    replaced = {*given, *(_MEANING if given.keys() & _MEANING else ())}
    inherited = {name: _agreed(models, name) for name in _INHERITED if name not in replaced}
    remembered = [
        (Meaning.from_json(model.meaning), {mark for marks in model.seen.values() for mark in marks})
        for model in models
        if model.meaning
    ]
    options = DataOptions.from_config({}, **inherited, **given)
    plain = DataOptions.from_config({}, **inherited | dict.fromkeys((*_MEANING, "ignore")) | given)
    try:
        dataset = open_dataset(data, options, next(iter(remembered), None))
        shares = [facts.label_pixels / (facts.height * facts.width) for facts in dataset.facts]
        if inherited.get("foreground") and np.mean(shares) > _INVERTED_FROM:
            raise RsnetError(f"{dataset.name}: the model's data.foreground inverts these labels; give --foreground")
    except RsnetError as misfit:
        if options == plain:
            raise
        try:
            dataset = open_dataset(data, plain)
        except RsnetError:
            raise misfit from None
    if options != plain and dataset.meaning:
        log.info("labels: %s", dataset.meaning.describe())
    return dataset


def _agreed(models: Sequence[Model], field: str) -> Any:
    """A field of the models' `data` sections, or None if none of them sets it."""
    values = [value for model in models if (value := model.config["data"].get(field))]
    if any(value != values[0] for value in values):
        option = "--class" if field == "classes" else "--" + field.replace("_", "-")
        raise RsnetError(f"the models were trained with different data.{field}; say which holds here with {option}")
    return values[0] if values else None


def choose(model: Model, dataset: Dataset, split: str) -> provenance.Selection:
    """The images of a split, as `provenance.select` gives them."""
    seen, options = dict(model.seen), model.config["data"]
    if options.get("folds") and options.get("fold_train_only") and not seen.get("unused"):
        # Version 1 did not record the set's test images that it kept out of the folds. They are not new.
        published = [index for index, sample in enumerate(dataset.samples) if sample.split == "test"]
        seen["unused"] = [dataset.facts[index].digest for index in published]
    return provenance.select(dataset, seen, split)


def select(model: Model, dataset: Dataset, split: str) -> list[int]:
    """The indices of the images that `evaluate` scores. It names those that it leaves out."""
    selection = choose(model, dataset, split)
    provenance.announce(dataset, selection)
    return selection.scored


def describe_region(dataset: Dataset, indices: Sequence[int]) -> str:
    without_mask = "estimated FOV" if dataset.is_fundus else "whole image"
    return " or ".join(sorted({without_mask if dataset.samples[i].fov is None else "given FOV" for i in indices}))


def evaluate(
    model: ModelSource,
    data: DataSource,
    split: str = "test",
    *,
    out: files.PathLike | None = None,
    widths: Widths = DEFAULT_WIDTHS,
    tolerance: float = DEFAULT_TOLERANCE,
    threshold: float | None = None,
    flips: bool | None = None,
    extra: Mapping[str, Metric] | None = None,
    trust_code: bool = False,
    **reading: Any,
) -> tables.Result:
    """Scores a model on a data set, at native size.

    Args:
        model: A model, or anything that `load_model` takes.
        data: A folder, a list, `Patterns`, a pair of arrays `(photos, labels)`, or any indexable source of pairs.
        split: test, val, train or all. The test split leaves out what the model has learnt from.
        out: A folder for `scores.json`, `per_image.csv` and an error map per image.
        widths: How label pixels are binned.
        tolerance: The distance in pixels within which `tolerant_f1` counts a match.
        threshold: Replaces the model's own.
        flips: Whether to average four flips. By default, as the model does.
        extra: Your own metrics by name, each `metric(probabilities, labels, valid)` of (h, w, classes) arrays.
        trust_code: Whether to import the network and the metrics that the model names from outside rsnet.
        **reading: How to read the data: `foreground`, `ignore`, `classes`, `fundus`, `line_width`, `negatives` and
            `skip_unlabelled`, as in a config's `data` section.

    Returns:
        A dict with `pooled` and `mean` scores and their protocol. Its `to_frame()` has a row per image and class.
    """
    check_tolerance(tolerance)
    segmenter = configure(load_model(model, trust_code), threshold, flips)
    own_metrics = {**_named_metrics(segmenter, trust_code), **(extra or {})}
    dataset = open_for([segmenter], data, **reading)
    selection = choose(segmenter, dataset, split)
    provenance.announce(dataset, selection)
    names = [dataset.samples[index].name for index in selection.scored]
    folder = None if out is None else ScoresFolder(out, origin_of(model, data), names, dataset.classes)

    def draw(index: int, example: Example, masks: np.ndarray) -> None:
        if folder:
            folder.draw_errors(dataset.samples[index].name, masks, example.labels, example.valid, widths)

    counted = count_model(
        segmenter, dataset, selection.scored, widths, tolerance, extra=own_metrics, inspect=draw if folder else None
    )
    return conclude(
        counted,
        folder,
        split=split,
        region=describe_region(dataset, selection.scored),
        threshold=segmenter.threshold,
        flips=segmenter.flips,
        **selection.counts(),
    )


def _named_metrics(model: Model, trust_code: bool) -> Mapping[str, Metric]:
    if trust_code:
        return load_metrics(model.config)
    if named := model.config["eval"].get("extra"):
        log.warning("the model's own metrics (%s) are outside code; --trust-code runs them", ", ".join(named))
    return {}


def default_out(model: files.PathLike, data: files.PathLike | Patterns, split: str) -> epath.Path | None:
    """A folder for this evaluation inside the model's run directory, if the model is one. No two sets share one."""
    workdir = Workdir(model)
    if not workdir.run.exists():
        return None
    place = files.absolute(data.images).parent if isinstance(data, Patterns) else files.absolute(data)
    name = re.sub(r"[^\w-]", "_", place.stem)
    return parallel.on_lead(lambda: first_free(workdir.evaluation(f"{name}-{split}"), origin_of(model, data)))
