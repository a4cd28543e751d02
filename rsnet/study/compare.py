"""Paired differences between arms."""

from collections.abc import Sequence

import numpy as np

from rsnet.evaluation import intervals, metrics, threshold
from rsnet.evaluation.counts import Counts
from rsnet.evaluation.intervals import Interval
from rsnet.study.results import Arm, counts_of


def thin_at_precision(counts: Counts, precision: float | None) -> float | None:
    """Thin sensitivity at the threshold that gives a precision. Unlike the plain one, over-predicting cannot buy it."""
    confusion = None if precision is None else threshold.confusion_at_precision(counts.curve, precision)
    return None if confusion is None else metrics.pixel_scores(confusion)["thin_sensitivity"]


def contrast(terms: Sequence[tuple[float, Arm]], precision: float | None = None) -> dict[str, Interval | None]:
    """The weighted sum of the arms' pooled scores, with 95% intervals, on the images and seeds that all arms share.

    Seeds are pooled, so an interval covers the choice of subjects and not that of the seed.

    Args:
        terms: Each arm with its weight, such as 1 for an arm and -1 for its baseline.
        precision: The precision at which `thin_at_precision` is read.

    Returns:
        An interval for each score by name, or nothing if the arms share no image.
    """
    shared = sorted(set.intersection(*(set(arm.images) for _, arm in terms)))
    if not shared:
        return {}

    def scores(counts: Counts) -> metrics.Scores:
        found = metrics.scores(counts)
        return {name: found[name] for name in metrics.NAMES} | {
            "thin_at_precision": thin_at_precision(counts, precision)
        }

    counted = [(weight, [counts_of(arm.images[key]) for key in shared]) for weight, arm in terms]
    return intervals.contrast(counted, [terms[0][1].images[key]["subject"] for key in shared], scores)


def alarm_change(arm: Arm, baseline: Arm) -> Interval | None:
    """The arm's false-alarm rate less the baseline's, with a 95% interval. Both must hold only empty labels."""
    shared = sorted(arm.images.keys() & baseline.images.keys())
    if not shared:
        return None
    alarms = np.array(
        [[metrics.false_alarm_rate([[counts_of(own.images[key])]]) for own in (arm, baseline)] for key in shared]
    )
    subjects = [arm.images[key]["subject"] for key in shared]
    sums = intervals.sum_by_subject(np.c_[alarms @ [1, -1], np.ones(len(shared))], subjects)
    value, pseudo = intervals.pseudo_values(lambda total: total[0] / max(total[1], 1), sums)
    return intervals.around(float(value), pseudo, sums[:, 1])


def range_over_seeds(arm: Arm, baseline: Arm) -> Interval | None:
    """The mean, least and greatest of each seed's own gain in Dice. None without two seeds."""
    shared = arm.images.keys() & baseline.images.keys()

    def dice(own: Arm, seed: int) -> float:
        confusion = np.sum([own.images[key]["confusion"] for key in shared if key[0] == seed], axis=0)
        return metrics.pixel_scores(confusion)["dice"]

    gains = [dice(arm, seed) - dice(baseline, seed) for seed in {seed for seed, _ in shared}]
    return Interval(float(np.mean(gains)), min(gains), max(gains)) if len(gains) > 1 else None


def control_groups(arms: dict[str, Arm]) -> list[tuple[Arm, Arm, Arm, Arm]]:
    """Each (native, blur, fold, resize) whose scale and fold match."""

    def find(mode: str, **fields: float) -> Arm | None:
        inputs = {name: arm.runs[0]["config"]["input"] for name, arm in arms.items() if arm.mode == mode}
        return next((arms[name] for name in inputs if all(inputs[name][k] == v for k, v in fields.items())), None)

    groups = [
        (find("native"), find("blur", scale=1 / fold), find("fold", fold=fold, scale=1), find("resize", scale=1 / fold))
        for fold in (2, 4, 8)
    ]
    return [group for group in groups if all(group)]  # type: ignore[misc]
