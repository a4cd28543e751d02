"""The forms of a convolution that XLA runs fastest on a CPU. All give the same result, up to rounding."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from rsnet.models.fused import winograd
from rsnet.models.fused.winograd import Kernel
from rsnet.models.layers import CHANNELS_LAST, FeatureMap

# In prediction, Winograd's transforms pay from so many channels, and its longer compiling from so many products.
_WINOGRAD_CHANNELS, _WINOGRAD_PRODUCTS = 48, 30_000_000


def _is_tiny(x: FeatureMap, kernel: Kernel) -> bool:
    """Whether the map is smaller than the kernel. XLA then lets the two trade places, which is 30 times as slow."""
    return all(isinstance(side, int) for side in x.shape[1:3]) and math.prod(x.shape[1:3]) < len(kernel) ** 2


def _by_columns(x: FeatureMap, kernel: Kernel) -> FeatureMap:
    """One matrix product with each pixel's 3×3 neighbourhood (im2col)."""
    padded, (height, width) = jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0))), x.shape[1:3]
    shifted = [padded[:, down : down + height, across : across + width] for down, across in np.ndindex(3, 3)]
    return jnp.concatenate(shifted, axis=3) @ kernel.reshape(-1, kernel.shape[3])


def _direct(x: FeatureMap, kernel: Kernel) -> FeatureMap:
    """XLA's own convolution. A narrow layer computes several neighbouring pixels as the channels of one wide pixel."""
    side, _, inputs, outputs = kernel.shape
    if side == 1:
        return x @ kernel[0, 0]
    if _is_tiny(x, kernel):
        return _by_columns(x, kernel)
    # XLA is several times slower with under 32 outputs from at most 16 inputs, and with under 4 inputs.
    wanted = 4 if inputs < 4 else 1 if inputs > 16 else min(max(32 // outputs, 1), 4)
    group = math.gcd(wanted, x.shape[2])
    shifted = [jnp.pad(kernel, ((0, 0), (shift, group - 1 - shift), (0, 0), (0, 0))) for shift in range(group)]
    wide = lax.conv_general_dilated(
        x, jnp.concatenate(shifted, axis=3), (1, group), ((1, 1), (1, 1)), dimension_numbers=CHANNELS_LAST
    )
    return wide.reshape(*x.shape[:3], outputs)


@jax.custom_vjp
def _direct_with_gradient(x: FeatureMap, kernel: Kernel) -> FeatureMap:
    """`_direct`, with the gradients of an ordinary convolution, since those of a strided one are slow."""
    return _direct(x, kernel)


def _pull_back(saved: tuple[FeatureMap, Kernel], gradient: FeatureMap) -> tuple[FeatureMap, Kernel]:
    x, kernel = saved
    ordinary = functools.partial(
        lax.conv_general_dilated, x, window_strides=(1, 1), padding="SAME", dimension_numbers=CHANNELS_LAST
    )
    (d_kernel,) = jax.linear_transpose(ordinary, kernel)(gradient)
    return _direct(gradient, kernel[::-1, ::-1].swapaxes(2, 3)), d_kernel


_direct_with_gradient.defvjp(lambda x, kernel: (_direct(x, kernel), (x, kernel)), _pull_back)


def _pointwise_for_training(x: FeatureMap, kernel: Kernel) -> FeatureMap:
    """With a product per image, XLA finds the kernel's gradient without transposing the activations."""
    copies = jnp.broadcast_to(kernel[0], (len(x), *kernel.shape[2:]))
    return (x.reshape(len(x), -1, x.shape[3]) @ copies).reshape(*x.shape[:3], -1)


def _for_training(inputs: list[FeatureMap], kernels: list[Kernel]) -> FeatureMap:
    if winograd.suits(inputs[0], kernels[0]):
        return winograd.convolve(inputs, kernels)
    form = _pointwise_for_training if len(kernels[0]) == 1 else _direct_with_gradient
    return functools.reduce(jnp.add, map(form, inputs, kernels))


@jax.custom_vjp
def convolve(inputs: list[FeatureMap], kernels: list[Kernel]) -> FeatureMap:
    """The sum of each input's 1×1 or 3×3 convolution with its kernel. Under `jax.grad`, other forms pay sooner."""
    x, kernel = inputs[0], kernels[0]
    # An export's symbolic sizes are no whole numbers, and it needs the plain form.
    is_large = isinstance(x.size, int) and x.size * kernel.shape[3] >= _WINOGRAD_PRODUCTS
    if is_large and min(kernel.shape[2:]) >= _WINOGRAD_CHANNELS and winograd.suits(x, kernel):
        return winograd.convolve(inputs, kernels)
    return functools.reduce(jnp.add, map(_direct, inputs, kernels))


convolve.defvjp(functools.partial(jax.vjp, _for_training), lambda pull_back, gradient: pull_back(gradient))
