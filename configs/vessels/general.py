"""The shipped `vessels` model: `vessels/best` at one FOV diameter, with stronger augmentation for other cameras.

    rsnet train --config vessels/general --data FOLDER_OF_SETS --workdir runs/general

rsnet/shipped/vessels.md is its card.
"""

from ml_collections import ConfigDict
from rsnet.configs.vessels import best


def get_config() -> ConfigDict:
    config = best.get_config()
    config.data.update(fundus="yes", folds=10, val_fraction=0.1)
    config.input.update(mode="fold", diameter=1024)
    config.augment.update(zoom=1.7, gain=0.5, colour=0.7, noise=0.25)
    config.train.update(steps=16_000, crop=256)
    return config
