"""U-Net (Ronneberger, Fischer and Brox, MICCAI 2015), with padded convolutions and BatchNorm."""

import flax.linen as nn
from jaxtyping import Array, Float

from rsnet import ops
from rsnet.models.layers import PRIOR_LOGIT, DoubleConv, FeatureMap, MaxPool, head, side_logits, up_conv


class UNet(nn.Module):
    """An encoder and a decoder, joined at every level. The defaults are the network of arXiv 2604.02977.

    Attributes:
        num_classes: The number of logits per pixel.
        widths: The number of channels at each level, from the finest to the coarsest.
        fold: The side of the pixel blocks that become channels before the first layer (space-to-depth).
        deep_supervision: Whether the coarser levels predict too. They are sown as `side_logits` in `intermediates`.
        axis_name: The mapped axis over which BatchNorm averages too, if any.
    """

    num_classes: int = 1
    widths: tuple[int, ...] = (16, 32, 64, 128, 256)
    fold: int = 1
    deep_supervision: bool = False
    axis_name: str | None = None

    @property
    def stride(self) -> int:
        """The height and width of an input must be multiples of this."""
        return self.fold * 2 ** (len(self.widths) - 1)

    @nn.compact
    def __call__(self, images: Float[Array, "b h w c"], train: bool = False) -> Float[Array, "b h w num_classes"]:
        x, skips = ops.fold(images, self.fold), []
        for level, width in enumerate(self.widths):
            x = MaxPool()(x) if level else x
            x = self.encode(x, level, width, train)
            skips.append(x)

        decoded = [x]
        for level, width in reversed(list(enumerate(self.widths[:-1]))):
            x = up_conv(x, width, name=f"grow{level}")
            x = self.decode(skips[level], x, level, width, train)
            decoded.insert(0, x)

        if self.deep_supervision:
            for level in range(1, len(self.widths)):
                logits = side_logits(decoded[level], level, self.num_classes, self.fold)
                self.sow("intermediates", "side_logits", logits + PRIOR_LOGIT)
        return head(x, self.num_classes, self.fold, "head", PRIOR_LOGIT)

    @nn.nowrap
    def encode(self, x: FeatureMap, level: int, width: int, train: bool) -> FeatureMap:
        """One level of the encoder."""
        return DoubleConv(width, self.axis_name, name=f"down{level}")(x, train=train)

    @nn.nowrap
    def decode(self, skip: FeatureMap, x: FeatureMap, level: int, width: int, train: bool) -> FeatureMap:
        """One level of the decoder, which reads the encoder's features beside its own."""
        return DoubleConv(width, self.axis_name, name=f"up{level}")(skip, x, train=train)
