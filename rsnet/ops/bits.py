"""Binary morphology on 32 pixels per machine word."""

import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Int, Shaped, UInt32

from rsnet.ops.fusion import stored
from rsnet.runtime import executables

_WORD = 32
Words = UInt32[Array, "rows w"]


def pack(mask: Shaped[ArrayLike, "h w"]) -> Words:
    """A word holds 32 pixels of one column, so packing and unpacking work on whole contiguous rows."""
    pixels = jnp.asarray(mask) != 0
    strips = jnp.pad(pixels, ((0, -len(pixels) % _WORD), (0, 0))).reshape(-1, _WORD, pixels.shape[1])
    return sum((strips[:, i].astype(jnp.uint32) << i for i in range(_WORD)), jnp.uint32(0))


def unpack(words: Words, height: int) -> Bool[Array, "h w"]:
    bit = jnp.arange(_WORD, dtype=jnp.uint32)[:, None]
    return ((words[:, None] >> bit) & 1).astype(bool).reshape(-1, words.shape[1])[:height]


def count(words: Words) -> Int[Array, ""]:
    """The number of set pixels."""
    return lax.population_count(words).sum(dtype=jnp.int32)


def _from_north_and_south(padded: UInt32[Array, "padded_rows w"]) -> tuple[Words, Words]:
    """Every pixel's neighbour above, and below, given one more row of words on each side."""
    level = padded[1:-1]
    return (level << 1) | (padded[:-2] >> (_WORD - 1)), (level >> 1) | (padded[2:] << (_WORD - 1))


def neighbours(words: Words) -> list[Words]:
    """The eight neighbours of every pixel, anticlockwise from east."""
    padded = stored(lambda x: jnp.pad(x, 1), words)
    level, (north, south) = padded[1:-1], _from_north_and_south(padded)
    east, here, west = jnp.s_[:, 2:], jnp.s_[:, 1:-1], jnp.s_[:, :-2]
    return [level[east], north[east], north[here], north[west], level[west], south[west], south[here], south[east]]


def tally(*planes: Words) -> tuple[Words, Words]:
    """Bitwise, whether at least one and at least two of the planes are set."""
    one, two = planes[0], jnp.zeros_like(planes[0])
    for plane in planes[1:]:
        one, two = one | plane, two | (one & plane)
    return one, two


def dilate(words: Words) -> Words:
    return tally(words, *neighbours(words))[0]


def within(words: Words, squared_distance: int) -> Words:
    """The pixels that are at most this far from a set one. The disc is built from columns, the shortest first."""
    reach, width = math.isqrt(squared_distance), words.shape[1]

    def lengthen(columns: Words) -> Words:
        return tally(columns, *_from_north_and_south(jnp.pad(columns, ((1, 1), (0, 0)))))[0]

    columns, half_height, near = jnp.pad(words, ((0, 0), (reach, reach))), 0, words
    for offset in range(reach, -1, -1):
        while offset**2 + (half_height + 1) ** 2 <= squared_distance:
            columns, half_height = stored(lengthen, columns), half_height + 1
        near |= columns[:, reach - offset :][:, :width] | columns[:, reach + offset :][:, :width]
    return near


def until_stable(change: Callable[[Words], Words], words: Words) -> Words:
    def once(carry: tuple[Words, Array]) -> tuple[Words, Array]:
        after = change(carry[0])
        return after, (after != carry[0]).any()

    return lax.while_loop(lambda carry: carry[1], once, (words, jnp.bool_(True)))[0]


@executables.jit()
def connected_to(seeds: Bool[ArrayLike, "h w"], mask: Bool[ArrayLike, "h w"]) -> Bool[Array, "h w"]:
    """The 8-connected pieces of `mask` that hold a seed.

    Args:
        seeds: Boolean, (h, w).
        mask: Boolean, (h, w).

    Returns:
        A boolean mask, (h, w).
    """
    allowed = pack(mask)
    return unpack(until_stable(lambda words: dilate(words) & allowed, pack(seeds) & allowed), jnp.shape(mask)[0])
