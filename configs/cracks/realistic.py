"""The shipped crack generator: a larger renderer, which is also judged by a pretrained encoder's features.

    hf download timm/resnet18.tv_in1k model.safetensors --local-dir resnet18-tv
    cracks train --config cracks/realistic --data DeepCrack --workdir runs/generator \\
        --config.train.init_encoder=resnet18-tv/model.safetensors

cracks/shipped/deepcrack.md is the card of the result.
"""

from ml_collections import ConfigDict
from rsnet.configs.cracks import generator


def get_config() -> ConfigDict:
    config = generator.get_config()
    config.model.update(renderer_widths=(48, 64, 80, 96), renderer_blocks=1)
    return config
