"""Fine-tunes the shipped `cracks` model on a few labelled photos of your own site.

    rsnet train --config cracks/fine_tune --data YOUR_PHOTOS --workdir runs/site

The result inherits the shipped model's non-commercial terms. docs/training.md has its time and scores.
"""

from ml_collections import ConfigDict
from rsnet.configs.cracks import segment


def get_config() -> ConfigDict:
    config = segment.get_config()
    config.data.val_fraction = 0.0  # One or two photos would choose a checkpoint by luck.
    config.augment.update(zoom=1.5, gain=0.25, colour=0.1, noise=0.0)
    config.train.update(init_from="cracks", steps=300, batch=6, crop=192, learning_rate=3e-4, validations=1)
    config.eval.update(flips=False, tune_threshold=False)
    return config
