"""The layers that the networks share. Each computes in its input's dtype and keeps its weights in float32."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from rsnet import ops

FeatureMap = Float[Array, "b h w c"]

CHANNELS_LAST = "NHWC", "HWIO", "NHWC"
MOMENTUM = 0.9  # Flax's default of 0.99 leaves the running statistics far behind in a short run.
EPSILON = 1e-5
PRIOR_LOGIT = -2.0  # Thin structures cover about a tenth of an image, so training starts from that guess.
# Uniform within 1/√fan-in, as in PyTorch. BatchNorm cancels a kernel's scale, and small ones learn faster under Adam.
KERNEL_INIT = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")
# The same for a 2×2 up-convolution, in which each output pixel reads only one of the four taps.
_UP_KERNEL_INIT = nn.initializers.variance_scaling(4 / 3, "fan_in", "uniform")


class ConvNormRelu(nn.Module):
    """A convolution of the concatenated inputs, BatchNorm and ReLU.

    Attributes:
        features: The number of output channels.
        axis_name: The `pmap`, `shard_map` or `vmap` axis over which BatchNorm averages too, if any.
        relu: Whether the ReLU is applied.
        size: The kernel's side, which is odd.
        stride: 1, or 2 to halve the height and width. The first output is centred on the first pixel, as in PyTorch.
    """

    features: int
    axis_name: str | None = None
    relu: bool = True
    size: int = 3
    stride: int = 1

    @nn.compact
    def __call__(self, *inputs: FeatureMap, train: bool) -> FeatureMap:
        x = jnp.concatenate(inputs, axis=3)
        geometry = (self.size, self.size), self.stride, self.size // 2
        x = nn.Conv(self.features, *geometry, use_bias=False, kernel_init=KERNEL_INIT, dtype=x.dtype, name="conv")(x)
        norm = nn.BatchNorm(momentum=MOMENTUM, epsilon=EPSILON, axis_name=self.axis_name, dtype=x.dtype, name="norm")
        x = norm(x, use_running_average=not train)
        return nn.relu(x) if self.relu else x


class DoubleConv(nn.Module):
    """Two `ConvNormRelu` layers of one width."""

    features: int
    axis_name: str | None = None

    @nn.compact
    def __call__(self, *inputs: FeatureMap, train: bool) -> FeatureMap:
        x = ConvNormRelu(self.features, self.axis_name, name="first")(*inputs, train=train)
        return ConvNormRelu(self.features, self.axis_name, name="second")(x, train=train)


class MaxPool(nn.Module):
    """2×2 max-pooling. It is a module so that a faster form can stand in for it."""

    def __call__(self, x: FeatureMap) -> FeatureMap:
        return nn.max_pool(x, (2, 2), strides=(2, 2))


def up_conv(x: FeatureMap, features: int, name: str) -> FeatureMap:
    """A 2×2 up-convolution, which doubles the height and width. Call it from a compact module."""
    layer = nn.ConvTranspose(features, (2, 2), (2, 2), kernel_init=_UP_KERNEL_INIT, dtype=x.dtype, name=name)
    return layer(x)


def head(x: FeatureMap, num_classes: int, fold: int, name: str, prior: float = 0.0) -> FeatureMap:
    """A 1×1 convolution to float32 logits, `fold`×`fold` of them per position. Call it from a compact module."""
    features, bias_init = fold**2 * num_classes, nn.initializers.constant(prior)
    layer = nn.Conv(features, (1, 1), kernel_init=KERNEL_INIT, bias_init=bias_init, dtype=jnp.float32, name=name)
    return ops.unfold(layer(x), fold)


def side_logits(x: FeatureMap, level: int, num_classes: int, fold: int) -> FeatureMap:
    """A level's own logits at the image's size, without the prior. Call it from a compact module."""
    return upsample(head(x, num_classes, fold, f"side{level}"), 2**level)


def upsample(x: FeatureMap, factor: int) -> FeatureMap:
    """Linear interpolation on half-pixel centres, with zeros beyond the border.

    Each new pixel is a blend of the 3×3 old ones around it, so one small convolution gives all `factor`² of them.
    That costs far less than `jax.image.resize`, which multiplies by matrices as large as the image.
    """
    if factor == 1:
        return x
    channels = x.shape[3]
    offsets = (np.arange(factor) + 0.5) / factor - 0.5
    weights = np.maximum(1 - np.abs(offsets - np.array([[-1], [0], [1]])), 0)
    kernel = np.einsum("ia,jb,cd->ijcabd", weights, weights, np.eye(channels)).reshape(3, 3, channels, -1)
    blocks = lax.conv_general_dilated(x, kernel.astype(x.dtype), (1, 1), "SAME", dimension_numbers=CHANNELS_LAST)
    return ops.unfold(blocks, factor)
