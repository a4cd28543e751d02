"""Random numbers and random textures for augmentations, which are cheap to compile and to run."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray

Scalar = Float[Array, ""]
Plane = Float[Array, "h w"]
_MOST_DRAWS = 160
_GRID = 48  # Random values along each side of a texture. Beyond them it repeats.


class Draws:
    """Hands out random scalars from one call of the generator, since each call takes long to compile."""

    def __init__(self, key: PRNGKeyArray) -> None:
        self._values, self._used = jax.random.uniform(key, (_MOST_DRAWS,)), 0

    def uniform(self, low: Scalar | float = 0.0, high: Scalar | float = 1.0) -> Scalar:
        self._used += 1
        assert self._used <= _MOST_DRAWS
        return low + (high - low) * self._values[self._used - 1]

    def log_uniform(self, low: ArrayLike, high: ArrayLike) -> Scalar:
        """A size or a ratio, for which each doubling is equally likely."""
        return jnp.exp(self.uniform(jnp.log(low), jnp.log(high)))

    def chance(self, probability: ArrayLike) -> Bool[Array, ""]:
        return self.uniform() < probability

    def tint(self, spread: float, channels: int) -> Float[Array, " channels"]:
        """A factor near 1 for each channel."""
        return jnp.stack([self.uniform(1 - spread, 1 + spread) for _ in range(channels)])


def textures(key: PRNGKeyArray, shape: tuple[int, ...], grains: Sequence[Any]) -> Float[Array, "grains h w"]:
    """Smooth noise with a mean of 0 and a variance of 1: one plane for each grain size, in pixels."""
    sizes = jnp.asarray(grains, jnp.float32)[:, None, None]

    def weights(length: int) -> Float[Array, "grains length grid"]:
        offset = (jnp.arange(length)[:, None] / sizes - jnp.arange(_GRID) + _GRID / 2) % _GRID - _GRID / 2
        bell = jnp.maximum(1 - (offset / 1.8) ** 2, 0) ** 3
        return bell / jnp.linalg.norm(bell, axis=2, keepdims=True)

    values = jax.random.uniform(key, (len(grains), _GRID, _GRID), minval=-(3**0.5), maxval=3**0.5)
    return weights(shape[0]) @ values @ weights(shape[1]).swapaxes(1, 2)


def turned_axes(shape: tuple[int, ...], origin: tuple[ArrayLike, ArrayLike], angle: ArrayLike) -> tuple[Plane, Plane]:
    """Each pixel's position along and across a line that leaves `origin` (row, column) at `angle`."""
    down, right = jnp.arange(shape[0])[:, None] - origin[0], jnp.arange(shape[1])[None, :] - origin[1]
    cos, sin = jnp.cos(angle), jnp.sin(angle)
    return down * cos + right * sin, right * cos - down * sin


def line_cover(offset: Array, width: ArrayLike, blur: ArrayLike = 1.0) -> Array:
    """The share of a pixel that a line covers, when the pixel lies `offset` from the middle of the line.

    The pixel is a box of side `blur`. A line that is narrower than that stays as wide as the box and grows fainter, as
    it does in a photo.
    """
    return jnp.clip(((width + blur) / 2 - jnp.abs(offset)) / blur, 0, jnp.minimum(width / blur, 1))
