"""The shipped `cracks` model: a pretrained encoder, with drawn cracks, walls and distractors, for unseen surfaces.

    apt-get download redeclipse-data supertuxkart-data && for deb in *.deb; do dpkg-deb -x $deb textures; done
    python tools/crack_sets.py general DATA crack-set --textures textures
    hf download timm/resnet18.a1_in1k model.safetensors --local-dir resnet18
    rsnet train --config cracks/general --data crack-set --workdir runs/cracks \\
        --config.train.init_encoder=resnet18/model.safetensors --config.data.ignore=128

rsnet/shipped/cracks.md is its card.
"""

from ml_collections import ConfigDict
from rsnet.configs.cracks import segment


def get_config() -> ConfigDict:
    config = segment.get_config()
    config.input.update(mode="native", contrast="fixed")
    config.model.update(name="resnet", widths=(16, 48, 64), deep_supervision=False)
    config.model.args = {"context": (64, 64)}
    config.augment.update(zoom=2.0, gain=0.25, colour=0.07, noise=0.0, shadows=0.35, label_bias=0.6)
    # Extras run in the order of their keys.
    config.augment.extra = {
        "1_masonry": {"name": "cracks.augment.masonry:masonry", "args": {"share": 0.18, "cracked": 0.5}},
        "2_cracks": {"name": "cracks.augment.new_cracks:new_cracks", "args": {"share": 0.33}},
        "3_distractors": {"name": "cracks.augment.distractors:distractors", "args": {"share": 0.13}},
        "4_camera": {"name": "camera", "args": {"blur": 1.3, "darkest": 0.6, "cast": 0.07}},
    }
    config.loss.skeleton_recall = 0.1
    config.train.update(steps=9000, batch=4, crop=256, learning_rate=7e-4, warmup=0.03, validations=1)
    config.data.resident_mb = 3000
    config.eval.update(flips=False, pyramid=True)
    return config
