"""The ablation behind `cracks/segment`. It folds DeepCrack's training images only, on a budget that suits a CPU.

    rsnet sweep --config studies/cracks --data DATA --workdir runs/crack-recipe

docs/results.md has the results.
"""

from ml_collections import ConfigDict
from rsnet.configs import study
from rsnet.configs.cracks import segment


def get_config() -> ConfigDict:
    config = study.get_config()
    config.sets, config.folds, config.baseline = ("DeepCrack",), 2, "base"
    config.run = run = segment.get_config()
    run.input.contrast = "brightness"
    run.data.update(fold_train_only=True, val_fraction=0.0)
    run.train.update(steps=2000, batch=8, crop=128, learning_rate=8e-3, validations=1)
    run.eval.update(flips=False, tune_threshold=False)
    config.arms = {
        "base": {},
        "deep shadows": {"augment": {"shadows": 0.8}},
        "light shadows": {"augment": {"shadows": 0.5}},
        "light shadows + zoom 3": {"augment": {"shadows": 0.5, "zoom": 3}},
        "light shadows + larger crops": {"augment": {"shadows": 0.5}, "train": {"crop": 192, "batch": 4}},
    }
    return config
