"""Local contrast: each pixel's log brightness, less the mean of its neighbourhood.

Light multiplies a surface's brightness, so the logarithm turns exposure, colour casts and shadows into offsets, which
the local mean removes. Nothing farther away than `REACH` pixels has any effect, so sky or a border leaves the rest of
a photo alone.
"""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from rsnet.ops.fusion import stored

CELL = 16  # The mean is found on a grid of cells with this side, and interpolated between them.
WINDOW = (1.0, 2.0, 3.0, 4.0, 3.0, 2.0, 1.0)  # The weights of neighbouring cells, along each axis.
REACH = CELL * (len(WINDOW) // 2 + 2)
FLOOR = 0.06  # Added before the logarithm, so that the noise in the darkest pixels is not magnified.
UNIT = 0.2  # The difference in log brightness that the network sees as 1.


def standardise(image: Float[Array, "h w c"], region: Float[Array, "h w 1"]) -> Float[Array, "h w c"]:
    """The network's input for a photo, a tile or a crop.

    Args:
        image: Values from 0 to 1.
        region: 1 where the image counts, and 0 in its padding and outside its field of view.

    Returns:
        The local contrast inside the region, and 0 outside it.
    """
    height, width, _ = image.shape
    logarithm = stored(lambda x, inside: jnp.log(jnp.maximum(x, 0) + FLOOR) * inside, image, region)
    mean = stored(lambda x, inside: _window_sums(x) / jnp.maximum(_window_sums(inside), 1e-6), logarithm, region)
    mean = _interpolate(stored(lambda cells: _interpolate(cells, axis=1), mean), axis=0)
    return (logarithm - mean[:height, :width]) * region / UNIT


def _window_sums(values: Float[Array, "h w c"]) -> Float[Array, "rows columns c"]:
    """The weighted sum around each cell, and around a ring of further cells that the interpolation needs."""
    height, width, channels = values.shape
    if height % CELL or width % CELL:
        values = jnp.pad(values, ((0, -height % CELL), (0, -width % CELL), (0, 0)))
    rows, columns = values.shape[0] // CELL, values.shape[1] // CELL
    # Rows are added first, because that runs along contiguous memory.
    sums = values.reshape(rows, CELL, -1).sum(axis=1).reshape(rows, columns, CELL, channels).sum(axis=2)
    margin = len(WINDOW) // 2 + 1
    sums = jnp.pad(sums, ((margin, margin), (margin, margin), (0, 0)))
    sums = sum(weight * sums[offset : offset + rows + 2] for offset, weight in enumerate(WINDOW))  # type: ignore[assignment]
    return sum(weight * sums[:, offset : offset + columns + 2] for offset, weight in enumerate(WINDOW))  # type: ignore[return-value]


def _interpolate(cells: Float[Array, "rows columns c"], axis: int) -> Float[Array, "h w c"]:
    """Linear interpolation along one axis, from the cells' centres to the pixels of all but the two outer cells."""
    count = cells.shape[axis] - 2
    place = ((np.arange(CELL, dtype=np.float32) + 0.5) / CELL - 0.5).reshape(CELL, *[1] * (2 - axis))
    pixels = sum(
        jnp.expand_dims(cells[(slice(None),) * axis + (slice(offset, offset + count),)], axis + 1)
        * np.maximum(1 - np.abs(place + 1 - offset), 0)
        for offset in range(3)
    )
    return jnp.reshape(pixels, (*cells.shape[:axis], count * CELL, *cells.shape[axis + 1 :]))
