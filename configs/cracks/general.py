"""The shipped `cracks` model: `cracks/segment` with drawn cracks, walls and distractors, for unseen surfaces.

    python tools/crack_training_set.py DATA crack-set
    rsnet train --config cracks/general --data crack-set --workdir runs/cracks

rsnet/shipped/cracks.md is its card.
"""

from ml_collections import ConfigDict
from rsnet.configs.cracks import segment


def get_config() -> ConfigDict:
    config = segment.get_config()
    config.augment.update(zoom=2.5, gain=0.25, colour=0.15, noise=0.0, shadows=0.4, label_bias=0.6)
    # Extras run in the order of their keys.
    config.augment.extra = {
        "1_masonry": {"name": "cracks.augment.masonry:masonry"},
        "2_cracks": {"name": "cracks.augment.new_cracks:new_cracks"},
        "3_distractors": {"name": "cracks.augment.distractors:distractors"},
        "4_camera": {"name": "camera"},
    }
    config.loss.skeleton_recall = 0.15
    config.train.update(steps=15_000, batch=6, crop=160, validations=3)
    config.eval.flips = False
    return config
