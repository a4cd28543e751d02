"""Masks as unions of discs around a skeleton, and distances to masks."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from rsnet import ops
from rsnet.ops.fusion import stored

REACH = 40  # The largest radius, in pixels. Wider cracks grow in a shrunken copy of their photo.
Plane = Float[Array, "*batch h w"]
_FRACTIONS = 8  # Squared radii are rounded to eighths.
_OFFSET_BITS = 7
_NO_DISC = -(2**16)


def distance_to(mask: Bool[Array, "h w"], reach: int = REACH) -> Float[Array, "h w"]:
    """Each pixel's distance to the mask, which is exact up to `reach`."""
    return jnp.sqrt(ops.bounded_squared_distance(mask, reach).astype(jnp.float32))


def nearest_disc(
    centres: Bool[Array, "h w"], radius: Float[Array, "h w"] | float = 0.0
) -> tuple[Int[Array, "h w"], Float[Array, "h w"]]:
    """For each pixel, the centre of the disc that covers it best, by the measure radius² − distance².

    That measure is a sum over the two axes, so one pass along each finds its maximum. A pixel lies in the union of
    the discs exactly if it lies in this one. With equal radii it is simply the nearest centre.

    Returns:
        The centre's index in the flattened image, and the distance to it. Without a centre in reach, the distance is
        larger than `REACH`.
    """
    power = jnp.round(_FRACTIONS * jnp.minimum(lax.stop_gradient(radius), REACH) ** 2).astype(jnp.int32)
    # The two offsets ride along in the low bits of the number that is maximised.
    best = jnp.where(centres, power, _NO_DISC) << 2 * _OFFSET_BITS
    for axis in (0, 1):
        margins = [(REACH, REACH) if other == axis else (0, 0) for other in (0, 1)]
        padded = stored(lambda x, to=margins: jnp.pad(x, to, constant_values=_NO_DISC << 2 * _OFFSET_BITS), best)
        best = stored(lambda x, axis=axis: _best_along(x, axis), padded)
    down, across = (((best >> axis * _OFFSET_BITS) & (2**_OFFSET_BITS - 1)) - REACH for axis in (0, 1))
    rows, columns = jnp.indices(centres.shape, sparse=True)
    is_found = best >> 2 * _OFFSET_BITS > _NO_DISC
    index = jnp.where(is_found, (rows + down) * centres.shape[1] + columns + across, 0)
    return index, jnp.where(is_found, jnp.sqrt(1.0 * down**2 + across**2), 2.0 * REACH)


def _best_along(padded: Int[Array, "rows columns"], axis: int) -> Int[Array, "h w"]:
    length = padded.shape[axis] - 2 * REACH
    best = jnp.array(jnp.iinfo(jnp.int32).min)
    for start in range(2 * REACH + 1):
        change = (start << axis * _OFFSET_BITS) - (_FRACTIONS * (start - REACH) ** 2 << 2 * _OFFSET_BITS)
        best = jnp.maximum(best, lax.slice_in_dim(padded, start, start + length, axis=axis) + change)
    return best


def cover(skeleton: Bool[Array, "h w"], radius: Float[Array, "h w"]) -> tuple[Float[Array, "h w"], Float[Array, "h w"]]:
    """Puts a disc on each skeleton pixel. The result has a gradient with respect to `radius`.

    Returns:
        The radius of the disc that covers each pixel best, and the pixel's distance from that disc's centre. The pixel
        is in the mask if the first is the larger.
    """
    index, distance = nearest_disc(skeleton, radius)
    return jnp.minimum(radius, REACH).ravel().at[index].get(mode="promise_in_bounds"), distance
