"""The UNet."""

import flax.linen as nn
from jaxtyping import Array, Float

from rsnet import ops
from rsnet.models.blocks import DoubleConv, UpConv
from rsnet.models.features import Features
from rsnet.models.heads import decoder_outputs


class UNet(nn.Module):
    """One level per entry of `widths`, on pixels folded by `fold`."""

    widths: tuple[int, ...]
    fold: int = 1
    deep_supervision: bool = False

    @nn.nowrap
    def block(self, width: int, name: str) -> nn.Module:
        return DoubleConv(width, name=name)

    @nn.nowrap
    def join(self, level: int, skip: Features, grown: Features) -> list[Features]:
        """What a decoder block reads."""
        return [skip, grown]

    @nn.compact
    def __call__(self, images: Float[Array, "b h w c"], train: bool = False) -> Float[Array, "b h w outputs"]:
        levels: list[Features] = []
        for level, width in enumerate(self.widths):
            source = levels[-1].pooled() if levels else Features(ops.fold(images, self.fold))
            levels.append(self.block(width, f"down{level}")([source], train))
        for level, width in reversed(list(enumerate(self.widths[:-1]))):
            grown = UpConv(width, name=f"grow{level}")(levels[level + 1])
            levels[level] = self.block(width, f"up{level}")(self.join(level, levels[level], grown), train)
        return decoder_outputs(levels, self.fold, self.deep_supervision)
