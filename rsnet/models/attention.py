"""A residual UNet with attention gates on its skips."""

import flax.linen as nn
from jaxtyping import Array, Float

from rsnet.models.blocks import KERNEL, ConvNormRelu
from rsnet.models.features import Features
from rsnet.models.unet import UNet


class Residual(nn.Module):
    """A convolution that sets the width, and a second whose output is added to the first's."""

    width: int

    @nn.compact
    def __call__(self, sources: list[Features], train: bool) -> Features:
        first = ConvNormRelu(self.width, name="first")(sources, train)
        second = ConvNormRelu(self.width, relu=False, name="second")([first], train)
        return Features(first.compute() + second.compute(), relu=True)


class Gate(nn.Module):
    """Adds a skip to the decoder's features, at a strength that both set for each pixel."""

    @nn.compact
    def __call__(self, skip: Float[Array, "b h w c"], guide: Float[Array, "b h w c"]) -> Features:
        hidden = nn.relu(nn.Dense(16, kernel_init=KERNEL, dtype=skip.dtype, name="hidden")(skip + guide))
        strength = nn.sigmoid(nn.Dense(1, kernel_init=KERNEL, dtype=skip.dtype, name="strength")(hidden))
        return Features(guide + 2 * strength * skip)


class AttentionUNet(UNet):
    @nn.nowrap
    def block(self, width: int, name: str) -> nn.Module:
        return Residual(width, name=name)

    @nn.nowrap
    def join(self, level: int, skip: Features, grown: Features) -> list[Features]:
        return [Gate(name=f"gate{level}")(skip.compute(), grown.compute())]
