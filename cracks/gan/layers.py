"""The conditioned U-Net and the patch critic that the generator and the renderer are built from."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from rsnet import ops
from rsnet.models.blocks import KERNEL
from rsnet.models.convolution import convolve_arrays

Maps = Float[Array, "b h w c"]
Condition = Float[Array, "b n"]
STRIDE = 16
_GAIN = 2.4  # With kernels within 1/√fan-in, this keeps the activations' scale through a leaky ReLU.


def blur(image: Float[Array, "*shape"], side: int, has_channels: bool = True) -> Float[Array, "*shape"]:
    for axis in (image.ndim - has_channels - 2, image.ndim - has_channels - 1):
        padded = jnp.pad(image, [(side // 2,) * 2 if i == axis else (0, 0) for i in range(image.ndim)], "edge")
        image = sum(jax.lax.slice_in_dim(padded, i, i + image.shape[axis], axis=axis) for i in range(side)) / side  # type: ignore[assignment]
    return image


def _conv(x: Maps, width: int, side: int = 3) -> Maps:
    def convolve(x: Maps, kernel: Array, *_: object, **__: object) -> Maps:
        return convolve_arrays([x], [kernel])

    return nn.Conv(width, (side, side), kernel_init=KERNEL, dtype=x.dtype, conv_general_dilated=convolve)(x)


def _layer(x: Maps, width: int) -> Maps:
    """Each pixel's features are softly limited in length. Without that, the photo critic and the renderer diverged."""
    x = nn.leaky_relu(_GAIN * _conv(x, width), 0.2)
    return x * jax.lax.rsqrt(0.5 + 0.5 * jnp.mean(x * x, axis=3, keepdims=True))


def _film(x: Maps, condition: Condition) -> Maps:
    """Scales and shifts each channel by a function of the condition."""
    hidden = nn.leaky_relu(nn.Dense(32, kernel_init=KERNEL)(condition), 0.2)
    scale, shift = jnp.split(
        nn.Dense(2 * x.shape[3], kernel_init=KERNEL)(hidden).astype(x.dtype)[:, None, None], 2, axis=3
    )
    return x * (1 + jnp.tanh(scale)) + shift


def _gate(skip: Maps, guide: Maps) -> Maps:
    """An attention gate: the decoder chooses which of the encoder's pixels pass."""
    hidden = nn.relu(_conv(jnp.concatenate([skip, guide], axis=3), 16, side=1))
    return 2 * skip * nn.sigmoid(_conv(hidden, 1, side=1))


class FilmUNet(nn.Module):
    """Fully convolutional, on 2×2 folded pixels. Each decoder stage has an attention gate and FiLM."""

    widths: tuple[int, ...]
    outputs: int

    @nn.compact
    def __call__(self, x: Maps, condition: Condition) -> Maps:
        skips = []
        for width in self.widths:
            x = _layer(ops.fold(x, 2), width)
            skips.append(x)
        x = _film(_layer(skips.pop(), self.widths[-1]), condition)
        for skip in reversed(skips):
            guide = ops.unfold(_GAIN * _conv(x, 4 * skip.shape[3], side=1), 2)
            x = _layer(_film(_gate(skip, guide) + guide, condition), skip.shape[3])
        return ops.unfold(0.3 * _conv(x, 4 * self.outputs), 2).astype(jnp.float32)


class Critic(nn.Module):
    """Scores patches at three sizes. Also gives the features behind the scores."""

    widths: tuple[int, ...]

    @nn.compact
    def __call__(self, x: Maps, condition: Condition) -> tuple[list[Maps], list[Maps]]:
        scores, features = [], []
        for width in self.widths:
            x = _layer(ops.fold(x, 2), width)
            features.append(x.astype(jnp.float32))
            x = _film(x, condition)
            scores.append(0.5 + 0.3 * _conv(_layer(x, width), 1, side=1).astype(jnp.float32))
        return scores, features
