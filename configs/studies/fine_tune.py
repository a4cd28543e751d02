"""Does fine-tuning the shipped `cracks` model on 10 photos beat training on 50 from nothing?

    cracks study --config studies/fine_tune --data Masonry --workdir runs/fine-tune

The budget suits a CPU. docs/training.md has the results.
"""

from ml_collections import ConfigDict
from rsnet.configs import study
from rsnet.configs.cracks import fine_tune, grown


def get_config() -> ConfigDict:
    config = study.get_config()
    config.folds, config.baseline = 2, "50 from nothing"
    config.run = run = grown.get_config()
    run.grow.method, run.data.val_fraction = "none", 0.0
    run.train.update(steps=1200, validations=1)
    run.eval.update(flips=False, tune_threshold=False)
    recipe = {name: fine_tune.get_config()[name].to_dict() for name in ("augment", "train")}
    config.arms = {"50 from nothing": {"subset": {"images": 50}}, "10 fine-tuned": recipe | {"subset": {"images": 10}}}
    return config
