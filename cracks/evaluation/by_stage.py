"""A segmenter's scores for each severity stage."""

from typing import Any

from cracks.severity import Stages, measure_set, training_indices
from rsnet.data import provenance
from rsnet.data.dataset import DataSource
from rsnet.errors import RsnetError
from rsnet.evaluation import metrics, threshold
from rsnet.evaluation.counting import count_model
from rsnet.evaluation.evaluate import choose, open_for
from rsnet.inference.bundle import ModelSource, load_model
from rsnet.runtime import files, tables

_SHOWN = ("dice", "precision", "sensitivity", "two_class_iou", "tolerant_f1", "cl_iou")


def evaluate(
    model: ModelSource,
    data: DataSource,
    split: str = "test",
    foreground: str | None = None,
    *,
    trust_code: bool = False,
    **reading: Any,
) -> tables.Result:
    """Pooled scores for each severity stage, and then for all images.

    The arguments are those of `rsnet.evaluate`, and so are the images that are scored. Stages are fitted on the set's
    training images, if it has any.

    Returns:
        A dict whose `stages` has a row per stage, as does its `to_frame()`.
    """
    segmenter = load_model(model, trust_code)
    dataset = open_for([segmenter], data, foreground=foreground, **reading)
    if len(dataset.classes) > 1:
        raise RsnetError("stages need one class; name the cracks' label values alone, as in --class crack=1")
    selection = choose(segmenter, dataset, split)
    provenance.announce(dataset, selection)
    severities = measure_set(dataset, range(len(dataset)))
    stages = Stages.fit([severities[index] for index in training_indices(dataset) or selection.scored])
    counted = count_model(segmenter, dataset, selection.scored).images
    staged = [(stages.stage(severities[i]), counted[dataset.samples[i].name].counts[0]) for i in selection.scored]
    rows = []
    for wanted in [*sorted({stage for stage, _ in staged}), "all"]:
        own = [counts for stage, counts in staged if wanted in (stage, "all")]
        scores = metrics.scores(metrics.total(own))
        tuned = threshold.ods_and_ois([counts.curve for counts in own])
        rows.append({"stage": wanted, "images": len(own)} | {name: scores[name] for name in _SHOWN} | tuned)
    fields = {
        "split": split,
        "threshold": segmenter.threshold,
        "false_alarm_rate": metrics.false_alarm_rate([counts] for _, counts in staged),
        **selection.counts(),
        "stages": rows,
    }
    return tables.Result(files.stamp("stage_scores", fields), rows)
