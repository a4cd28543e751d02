"""Finds where a crack can grow, and in which direction."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from rsnet.ops import bits
from rsnet.ops.bits import Words
from rsnet.ops.skeleton import thin_words

SPUR_LENGTH = 8
_RADIUS = 10  # Of the window that orients a point.


class Sites(NamedTuple):
    """A fixed number of points, of which some are real."""

    points: Int[Array, "n 2"]
    is_real: Bool[Array, " n"]


def ends(skeleton: Words) -> Words:
    """The pixels with one neighbour in their 3×3 window, or none. Two that touch each other count as one."""
    ring = bits.neighbours(skeleton)
    _, two_exits = bits.tally(*(ring[i] & ~ring[i - 1] for i in range(8)))
    in_a_row = bits.tally(*(ring[i] & ring[i - 1] & ring[i - 2] for i in range(8)))[0]
    return skeleton & ~two_exits & ~in_a_row


def border_margin(half_thickness: Array) -> Array:
    """Where a crack leaves the image, its skeleton ends within this distance of the border. That is no tip."""
    return 3 + 1.5 * half_thickness


def prune(skeleton: Words, length: int = SPUR_LENGTH) -> Words:
    """Removes side branches up to `length`: wears down every end, then regrows the ends that are left."""
    core = lax.fori_loop(0, length, lambda _, words: words & ~ends(words), skeleton)
    worn = skeleton & ~core
    return core | lax.fori_loop(0, length, lambda _, words: bits.dilate(words) & worn, ends(core))


def backbone(mask: Bool[Array, "h w"]) -> Bool[Array, "h w"]:
    """A mask's skeleton without its spurs. A piece that is no longer than a spur keeps its own."""
    raw = thin_words(bits.pack(mask))
    pruned = prune(raw)
    spurs = lax.fori_loop(0, SPUR_LENGTH, lambda _, words: bits.dilate(words) & raw, pruned)
    return bits.unpack(pruned | (raw & ~spurs), len(mask))


def pick(words: Words, ranks: Int[Array, " n"]) -> Sites:
    """The set pixels with the given ranks, counted column by column. Only their own columns are unpacked."""
    per_column = lax.population_count(words).sum(axis=0, dtype=jnp.int32)
    totals = per_column.cumsum()
    columns = jnp.minimum((totals <= ranks[:, None]).sum(axis=1), len(totals) - 1)
    within = ranks - (totals - per_column)[columns]
    picked = words[:, columns]
    counts = lax.population_count(picked).astype(jnp.int32)
    word = jnp.minimum((counts.cumsum(axis=0) <= within).sum(axis=0), len(words) - 1)
    own = jnp.arange(len(ranks))
    within -= (counts.cumsum(axis=0) - counts)[word, own]
    up_to_bit = picked[word, own][:, None] << (31 - jnp.arange(32, dtype=jnp.uint32))
    bit = (lax.population_count(up_to_bit) <= within[:, None]).sum(axis=1)
    return Sites(jnp.stack([32 * word + jnp.minimum(bit, 31), columns], axis=1), ranks < totals[-1])


def is_set(words: Words, rows: Int[Array, "*shape"], columns: Int[Array, "*shape"]) -> Bool[Array, "*shape"]:
    """Pixels outside the image are not set."""
    return ((_word_at(words, rows >> 5, columns) >> (rows & 31).astype(jnp.uint32)) & 1).astype(bool)


def _word_at(words: Words, rows: Array, columns: Array) -> Array:
    return words.at[rows, columns].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def orient(skeleton: Words, point: Int[Array, " 2"]) -> tuple[Float[Array, ""], Float[Array, ""]]:
    """The heading of the branch at `point`, away from its own pixels, and how far the branch is from straight.

    The heading is that of the leading eigenvector of the covariance of the branch's pixels in a window. The
    second value is the ratio of the two standard deviations.
    """
    offsets = jnp.arange(-_RADIUS, _RADIUS + 1)
    rows, columns = jnp.broadcast_arrays(offsets[:, None], offsets[None, :])
    # The window fits in one word per column, so following the branch takes a few shifts a step.
    column_bit = jnp.uint32(1) << jnp.arange(len(offsets), dtype=jnp.uint32)[:, None]
    top = point[0] - _RADIUS
    upper, lower = (_word_at(skeleton, (top >> 5) + below, point[1] + offsets) for below in (0, 1))
    skipped = (top & 31).astype(jnp.uint32)
    window = ((upper >> skipped) | (lower << (31 - skipped) << 1)) & (2 ** len(offsets) - 1)

    def follow(_: int, reached: Array) -> Array:
        tall = jnp.pad(reached | (reached << 1) | (reached >> 1), 1)
        return (tall[:-2] | tall[1:-1] | tall[2:]) & window

    branch = (lax.fori_loop(0, _RADIUS, follow, jnp.where(offsets == 0, column_bit[_RADIUS, 0], 0)) & column_bit) != 0
    weights = branch / jnp.maximum(branch.sum(), 1)
    centre = (weights * rows).sum(), (weights * columns).sum()
    down, across = rows - centre[0], columns - centre[1]
    vertical, mixed, horizontal = ((weights * a * b).sum() for a, b in ((down, down), (down, across), (across, across)))
    heading = jnp.arctan2(2 * mixed, vertical - horizontal) / 2
    is_inward = centre[0] * jnp.cos(heading) + centre[1] * jnp.sin(heading) > 0
    middle, gap = (vertical + horizontal) / 2, jnp.hypot((vertical - horizontal) / 2, mixed)
    return heading + jnp.pi * is_inward, jnp.sqrt(jnp.maximum(middle - gap, 0) / jnp.maximum(middle + gap, 1e-6))


orient_all = jax.vmap(orient, (None, 0))
