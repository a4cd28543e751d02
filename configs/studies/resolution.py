"""The grid of arXiv 2604.02977: five resize conditions by five folds, on each fundus set in the data.

    rsnet sweep --config studies/resolution --data DATA --workdir runs/resolution

The paper names only HRF's first four conditions; the others are our choices. Every run has the same number of
steps and the same crops in processed pixels. docs/resolution.md has the results.
"""

from ml_collections import ConfigDict
from rsnet.configs import study
from rsnet.configs.vessels import paper


def _resize(condition: float | tuple[int, int]) -> dict:
    return {"input": {"mode": "resize", "size" if isinstance(condition, tuple) else "scale": condition}}


def _arms(*conditions: float | tuple[int, int]) -> dict:
    return {"R1": {}} | {f"R{number}": _resize(condition) for number, condition in enumerate(conditions, 2)}


def get_config() -> ConfigDict:
    config = study.get_config()
    config.run = paper.get_config()
    config.run.train.steps = 10_000
    config.run.train.update(batch=32, validations=4, log_every=250)
    config.sets = ("DRIVE", "STARE", "CHASE_DB1", "HRF", "FIVES")
    config.baseline = "R1"
    config.arms = _arms(3 / 4, 1 / 2, 1 / 3, 1 / 4)
    config.per_set = {
        "HRF": _arms(1 / 2, 1 / 4, (512, 512), (256, 256)),
        "FIVES": _arms(1 / 2, 1 / 4, 1 / 8, 1 / 16),
    }
    return config
