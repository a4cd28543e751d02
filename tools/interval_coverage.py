"""Measures how often the 95% intervals of `rsnet compare` and `rsnet report` hold the true difference.

    python tools/interval_coverage.py [--trials 2000]

Each trial draws subjects from a simulated population whose pooled difference in Dice is known.
"""

import argparse

import numpy as np

from rsnet.evaluation import intervals
from rsnet.runtime import tables

SUBJECTS = (4, 6, 10, 20, 50)
# Each population's spread of the logarithm of a subject's size, and how much better the second model is on a subject.
POPULATIONS = {
    "normal": (0.0, lambda random, count: random.normal(0.02, 0.03, count)),
    "unequal": (1.0, lambda random, count: random.normal(0.02, 0.03, count)),
    "skewed": (0.0, lambda random, count: random.exponential(0.04, count)),
    "skewed, unequal": (1.0, lambda random, count: random.exponential(0.04, count)),
    "log-normal": (0.0, lambda random, count: 0.02 * random.lognormal(0, 1, count)),
    "log-normal, unequal": (1.0, lambda random, count: 0.02 * random.lognormal(0, 1, count)),
}


def draw(population: str, count: int, random: np.random.Generator) -> np.ndarray:
    """The numerator and denominator of each model's Dice, shaped (subjects, 2 models, 2)."""
    size_spread, gain = POPULATIONS[population]
    second = random.beta(32, 8, count)
    dice = np.stack([second - gain(random, count), second], axis=1).clip(0, 1)
    sizes = random.lognormal(9, size_spread, (count, 1)) * random.lognormal(0, 0.05, (count, 2))
    return np.stack([dice * sizes, sizes], axis=2)


def difference(pooled: np.ndarray) -> np.ndarray:
    return pooled[1, 0] / pooled[1, 1] - pooled[0, 0] / pooled[0, 1]


def coverage(population: str, subjects: int, trials: int) -> float:
    """The share of trials whose interval holds the population's difference."""
    random = np.random.default_rng(0)
    truth = difference(draw(population, 200_000, random).sum(axis=0))
    samples = (draw(population, subjects, random) for _ in range(trials))
    found = (intervals.around(*intervals.pseudo_values(difference, sample), sample[:, 0, 1]) for sample in samples)
    return float(np.mean([interval.low <= truth <= interval.high for interval in found]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=2000)
    trials = parser.parse_args().trials
    rows = [
        {"population": name} | {f"{count} subjects": f"{coverage(name, count, trials):.1%}" for count in SUBJECTS}
        for name in POPULATIONS
    ]
    print(tables.render(rows, "markdown"))
