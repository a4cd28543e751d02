"""Measures over folds whether the threshold rule helps.

    python tools/threshold_rule.py MODEL=DATA... [--curves DIR]

Each model predicts the test images of its data once, without flips, and the images' curves are kept in DIR. Then, many
times over, a few subjects choose a threshold and all the others score it. The table gives the mean change in pooled
Dice against 0.5, in points, and in brackets the worst twentieth of the folds.
"""

import argparse
import pathlib
import re

import numpy as np

from rsnet.data import provenance
from rsnet.evaluation import evaluate, intervals, threshold
from rsnet.evaluation.counting import count_model
from rsnet.inference.predict import configure
from rsnet.runtime import tables

FOLDS = 200
VALIDATION_SUBJECTS = (2, 3, 5, 10)
RULES = {
    "best on validation": lambda curves: threshold.best_threshold(curves.sum(axis=(0, 1))),
    "supported": threshold.supported_threshold,
}


def curves_of(case: str, folder: pathlib.Path) -> np.ndarray:
    """Each subject's curves, from the folder if they are there."""
    source, data = case.split("=", 1)
    path = folder / (re.sub(r"\W", "_", case) + ".npy")
    if not path.exists():
        model = configure(source, flips=False)
        dataset = evaluate.open_for([model], data)
        counted = count_model(model, dataset, evaluate.select(model, dataset, "test"), with_centrelines=False)
        folder.mkdir(parents=True, exist_ok=True)
        np.save(path, intervals.sum_by_subject(counted.curves(), provenance.subjects_of(dataset, counted.images)))
    return np.load(path)


def gains(curves: np.ndarray, size: int, rule: str) -> np.ndarray:
    """Each fold's change in Dice, in points. Every rule gets the same folds."""
    random, changes = np.random.default_rng(0), []
    for _ in range(FOLDS):
        validation, test = np.split(random.permutation(curves), [size])
        dice = dict(zip(threshold.THRESHOLDS, threshold.dice_curve(test.sum(axis=(0, 1))), strict=True))
        changes.append(100 * (dice[RULES[rule](validation)] - dice[0.5]))
    return np.array(changes)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", metavar="MODEL=DATA")
    parser.add_argument("--curves", type=pathlib.Path, default="threshold-curves")
    args, rows = parser.parse_args(), []
    for case in args.cases:
        curves = curves_of(case, args.curves)
        for rule in RULES:
            found = {size: gains(curves, size, rule) for size in VALIDATION_SUBJECTS if size < len(curves) - 2}
            cells = {
                f"{size} subjects": f"{own.mean():+.2f} ({np.quantile(own, 0.05):+.1f})" for size, own in found.items()
            }
            best = threshold.best_threshold(curves.sum(axis=(0, 1)))
            rows.append({"case": case, "set's best": f"{best:.2f}", "rule": rule} | cells)
    print(tables.render(rows, "markdown"))
