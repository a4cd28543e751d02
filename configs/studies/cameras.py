"""Which recipe finds vessels on a camera that it has never seen? Each fold leaves out one whole set.

    python tools/fundus_sets.py DATA/CHASE_DB1 DATA/HRF DATA/FIVES --out fundus-sets.csv
    rsnet sweep --config studies/cameras --data fundus-sets.csv --workdir runs/cameras

The budget suits a CPU. docs/results.md has the results.
"""

from ml_collections import ConfigDict
from rsnet.configs import study
from rsnet.configs.vessels import general


def get_config() -> ConfigDict:
    config = study.get_config()
    config.folds, config.baseline = 3, "plain"
    config.run = run = general.get_config()
    cameras = run.augment.extra.to_dict()
    run.augment.extra = {}
    run.data.val_fraction = 0.0
    run.train.update(steps=2000, batch=8, crop=96, learning_rate=8e-3, warmup=0.1)
    config.arms = {"plain": {}, "cameras": {"augment": {"extra": cameras}}}
    return config
