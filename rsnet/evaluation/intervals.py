"""Confidence intervals for scores that are pooled over subjects."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from rsnet.evaluation.counts import Counts
from rsnet.evaluation.metrics import Scores

_RESAMPLES = 1000
# Intervals are stated at 95% but built at 98.5%, because skewed and unequal subjects make every method cover less
# than it is built for. `tools/interval_coverage.py` measures the result.
_LEVEL = 0.985


class Interval(NamedTuple):
    """A value and its 95% interval. The limits are NaN if the value rests on one subject."""

    value: float
    low: float
    high: float


def sum_by_subject(counts: np.ndarray, subjects: Sequence[Hashable]) -> np.ndarray:
    """Adds up the images' counts within each subject. The first axis then runs over subjects."""
    rows = {subject: row for row, subject in enumerate(dict.fromkeys(subjects))}
    sums = np.zeros((len(rows), *counts.shape[1:]))
    np.add.at(sums, [rows[subject] for subject in subjects], counts)
    return sums


def pseudo_values(statistic: Callable[[np.ndarray], np.ndarray], sums: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A statistic of the pooled counts, and each subject's jackknife pseudo-value of it.

    The pooled statistic varies from sample to sample about as the mean of the pseudo-values does, so methods for a
    mean apply to it.
    """
    pooled = sums.sum(axis=0)
    value = statistic(pooled)
    without_each = np.array([statistic(pooled - own) for own in sums])
    return value, len(sums) * value - (len(sums) - 1) * without_each


def contrast(
    terms: Sequence[tuple[float, Sequence[Counts]]], subjects: Sequence[Hashable], scores: Callable[[Counts], Scores]
) -> dict[str, Interval | None]:
    """A weighted sum of pooled scores, such as one model's less another's, with 95% intervals over subjects.

    Args:
        terms: Each term's weight, and its counts for each image. All terms have the same images, in the same order.
        subjects: Each image's subject.
        scores: Gives the scores of pooled counts, by name.

    Returns:
        An interval for each score, or None where the score is undefined for some term.
    """
    first = terms[0][1][0]
    names, ends = list(scores(first)), np.cumsum([field.size for field in first])[:-1]
    flat = np.array([[np.concatenate(counts, axis=None) for counts in images] for _, images in terms])

    def score_term(pooled: np.ndarray) -> np.ndarray:
        fields = (part.reshape(field.shape) for part, field in zip(np.split(pooled, ends), first, strict=True))
        return np.array(list(scores(Counts(*fields)).values()), float)

    def statistic(pooled: np.ndarray) -> np.ndarray:
        return np.sum([weight * score_term(own) for (weight, _), own in zip(terms, pooled, strict=True)], axis=0)

    values, pseudo = pseudo_values(statistic, sum_by_subject(flat.swapaxes(0, 1), subjects))
    sizes = sum_by_subject(np.array([counts.confusion[1:].sum() for counts in terms[0][1]]), subjects)
    return {name: around(value, own, sizes) for name, value, own in zip(names, values.tolist(), pseudo.T, strict=True)}


def around(
    value: float, pseudo: Float[np.ndarray, " subjects"], sizes: Float[np.ndarray, " subjects"]
) -> Interval | None:
    """The interval for a value: Student's, or the symmetric bootstrap-t if that is wider.

    The bootstrap notices skew. Student's interval protects small samples that happen to look regular, and allows for
    subjects that outweigh the rest.

    Args:
        value: A pooled score, or a difference of two.
        pseudo: Its pseudo-values.
        sizes: How much each subject weighs in the pool, such as its number of labelled pixels.
    """
    from scipy import special

    count = len(pseudo)
    if np.isnan(value):
        return None
    if count < 2 or np.isnan(pseudo).any():
        return Interval(value, np.nan, np.nan)
    error = pseudo.std(ddof=1) / np.sqrt(count)
    # A subject with an empty label still counts through its false alarms, so every size gets a floor.
    shares = sizes + 0.1 * sizes.mean() + 1
    shares = shares / shares.sum()
    # A pool that a few large subjects dominate holds fewer in effect (Kish's effective sample size). Those few may
    # agree with the pool by chance, so the error is also estimated from how much all subjects differ.
    freedom = 1 / (shares**2).sum() - 1
    weighted_error = np.sqrt((((pseudo - pseudo.mean()) / count) ** 2 / shares).sum() / freedom)
    student = special.stdtrit(max(freedom, 1), (1 + _LEVEL) / 2) * max(error, weighted_error)
    # Where all subjects but one nearly agree, resamples without that one have almost no spread, and the bootstrap-t
    # grows without bound. Capping it costs next to no coverage.
    bootstrap = min(_bootstrap_t(pseudo), 3 * special.stdtrit(count - 1, (1 + _LEVEL) / 2)) * error
    margin = float(max(student, bootstrap))
    # Scores lie from 0 to 1, and so their differences from -1 to 1.
    return Interval(value, max(value - margin, -1.0), min(value + margin, 1.0))


def _bootstrap_t(values: Float[np.ndarray, " subjects"]) -> float:
    """Within how many of its own standard errors a resample's mean lies of the sample's, at `_LEVEL`."""
    draws = np.random.default_rng(0).choice(np.sort(values), (_RESAMPLES, len(values)))
    errors = draws.std(axis=1, ddof=1) / np.sqrt(len(values))
    varies = errors > 1e-6 * values.std() + 1e-12
    studentised = np.abs(draws.mean(axis=1) - values.mean())[varies] / errors[varies]
    return float(np.quantile(studentised, _LEVEL)) if varies.any() else 0.0
