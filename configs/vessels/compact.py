"""`vessels/best` for a CPU: crops a quarter as large, with deep supervision and more weight on thin vessels.

    rsnet train --config vessels/compact --data CHASE_DB1 --workdir runs/compact

docs/results.md has its time and scores.
"""

from ml_collections import ConfigDict
from rsnet.configs.vessels import best


def get_config() -> ConfigDict:
    config = best.get_config()
    config.model.deep_supervision = True
    config.loss.thin_weight = 4.0
    config.train.update(crop=64, validations=3)
    return config
