"""`cracks/segment` with cracks grown in its batches, and every field that `cracks segment` and `cracks study` add.

    cracks segment --config cracks/grown --data DeepCrack --workdir runs/grown

docs/augmentation.md says when that helps.
"""

from ml_collections import ConfigDict
from rsnet.configs.cracks import generator, segment


def get_config() -> ConfigDict:
    config = segment.get_config().unlock()

    config.grow = grow = ConfigDict()
    # walk lengthens and then dilates; full thickens with the generator; dilate does not lengthen; none is off.
    grow.method = "walk"
    grow.share = 0.25  # Of each batch, rounded to whole crops and at least one.
    # shipped, which is for non-commercial use; a run directory or a saved file; or empty, to train one by `generator`
    # on this run's training images.
    grow.model = "shipped"
    grow.targets = "model"  # Whose later stages cracks grow to: the model's, the subset's, or all training images'.

    config.subset = subset = ConfigDict()  # Of the training images.
    subset.stage = 0  # Only this stage; 0 is all.
    subset.images = 0  # Only so many, drawn by data.split_seed; 0 is all.
    subset.validate_on_rest = False  # The training images that it leaves out join the validation images.

    config.generator = {name: part for name, part in generator.get_config().to_dict().items() if name != "data"}
    return config
