"""Paired differences between arms, with intervals from resampling subjects."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from rsnet.evaluation import metrics, threshold
from rsnet.study.results import Arm, counts_of

RESAMPLES = 1000
# A score of pooled counts: from the field of `Counts` that it names, to a value or None.
Statistic = tuple[str, Callable[[np.ndarray], float | None]]


class Interval(NamedTuple):
    value: float
    low: float
    high: float


def pixel_score(name: str) -> Statistic:
    return "confusion", lambda confusion: metrics.pixel_scores(confusion)[name]


def thin_at_precision(precision: float) -> Statistic:
    def statistic(curve: np.ndarray) -> float | None:
        confusion = threshold.confusion_at_precision(curve, precision)
        return None if confusion is None else metrics.pixel_scores(confusion)["thin_sensitivity"]

    return "curve", statistic


def contrast(terms: Sequence[tuple[float, Arm]], statistic: Statistic) -> Interval | None:
    """The weighted sum of the arms' pooled scores, with a 95% interval, on the images and seeds that all share.

    Subjects are drawn with replacement, the same ones for every arm. Seeds are pooled, so the interval covers the
    choice of subjects and not that of the seed.
    """
    field, score = statistic
    shared = sorted(set.intersection(*(set(arm.images) for _, arm in terms)))
    if not shared:
        return None
    _, subject = np.unique([terms[0][1].images[key]["subject"] for key in shared], return_inverse=True)
    count = subject.max() + 1
    draws = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), RESAMPLES)
    weights = np.concatenate([np.ones((1, count)), draws])[:, subject]

    def resampled(arm: Arm) -> Float[np.ndarray, " draws"]:
        pooled = np.tensordot(weights, [getattr(counts_of(arm.images[key]), field) for key in shared], 1)
        return np.array([score(counts) for counts in pooled], float)

    values = np.sum([weight * resampled(arm) for weight, arm in terms], axis=0)
    if np.isnan(values[0]):
        return None
    low, high = np.nanpercentile(values[1:], [2.5, 97.5]) if count > 1 else (np.nan, np.nan)
    return Interval(values[0], low, high)


def range_over_seeds(arm: Arm, baseline: Arm, statistic: Statistic) -> Interval | None:
    """The mean, least and greatest of each seed's own difference. None without two seeds."""
    field, score = statistic
    shared = arm.images.keys() & baseline.images.keys()

    def pooled(own: Arm, seed: int) -> float:
        return score(np.sum([own.images[key][field] for key in shared if key[0] == seed], axis=0)) or 0.0

    gains = [pooled(arm, seed) - pooled(baseline, seed) for seed in {seed for seed, _ in shared}]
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
