"""Is the input that `rsnet check` suggests as good as native size, the best arm on small photos?

    rsnet sweep --config studies/auto --data DATA --workdir runs/auto

The budget suits a CPU. docs/resolution.md has the results.
"""

from ml_collections import ConfigDict
from rsnet.configs import study
from rsnet.configs.vessels import paper


def get_config() -> ConfigDict:
    config = study.get_config()
    config.run = paper.get_config()
    config.run.data.update(folds=2, val_fraction=0.0)
    config.run.train.update(steps=1500, batch=8, crop=96, validations=1)
    config.sets, config.folds, config.baseline = ("STARE", "CHASE_DB1"), 0, "R1"
    config.arms = {"R1": {}, "auto": {"input": {"mode": "auto"}}}
    return config
