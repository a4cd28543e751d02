"""A mask's pieces, holes and rim. Thin structures cover few pixels, so these work on runs, not on label images."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Int
from scipy import ndimage, sparse, spatial
from scipy.sparse import csgraph

from rsnet.data.masks import Mask
from rsnet.morphometry.paths import Flags, Indices, Paths, Points, Values
from rsnet.runtime import files

_ALWAYS_FILLED = 4  # The area of a hole that is a flaw in a line of any width.
_RAY_STEP = 0.5
MANY_POINTS = 5000  # With fewer, Python itself takes the time, and a second thread would only wait for it.


def components(edges: Int[np.ndarray, "e 2"], count: int) -> Int[np.ndarray, " count"]:
    """The connected component of each of `count` vertices, numbered in the order of their first vertices."""
    return csgraph.connected_components(adjacency(edges, count), directed=False)[1]


def adjacency(edges: Int[np.ndarray, "e 2"], count: int) -> sparse.csr_array:
    """A graph in the very form that `csgraph` works on. On a small mask, converting it would take most of the time."""
    starts = np.bincount(edges[:, 0] + 1, minlength=count + 1).cumsum(dtype=np.int32)
    targets = edges[np.argsort(edges[:, 0], kind="stable"), 1].astype(np.int32)
    return sparse.csr_array((np.ones(len(edges)), targets, starts), shape=(count, count))


def coordinates(mask: Mask) -> Int[np.ndarray, "n 2"]:
    """Like `np.argwhere`, and several times as fast."""
    return np.stack(np.divmod(np.flatnonzero(mask), mask.shape[1]), axis=1)


class Runs(NamedTuple):
    """Horizontal runs of set pixels, in reading order, and the connected piece that each belongs to."""

    starts: Indices  # Flat indices into rows of `stride` pixels, which end in one spare pixel.
    stops: Indices
    stride: int
    piece: Indices

    def areas(self) -> Values:
        return np.bincount(self.piece, self.stops - self.starts)

    def heads(self) -> Int[np.ndarray, "runs 2"]:
        """The first pixel of each run."""
        return np.stack(np.divmod(self.starts, self.stride), axis=1)

    def piece_at(self, pixels: Int[np.ndarray, "n 2"]) -> Indices:
        """The piece of each of these set pixels."""
        return self.piece[np.searchsorted(self.starts, pixels @ [self.stride, 1], "right") - 1]

    def painted(self, mask: Mask, chosen: Flags, value: bool) -> Mask:
        """The mask with the chosen pieces set to `value`."""
        if not chosen.any():
            return mask
        is_chosen = chosen[self.piece]
        runs = Paths((self.stops - self.starts)[is_chosen])
        mask = mask.copy()
        mask[np.divmod(self.starts[is_chosen][runs.owner] + runs.rank, self.stride)] = value
        return mask


def find_runs(mask: Mask, diagonal: bool = True) -> Runs:
    """The mask's runs. Pixels that touch only at a corner are connected if `diagonal` is set."""
    stride = mask.shape[1] + 1
    starts, stops = np.flatnonzero(np.diff(mask, axis=1, prepend=False, append=False)).reshape(-1, 2).T
    # Each run touches a consecutive range of the runs in the next row.
    lowest = np.searchsorted(stops, starts + stride - diagonal, "right")
    touching = Paths(np.searchsorted(starts, stops + stride + diagonal) - lowest)
    edges = np.stack([touching.owner, lowest[touching.owner] + touching.rank], axis=1)
    return Runs(starts, stops, stride, components(edges, len(starts)))


def sample(mask: Mask, points: np.ndarray, order: int = 1, outside: int = 0) -> np.ndarray:
    """The mask between its pixels, interpolated linearly or, with order 0, at the nearest one."""
    where = points.transpose(-1, *range(points.ndim - 1))
    return ndimage.map_coordinates(mask.view(np.uint8), where, np.float32, order, "grid-constant", outside)


def fill_small_holes(mask: Mask, runs: Runs) -> Mask:
    """Fills each hole that is smaller than the walls around it, which would otherwise split the line in two.

    `runs` are the mask's. Their `piece_at` holds for the filled mask too.
    """
    gaps = find_runs(~mask, diagonal=False)
    if not len(gaps.starts):
        return mask
    order = np.argsort(gaps.piece, kind="stable")
    holes = Paths(np.bincount(gaps.piece))
    low = np.minimum.reduceat(gaps.heads()[order], holes.first)
    high = np.maximum.reduceat(np.stack(np.divmod(gaps.stops[order] - 1, gaps.stride), axis=1), holes.first)
    is_enclosed = np.logical_and.reduce((low > 0) & (high + 1 < mask.shape), axis=1)
    # A hole with an island in it stays, so that no pieces join. Left of a piece's first pixel lies the gap around it.
    firsts = runs.heads()[np.unique(runs.piece, return_index=True)[1]]
    is_enclosed[gaps.piece_at(firsts[firsts[:, 1] > 0] - [0, 1])] = False
    # The walls are thicker than the hole where they reach a circle of three times its size.
    angles = np.linspace(0, 2 * np.pi, 16, endpoint=False)
    circle = 1.5 * np.stack([np.sin(angles), np.cos(angles)], axis=1)
    size = (high - low).max(axis=1) + 1
    walls = sample(mask, (low + high)[:, None] / 2 + size[:, None, None] * circle).mean(axis=1)
    return gaps.painted(mask, is_enclosed & ((gaps.areas() <= _ALWAYS_FILLED) | (walls > 0.5)), True)


def rim(mask: Mask) -> spatial.KDTree:
    """A search tree of the set pixels that lie beside the background or the border."""
    is_rim = mask.copy()
    is_rim[1:-1, 1:-1] &= ~(mask[:-2, 1:-1] & mask[2:, 1:-1] & mask[1:-1, :-2] & mask[1:-1, 2:])
    return spatial.KDTree(coordinates(is_rim), leafsize=32, balanced_tree=False, compact_nodes=False)


def reach(mask: Mask, points: Points, directions: Points, radii: Values) -> Values:
    """How far the mask extends from each point, to a fraction of a pixel: its integral along the ray.

    `radii` are the structure's half-widths near the points. A ray stops at the first gap, or after three radii.
    """
    covered = np.maximum(0.7 * radii - 1.5, 0)  # The ray is surely inside this far.
    rays, distance, ceiling = np.arange(len(points)), covered + _RAY_STEP / 2, np.ones(len(points))
    while len(rays):
        value = np.minimum(sample(mask, points[rays] + distance[:, None] * directions[rays]), ceiling)
        covered[rays] += value * _RAY_STEP
        # A ray that has left the mask may only fade, so that it does not count a neighbouring line.
        ceiling = np.where((value < 0.5) & (distance > 0.7), value, 1)
        goes_on = (ceiling > 0.05) & (distance < 3 * radii[rays] + 2)
        rays, distance, ceiling = rays[goes_on], distance[goes_on] + _RAY_STEP, ceiling[goes_on]
    return covered


def reach_both_ways(mask: Mask, points: Points, directions: Points, radii: Values) -> list[Values]:
    """`reach` along the directions, and against them."""
    if len(points) >= MANY_POINTS:
        return files.map_all(lambda side: reach(mask, points, side * directions, radii), (1, -1))
    return np.split(reach(mask, np.r_[points, points], np.r_[directions, -directions], np.r_[radii, radii]), 2)
