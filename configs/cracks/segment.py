"""A crack segmenter: a folded UNet with strong conventional augmentation.

    rsnet train --config cracks/segment --data DeepCrack --workdir runs/cracks

docs/results.md has its time and scores.
"""

from ml_collections import ConfigDict
from rsnet.configs import base


def get_config() -> ConfigDict:
    config = base.get_config()
    config.data.fundus = "no"
    config.input.update(mode="fold", contrast="local")
    config.model.update(widths=(32, 32, 64, 64, 128), deep_supervision=True)
    config.augment.update(rotate=True, zoom=2.0, colour=0.4, noise=0.2, label_bias=0.5)
    config.train.update(steps=16_000, batch=8, crop=128, learning_rate=6e-3, validations=4, log_every=100)
    config.eval.flips = True
    return config
