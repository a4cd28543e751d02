"""The conditioned U-Net and the patch discriminator that the generator and the renderer are built from."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from rsnet import ops
from rsnet.models.layers import KERNEL_INIT

Maps = Float[Array, "b h w c"]
Condition = Float[Array, "b n"]
STRIDE = 16
_GAIN = 2.4  # With kernels within 1/√fan-in, this keeps the activations' scale through a leaky ReLU.


def blur(image: Float[Array, "*shape"], side: int, has_channels: bool = True) -> Float[Array, "*shape"]:
    """The mean over a `side`×`side` box, with the border's pixels repeated. `side` is odd.

    Args:
        image: Of shape (..., h, w, c), or (..., h, w) without `has_channels`.
        side: The box's side in pixels.
        has_channels: Whether the last axis holds channels.
    """
    row_axis = image.ndim - (3 if has_channels else 2)
    for axis in (row_axis, row_axis + 1):
        padded = jnp.pad(image, [(side // 2,) * 2 if i == axis else (0, 0) for i in range(image.ndim)], "edge")
        image = sum(jax.lax.slice_in_dim(padded, i, i + image.shape[axis], axis=axis) for i in range(side)) / side  # type: ignore[assignment]
    return image


def _conv(x: Maps, width: int, side: int = 3) -> Maps:
    return nn.Conv(width, (side, side), kernel_init=KERNEL_INIT, dtype=x.dtype)(x)


def _layer(x: Maps, width: int) -> Maps:
    """A convolution and a leaky ReLU, after which the length of each pixel's feature vector is softly limited.

    Without that limit, the renderer and its discriminator diverge.
    """
    x = nn.leaky_relu(_GAIN * _conv(x, width), 0.2)
    return x * jax.lax.rsqrt(0.5 + 0.5 * jnp.mean(x * x, axis=3, keepdims=True))


def _film(x: Maps, condition: Condition) -> Maps:
    """FiLM (Perez et al., AAAI 2018): scales and shifts each channel by a learnt function of the condition."""
    hidden = nn.leaky_relu(nn.Dense(32, kernel_init=KERNEL_INIT)(condition), 0.2)
    modulation = nn.Dense(2 * x.shape[3], kernel_init=KERNEL_INIT)(hidden).astype(x.dtype)
    scale, shift = jnp.split(modulation[:, None, None], 2, axis=3)
    return x * (1 + jnp.tanh(scale)) + shift


def _gate(skip: Maps, guide: Maps) -> Maps:
    """An attention gate: the decoder chooses which of the encoder's pixels pass."""
    hidden = nn.relu(_conv(jnp.concatenate([skip, guide], axis=3), 16, side=1))
    return 2 * skip * nn.sigmoid(_conv(hidden, 1, side=1))


class FilmUNet(nn.Module):
    """A conditioned U-Net that changes resolution by folding. Each decoder stage has an attention gate and FiLM.

    It maps images (b, h, w, c) and conditions (b, n) to float32 maps (b, h, w, outputs).

    Attributes:
        widths: The number of channels at each level. The first level is at half the input's size.
        outputs: The number of output channels.
        blocks: The number of residual layers at each level of the encoder, after its first layer.
    """

    widths: tuple[int, ...]
    outputs: int
    blocks: int = 0

    @nn.compact
    def __call__(self, x: Maps, condition: Condition) -> Maps:
        skips = []
        for width in self.widths:
            x = _layer(ops.fold(x, 2), width)
            for _ in range(self.blocks):
                x = (x + _layer(_film(x, condition), width)) * 0.5**0.5
            skips.append(x)
        x = _film(_layer(skips.pop(), self.widths[-1]), condition)
        for skip in reversed(skips):
            guide = ops.unfold(_GAIN * _conv(x, 4 * skip.shape[3], side=1), 2)
            x = _layer(_film(_gate(skip, guide) + guide, condition), skip.shape[3])
        return ops.unfold(0.3 * _conv(x, 4 * self.outputs), 2).astype(jnp.float32)


class Discriminator(nn.Module):
    """A conditioned patch discriminator, which scores the patches of each level: near 1 if real, and near 0 if fake.

    It maps images (b, h, w, c) and conditions (b, n) to two lists with an entry per level: the scores, and the
    features behind them, for a feature-matching loss.

    Attributes:
        widths: The number of channels at each level. Each level halves the size.
    """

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


class ProjectedDiscriminator(nn.Module):
    """Scores the patches of a pretrained encoder's features, as in Projected GAN (Sauer et al., NeurIPS 2021).

    Such features tell paint from a photo long before a discriminator that starts from nothing has learnt to. It maps
    the features of each level, and planes (b, h, w, c) at the image's size that say where the paint is, to what a
    `Discriminator` gives. The features behind its scores are the encoder's own.

    Attributes:
        width: The number of channels in each level's head.
    """

    width: int = 64

    @nn.compact
    def __call__(self, features: list[Maps], planes: Maps) -> tuple[list[Maps], list[Maps]]:
        scores = []
        for x in features:
            cell = (planes.shape[1] // x.shape[1],) * 2
            x = x * jax.lax.rsqrt(jnp.mean(x * x, axis=3, keepdims=True) + 1e-3)
            x = _conv(jnp.concatenate([x, nn.avg_pool(planes, cell, cell).astype(x.dtype)], axis=3), self.width, side=1)
            x = _layer(_layer(x, self.width), self.width)
            scores.append(0.5 + 0.3 * _conv(x, 1, side=1).astype(jnp.float32))
        return scores, features
