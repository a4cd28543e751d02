"""The shipped `vessels` model: `vessels/best` across scales, cameras and lesions.

    rsnet train --config vessels/general --data FOLDER_OF_SETS --workdir runs/general

rsnet/shipped/vessels.md is its card.
"""

from ml_collections import ConfigDict
from rsnet.configs.vessels import best


def get_config() -> ConfigDict:
    config = best.get_config()
    config.data.update(fundus="yes", folds=8, val_fraction=0.06)
    config.input.update(mode="fold", contrast="local", diameter=1024, max_diameter=1536)
    config.augment.update(zoom=1.9, gain=0.4, colour=0.4)
    # Extras run in the order of their keys.
    config.augment.extra = {
        "1_lesions": {"name": "lesions"},
        "2_camera": {"name": "camera", "args": {"blur": 1.3, "noise": 0.015}},
        "3_low_resolution": {"name": "low_resolution"},
    }
    config.loss.thin_weight = 2.0
    # The last weights are kept, since validation on images that a parent has learnt would favour earlier ones.
    config.train.update(steps=11_000, batch=6, crop=160, learning_rate=4e-3, warmup=0.03, validations=1)
    config.eval.update(flips=False, tune_threshold=False)
    return config
