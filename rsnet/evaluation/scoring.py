"""Scores any tool's predictions, as arrays or as files."""

import logging

import numpy as np
from etils import epath
from jaxtyping import ArrayLike

from rsnet.data import images, inputs, masks, naming
from rsnet.data.dataset import align
from rsnet.errors import RsnetError, raise_all
from rsnet.evaluation import metrics
from rsnet.evaluation.confusion import ConfusionCounts
from rsnet.evaluation.counts import DEFAULT_TOLERANCE, DEFAULT_WIDTHS, Widths, check_tolerance, count
from rsnet.evaluation.folder import ScoresFolder, conclude, origin_of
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
) -> tables.Result:
    """The scores of one mask or probability map. In a mask of two values, the higher is the foreground."""
    check_threshold(threshold)
    check_tolerance(tolerance)
    compile_cache.enable()
    truth = masks.from_array(label, "label")
    values = np.asarray(prediction)
    is_mask = values.dtype.kind != "f" and (values.dtype == bool or np.isin(values, (0, values.max())).all())
    values = masks.to_prediction(images.Decoded(values), "prediction", "bright" if is_mask else "")
    values = align(values, truth.shape, "prediction", "label")
    region = None if fov is None else align(np.asarray(fov) != 0, truth.shape, "fov", "label")
    counts, histograms = count(tiles.pad_to_bucket(values), truth, region, threshold, widths, True, tolerance)
    return tables.Result(
        metrics.scores(counts, None if values.dtype == bool else metrics.auc(histograms), widths.definition)
    )


def score_files(
    predictions: files.PathLike,
    labels: files.PathLike,
    fov: files.PathLike | None = None,
    *,
    out: files.PathLike | None = None,
    threshold: float = 0.5,
    widths: Widths = DEFAULT_WIDTHS,
    tolerance: float = DEFAULT_TOLERANCE,
    foreground: str = "",
    predicted_foreground: str = "",
    subset: bool = False,
) -> tables.Result:
    """Pairs files by name and scores them. Every label needs a prediction, unless `subset` is set."""
    check_threshold(threshold)
    check_tolerance(tolerance)
    compile_cache.enable()
    label_of, probability_of, problems = _pair(predictions, labels, subset)
    paths = list(label_of)
    fov_of = {} if fov is None else naming.partners(paths, fov, "field of view")
    stems = dict(zip(paths, naming.output_stems([str(path) for path in paths]), strict=True))
    folder = None if out is None else ScoresFolder(out, origin_of(predictions, labels), list(stems.values()), ())

    def score_one(path: epath.Path) -> tuple:
        def read(source: epath.Path) -> np.ndarray:
            values = masks.to_prediction(images.decode(source), source, predicted_foreground)
            return align(values, label.shape, source, label_of[path])

        label = masks.read_mask(label_of[path], foreground)
        region = align(masks.read_region(fov_of[path]), label.shape, fov_of[path], path) if fov_of else None
        values = read(path)
        counts, histograms = count(tiles.pad_to_bucket(values), label, region, threshold, widths, True, tolerance)
        if folder:
            folder.draw_errors(stems[path], [values >= threshold], label[None], region, widths)
        if path in probability_of:  # The mask carries the model's own threshold; its probabilities add the ranking.
            values = read(probability_of[path])
            ranked, histograms = count(tiles.pad_to_bucket(values), label, region, threshold, widths, False)
            counts = counts._replace(curve=ranked.curve)
        return stems[path], [(counts, None if values.dtype == bool else histograms)]

    tally = ConfusionCounts((), widths, tolerance)
    for outcome in files.map_ahead(score_one, paths):
        if isinstance(outcome, RsnetError):
            problems.append(str(outcome))
        else:
            tally.add(*outcome)
    raise_all(problems)
    return conclude(tally, folder, region="whole image" if fov is None else "given FOV", threshold=threshold)


def _pair(
    predictions: files.PathLike, labels: files.PathLike, subset: bool
) -> tuple[dict[epath.Path, epath.Path], dict[epath.Path, epath.Path], list[str]]:
    """Each prediction's label, the probability maps saved beside masks, and the problems."""
    found, truths = naming.expand(predictions), list(inputs.find_labels(labels).sources)
    is_single = epath.Path(predictions).is_file()
    if is_single and epath.Path(labels).is_file():
        return {found[0]: truths[0]}, {}, []
    found = [path for path in found if is_single or naming.suffix_role(path) != "picture"]
    maps = [path for path in found if naming.suffix_role(path) == "probability"]
    probability_of, _ = naming.pair([path for path in found if naming.suffix_role(path) != "probability"], maps, "map")
    companions = set(probability_of.values())
    found = [path for path in found if path not in companions]
    label_of, problems = naming.pair(found, truths, "label")
    if not problems:
        problems += [f"{path}: has no label in {labels}" for path in found if path not in label_of]
        unscored = [] if subset or is_single else sorted(set(truths) - set(label_of.values()))
        problems += [f"{path}: has no prediction; --subset scores the rest" for path in unscored]
    if not found:
        problems.append(f"{predictions}: holds no predictions")
    return label_of, probability_of, problems
