"""`vessels/compact` on the STARE folds of the resolution study, at half its budget.

    rsnet sweep --config studies/stare --data DATA --workdir runs/resolution

In that study's workdir, the report compares it with R1. docs/results.md has the results.
"""

from ml_collections import ConfigDict
from rsnet.configs.studies import best
from rsnet.configs.vessels import compact


def get_config() -> ConfigDict:
    config = best.get_config()
    config.run = compact.get_config()
    config.run.input.contrast = "spread"  # As in the resolution study.
    config.run.train.update(steps=6000, validations=2)
    config.sets, config.arms = ("STARE",), {"compact": {}}
    return config
