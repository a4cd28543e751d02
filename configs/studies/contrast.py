"""Compares local contrast with the photo's own spread, on folds of the training images.

rsnet sweep --config studies/contrast --data CHASE_DB1 --workdir runs/contrast
"""

from ml_collections import ConfigDict
from rsnet.configs import study
from rsnet.configs.vessels import fast


def get_config() -> ConfigDict:
    config = study.get_config()
    config.run = fast.get_config()
    config.run.data.fold_train_only = True
    config.run.train.update(steps=1500, validations=1)
    config.arms = {contrast: {"input": {"contrast": contrast}} for contrast in ("spread", "local")}
    config.baseline, config.folds = "spread", 2
    return config
