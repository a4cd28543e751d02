"""Binary morphology on 32 pixels per machine word."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Shaped, UInt32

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


def neighbours(words: Words) -> list[Words]:
    """The eight neighbours of every pixel, anticlockwise from east."""
    padded = stored(lambda x: jnp.pad(x, 1), words)
    level = padded[1:-1]
    north = (level << 1) | (padded[:-2] >> (_WORD - 1))
    south = (level >> 1) | (padded[2:] << (_WORD - 1))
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
