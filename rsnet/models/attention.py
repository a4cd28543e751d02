"""A residual UNet with attention gates on its skips."""

import flax.linen as nn
from jaxtyping import Array, Float

from rsnet import ops
from rsnet.models.blocks import KERNEL, ConvNormRelu, UpConv
from rsnet.models.features import Features
from rsnet.models.heads import decoder_outputs


class Residual(nn.Module):
    """A convolution that sets the width, and a second whose output is added to the first's."""

    width: int

    @nn.compact
    def __call__(self, source: Features, train: bool) -> Features:
        first = ConvNormRelu(self.width, name="first")([source], train)
        second = ConvNormRelu(self.width, relu=False, name="second")([first], train)
        return Features(first.compute() + second.compute(), relu=True)


class Gate(nn.Module):
    """Adds a skip to the decoder's features, at a strength that both set for each pixel."""

    @nn.compact
    def __call__(self, skip: Float[Array, "b h w c"], guide: Float[Array, "b h w c"]) -> Features:
        hidden = nn.relu(nn.Dense(16, kernel_init=KERNEL, dtype=skip.dtype, name="hidden")(skip + guide))
        strength = nn.sigmoid(nn.Dense(1, kernel_init=KERNEL, dtype=skip.dtype, name="strength")(hidden))
        return Features(guide + 2 * strength * skip)


class AttentionUNet(nn.Module):
    widths: tuple[int, ...]
    fold: int = 1
    deep_supervision: bool = False

    @nn.compact
    def __call__(self, images: Float[Array, "b h w c"], train: bool = False) -> Float[Array, "b h w outputs"]:
        levels: list[Features] = []
        for level, width in enumerate(self.widths):
            source = levels[-1].pooled() if levels else Features(ops.fold(images, self.fold))
            levels.append(Residual(width, name=f"down{level}")(source, train))
        for level, width in reversed(list(enumerate(self.widths[:-1]))):
            grown = UpConv(width, name=f"grow{level}")(levels[level + 1])
            gated = Gate(name=f"gate{level}")(levels[level].compute(), grown.compute())
            levels[level] = Residual(width, name=f"up{level}")(gated, train)
        return decoder_outputs(levels, self.fold, self.deep_supervision)
