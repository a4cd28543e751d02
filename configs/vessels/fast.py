"""A small UNet on 2×2 folded pixels: full detail for a fraction of the arithmetic.

    rsnet train --config vessels/fast --data CHASE_DB1 --workdir runs/fast

Suits DRIVE, STARE and CHASE_DB1. docs/results.md has its time and scores.
"""

from ml_collections import ConfigDict

from rsnet.configs import base


def get_config() -> ConfigDict:
    config = base.get_config()
    config.input.mode = "fold"
    config.model.widths = (32, 32, 64, 64)
    config.train.batch = 8
    config.train.steps = 2500
    config.train.learning_rate = 8e-3
    return config
