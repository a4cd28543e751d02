"""`cracks/segment` with cracks grown in its batches, and every field that `cracks segment` and `cracks study` add.

    cracks segment --config cracks/grown --data DeepCrack --workdir runs/grown

docs/augmentation.md says when that helps.
"""

from ml_collections import ConfigDict
from rsnet.configs.cracks import generator, segment


def get_config() -> ConfigDict:
    config = segment.get_config().unlock()

    config.grow = grow = ConfigDict()
    grow.method = "full"  # full; walk, which thickens by dilation; dilate, which also does not lengthen; or none.
    grow.share = 0.25  # Of each batch, rounded to whole crops and at least one.
    grow.model = ""  # shipped, a run directory or a saved file. Empty trains one on this run's training images.
    grow.targets = "subset"  # Whose severities cracks grow to: the subset's, or all training images'.

    config.subset = subset = ConfigDict()  # Of the training images.
    subset.stage = 0  # Only this stage; 0 is all.
    subset.images = 0  # Only so many, drawn by data.split_seed; 0 is all.
    subset.validate_on_rest = False  # The training images that it leaves out join the validation images.

    config.generator = {name: part for name, part in generator.get_config().to_dict().items() if name != "data"}
    return config.lock()
