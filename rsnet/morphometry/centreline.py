"""A mask's centreline: smooth segments between ends and junctions, with a width at each point."""

import dataclasses
import functools

import numpy as np
from jaxtyping import Float, Int

from rsnet.data.masks import Mask
from rsnet.morphometry import graph as graphs
from rsnet.morphometry import pixels
from rsnet.morphometry.paths import Flags, Indices, Paths, Points, Values, norm, normal, resample, unit

BASES = ("mask", "photo", "upper bound")

# Points lie a quarter of the line's width apart, and all smoothing is counted in points. So a larger picture of the
# same lines gives the same shapes, down to the spacing at which the pixel grid would show.
_SPACING = 0.5  # In half-widths.
MIN_SPACING = 0.75  # In pixels.
_SMOOTHING = 2.5
_SHARP_BEND = 0.9  # The length of the mean tangent around a turn of about 70°.
_OFF_CENTRE = 1.5  # The pixel grid can make the two halves of a chord differ by this much.


@dataclasses.dataclass(frozen=True)
class Centreline:
    """The graph that every figure is measured from. Its segments are stored one after another, piece by piece."""

    points: Points
    segments: Paths
    widths: Values
    basis: Indices  # What each width rests on, as an index into `BASES`.
    is_clear: Flags  # Whether a point is far enough from junctions and tips to have a width of its own.
    nodes: Int[np.ndarray, "segments 2"]  # An id for each segment's start and end. Segments that meet share one.
    piece: Indices  # Of each segment, numbered as `pixels.find_runs` does.

    @functools.cached_property
    def pieces(self) -> Paths:
        """The division of the points into pieces."""
        return Paths(np.bincount(self.piece[self.segments.owner]))

    @functools.cached_property
    def lengths(self) -> Values:
        """The length that each point stands for. They sum to the length from tip to tip."""
        steps = norm(self.segments.steps(self.points))
        return (steps + np.roll(steps, -1)) / 2

    @functools.cached_property
    def directions(self) -> Points:
        return _tangents(self.segments, self.points)

    @functools.cached_property
    def degrees(self) -> Int[np.ndarray, "segments 2"]:
        """How many segments meet at each segment's start and end. A closed loop without a junction has 2."""
        return np.bincount(self.nodes.ravel())[self.nodes]

    @functools.cached_property
    def tips(self) -> Indices:
        """The points at which a line ends."""
        return self.segments.ends[self.degrees == 1]

    @functools.cached_property
    def junctions(self) -> Indices:
        """One point at each junction."""
        is_junction = self.degrees > 2
        return self.segments.ends[is_junction][np.unique(self.nodes[is_junction], return_index=True)[1]]

    @property
    def branches(self) -> int:
        return len(self.junctions)

    def scaled(self, spacing: tuple[float, float]) -> "Centreline":
        """The same lines in physical units, given a pixel's height and width."""
        # An area is length times width, so widths grow by the factor of areas over that of lengths.
        stretch = np.where(self.directions.any(axis=1), norm(self.directions * spacing), spacing[1])
        return dataclasses.replace(self, points=self.points * spacing, widths=self.widths * np.prod(spacing) / stretch)


def trace(mask: Mask) -> Centreline:
    """Finds the centreline of a boolean mask (h, w), in pixels."""
    if not mask.any():
        none = np.zeros(0, int)
        return Centreline(np.zeros((0, 2)), Paths(none), np.zeros(0), none, none > 0, none.reshape(0, 2), none)
    runs = pixels.find_runs(mask)
    mask = pixels.fill_small_holes(mask, runs)
    graph = graphs.simplify(graphs.skeleton_graph(mask, runs))
    paths, points, radii, margins = _from_tip_to_tip(mask, graph)

    spacing = np.maximum(_SPACING * np.minimum(radii, np.roll(radii, 1)), MIN_SPACING)
    segments, values = resample(paths, np.c_[points, radii], norm(paths.steps(points)) / spacing)
    points, radii = segments.smooth(values[:, :2], _SMOOTHING), values[:, 2]
    # Smoothing cuts corners. Adding back the smoothed remainder restores bends, but not the pixels' steps.
    points += segments.smooth(values[:, :2] - points, _SMOOTHING)

    is_clear = (segments.from_ends(points) >= margins[segments.owner]).all(axis=1)
    widths = _widths(mask, segments, points, radii, is_clear)
    basis, piece = np.full(len(points), BASES.index("mask")), graph.vertices.piece[graph.nodes[:, 0]]
    return Centreline(points, segments, widths, basis, is_clear, graph.nodes, piece)


def _tangents(paths: Paths, points: Points) -> Points:
    steps = paths.steps(points)
    return unit(steps + np.roll(steps, -1, axis=0))


def _from_tip_to_tip(mask: Mask, graph: graphs.Graph) -> tuple[Paths, Points, Values, Float[np.ndarray, "paths 2"]]:
    """Redraws the ends of the skeleton's paths, where thinning bends them or stops short.

    Returns:
        The paths, their points and half-widths, and how far from each end a width cannot be measured.
    """
    paths, is_tip, is_junction = graph.paths, graph.degrees == 1, graph.degrees > 2
    points, radii = graph.vertices.points[graph.route], graph.vertices.radii[graph.route]
    distances = paths.from_ends(points)

    # Near a tip the skeleton often turns towards a corner. That part lies within a line's width of the tip.
    is_near_tip = distances + radii[paths.ends][paths.owner] < 2 * radii[:, None]
    hooks = np.maximum.reduceat(distances * is_near_tip, paths.first)
    hooks = np.minimum(hooks, distances[paths.last, :1] / 3)
    # Inside a junction each path runs straight to the centre. Where junctions were joined, its first step is long.
    seconds = paths.ends + np.array([1, -1])
    entry_radii = radii[seconds]
    inside = distances[seconds, [0, 1]] + entry_radii
    keep = (distances >= np.where(is_tip, hooks, inside * is_junction)[paths.owner]).all(axis=1)
    keep[paths.ends] = True
    bases, base_radii = (paths.inward(points, values, hooks * is_tip) for values in (points, radii))
    behind = paths.inward(points, points, hooks + np.maximum(2 * base_radii, 4))

    points[paths.ends[is_tip]] = _tips(mask, bases[is_tip], unit(bases - behind)[is_tip], base_radii[is_tip])
    radii[paths.ends] = base_radii
    margins = np.where(is_junction, inside + entry_radii / 2, base_radii * is_tip)
    return paths.select(keep), points[keep], radii[keep], margins


def _tips(mask: Mask, bases: Points, outward: Points, radii: Values) -> Points:
    """Where the lines that run outward from `bases` leave the mask."""
    beyond = pixels.reach(mask, bases, outward, radii)
    # A straight ray drifts off the centre of a curved line, so it is centred again just before the end.
    probes, sideways = bases + np.maximum(beyond - radii, 0)[:, None] * outward, normal(outward)
    left, right = pixels.reach_both_ways(mask, probes, sideways, radii)
    # Half a pixel is no drift: the skeleton of a line of even width lies that far off its centre all along.
    drift = np.clip((left - right) / 2, -radii / 2, radii / 2) * (np.abs(left - right) > 1.1)
    return bases + beyond[:, None] * outward + drift[:, None] * sideways


def _widths(mask: Mask, segments: Paths, points: Points, radii: Values, is_clear: Flags) -> Values:
    """The chord across the line at each clear point. The other points take the nearest such width."""
    # A segment that has no clear point is a blob or a short link. It is measured once, in its middle.
    middles = segments.ends.sum(axis=1)[segments.sum(is_clear) == 0] // 2
    is_measured = is_clear.copy()
    is_measured[middles] = True
    tangents = _tangents(segments, points)
    starts, normals, own = points[is_measured], normal(tangents[is_measured]), radii[is_measured]
    left, right = pixels.reach_both_ways(mask, starts, normals, own)
    chords = np.zeros(len(points))
    # At a bump, one half of the chord runs out into it instead of across the line.
    chords[is_measured] = np.clip(left + right, 0.5, 2 * np.minimum(left, right) + _OFF_CENTRE)
    # In a sharp bend or a blob no direction is across the line, so the width is that of the largest disc that fits.
    is_bent = norm(segments.window_sum(tangents, 4)) < _SHARP_BEND * segments.window_sum(np.ones(len(points)), 4)
    is_bent[middles] = True
    chords = segments.fill(np.where(is_bent, np.minimum(chords, 2 * radii + 0.5), chords), is_measured)
    # Averaging removes the half pixel that the grid adds or takes, and no more, so a short opening keeps its width.
    return segments.fill(np.clip(segments.window_mean(chords, 4), chords - 0.5, chords + 0.5), is_measured)
