"""A network without a decoder, in the manner of DeepCrack (Liu et al., Neurocomputing 338, 2019)."""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from rsnet import ops
from rsnet.models.layers import PRIOR_LOGIT, DoubleConv, MaxPool, side_logits


class SideNet(nn.Module):
    """An encoder in which every level predicts. The result is a learnt weighted sum of those predictions.

    Attributes:
        num_classes: The number of logits per pixel.
        widths: The number of channels at each level, from the finest to the coarsest.
        fold: The side of the pixel blocks that become channels before the first layer (space-to-depth).
        deep_supervision: Has no effect. Each level's logits are always sown, as `side_logits` in `intermediates`.
        axis_name: The mapped axis over which BatchNorm averages too, if any.
    """

    num_classes: int = 1
    widths: tuple[int, ...] = (16, 32, 64, 128, 256)
    fold: int = 1
    deep_supervision: bool = True
    axis_name: str | None = None

    @property
    def stride(self) -> int:
        """The height and width of an input must be multiples of this."""
        return self.fold * 2 ** (len(self.widths) - 1)

    @nn.compact
    def __call__(self, images: Float[Array, "b h w c"], train: bool = False) -> Float[Array, "b h w num_classes"]:
        x, sides = ops.fold(images, self.fold), []
        for level, width in enumerate(self.widths):
            x = MaxPool()(x) if level else x
            x = DoubleConv(width, self.axis_name, name=f"down{level}")(x, train=train)
            sides.append(side_logits(x, level, self.num_classes, self.fold))
            self.sow("intermediates", "side_logits", sides[-1] + PRIOR_LOGIT)
        shares = self.param("shares", nn.initializers.constant(2 / len(sides)), (len(sides),))
        return jnp.asarray(sum(shares[level] * side for level, side in enumerate(sides))) + PRIOR_LOGIT
