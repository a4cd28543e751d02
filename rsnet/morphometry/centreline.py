"""A mask's centreline, with a length and a width at each of its pixels."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy import ndimage, sparse, spatial
from scipy.sparse import csgraph

from rsnet import ops
from rsnet.data.masks import Mask
from rsnet.ops import tiles

Points = Int[np.ndarray, "n 2"]
_RING = np.array([(0, 1), (-1, 1), (-1, 0), (-1, -1), (0, -1), (1, -1), (1, 0), (1, 1)])
_SMOOTHING_STEPS = 5  # Directions and widths are averaged over this many pixels each way along the line.
_RIM = np.arange(-1.375, 2, 0.25)  # Where the outline can lie, relative to the distance transform.


class Centreline(NamedTuple):
    points: Points  # (row, column)
    lengths: Float[np.ndarray, " n"]  # They sum to the length from tip to tip.
    widths: Float[np.ndarray, " n"]
    directions: Float[np.ndarray, "n 2"]
    ends: int
    branches: int


def trace(mask: Mask) -> Centreline:
    height, width = mask.shape
    # Repeating the edge leaves distances as they are; a full mask is measured to its border.
    margins = [(0, tiles.bucket(side) - side) for side in mask.shape]
    distance = np.minimum(np.asarray(ops.distance_transform(np.pad(mask, margins, "edge"))), min(height, width) / 2)
    skeleton = _without_spurs(np.array(ops.skeletonize(tiles.pad_to_bucket(mask))), distance)
    points, exits = _points_and_exits(skeleton)
    if not len(points):
        return Centreline(points, np.zeros(0), np.zeros(0), np.zeros((0, 2)), 0, 0)
    nearby = _nearby(points)
    centres = nearby @ points
    down, both, across = (
        nearby @ (points[:, a] * points[:, b]) - centres[:, a] * centres[:, b] for a, b in ((0, 0), (0, 1), (1, 1))
    )
    angle = np.arctan2(2 * both, down - across) / 2  # Of the covariance's leading eigenvector.
    directions = np.stack([np.cos(angle), np.sin(angle)], axis=1)
    # An 8-connected line has one pixel for each step along its major axis.
    lengths = 1 / np.abs(directions).max(axis=1)
    radii = distance[*points.T]
    ends = exits == 1
    outward = directions[ends] * np.sign(((points - centres) * directions)[ends].sum(axis=1))[:, None]
    lengths[ends] = lengths[ends] / 2 + _reach(mask, points[ends], outward, radii[ends])
    normals = directions[:, ::-1] * [1, -1]
    chords = _reach(mask, points, normals, radii) + _reach(mask, points, -normals, radii)
    widths = nearby @ np.minimum(chords, 2 * radii + 1)
    # Thinning splits a crossing into junctions that lie within the structure's own width of each other.
    branches = _pieces(points[exits > 2], np.maximum(1.5 * radii[exits > 2], 2.9))[0]
    return Centreline(points, lengths, widths, directions, int(ends.sum()), branches)


def _points_and_exits(skeleton: Mask) -> tuple[Points, Int[np.ndarray, " n"]]:
    """The skeleton's pixels, and how many lines leave each."""
    points = np.stack(np.divmod(np.flatnonzero(skeleton), skeleton.shape[1]), axis=1)
    ring = np.pad(skeleton, 1)[*(points[:, None] + 1 + _RING).transpose(2, 0, 1)]
    exits = (ring & ~np.roll(ring, 1, axis=1)).sum(axis=1)
    # In a 2×2 block, which thinning leaves at some crossings, neighbours run together.
    return points, np.where(ring.sum(axis=1) >= 4, np.maximum(exits, 3), exits)


def _links(points: Points, radius: float | np.ndarray) -> sparse.csr_array:
    """Which points are within `radius`, which may be one per point, of each other."""
    pairs = spatial.KDTree(points).query_pairs(np.max(radius), output_type="ndarray")
    reach = np.broadcast_to(radius, len(points))[pairs].max(axis=1)
    pairs = pairs[np.linalg.norm(points[pairs[:, 0]] - points[pairs[:, 1]], axis=1) <= reach]
    links = sparse.csr_array((np.ones(len(pairs), bool), pairs.T), shape=(len(points), len(points)))
    return links + links.T + sparse.eye_array(len(points), dtype=bool)


def _pieces(points: Points, radius: float | np.ndarray) -> tuple[int, Int[np.ndarray, " n"]]:
    return (
        csgraph.connected_components(_links(points, radius), directed=False) if len(points) else (0, np.zeros(0, int))
    )


def _nearby(points: Points) -> sparse.csr_array:
    """The matrix that averages over each point's neighbours along the line."""
    reached = sparse.linalg.matrix_power(_links(points, 1.5), _SMOOTHING_STEPS).astype(float)
    return sparse.diags_array(1 / reached.sum(axis=1)) @ reached


def _without_spurs(skeleton: Mask, distance: np.ndarray) -> Mask:
    """Removes side branches that end about where the structure they leave does: they are bumps in its outline."""
    points, exits = _points_and_exits(skeleton)
    if not (exits > 2).any() or not (exits == 1).any():
        return skeleton
    gap, nearest = spatial.KDTree(points[exits > 2]).query(points)
    radius = distance[*points[exits > 2].T][nearest]
    free = gap > 1.5
    count, branch = _pieces(points[free], 1.5)
    has_tip, is_attached, is_long = (
        np.bincount(branch, test[free], count) > 0 for test in (exits == 1, gap < 2.9, gap > 1.5 * radius + 1)
    )
    is_spur = np.zeros(len(points), bool)
    is_spur[free] = (has_tip & is_attached & ~is_long)[branch]
    skeleton[*points[is_spur].T] = False
    points, exits = _points_and_exits(skeleton)
    stubs = (exits == 1) & (gap[~is_spur] <= 1.5)
    skeleton[*points[stubs].T] = False
    return np.asarray(ops.skeletonize(skeleton))


def _reach(mask: Mask, points: Points, directions: np.ndarray, radii: np.ndarray) -> Float[np.ndarray, " n"]:
    """How far the mask extends from each point, to a fraction of a pixel: its integral along the ray."""
    inner = np.maximum(radii + _RIM[0] - 0.125, 0)
    steps = inner[:, None] + (_RIM - _RIM[0] + 0.125)
    samples = points.T[..., None] + directions.T[..., None] * steps
    covered = ndimage.map_coordinates(mask.view(np.uint8), samples, np.float32, order=1, mode="grid-constant")
    return inner + 0.25 * np.minimum.accumulate(covered, axis=1).sum(axis=1)
