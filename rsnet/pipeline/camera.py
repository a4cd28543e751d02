"""Augmentations that show a crop as another camera would have taken it."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from rsnet.ops.fusion import stored
from rsnet.pipeline.draws import Draws, Scalar
from rsnet.pipeline.extras import Image, Label

Planes = Float[Array, "channels h w"]
_MARKED_FROM = 0.33  # The share of a coarse pixel that a structure must cover to be labelled there.
_BLOCK = 8
_DCT = np.cos(np.pi * np.outer(np.arange(_BLOCK), np.arange(_BLOCK) + 0.5) / _BLOCK).astype(np.float32)
_DCT /= np.linalg.norm(_DCT, axis=1, keepdims=True)


def camera(
    key: PRNGKeyArray,
    image: Image,
    label: Label,
    blur: float = 1.5,
    noise: float = 0.02,
    grey: float = 0.1,
    darkest: float = 0.6,
    cast: float = 0.15,
) -> tuple[Image, Label]:
    """Changes focus, exposure, tone, haze, noise and compression, each in a share of the crops.

    Args:
        key: A random key.
        image: The crop, from 0 to 1.
        label: Its label, which is returned unchanged.
        blur: The largest standard deviation of the blur, in pixels.
        noise: The largest standard deviation of the sensor's noise.
        grey: The share of crops that lose their colour.
        darkest: The smallest factor on the exposure.
        cast: The largest change in one channel's exposure, as a share.
    """
    draw_key, noise_key = jax.random.split(key)
    draws, channels = Draws(draw_key), image.shape[2]
    planes = jnp.moveaxis(image, 2, 0)

    # Moving away from the blurred crop sharpens it, as phones do.
    towards_blur = jnp.select([draws.chance(0.45), draws.chance(0.25)], [1.0, -draws.uniform(0.3, 1.2)], 0.0)
    planes += towards_blur * (gaussian_blur(planes, draws.uniform(0.4, blur)) - planes)

    weights = draws.tint(0.8, channels) * (jnp.array([0.3, 0.6, 0.1]) if channels == 3 else 1)
    planes = jnp.where(draws.chance(grey), jnp.tensordot(weights / weights.sum(), planes, 1), planes)

    gain = (draws.log_uniform(darkest, 1.35) * draws.tint(cast, channels))[:, None, None]
    haze = (draws.chance(0.4) * draws.uniform(0, 0.4) * draws.tint(0.4, channels))[:, None, None]
    gamma, grain = draws.log_uniform(0.7, 1.4), draws.chance(0.5) * draws.uniform(0, noise)
    planes = (gain * jnp.maximum(planes, 1e-4)) ** gamma * (1 - haze) + 0.6 * haze
    # The bytes of one random word serve up to four channels.
    shifts = 8 * (jnp.arange(channels, dtype=jnp.uint32) % 4)[:, None, None]
    random_bytes = (stored(lambda k: jax.random.bits(k, planes.shape[1:]), noise_key) >> shifts) & 255
    planes = jnp.clip(planes + grain * 3**0.5 * (random_bytes / 127.5 - 1), 0, 1)

    planes = jnp.where(draws.chance(0.35), compress(planes, draws.log_uniform(0.008, 0.04)), planes)
    return jnp.moveaxis(jnp.clip(planes, 0, 1), 0, 2), label


def low_resolution(
    key: PRNGKeyArray, image: Image, label: Label, share: float = 0.35, coarsest: float = 2.2
) -> tuple[Image, Label]:
    """Shows a crop as if a small photo had been enlarged, with the label that would be drawn on that small photo.

    Nobody can draw a line narrower than one pixel, and a pixel that a vessel only partly covers is usually marked. So
    the labels of small photos are wider, in proportion, than those of large ones.

    Args:
        key: A random key.
        image: The crop, from 0 to 1.
        label: Its label.
        share: The share of crops that are changed.
        coarsest: The largest factor by which the small photo was enlarged.
    """
    draws = Draws(key)
    # Averaging over a coarse pixel and interpolating back blur about as much as a Gaussian of half that pixel.
    is_coarse, sigma = draws.chance(share), draws.uniform(1.3, coarsest) / 2
    blurred, cover = (jnp.moveaxis(gaussian_blur(jnp.moveaxis(x, 2, 0), sigma), 0, 2) for x in (image, label))
    widened = jnp.maximum(label, jnp.clip(0.5 + 2.5 * (cover - _MARKED_FROM), 0, 1))
    return jnp.where(is_coarse, blurred, image), jnp.where(is_coarse, widened, label)


def gaussian_blur(planes: Float[Array, "*planes h w"], sigma: Scalar) -> Float[Array, "*planes h w"]:
    """Blurs by two matrix products, which lets `sigma` differ between the crops of a batch."""

    def weights(length: int) -> Float[Array, "length length"]:
        offset = jnp.arange(length)[:, None] - jnp.arange(length)
        bell = jnp.exp(-jnp.minimum(0.5 * (offset / sigma) ** 2, 30))  # The cap avoids slow subnormal numbers.
        return bell / bell.sum(axis=1, keepdims=True)

    return weights(planes.shape[-2]) @ planes @ weights(planes.shape[-1]).T


def compress(planes: Planes, step: Scalar) -> Planes:
    """Rounds the cosine transform of each 8×8 block, as JPEG does, and more coarsely at higher frequencies."""
    height, width = planes.shape[1:]
    # Dropping columns fills a block that the crop cuts off with the crop's mean.
    down, across = (jnp.kron(jnp.eye(-(-length // _BLOCK)), _DCT)[:, :length] for length in (height, width))
    steps = step * (1 + 0.5 * (np.arange(len(down))[:, None] % _BLOCK + np.arange(len(across)) % _BLOCK))
    mean = planes.mean(axis=(1, 2), keepdims=True)
    return mean + down.T @ (jnp.round(down @ (planes - mean) @ across.T / steps) * steps) @ across
