"""The UNet."""

import flax.linen as nn
from jaxtyping import Array, Float

from rsnet import ops
from rsnet.models.blocks import PRIOR_LOGIT, DoubleConv, Pointwise, UpConv
from rsnet.models.features import Features


class UNet(nn.Module):
    """One level per entry of `widths`, on pixels folded by `fold`."""

    widths: tuple[int, ...]
    fold: int = 1

    @nn.compact
    def __call__(self, images: Float[Array, "b h w c"], train: bool = False) -> Float[Array, "b h w outputs"]:
        levels: list[Features] = []
        for level, width in enumerate(self.widths):
            source = levels[-1].pooled() if levels else Features(ops.fold(images, self.fold))
            levels.append(DoubleConv(width, name=f"down{level}")([source], train))
        x = levels.pop()
        for level, skip in reversed(list(enumerate(levels))):
            grown = UpConv(self.widths[level], name=f"grow{level}")(x)
            x = DoubleConv(self.widths[level], name=f"up{level}")([skip, grown], train)
        return ops.unfold(Pointwise(self.fold**2, PRIOR_LOGIT, name="head")(x), self.fold)
