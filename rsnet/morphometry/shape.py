"""How winding, how branched and how space-filling a centreline is. Lengths are in the unit of its points."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from rsnet.morphometry import graph
from rsnet.morphometry.centreline import Centreline
from rsnet.morphometry.paths import Flags, Indices, Paths, Points, Values, dot, norm, ratio, resample

PerPath = Float[np.ndarray, " paths"]
_CURVATURE_SMOOTHING = 5  # In points. A second derivative magnifies what is left of the pixel grid.
_LEAST_TURN = 0.01  # In radians a point. A line must turn the other way by this much to start a new bend.
_SMALLEST_BOX = 4  # In pixels.
_BOX_RANGE = (1 / 64, 1 / 4)  # As shares of the network's extent.
_OFFSETS = 8  # Of the grid, along each axis.


class Winding(NamedTuple):
    """Figures for each of some paths. One that a path is too short or too closed to have is NaN."""

    length: PerPath
    chord: Float[np.ndarray, "paths 2"]
    tortuosity: PerPath
    squared_curvature: PerPath
    curvature_length: PerPath  # The length that the curvature was seen over.
    tortuosity_density: PerPath


def winding(paths: Paths, points: Points, widths: Values, spacing: float) -> Winding:
    """Length over chord, mean squared curvature (Hart et al., 1999) and tortuosity density (Grisan et al., 2008).

    Curvature has a meaning only at a stated scale. It is seen at points `spacing` apart, after smoothing over five.
    """
    steps = norm(paths.steps(points))
    length, chord = paths.sum(steps), points[paths.last] - points[paths.first]
    # The ends of a loop meet, or nearly so, and its tortuosity would be without bound.
    is_closed = (norm(chord) < paths.sum(widths) / paths.counts) & (2 * norm(chord) < length)
    tortuosity = np.maximum(ratio(length, norm(chord) * ~is_closed), 1)

    paths, points = resample(paths, points, steps / spacing)
    points = paths.smooth(points, _CURVATURE_SMOOTHING)
    before = paths.steps(points)
    after = np.roll(before, -1, axis=0)
    turns = np.arctan2(before[:, 0] * after[:, 1] - before[:, 1] * after[:, 0], dot(before, after) + 1e-300)
    spans = (norm(before) + norm(after)) / 2
    # Smoothing flattens a path towards its fixed ends. `response` is how much of a constant curvature survives.
    response = np.ones(len(points))
    response[paths.ends] = 0
    response = paths.smooth(response, _CURVATURE_SMOOTHING)
    seen = paths.sum(spans * response**2) * (paths.counts > 3 * _CURVATURE_SMOOTHING)
    squared_curvature = ratio(paths.sum(turns**2 / np.maximum(spans, 1e-300)), seen)
    density = ratio(_excess_of_bends(paths, points, norm(before), turns), length * ~is_closed)
    return Winding(length, chord, tortuosity, squared_curvature, seen, density)


def _excess_of_bends(paths: Paths, points: Points, steps: Values, turns: Values) -> PerPath:
    """(n − 1) / n × Σ (length / chord − 1), over the n stretches in which a path turns one way."""
    side = paths.fill(np.sign(turns), np.abs(turns) > _LEAST_TURN)
    side[paths.sum(np.abs(turns) > _LEAST_TURN)[paths.owner] == 0] = 0
    bends = Paths.starting_at((paths.rank == 0) | (side != np.roll(side, 1)))
    path = paths.owner[bends.first]
    starts = np.maximum(bends.first - 1, paths.first[path])
    excess = np.nan_to_num(ratio(bends.sum(steps), norm(points[bends.last] - points[starts])) - 1)
    return (1 - 1 / np.bincount(path, minlength=len(paths))) * np.bincount(path, excess, len(paths))


def orientation(vectors: Float[np.ndarray, "n 2"]) -> Values:
    """Degrees from the horizontal, anticlockwise as the picture is seen, from 0 up to 180."""
    # Rounding first keeps a horizontal line at 0, where an error in the last bit would turn it to 180.
    return np.round(np.degrees(np.arctan2(-vectors[:, 0], vectors[:, 1])), 2) % 180


def main_axes(groups: Paths, points: Points, weights: Values) -> tuple[Points, Points]:
    """Each group's centroid, and the direction in which its points spread most."""
    weights = weights / groups.sum(weights)[groups.owner]
    centres = np.stack([groups.sum(weights * axis) for axis in points.T], axis=1)
    down, across = (points - centres[groups.owner]).T
    angle = np.arctan2(groups.sum(2 * weights * down * across), groups.sum(weights * (across**2 - down**2))) / 2
    return centres, np.stack([np.sin(angle), np.cos(angle)], axis=1)


def branching_angles(lines: Centreline) -> tuple[Indices, Values]:
    """A point at each fork, and the angle there between the two daughters, in degrees.

    The parent is the arm that is clearly the widest or, if none is, the one opposite the narrowest gap.
    """
    trios, radii = graph.forks(lines.nodes), lines.widths / 2
    if not len(trios):
        return np.zeros(0, int), np.zeros(0)
    widest = np.zeros(lines.nodes.max() + 1)
    np.maximum.at(widest, lines.nodes, lines.widths[lines.segments.ends])
    directions, half_widths = graph.arms(lines.segments, lines.points, radii, widest[lines.nodes])
    directions, half_widths = directions.reshape(-1, 2)[trios], half_widths.ravel()[trios]
    opposite = np.degrees(np.arccos(dot(np.roll(directions, 1, axis=1), np.roll(directions, 2, axis=1)).clip(-1, 1)))
    ranked = np.sort(half_widths, axis=1)
    parent = np.where(ranked[:, 2] > 1.3 * ranked[:, 1], half_widths.argmax(axis=1), opposite.argmin(axis=1))
    return lines.segments.ends.ravel()[trios[:, 0]], opposite[np.arange(len(trios)), parent]


def cut(paths: Paths, keep: Flags) -> Paths:
    """The division of `points[keep]` into the stretches that are left of the paths."""
    return Paths.starting_at(((paths.rank == 0) | ~np.roll(keep, 1))[keep])


def fractal_dimension(paths: Paths, points: Points, pixel: float = 1) -> tuple[float, float, float]:
    """The box-counting dimension, and the smallest and the largest box. All are NaN if the lines are too small.

    The boxes are shares of the lines' own extent, so neither the frame nor the resolution sets the range.
    """
    steps = norm(paths.steps(points))
    if not steps.any():
        return np.nan, np.nan, np.nan
    spread = np.average(norm(points - np.average(points, 0, steps)) ** 2, weights=steps)
    extent = np.sqrt(12 * spread)  # For a straight line, this is its length.
    smallest, largest = max(_BOX_RANGE[0] * extent, _SMALLEST_BOX * pixel), _BOX_RANGE[1] * extent
    if largest < 3 * smallest:
        return np.nan, np.nan, np.nan
    sizes = np.geomspace(smallest, largest, 6)
    counts = [_count_boxes(resample(paths, points / size, steps * _OFFSETS / size)[1]) for size in sizes]
    # Any shape touches one box, however small it is. Without that box, a straight line gives exactly 1.
    slope = np.polyfit(np.log(sizes), np.log(np.array(counts) - 1), 1)[0]
    return -slope, smallest, largest


def _count_boxes(points: Points) -> float:
    """How many unit boxes hold a point, averaged over all offsets of the grid.

    That average is the area of the places where a box's corner can lie for the box to hold a point.
    """
    cells = ((points - points.min(axis=0)) * _OFFSETS).astype(np.int64) @ [1 << 32, 1]
    # Each point allows a square of corners. Along a row, each stretch adds what the one before it has not covered.
    stretches = np.sort(cells[:, None] + (np.arange(_OFFSETS) << 32), axis=None)
    return (_OFFSETS + np.minimum(np.diff(stretches), _OFFSETS).sum()) / _OFFSETS**2
