"""Exact Euclidean distance transforms, as separable min-plus passes.

d²(y, x) = min over i, j of (i² + j²) where (y + i, x + j) is a target, so one pass per axis is enough.
"""

import functools

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int, Shaped, UInt

from rsnet.ops.fusion import stored
from rsnet.runtime import executables

_MAX_SIDE = 32_000  # Two squared sides must add up within int32.
_FAR = _MAX_SIDE**2
_OFFSETS_PER_PASS = 8


@executables.jit()
def distance_transform(mask: Shaped[ArrayLike, "h w"]) -> Float[Array, "h w"]:
    """Distance from each pixel to the nearest zero pixel. The image border is not background.

    A mask with no background gives `inf`. Time grows with the pixel count times the largest distance.

    Args:
        mask: Nonzero on the structure, (h, w).

    Returns:
        Euclidean distances in pixels, (h, w).
    """
    background = jnp.asarray(mask) == 0
    height, width = background.shape
    if max(height, width) > _MAX_SIDE:
        raise ValueError(f"sides must be at most {_MAX_SIDE} pixels, not {background.shape}")
    margin = height + _OFFSETS_PER_PASS
    # Offsets run along the first axis, where a shift is a contiguous slice.
    along_rows = _squared_distance_along_rows(background)
    padded = jnp.pad(along_rows, ((margin, margin), (0, 0)), constant_values=_FAR)

    def can_improve(carry: tuple[Array, Array]) -> Array:
        offset, best = carry
        return (offset < height) & (offset * offset < best.max()) & background.any()

    def try_offsets(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        start, best = carry
        for offset in (start + i for i in range(_OFFSETS_PER_PASS)):
            above = lax.dynamic_slice_in_dim(padded, margin - offset, height)
            below = lax.dynamic_slice_in_dim(padded, margin + offset, height)
            best = jnp.minimum(best, jnp.minimum(above, below) + offset * offset)
        return start + _OFFSETS_PER_PASS, best

    _, squared = lax.while_loop(can_improve, try_offsets, (jnp.int32(1), along_rows))
    return jnp.where(background.any(), jnp.sqrt(squared.astype(jnp.float32)), jnp.inf)


def _squared_distance_along_rows(targets: Bool[Array, "h w"]) -> Int[Array, "h w"]:
    column = jnp.arange(targets.shape[1], dtype=jnp.int32)
    left = column - lax.cummax(jnp.where(targets, column, -_MAX_SIDE), axis=1)
    right = lax.cummin(jnp.where(targets, column, 2 * _MAX_SIDE), axis=1, reverse=True) - column
    return jnp.minimum(jnp.minimum(left, right), _MAX_SIDE) ** 2


@executables.jit("reach")
def bounded_squared_distance(targets: Bool[ArrayLike, "h w"], reach: int) -> UInt[Array, "h w"]:
    """Squared distance to the nearest true pixel, capped at `(reach + 1)²`. Exact below the cap.

    Args:
        targets: Boolean, (h, w).
        reach: The largest distance that must be exact, in pixels.

    Returns:
        Integers, (h, w).
    """
    cap = (reach + 1) ** 2
    dtype = np.min_scalar_type(cap + reach**2)

    def along(axis: int, padded: Array) -> Array:
        length = padded.shape[axis] - 2 * reach
        shifted = [lax.slice_in_dim(padded, start, start + length, axis=axis) for start in range(2 * reach + 1)]
        squared = shifted[reach]
        for offset in range(1, reach + 1):
            nearer = jnp.minimum(shifted[reach - offset], shifted[reach + offset])
            squared = jnp.minimum(squared, nearer + dtype.type(offset * offset))
        return squared

    def pad(targets: Array) -> Array:
        return jnp.pad(jnp.where(targets, dtype.type(0), dtype.type(cap)), reach, constant_values=cap)

    # Each step is stored. XLA would otherwise redo it for every offset of the next, and a CPU would not vectorise it.
    squared = stored(pad, targets)
    for axis in (0, 1):
        squared = stored(functools.partial(along, axis), squared)
    return squared
