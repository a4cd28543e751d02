"""Shapes that bound the number of compilations, and overlapping tiles for large images."""

import functools
import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Shaped
from numpy.typing import DTypeLike

QUANTUM = 128
_ALIGNMENT = 64  # In bytes.


def round_up(length: int, multiple: int) -> int:
    return -(-length // multiple) * multiple


def bucket(length: int) -> int:
    """The padded length for a side: a multiple of 128, with at most eight choices per doubling."""
    return round_up(length, max(QUANTUM, 2 ** (length.bit_length() - 4)))


def aligned_empty(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Like `np.empty`, but aligned, so that JAX on a CPU takes the array over without copying it."""
    memory = np.empty(math.prod(shape) * np.dtype(dtype).itemsize + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, memory, offset=-memory.ctypes.data % _ALIGNMENT)


def pad_to_bucket(array: Shaped[np.ndarray, "h w *c"]) -> Shaped[np.ndarray, "h_out w_out *c"]:
    """Adds zeros below and to the right."""
    height, width = array.shape[:2]
    if (bucket(height), bucket(width)) == (height, width):
        return array
    padded = aligned_empty((bucket(height), bucket(width), *array.shape[2:]), array.dtype)
    padded[:height, :width], padded[:height, width:], padded[height:] = array, 0, 0
    return padded


class Tiling(NamedTuple):
    """Equal tiles along one axis. At every position, the weights of the tiles that cover it sum to one."""

    starts: list[int]
    weights: Float[np.ndarray, "tiles size"]


@functools.lru_cache(maxsize=64)
def plan_tiles(length: int, limit: int, overlap: int = QUANTUM) -> Tiling:
    """Covers `length`, a multiple of 128, with the fewest tiles of at most `limit` that overlap by `overlap`.

    Tiles start on multiples of 128, so a network pools the same pixels together as in the whole image.
    """
    count = 1 if length <= limit else math.ceil((length - overlap) / (limit - overlap))
    size = round_up(math.ceil((length + (count - 1) * overlap) / count), QUANTUM)
    slack = (length - size) // QUANTUM
    starts = [slack * i // max(count - 1, 1) * QUANTUM for i in range(count)]
    # The fourth power leaves almost no weight near a tile's edge, where the network lacks context.
    ramp = np.minimum((np.minimum(np.arange(size), np.arange(size)[::-1]) + 1) / overlap, 1) ** 4
    total = np.zeros(length)
    for start in starts:
        total[start : start + size] += ramp
    return Tiling(starts, np.stack([ramp / total[start : start + size] for start in starts]).astype(np.float32))
