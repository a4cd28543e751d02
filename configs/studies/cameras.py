"""Which recipe finds vessels on a camera that it has never seen? Each fold leaves out one whole set.

    python tools/fundus_sets.py DATA/CHASE_DB1 DATA/HRF DATA/FIVES --out fundus-sets.csv
    hf download timm/resnet18.a1_in1k model.safetensors --local-dir resnet18
    rsnet sweep --config studies/cameras --data fundus-sets.csv --workdir runs/cameras

The budget suits a CPU. docs/results.md has the results.
"""

from ml_collections import ConfigDict
from rsnet.configs import study
from rsnet.configs.vessels import general

# The last arm learns from the runs of the one before it, so it needs the --workdir and the list's name given above.
_TEACHERS = "runs/cameras/fundus-sets/cameras + teacher/fold{fold}-seed0"


def get_config() -> ConfigDict:
    config = study.get_config()
    config.folds, config.baseline = 3, "plain"
    config.run = run = general.get_config()
    cameras = run.augment.extra.to_dict()
    run.augment.extra = {}
    run.data.val_fraction = 0.0
    run.train.update(steps=2000, batch=8, crop=96, learning_rate=8e-3, warmup=0.1)
    trees = {"0_trees": {"name": "cracks.augment.new_vessels:new_vessels"}}
    config.arms = {
        "plain": {},
        "cameras": {"augment": {"extra": cameras}},
        "cameras + trees": {"augment": {"extra": cameras | trees}},
        # The larger network, with a pretrained encoder.
        "cameras + teacher": {
            "augment": {"extra": cameras},
            "input": {"mode": "resize"},
            "model": {"name": "resnet", "widths": (32, 48, 64)},
            "train": {"init_encoder": "resnet18/model.safetensors", "learning_rate": 3e-3},
        },
        "distilled": {"augment": {"extra": cameras}, "train": {"teacher": _TEACHERS}},
    }
    return config
