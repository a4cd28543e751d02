"""Arteries and veins as two classes, on HRF with HRF-AV's labels. A crossing, drawn in green, belongs to both.

    rsnet train --config vessels/artery_vein --images HRF/images --labels HRF-AV --workdir runs/artery-vein

docs/results.md has its scores.
"""

from ml_collections import ConfigDict
from rsnet.configs import base


def get_config() -> ConfigDict:
    config = base.get_config()
    config.data.classes = {"artery": "#ff0000,#00ff00", "vein": "#0000ff,#00ff00"}
    # A small vessel is told by the trunk that it comes from, so context counts for more than detail here.
    config.input.update(mode="fold", scale=1 / 3)
    config.model.update(widths=(32, 32, 64, 64, 96), deep_supervision=True)
    config.augment.update(rotate=True, zoom=1.2, gain=0.2, colour=0.1, label_bias=0.5)
    config.train.update(steps=5000, batch=4, crop=192, learning_rate=8e-3, validations=2, log_every=100)
    config.eval.flips = True
    return config
