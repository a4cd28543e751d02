"""Guo–Hall thinning (Comm. ACM 32(3), 1989), on 32 pixels per machine word."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Shaped

from rsnet import parallel
from rsnet.ops import bits
from rsnet.ops.bits import Words
from rsnet.runtime import executables


@executables.jit()
def skeletonize(mask: Shaped[ArrayLike, "h w"]) -> Bool[Array, "h w"]:
    """The one-pixel-wide, 8-connected skeleton. Equal to `skimage.morphology.thin`.

    Args:
        mask: Nonzero on the structure, (h, w).

    Returns:
        A boolean mask, (h, w).
    """
    return bits.unpack(thin_words(bits.pack(mask)), jnp.shape(mask)[0])


def thin_words(words: Words) -> Words:
    def thin(words: Words) -> Words:
        return bits.until_stable(lambda before: _peel(_peel(before, side=0), side=4), words)

    # Side by side, every mask of a batch takes as many passes as the thickest. Only an accelerator gains from that.
    return (thin if parallel.on_accelerator() else jax.custom_batching.sequential_vmap(thin))(words)


def _peel(words: Words, side: int) -> Words:
    """One sub-iteration: clears the removable pixels that face neighbour `side` (0 east, 4 west)."""
    n = 2 * bits.neighbours(words)
    corners = (0, 2, 4, 6)
    one_crossing, more_crossings = bits.tally(*(~n[i] & (n[i + 1] | n[i + 2]) for i in corners))
    first, second = ([n[i + shift] | n[i + shift + 1] for i in corners] for shift in (0, 1))
    is_not_tip = bits.tally(*first)[1] & bits.tally(*second)[1]
    is_not_interior = bits.tally(*(~pair for pair in first + second))[0]
    faces_side = ~((n[side + 1] | n[side + 2] | ~n[side + 7]) & n[side])
    return words & ~(one_crossing & ~more_crossings & is_not_tip & is_not_interior & faces_side)
