"""`vessels/best` on the folds of the resolution study, at a quarter of its budget.

    rsnet sweep --config studies/best --data DATA --workdir runs/resolution

In that study's workdir, the report compares it with R1. docs/results.md has the results.
"""

from ml_collections import ConfigDict
from rsnet.configs import study
from rsnet.configs.studies import resolution
from rsnet.configs.vessels import best


def get_config() -> ConfigDict:
    config = study.get_config()
    config.run = best.get_config()
    config.run.input.contrast = "spread"  # As in the resolution study.
    config.run.train.update(steps=3000, validations=2)
    config.sets, config.baseline = resolution.get_config().sets, "R1"
    config.arms = {"best": {}}
    return config
