"""Do deep supervision or more of the thin losses add to `vessels/best`'s skeleton recall? The budget suits a CPU.

    rsnet sweep --config studies/thin --data DATA --workdir runs/thin

It folds CHASE_DB1's training images only. docs/results.md has the results.
"""

from ml_collections import ConfigDict
from rsnet.configs.studies import recipe


def get_config() -> ConfigDict:
    config = recipe.get_config()
    config.sets, config.per_set = ("CHASE_DB1",), {}
    config.run.loss.skeleton_recall, config.run.augment.thin_bias, config.run.train.crop = 0.3, 0.3, 128
    config.arms = {
        "base": {},
        "deep supervision": {"model": {"deep_supervision": True}},
        "thin weight": {"loss": {"thin_weight": 4}},
        "all thin losses": {"loss": {"thin_weight": 4, "cl_dice": 0.3}},
        "supervised weight 4": {"model": {"deep_supervision": True}, "loss": {"thin_weight": 4}},
        "supervised weight 10": {"model": {"deep_supervision": True}, "loss": {"thin_weight": 10}},
    }
    return config
