"""Antialiased linear resizing on half-pixel centres, in banded form.

Each output pixel is a weighted sum of a few neighbouring inputs, its taps. The taps are data, so one compiled
program serves every image that is padded to the same shape.
"""

import functools
import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int, Shaped

from rsnet.ops.fusion import stored
from rsnet.runtime import executables

_MAX_UNROLLED_TAPS = 16


class Taps(NamedTuple):
    """For one axis, the inputs that make each output and their weights."""

    index: Int[ArrayLike, "taps length"]  # type: ignore[assignment]
    weight: Float[ArrayLike, "taps length"]


def linear_taps(source: int, target: int, padded: int | None = None) -> Taps:
    """Taps from `source` to `target` pixels. Outputs from `target` up to `padded` are zero."""
    step = source / target
    radius = max(step, 1.0)
    count = 2 ** math.ceil(math.log2(2 * radius))  # Few distinct counts mean few compilations.
    centre = (np.arange(target) + 0.5) * step - 0.5
    index = np.floor(centre - radius) + 1 + np.arange(count)[:, None]
    weight = np.maximum(1 - np.abs(index - centre) / radius, 0) * ((index >= 0) & (index < source))
    margins = ((0, 0), (0, (padded or target) - target))
    return Taps(
        np.pad(index.clip(0, source - 1), margins).astype(np.int32),
        np.pad(weight / weight.sum(axis=0), margins).astype(np.float32),
    )


def nearest_taps(source: int, target: int, padded: int | None = None) -> Taps:
    """Like `linear_taps`, but each output is the input that its centre lies in."""
    index, margins = (
        (2 * np.arange(target)[None] + 1) * source // (2 * target),
        ((0, 0), (0, (padded or target) - target)),
    )
    return Taps(np.pad(index, margins).astype(np.int32), np.pad(np.ones(index.shape, np.float32), margins))


def covering_taps(source: int, target: int, padded: int | None = None) -> Taps:
    """Like `linear_taps`, but each output adds up the inputs whose centres it covers, or takes the nearest one.

    Every input reaches an output, so a line one pixel wide survives any shrinking.
    """
    index, weight = map(np.asarray, linear_taps(source, target, padded))
    outputs = np.arange(index.shape[1])
    is_covered = (2 * index + 1) * target // (2 * source) == outputs
    is_nearest = (2 * outputs + 1) * source // (2 * target) == index
    return Taps(index, ((is_covered | is_nearest) & (weight > 0)).astype(np.float32))


@executables.jit()
def resample(image: Shaped[ArrayLike, "h w *c"], rows: Taps, columns: Taps) -> Float[Array, "h_out w_out *c"]:
    """Applies taps to both axes."""
    pixels = jnp.asarray(image)
    if np.shape(rows.index)[1] < pixels.shape[0]:  # The strided pass, along columns, gets the smaller image.
        return _apply(stored(functools.partial(_apply, axis=0), pixels, rows), columns, 1)
    return _apply(stored(functools.partial(_apply, axis=1), pixels, columns), rows, 0)


def _apply(pixels: Array, taps: Taps, axis: int) -> Array:
    shape = list(pixels.shape)
    shape[axis] = np.shape(taps.index)[1]
    # Merged trailing axes give the inner loop a length worth vectorising.
    flat = pixels.reshape(*pixels.shape[: axis + 1], -1)

    def add_tap(total: Array, tap: Taps) -> tuple[Array, None]:
        picked = flat.at[(slice(None),) * axis + (tap.index,)].get(
            mode="promise_in_bounds", wrap_negative_indices=False
        )
        return total + picked.astype(jnp.float32) * jnp.asarray(tap.weight)[:, None], None

    zeros = jnp.zeros((*shape[: axis + 1], flat.shape[-1]), jnp.float32)
    return lax.scan(add_tap, zeros, taps, unroll=_MAX_UNROLLED_TAPS)[0].reshape(shape)


def resize(image: Shaped[ArrayLike, "h w *c"], size: tuple[int, int]) -> Float[Array, "h_out w_out *c"]:
    """Resizes to `size` (height, width) as Pillow's bilinear filter does. Values keep their range, in float32.

    Args:
        image: (h, w) or (h, w, c).
        size: The new height and width.

    Returns:
        (height, width) or (height, width, c).
    """
    height, width = np.shape(image)[:2]
    return resample(image, linear_taps(height, size[0]), linear_taps(width, size[1]))
