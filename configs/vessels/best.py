"""One recipe for every fundus set. It picks its scale and fold from the training labels' mean width.

    rsnet train --config vessels/best --data HRF --workdir runs/best

docs/results.md has its time and scores, and the ablation behind it.
"""

from ml_collections import ConfigDict
from rsnet.configs import base


def get_config() -> ConfigDict:
    config = base.get_config()
    config.input.mode = "auto"
    config.model.widths = (32, 32, 64, 64)
    config.augment.update(rotate=True, zoom=1.4, colour=0.4, thin_bias=0.3)
    config.loss.skeleton_recall = 0.3
    config.train.update(steps=12_000, batch=8, crop=128, learning_rate=8e-3, validations=6, log_every=100)
    config.eval.flips = True
    return config
