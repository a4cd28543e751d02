"""The UNet of arXiv 2604.02977: 1,942,577 parameters, BCE + Dice loss, AdamW, threshold 0.5.

    rsnet train --config vessels/paper --data CHASE_DB1 --workdir runs/paper

The paper gives the network's size and depth. The widths, standardisation, crops and schedule are our choices.
"""

from ml_collections import ConfigDict
from rsnet.configs import base


def get_config() -> ConfigDict:
    config = base.get_config()
    config.input.contrast = "spread"
    config.train.batch = 16
    config.eval.tune_threshold = False
    return config
