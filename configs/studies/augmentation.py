"""Do grown cracks make segmenters better than conventional augmentation does?

    cracks study --config studies/augmentation --data DeepCrack --workdir runs/augmentation

The budget suits a CPU. docs/augmentation.md has the results.
"""

from ml_collections import ConfigDict
from rsnet.configs import study
from rsnet.configs.cracks import grown

REGIMES: dict[str, dict] = {
    # The shipped generator saw DeepCrack's 300 training images. The other regimes train their own.
    "all": {"grow": {"model": "shipped"}},
    "30": {"grow": {}, "subset": {"images": 30}},
    "stage 1": {"grow": {"targets": "all"}, "subset": {"stage": 1}},
}
SHARES = {"all": 0.25, "30": 0.25, "stage 1": 0.25}  # The best in `studies/share`.
METHODS = {"sides": ("dilate", "walk", "full"), "unet": ("full",), "attention": ("full",)}


def get_config() -> ConfigDict:
    config = study.get_config()
    config.folds, config.seeds, config.baseline = 0, (0, 1, 2), "conventional"
    config.run = run = grown.get_config()
    run.input.update(mode="fold", fold=2, contrast="brightness")
    run.model.update(name="sides", widths=(16, 32, 48, 64), deep_supervision=True)
    run.augment.update(rotate=True, zoom=2.0, gain=0.3, colour=0.4, noise=0.2, shadows=0.0, label_bias=0.5)
    run.train.update(steps=1500, batch=8, crop=96, learning_rate=8e-3, weight_decay=0.01)
    run.grow.update(method="none", share=0.25, model="", targets="subset")
    run.generator.train.update(steps=2500, batch=8, crop=64, learning_rate=8e-4, validations=1)
    # The last weights and a threshold of 0.5, so that images outside a regime have no say in its model.
    run.train.validations = 1
    run.eval.update(tune_threshold=False, flips=False)

    arms = {}
    for network, methods in METHODS.items():
        for regime, changes in REGIMES.items():
            shared = changes | {"model": {"name": network}, "data": {"val_fraction": 0.0} if regime == "all" else {}}
            arms[f"conventional@{regime}@{network}"] = shared
            for method in methods:
                growth = changes["grow"] | {"method": method, "share": SHARES[regime]}
                arms[f"{method}@{regime}@{network}"] = shared | {"grow": growth}
    config.arms = arms
    return config
