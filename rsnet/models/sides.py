"""A network without a decoder, in the manner of DeepCrack: every level predicts, and the predictions are fused."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from rsnet import ops
from rsnet.models.blocks import PRIOR_LOGIT, DoubleConv, Pointwise
from rsnet.models.convolution import with_xla
from rsnet.models.features import Features


def enlarge(plane: Float[Array, "b h w 1"], factor: int) -> Float[Array, "b h_out w_out 1"]:
    """Linear interpolation on half-pixel centres, with zeros beyond the border, as a convolution that ONNX has."""
    places = (np.arange(factor, dtype=np.float32) + 0.5) / factor - 0.5
    taps = np.maximum(1 - np.abs(places - np.arange(-1, 2, dtype=np.float32)[:, None]), 0)
    kernel = jnp.asarray(np.einsum("ia,jb->ijab", taps, taps).reshape(3, 3, 1, factor**2))
    return ops.unfold(with_xla([Features(plane)], kernel, with_sums=False)[0], factor)


class SideNet(nn.Module):
    """The outputs are the fused prediction, then each level's own."""

    widths: tuple[int, ...]
    fold: int = 1

    @nn.compact
    def __call__(self, images: Float[Array, "b h w c"], train: bool = False) -> Float[Array, "b h w outputs"]:
        x, sides = Features(ops.fold(images, self.fold)), []
        for level, width in enumerate(self.widths):
            x = DoubleConv(width, name=f"down{level}")([x.pooled() if level else x], train)
            side = ops.unfold(Pointwise(self.fold**2, name=f"side{level}")(x), self.fold)
            sides.append(enlarge(side, 2**level) if level else side)
        shares = self.param("shares", nn.initializers.constant(2 / len(sides)), (len(sides),))
        fused = sum(shares[level] * side for level, side in enumerate(sides))
        return jnp.concatenate([fused, *sides], axis=3) + PRIOR_LOGIT
