"""The ablation behind `vessels/best`. It folds the training images only, so no test image has a say.

    rsnet sweep --config studies/recipe --data DATA --workdir runs/recipe

docs/results.md has the results.
"""

from ml_collections import ConfigDict
from rsnet.configs import study


def get_config() -> ConfigDict:
    config = study.get_config()
    config.sets, config.folds, config.baseline = ("CHASE_DB1", "HRF"), 2, "base"
    run = config.run
    run.input.update(mode="fold", contrast="spread")
    run.eval.tune_threshold = False
    run.data.update(fold_train_only=True, val_fraction=0.0)
    run.model.widths = (32, 32, 64, 64)
    run.augment.update(rotate=True, zoom=1.4, colour=0.4, noise=0.0)
    run.train.update(steps=1000, batch=8, crop=256, learning_rate=8e-3, validations=1, log_every=250)
    arms: dict[str, dict] = {
        "base": {},
        "no colour": {"augment": {"colour": 0}},
        "no colour or warp": {"augment": {"colour": 0, "rotate": False, "zoom": 1}},
        "thin crops": {"augment": {"thin_bias": 0.5}},
        "thin weight": {"loss": {"thin_weight": 4}},
        "skeleton recall": {"loss": {"skeleton_recall": 0.3}},
        "clDice": {"loss": {"cl_dice": 0.3}},
        "larger": {"model": {"widths": (32, 64, 64, 128, 128)}},
        "flips": {"eval": {"flips": True}},
        "4x steps": {"train": {"steps": 4000}},
    }
    config.arms = arms | {
        "finer": {"input": {"scale": 2}},
        "coarser": {"input": {"scale": 0.7}},
    }
    config.per_set.HRF = {name: changes | {"input": {"scale": 0.5}} for name, changes in arms.items()} | {
        "finer": {},
        "coarser": {"input": {"fold": 4}, "train": {"crop": 512}},
    }
    return config
