"""Random fields for the networks. Broken things have straight edges and corners, so these fields have facets."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from rsnet.ops.fusion import stored
from rsnet.pipeline.draws import turned_axes

_GRID = 128  # Random values along each side of a field. Beyond them it repeats.


def facets(key: PRNGKeyArray, shape: tuple[int, ...], sizes: list[ArrayLike]) -> Float[Array, "sizes h w"]:
    """Fields of about unit variance that are linear on triangles, which are of one of `sizes` in each, in pixels."""
    values = jax.random.uniform(key, (len(sizes), _GRID**2 + 3), minval=-2.4, maxval=2.4)

    def field(own: Array, size: Array) -> Array:
        along, across = turned_axes(shape, (size * own[-1], size * own[-2]), 2 * own[-3])
        down, right = along / size, (across - along / 2) / size
        row, column = jnp.floor(down), jnp.floor(right)
        down, right = down - row, right - column

        def corner(below: ArrayLike, beside: ArrayLike) -> Array:
            index = ((row + below).astype(int) & (_GRID - 1)) * _GRID + ((column + beside).astype(int) & (_GRID - 1))
            return own.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)

        far = down + right > 1  # The lower right one of the cell's two triangles.
        first, second = jnp.where(far, 1 - right, down), jnp.where(far, 1 - down, right)
        return first * corner(1, 0) + second * corner(0, 1) + (1 - first - second) * corner(far, far)

    return stored(jax.vmap(field), values, jnp.asarray(sizes, jnp.float32))
