"""Under which protocol does thin sensitivity on HRF rise when images shrink, as arXiv 2604.02977 finds?

    rsnet sweep --config studies/protocols --data HRF --workdir runs/protocols

Each arm shrinks to a quarter and changes one thing. The budget suits a CPU. docs/resolution.md has the results.
"""

from ml_collections import ConfigDict
from rsnet.configs import study
from rsnet.configs.vessels import paper


def get_config() -> ConfigDict:
    config = study.get_config()
    config.folds, config.baseline = 0, "native"
    config.run = run = paper.get_config()
    run.data.val_fraction = 0.0
    run.train.update(steps=800, batch=8, crop=96, validations=1)
    quarter, short = {"mode": "resize", "scale": 0.25}, {"epochs": 50}
    config.arms = {
        "native": {},
        "quarter": {"input": quarter},
        "nearest labels": {"input": quarter | {"labels": "nearest"}},
        "any-pixel labels": {"input": quarter | {"labels": "any"}},
        "mask grown back": {"input": quarter | {"grow_back": "mask"}},
        # As many pixels as the other arms see.
        "whole images": {"input": quarter, "train": {"crop": 0, "batch": 1, "steps": 115}},
        "native@50 epochs": {"train": short},
        "quarter@50 epochs": {"input": quarter, "train": short},
    }
    return config
