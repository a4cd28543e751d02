"""The resolution study, plus two controls that separate lost detail from a wider receptive field.

    rsnet sweep --config studies/controls --data DATA --workdir runs/resolution

`blur` loses R3's detail at the native receptive field. `fold` has R3's receptive field, crop area and cost, with
all the detail. In the workdir of `studies/resolution`, only the controls are run.
"""

from ml_collections import ConfigDict
from rsnet.configs.studies import resolution


def get_config() -> ConfigDict:
    config = resolution.get_config()
    for arms in (config.arms, *config.per_set.values()):
        scale = arms.R3.input.scale
        fold = round(1 / scale)
        arms.blur = {"input": {"mode": "blur", "scale": scale}}
        arms.fold = {"input": {"mode": "fold", "fold": fold}, "train": {"crop": fold * config.run.train.crop}}
    return config
