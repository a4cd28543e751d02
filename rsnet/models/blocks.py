"""The layers that the architectures share."""

import math

import flax.linen as nn
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from rsnet import parallel
from rsnet.models.convolution import convolve
from rsnet.models.features import Features

MOMENTUM = 0.9
EPSILON = 1e-5
KERNEL = nn.initializers.zeros  # `weights.initialise` draws the values.


class ConvNormRelu(nn.Module):
    """3×3 convolution of the concatenated sources, BatchNorm over all devices, and ReLU."""

    width: int
    relu: bool = True

    @nn.compact
    def __call__(self, sources: list[Features], train: bool) -> Features:
        kernel = self.param("kernel", KERNEL, (3, 3, sum(source.shape[3] for source in sources), self.width))
        gain = self.param("scale", nn.initializers.ones, (self.width,))
        bias = self.param("bias", nn.initializers.zeros, (self.width,))
        running = self.variable(
            "batch_stats", "mean_and_variance", lambda: jnp.tile(jnp.arange(2.0)[:, None], self.width)
        )
        output, sums = convolve(sources, kernel, with_sums=train)
        mean, variance = running.value[0], running.value[1]
        if sums is not None:
            mean, mean_square = parallel.mean(sums / math.prod(output.shape[:3]))
            variance = jnp.maximum(mean_square - mean * mean, 0)
            running.value = MOMENTUM * running.value + (1 - MOMENTUM) * jnp.stack([mean, variance])
        scale = gain * lax.rsqrt(variance + EPSILON)
        return Features(output, scale, bias - mean * scale, relu=self.relu)


class DoubleConv(nn.Module):
    width: int

    @nn.compact
    def __call__(self, sources: list[Features], train: bool) -> Features:
        first = ConvNormRelu(self.width, name="first")(sources, train)
        return ConvNormRelu(self.width, name="second")([first], train)


class UpConv(nn.Module):
    """2×2 up-convolution: one matrix product gives each position its four output pixels."""

    width: int

    @nn.compact
    def __call__(self, source: Features) -> Features:
        kernel = self.param("kernel", KERNEL, (source.shape[3], 4 * self.width))
        bias = self.param("bias", nn.initializers.zeros, (self.width,))
        return Features(convolve([source], kernel[None, None])[0], shift=bias, folded=True)


class Pointwise(nn.Module):
    """1×1 convolution, with a float32 result."""

    width: int
    initial_bias: float = 0.0

    @nn.compact
    def __call__(self, source: Features) -> Float[Array, "b h w c"]:
        kernel = self.param("kernel", KERNEL, (source.shape[3], self.width))
        bias = self.param("bias", nn.initializers.constant(self.initial_bias), (self.width,))
        return convolve([source], kernel[None, None])[0].astype(jnp.float32) + bias
