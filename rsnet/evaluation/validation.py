"""Scores a model during training, and chooses its threshold."""

from collections.abc import Sequence

from rsnet.data import provenance
from rsnet.data.dataset import Dataset
from rsnet.evaluation import intervals, metrics, threshold
from rsnet.evaluation.counting import count_model, load_metrics
from rsnet.inference.model import Model

_LOGGED = ("dice", "precision", "thin_sensitivity")


def validate(model: Model, dataset: Dataset, indices: Sequence[int]) -> dict[str, float]:
    """A model's pooled scores on its validation images, at the threshold that they support.

    Args:
        model: A model in training. Its config's `eval` section says whether to tune the threshold, and names the
            user's metrics.
        dataset: The data.
        indices: The validation images.

    Returns:
        `threshold`; `dice`, `precision` and `thin_sensitivity`, as means over the classes; `dice/<class>`; the user's
        metrics; and `tolerant_f1`, `cl_iou` and `false_alarm_rate`, which stay at a threshold of 0.5. Undefined scores
        are left out. It is empty if the labels are, since any model that predicts nothing would then be perfect.
    """
    if not any(dataset.facts[index].label_pixels for index in indices):
        return {}
    counted = count_model(model, dataset, indices, extra=load_metrics(model.config))
    curves = intervals.sum_by_subject(counted.curves(), provenance.subjects_of(dataset, counted.images))
    # A class that these images lack has a Dice of 1 or 0, which says nothing about the model.
    is_labelled = curves[:, :, 1:].sum(axis=(0, 2, 3)) > 0
    if not is_labelled.any():
        return {}
    names, curves = [n for n, keep in zip(dataset.classes, is_labelled, strict=False) if keep], curves[:, is_labelled]
    cut = threshold.supported_threshold(curves) if model.config["eval"]["tune_threshold"] else 0.5
    classes = [metrics.pixel_scores(threshold.confusion_at(curve, cut)) for curve in curves.sum(axis=0)]
    scores = {name: metrics.over_classes(classes)[name] for name in _LOGGED} | counted.extra_means()
    images = [image.counts for image in counted.images.values()]
    pooled = [
        metrics.scores(metrics.total(own))
        for own, keep in zip(zip(*images, strict=True), is_labelled, strict=True)
        if keep
    ]
    scores |= {name: metrics.over_classes(pooled)[name] for name in ("tolerant_f1", "cl_iou")}
    scores["false_alarm_rate"] = metrics.false_alarm_rate(images)
    scores |= {f"dice/{name}": own["dice"] for name, own in zip(names, classes, strict=False)}
    return {name: value for name, value in scores.items() if value is not None} | {"threshold": cut}
