"""CrackForward's generator and renderer, with every field of their config.

    cracks train --config cracks/generator --data DeepCrack --workdir runs/generator

It is small enough for a CPU. cracks/realistic paints better cracks.
"""

from ml_collections import ConfigDict
from rsnet.configs import base


def get_config() -> ConfigDict:
    shared, config = base.get_config(), ConfigDict()
    config.seed = 0
    fields = ("foreground", "line_width", "skip_unlabelled", "resident_mb", "cache_gb", "reuse")
    config.data = {name: shared.data[name] for name in fields}
    unused = ("epochs", "init_input", "teacher", "teacher_share", "sync_batch_norm")
    config.train = {name: value for name, value in shared.train.items() if name not in unused}
    config.train.update(steps=14_000, batch=16, crop=128, learning_rate=5e-4, warmup=0.02, weight_decay=0.0)
    config.train.update(validations=4, log_every=100)  # Each validation draws a sample sheet.

    config.model = model = ConfigDict()
    model.coarse_widths = (16, 32, 48, 64)  # Four levels, so three decoder stages.
    model.fine_widths = (16, 32)
    model.renderer_widths = (32, 48, 64)
    model.renderer_blocks = 0  # Further residual layers at each level of the renderer.
    model.critic_widths = (16, 32, 64)

    config.loss = loss = ConfigDict()  # Beside the LSGAN losses, whose weight is 1.
    # With a quarter of these two weights, the discriminator pulls wide cracks 15% past their target.
    loss.saturation = 1.0
    loss.thickness = 0.2  # Its mean, its spread along the crack, and the roughness of the outline.
    loss.coverage = 0.2  # Of the lengthened skeleton.
    loss.containment = 0.2  # Of the source.
    loss.paired = 1.0  # Dice of stage 1 against a real mask, grown from its thinned self.
    loss.photo = 0.3  # The error of the pixels, and of the strength of their detail.
    loss.features = 1.0  # The mean strength of the discriminators' features, generated against real.
    loss.pretrained = 2.0  # The same for the features of `train.init_encoder`, which also feed a third discriminator.
    return config.lock()
