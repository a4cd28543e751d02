"""Segmentation networks, as ordinary Flax modules, and the `Architecture` that names one.

A network maps images (b, h, w, c) to logits (b, h, w, num_classes):

    from rsnet.models.unet import UNet

    network = UNet(num_classes=1)
    variables = network.init(jax.random.key(0), images)
    logits = network.apply(variables, images)
"""

from rsnet.models.architecture import NETWORKS, Architecture

__all__ = ["NETWORKS", "Architecture"]
