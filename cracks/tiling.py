"""Runs a step on the tiles of a large photo that a crack touches, so that time and memory follow the crack."""

import itertools
import math
from collections.abc import Callable

import jax
import numpy as np
from jaxtyping import ArrayLike, Float, PRNGKeyArray

from rsnet.data.masks import Mask
from rsnet.ops import tiles

Window = tuple[slice, slice]
_TILE = 896
_WIDEST = 14  # The networks have learnt half-thicknesses up to about this many pixels.


def shrinkage(half_thickness: float) -> int:
    """The factor by which a photo must shrink for the networks to know a crack of this half-thickness."""
    return max(math.ceil(half_thickness / _WIDEST), 1)


def shrink_mask(mask: Mask, factor: int, keep: Callable[..., Mask] = np.any) -> Mask:
    """Pools blocks of `factor`² pixels. By default a block is set if any of its pixels is, so hairlines survive."""
    padded = np.pad(mask, [(0, -side % factor) for side in mask.shape], "edge")
    rows = keep(padded.reshape(-1, factor, padded.shape[1]), axis=1)
    return keep(rows.reshape(len(rows), -1, factor), axis=2)


def blend_tiles(
    step: Callable[[PRNGKeyArray, Window], ArrayLike], key: PRNGKeyArray, touched: Mask, elsewhere: np.ndarray
) -> Float[np.ndarray, "h w *c"]:
    """Calls `step` with a key and a window for each tile that holds a `touched` pixel, and blends the results.

    The arrays are padded to a bucket. `elsewhere` gives the values of all other tiles.
    """
    (rows, down), (columns, across) = (tiles.plan_tiles(side, _TILE) for side in touched.shape)
    result = elsewhere.astype(np.float32)
    for number, (row, column) in enumerate(itertools.product(range(len(rows)), range(len(columns)))):
        window = np.s_[rows[row] : rows[row] + down.shape[1], columns[column] : columns[column] + across.shape[1]]
        if touched[window].any():
            change = np.asarray(step(jax.random.fold_in(key, number), window)) - elsewhere[window]
            result[window] += (change.T * np.outer(across[column], down[row])).T
    return result
