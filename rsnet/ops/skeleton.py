"""Guo–Hall thinning (Comm. ACM 32(3), 1989), on 32 pixels per machine word."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Shaped, UInt32

_WORD = 32
Words = UInt32[Array, "rows w"]


@jax.jit
def skeletonize(mask: Shaped[ArrayLike, "h w"]) -> Bool[Array, "h w"]:
    """The one-pixel-wide, 8-connected skeleton. Equal to `skimage.morphology.thin`."""
    pixels = jnp.asarray(mask) != 0
    height, width = pixels.shape
    # A word holds 32 pixels of one column, so packing and unpacking work on whole contiguous rows.
    strips = jnp.pad(pixels, ((0, -height % _WORD), (0, 0))).reshape(-1, _WORD, width)
    bit = jnp.arange(_WORD, dtype=jnp.uint32)[:, None]
    words = sum((strips[:, i].astype(jnp.uint32) << i for i in range(_WORD)), jnp.uint32(0))

    def thin_once(carry: tuple[Words, Array]) -> tuple[Words, Array]:
        before, _ = carry
        after = _peel(_peel(before, side=0), side=4)
        return after, (after != before).any()

    words, _ = lax.while_loop(lambda carry: carry[1], thin_once, (words, jnp.bool_(True)))
    return ((words[:, None] >> bit) & 1).astype(bool).reshape(-1, width)[:height]


def _peel(words: Words, side: int) -> Words:
    """One sub-iteration: clears the removable pixels that face neighbour `side` (0 east, 4 west)."""
    n = _neighbours(words)
    n += n
    corners = (0, 2, 4, 6)
    crossings = _tally(*(~n[i] & (n[i + 1] | n[i + 2]) for i in corners))
    first = _tally(*(n[i] | n[i + 1] for i in corners))
    second = _tally(*(n[i + 1] | n[i + 2] for i in corners))
    keeps_connectivity = crossings[0] & ~crossings[1]
    is_not_tip_or_interior = first[1] & second[1] & ~(first[2] & second[2])
    faces_side = ~((n[side + 1] | n[side + 2] | ~n[side + 7]) & n[side])
    return words & ~(keeps_connectivity & is_not_tip_or_interior & faces_side)


def _neighbours(words: Words) -> list[Words]:
    """The eight neighbours of every pixel, anticlockwise from east."""
    padded = lax.optimization_barrier(jnp.pad(words, 1))
    level = padded[1:-1]
    north = (level << 1) | (padded[:-2] >> (_WORD - 1))
    south = (level >> 1) | (padded[2:] << (_WORD - 1))
    east, here, west = jnp.s_[:, 2:], jnp.s_[:, 1:-1], jnp.s_[:, :-2]
    return [level[east], north[east], north[here], north[west], level[west], south[west], south[here], south[east]]


def _tally(a: Words, b: Words, c: Words, d: Words) -> tuple[Words, Words, Words]:
    """Bitwise, whether at least one, at least two, and all four are set."""
    return a | b | c | d, (a & b) | (c & d) | ((a | b) & (c | d)), a & b & c & d
