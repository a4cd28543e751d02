"""Does synthesis help on sets that the model has never seen? Train on DeepCrack, choose on CFD, score elsewhere.

    python tools/crack_sets.py cross-set DATA cross-set
    hf download timm/resnet18.a1_in1k model.safetensors --local-dir resnet18
    cracks study --config studies/cross_set --data cross-set --workdir runs/cross-set

The budget suits a CPU. docs/augmentation.md has the results.
"""

from ml_collections import ConfigDict
from rsnet.configs import study
from rsnet.configs.cracks import general, grown

_EXTRAS = general.get_config().augment.extra.to_dict()


def get_config() -> ConfigDict:
    config = study.get_config()
    config.folds, config.seeds, config.baseline = 0, (0, 1, 2), "conventional"
    config.run = run = grown.get_config()
    run.model.widths = (16, 32, 48, 64)
    run.augment.update(zoom=2.0, gain=0.25, colour=0.15, noise=0.1)
    run.train.update(steps=1500, batch=8, crop=96, learning_rate=8e-3, validations=1)
    run.grow.method = "none"
    run.eval.flips = False
    drawn, unlike = ({key: _EXTRAS[key] for key in keys} for keys in (["2_cracks"], ["1_masonry", "3_distractors"]))
    # Walls without cracks of their own, so that this arm draws no crack at all.
    unlike["1_masonry"] = unlike["1_masonry"] | {"args": {"cracked": 0.0}}
    changes: dict[str, dict] = {
        "conventional": {},
        "dilation": {"grow": {"method": "dilate"}},
        "CrackForward": {"grow": {"method": "full"}},
        "new cracks": {"augment": {"extra": drawn}},
        "distractors": {"augment": {"extra": unlike}},
        "all": {"grow": {"method": "full"}, "augment": {"extra": _EXTRAS}},
    }
    pretrained = {
        "input": {"mode": "native", "contrast": "fixed"},
        "model": {"name": "resnet", "widths": (16, 48, 64), "deep_supervision": False},
        "train": {"init_encoder": "resnet18/model.safetensors", "learning_rate": 7e-4},
    }
    config.arms = {f"{arm}@resnet": change | pretrained for arm, change in changes.items()} | {
        f"{arm}@{network}": changes[arm] | {"model": {"name": network}}
        for network in ("unet", "attention")
        for arm in ("conventional", "all")
    }
    return config
