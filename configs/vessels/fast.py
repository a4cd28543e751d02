"""A small UNet on 2×2 folded pixels: full detail for a fraction of the arithmetic.

    rsnet train --config vessels/fast --data CHASE_DB1 --workdir runs/fast

Suits DRIVE, STARE and CHASE_DB1. docs/results.md has its time and scores.
"""

from ml_collections import ConfigDict
from rsnet.configs import base


def get_config() -> ConfigDict:
    config = base.get_config()
    config.input.mode = "fold"
    config.model.widths = (16, 32, 64, 64)
    config.augment.update(colour=0.4, thin_bias=0.3)
    config.train.update(steps=4500, learning_rate=8e-3)
    config.eval.tune_threshold = False  # In the recipe study, even the best threshold gained only 0.2 points.
    return config
