"""The ablation behind `cracks/segment`, on a fifth of DeepCrack's training images.

    rsnet sweep --config studies/crack_recipe --data DeepCrack --workdir runs/crack_recipe

docs/recipes.md has the results.
"""

from ml_collections import ConfigDict
from rsnet.configs import study
from rsnet.configs.cracks import segment


def get_config() -> ConfigDict:
    config = study.get_config()
    config.folds, config.baseline = 0, "base"
    config.run = run = segment.get_config()
    run.data.update(folds=5, fold_train_only=True, val_fraction=0.0)
    run.model.widths = (32, 32, 64, 64, 128)
    run.augment.update(rotate=True, zoom=1.6, colour=0.4, noise=0.2)
    run.train.update(steps=2000, batch=8, crop=256, validations=1, log_every=250)
    config.arms = {
        "base": {},
        "flips only": {"augment": {"rotate": False, "zoom": 1, "colour": 0, "noise": 0}},
        "fold 4": {"input": {"fold": 4}},
        "4x steps": {"train": {"steps": 8000}},
    }
    return config
