"""A segmenter's scores for each severity stage."""

from typing import Any

from cracks.severity import Stages, measure_set, training_indices
from rsnet.data.dataset import Dataset
from rsnet.evaluation import metrics, threshold
from rsnet.evaluation.evaluate import open_for, select, tally_model
from rsnet.inference.bundle import ModelSource
from rsnet.inference.predict import configure
from rsnet.runtime import files

_SHOWN = ("dice", "precision", "sensitivity", "two_class_iou")


def evaluate(
    model: ModelSource, data: files.PathLike | Dataset, split: str = "test", foreground: str | None = None
) -> dict[str, Any]:
    """Pooled scores per stage, then of all images. Stages are fitted on the set's training images, if it has any."""
    segmenter = configure(model, None, None)
    dataset = open_for(segmenter, data, foreground)
    indices = select(segmenter, dataset, split)
    severities = measure_set(dataset, range(len(dataset)))
    stages = Stages.fit([severities[index] for index in training_indices(dataset) or indices])
    tally = tally_model(segmenter, dataset, indices, with_centrelines=False)
    staged = [(stages.stage(severities[index]), tally.images[dataset.samples[index].name]) for index in indices]
    rows = []
    for wanted in [*sorted({stage for stage, _ in staged}), "all"]:
        own = [counts for stage, counts in staged if wanted in (stage, "all")]
        scores = metrics.pixel_scores(metrics.total(own).confusion)
        tuned = threshold.ods_and_ois([counts.curve for counts in own])
        rows.append(
            {"stage": wanted, "images": len(own)}
            | {name: scores[name] for name in _SHOWN}
            | {name: tuned[name] for name in ("ods", "ois")}
        )
    return files.stamp("stage_scores", {"split": split, "threshold": segmenter.threshold, "stages": rows})
