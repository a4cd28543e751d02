"""Scores any tool's predictions, as arrays or as files."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
from etils import epath
from jaxtyping import ArrayLike

from rsnet.data import images, inputs, masks, naming
from rsnet.data.alignment import align
from rsnet.data.labels import LabelSet, read_array
from rsnet.data.options import DataOptions
from rsnet.errors import RsnetError, raise_all
from rsnet.evaluation.confusion import ConfusionCounts, Counted
from rsnet.evaluation.counts import DEFAULT_TOLERANCE, DEFAULT_WIDTHS, Widths, check_tolerance, count
from rsnet.evaluation.folder import ScoresFolder, conclude, origin_of
from rsnet.evaluation.predictions import Reader, by_image
from rsnet.inference.predict import check_threshold
from rsnet.ops import tiles
from rsnet.runtime import compile_cache, files, tables

log = logging.getLogger(__name__)


def score(
    prediction: ArrayLike,
    label: ArrayLike,
    fov: ArrayLike | None = None,
    *,
    threshold: float = 0.5,
    widths: Widths = DEFAULT_WIDTHS,
    tolerance: float = DEFAULT_TOLERANCE,
    **reading: Any,
) -> tables.Result:
    """Scores one mask or probability map.

    Args:
        prediction: A mask or probabilities, (h, w). In a mask of two values, the higher is the foreground. With
            `classes` it is (h, w, classes) by their sorted names, as a model gives it, or has the label's values.
        label: The true mask, or a picture whose values `reading` explains.
        fov: Nonzero where pixels are scored, (h, w). By default all are.
        threshold: Probabilities from this value up are foreground.
        widths: How label pixels are binned.
        tolerance: The distance in pixels within which `tolerant_f1` counts a match.
        **reading: What the label's values mean: `foreground`, `ignore` or `classes`, as in a config's `data` section.

    Returns:
        A dict of scores. With several classes they are means, and `classes` has each class's own.
    """
    check_threshold(threshold)
    compile_cache.enable()
    options = DataOptions(**reading)
    counted = ConfusionCounts(tuple(name for name, _ in options.classes), widths, tolerance)
    truth = read_array(label, options)
    shape = truth.any.shape
    valid = truth.valid(None if fov is None else align(masks.region_from_array(fov), shape, "fov", "label"))
    planes = [align(plane, shape, "prediction", "label") for plane in _planes(prediction, options)]
    counted.add("", [_count(*pair, valid, threshold, counted) for pair in zip(planes, truth.masks, strict=True)])
    summary = counted.summary()
    classes = {name: own["pooled"] for name, own in summary.get("classes", {}).items()}
    rows = [{name: value for name, value in row.items() if name != "image"} for row in counted.rows()]
    return tables.Result(summary["pooled"] | ({"classes": classes} if classes else {}), rows)


def _planes(prediction: ArrayLike, options: DataOptions) -> Sequence[np.ndarray]:
    """A caller's prediction, as a mask or probabilities for each class."""

    def read(plane: ArrayLike) -> np.ndarray:
        decoded = images.from_array(plane, "prediction")
        is_map = masks.is_probability(decoded)
        return masks.to_probability(decoded, "prediction") if is_map else masks.from_array(plane, "prediction")

    if not options.classes:
        return [read(prediction)]
    stack = np.asarray(prediction)
    if stack.shape[2:] == (len(options.classes),) and stack.dtype.kind in "bf":
        return [read(plane) for plane in np.moveaxis(stack, 2, 0)]
    return list(read_array(prediction, DataOptions(classes=options.classes), "prediction").masks)


def _count(
    prediction: np.ndarray, label: masks.Mask, valid: masks.Mask | None, threshold: float, into: ConfusionCounts
) -> Counted:
    padded = tiles.pad_to_bucket(prediction)
    counts, histograms = count(padded, label, valid, threshold, into.widths, tolerance=into.tolerance)
    return counts, None if prediction.dtype == bool else histograms


def score_files(
    predictions: files.PathLike,
    labels: files.PathLike,
    fov: files.PathLike | None = None,
    *,
    out: files.PathLike | None = None,
    threshold: float = 0.5,
    widths: Widths = DEFAULT_WIDTHS,
    tolerance: float = DEFAULT_TOLERANCE,
    predicted_foreground: str = "",
    subset: bool = False,
    **reading: Any,
) -> tables.Result:
    """Pairs predictions with labels by name, and scores them.

    Args:
        predictions: Masks or probability maps, as a file, a folder or a pattern. Several classes are either files
            such as `<stem>_<class>_mask.png`, or one file per image with the labels' values.
        labels: A file, a folder, a pattern, or a whole data set.
        fov: Field-of-view masks, as a folder or one file for all. By default the whole image is scored.
        out: A folder for `scores.json`, `per_image.csv` and an error map per image.
        threshold: Probabilities from this value up are foreground.
        widths: How label pixels are binned.
        tolerance: The distance in pixels within which `tolerant_f1` counts a match.
        predicted_foreground: As `foreground`, for the predictions.
        subset: Whether a label may lack a prediction.
        **reading: How to read the labels, as for `evaluate`.

    Returns:
        A dict with `pooled` and `mean` scores. Its `to_frame()` has a row per image and class.
    """
    check_threshold(threshold)
    check_tolerance(tolerance)
    compile_cache.enable()
    options = DataOptions(**{name: value for name, value in reading.items() if value is not None})
    truths, found = inputs.find_labels(labels, options), inputs.expand([predictions], "predictions")
    raise_all(found.problems)
    label_set = LabelSet(truths.sources.values(), truths.options)
    for note in (*found.passed_over, *truths.notes, *label_set.notes):
        log.warning("%s", note)
    counted = ConfusionCounts(label_set.meaning.names, widths, tolerance)
    # Predictions may lie among the labels, in the data set's own folder.
    label_paths = {files.absolute(source) for source in truths.sources.values() if isinstance(source, epath.Path)}
    others = [path for path in found.paths if files.absolute(path) not in label_paths]
    predicted = by_image(others or found.paths, counted.classes)
    is_single = files.to_path(predictions).is_file()
    if is_single and len(truths.sources) == 1 and files.to_path(labels).is_file():
        label_of, problems = dict(zip(predicted, truths.sources, strict=True)), list[str]()
    else:
        label_of, problems = _pair(list(predicted), list(truths.sources), labels, subset or is_single)
    if not label_of:
        raise_all(problems or [f"{predictions}: holds no predictions"])
    reader = Reader([predicted[path] for path in label_of], options, predicted_foreground)
    fov_of = {} if fov is None else inputs.partners(list(label_of), fov, "field of view")
    names = dict(zip(label_of, naming.output_stems([str(path) for path in label_of]), strict=True))
    origin = origin_of(predictions, labels)
    folder = None if out is None else ScoresFolder(out, origin, list(map(str, label_of)), counted.classes)

    def score_one(path: epath.Path) -> tuple[str, list[Counted]]:
        source = truths.sources[label_of[path]]
        truth = label_set.read(source)
        shape = truth.any.shape
        region = align(masks.read_region(fov_of[path]), shape, fov_of[path], source) if fov_of else None
        valid = truth.valid(region)

        def read(paths: list[epath.Path]) -> list[np.ndarray]:
            return [align(plane, shape, own, source) for own in paths for plane in reader.read(own)]

        planes = read(predicted[path].files)
        if len(planes) != len(truth.masks):
            raise RsnetError(f"{path}: has no file for each of the classes {', '.join(counted.classes)}")
        classes = [_count(*pair, valid, threshold, counted) for pair in zip(planes, truth.masks, strict=True)]
        # A mask carries its model's own threshold. The probabilities beside it add the AUC, ODS and OIS.
        for index, plane in enumerate(read(predicted[path].maps)):
            ranked, histograms = count(tiles.pad_to_bucket(plane), truth.masks[index], valid, threshold, widths, False)
            classes[index] = classes[index][0]._replace(curve=ranked.curve), histograms
        if folder:
            folder.draw_errors(str(path), [plane >= threshold for plane in planes], truth.masks, valid, widths)
        return names[path], classes

    for outcome in files.map_ahead(score_one, label_of):
        if isinstance(outcome, RsnetError):
            problems.append(str(outcome))
        else:
            counted.add(*outcome)
    raise_all(list(dict.fromkeys(problems)))
    return conclude(counted, folder, region="whole image" if fov is None else "given FOV", threshold=threshold)


def _pair(
    predicted: list[epath.Path], truths: list[epath.Path], labels: files.PathLike, subset: bool
) -> tuple[dict[epath.Path, epath.Path], list[str]]:
    """Each prediction's label, and the problems."""
    label_of, problems = inputs.pair(predicted, truths, "label")
    if not problems:
        problems += [f"{path}: has no label in {labels}" for path in predicted if path not in label_of]
        unscored = [] if subset else sorted(set(truths) - set(label_of.values()))
        problems += [f"{path}: has no prediction; --subset scores the rest" for path in unscored]
    return label_of, problems
