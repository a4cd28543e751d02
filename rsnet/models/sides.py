"""A network without a decoder, in the manner of DeepCrack: every level predicts, and the predictions are fused."""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from rsnet import ops
from rsnet.models.blocks import DoubleConv
from rsnet.models.features import Features
from rsnet.models.heads import PRIOR_LOGIT, side_output


class SideNet(nn.Module):
    """The outputs are the fused prediction, then each level's own."""

    widths: tuple[int, ...]
    fold: int = 1
    deep_supervision: bool = False  # Has no effect: the sides are always supervised.

    @nn.compact
    def __call__(self, images: Float[Array, "b h w c"], train: bool = False) -> Float[Array, "b h w outputs"]:
        x, sides = Features(ops.fold(images, self.fold)), []
        for level, width in enumerate(self.widths):
            x = DoubleConv(width, name=f"down{level}")([x.pooled() if level else x], train)
            sides.append(side_output(x, level, self.fold))
        shares = self.param("shares", nn.initializers.constant(2 / len(sides)), (len(sides),))
        fused = sum(shares[level] * side for level, side in enumerate(sides))
        return jnp.concatenate([fused, *sides], axis=3) + PRIOR_LOGIT
