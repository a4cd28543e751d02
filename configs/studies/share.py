"""Chooses the share of grown crops for `studies/augmentation`, on validation images.

    cracks study --config studies/share --data DeepCrack --workdir runs/share

docs/augmentation.md has the results.
"""

from ml_collections import ConfigDict
from rsnet.configs.studies import augmentation


def get_config() -> ConfigDict:
    config = augmentation.get_config()
    config.scored, config.seeds, config.baseline = "val", (0,), "25"
    config.run.subset.validate_on_rest = True
    config.arms = {
        f"{percent}@{regime}": changes | {"grow": changes["grow"] | {"method": "full", "share": percent / 100}}
        for regime, changes in augmentation.REGIMES.items()
        for percent in (25, 50)
    }
    return config
