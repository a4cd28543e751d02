"""A residual U-Net with attention gates on its skips, after Oktay et al. (MIDL 2018)."""

import flax.linen as nn

from rsnet.models.layers import KERNEL_INIT, ConvNormRelu, FeatureMap
from rsnet.models.unet import UNet


class Residual(nn.Module):
    """A convolution that sets the width, and a second one whose output is added to the first's."""

    features: int
    axis_name: str | None = None

    @nn.compact
    def __call__(self, x: FeatureMap, train: bool) -> FeatureMap:
        x = ConvNormRelu(self.features, self.axis_name, name="first")(x, train=train)
        return nn.relu(x + ConvNormRelu(self.features, self.axis_name, relu=False, name="second")(x, train=train))


class Gate(nn.Module):
    """Scales each pixel of a skip by a strength from 0 to 2, which it sets together with the decoder's features."""

    @nn.compact
    def __call__(self, skip: FeatureMap, guide: FeatureMap) -> FeatureMap:
        hidden = nn.relu(nn.Dense(16, kernel_init=KERNEL_INIT, dtype=skip.dtype, name="hidden")(skip + guide))
        strength = nn.sigmoid(nn.Dense(1, kernel_init=KERNEL_INIT, dtype=skip.dtype, name="strength")(hidden))
        return 2 * strength * skip


class AttentionUNet(UNet):
    """`UNet`, with residual blocks, and with gated skips that are added to the decoder's features."""

    @nn.nowrap
    def encode(self, x: FeatureMap, level: int, width: int, train: bool) -> FeatureMap:
        return Residual(width, self.axis_name, name=f"down{level}")(x, train)

    @nn.nowrap
    def decode(self, skip: FeatureMap, x: FeatureMap, level: int, width: int, train: bool) -> FeatureMap:
        x = x + Gate(name=f"gate{level}")(skip, x)
        return Residual(width, self.axis_name, name=f"up{level}")(x, train)
