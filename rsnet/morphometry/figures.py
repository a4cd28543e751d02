"""The figures of a network: a row for each segment, each piece, and the whole image or each of its zones.

A column's name ends in its unit. Positions (`x`, `y`) are always in pixels.
"""

import concurrent.futures
import math
from typing import Any, NamedTuple

import numpy as np

from rsnet.morphometry import pixels, shape
from rsnet.morphometry.analysis import Network
from rsnet.morphometry.centreline import BASES, Centreline
from rsnet.morphometry.paths import Flags, Indices, Paths, Points, Values, norm, ratio
from rsnet.morphometry.zones import Zones

Columns = dict[str, np.ndarray]
Row = dict[str, Any]
DIRECTIONS = ("horizontal", "rising", "vertical", "falling")  # Within 22.5° of 0°, 45°, 90° and 135°.
WHOLE_IMAGE = "all"


class Measured(NamedTuple):
    """One class of one image."""

    network: Network
    rows: list[Row]
    pieces: Columns
    segments: Columns


def tabulate(network: Network, zones: Zones | None = None) -> Measured:
    """All of a network's tables. NumPy lets two threads work at once, so a large one's rows are found meanwhile."""
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        rows = pool.submit(image_rows, network, zones)
        if len(network.lines.points) < pixels.MANY_POINTS:
            rows.result()
        segments = segment_columns(network, zones)
        pieces = piece_columns(network, segments)
    return Measured(network, rows.result(), pieces, segments)


def segment_columns(network: Network, zones: Zones | None = None) -> Columns:
    """A row for each segment. Its `x` and `y` are its middle."""
    lines, unit, segments = network.lines, network.scale.unit, network.lines.segments
    points = network.in_pixels.points
    winding = shape.winding(segments, lines.points, lines.widths, network.curvature_spacing)
    middles = segments.argmax(-np.abs(np.diff(segments.from_ends(lines.points))[:, 0]))
    kinds = np.array(["", "end", "loop", "junction"])[np.minimum(lines.degrees, 3)]
    return {
        "piece": lines.piece + 1,
        "segment": np.arange(len(segments)) + 1,
        **({} if zones is None else {"region": np.array(["", *zones.names])[zones.at(points[middles])]}),
        **_position("", points[middles]),
        f"length_{unit}": winding.length,
        **_width_columns(network, segments, np.arange(len(points))),
        "orientation_deg": np.where(np.isnan(winding.tortuosity), np.nan, shape.orientation(winding.chord)),
        "tortuosity": winding.tortuosity,
        f"squared_curvature_per_{unit}2": winding.squared_curvature,
        f"tortuosity_density_per_{unit}": winding.tortuosity_density,
        f"chord_{unit}": norm(winding.chord),
        "start": kinds[:, 0],
        **_position("start_", points[segments.first]),
        "end": kinds[:, 1],
        **_position("end_", points[segments.last]),
    }


def piece_columns(network: Network, segments: Columns) -> Columns:
    """A row for each piece, given those of its segments. Its `x` and `y` are its centreline's centroid."""
    lines, unit, pieces = network.lines, network.scale.unit, network.lines.pieces
    centres, axes = shape.main_axes(pieces, lines.points, lines.lengths)
    by_piece, is_open = Paths(np.bincount(lines.piece)), np.isfinite(segments["tortuosity"])
    weights = segments[f"length_{unit}"] * is_open
    runs = pixels.find_runs(network.mask)
    run_pieces = pixels.find_runs(network.traced).piece_at(runs.heads()) if network.rules.bridge.value else runs.piece
    return {
        "piece": np.arange(len(pieces)) + 1,
        **_position("", centres / network.scale.spacing),
        f"length_{unit}": pieces.sum(lines.lengths),
        f"area_{unit}2": np.bincount(run_pieces, runs.stops - runs.starts, len(pieces)) * network.scale.pixel**2,
        **_width_columns(network, pieces, np.arange(len(lines.points))),
        "orientation_deg": shape.orientation(axes),
        "tortuosity": ratio(by_piece.sum(np.nan_to_num(segments["tortuosity"]) * weights), by_piece.sum(weights)),
        "segments": by_piece.counts,
        "branch_points": np.bincount(pieces.owner[lines.junctions], minlength=len(pieces)),
        "end_points": np.bincount(pieces.owner[lines.tips], minlength=len(pieces)),
    }


def image_rows(network: Network, zones: Zones | None = None) -> list[Row]:
    """The row of the whole image and, if there are zones, one for each."""
    region, everywhere = network.region, np.ones(len(network.lines.points), bool)
    frame = network.mask.size if region is None else int(np.count_nonzero(region))
    angles = shape.branching_angles(network.lines)
    whole = _summary(network, everywhere, int(np.count_nonzero(network.mask)), frame, angles)
    if zones is None:
        return [whole]
    zone_of = zones.at(network.in_pixels.points)
    areas = zip(zones.names, zones.areas(network.mask), zones.areas(region), strict=True)
    return [{"region": WHOLE_IMAGE} | whole] + [
        {"region": name} | _summary(network, zone_of == number, area, frame, angles)
        for number, (name, area, frame) in enumerate(areas, 1)
    ]


def _position(prefix: str, points: Points) -> Columns:
    return {f"{prefix}x": points[:, 1].round(1), f"{prefix}y": points[:, 0].round(1)}


def _width_columns(network: Network, groups: Paths, members: Indices) -> Columns:
    """The widths of each group of points. `members` lists the points, group by group."""
    lines, unit = network.lines, network.scale.unit
    widths, lengths, basis = lines.widths[members], lines.lengths[members], lines.basis[members]
    shares = (lengths + 1e-30) / groups.sum(lengths + 1e-30)[groups.owner]
    # Each group's shares add up to one, so one running sum serves them all.
    rising = np.lexsort((widths, groups.owner))
    p95 = rising[np.searchsorted(np.cumsum(shares[rising]), np.arange(len(groups)) + 0.95)]
    # Junctions and tips borrow a width, so the place of the largest is sought among the other points.
    widest = groups.argmax(widths * (1 + 1e-9 * lines.is_clear[members]))
    columns = {
        f"mean_width_{unit}": groups.sum(widths * shares),
        f"p95_width_{unit}": widths[p95],
        f"max_width_{unit}": widths[widest],
        **_position("max_width_", network.in_pixels.points[members[widest]]),
    }
    if network.has_photo:
        commonest = np.argmax([groups.sum(shares * (basis == code)) for code in range(len(BASES))], axis=0)
        columns |= {"width_basis": np.array(BASES)[commonest], "max_width_basis": np.array(BASES)[basis[widest]]}
    return columns


def _mean(values: Values, weights: Values) -> float:
    """The weighted mean of the values that are not NaN."""
    weights = weights * np.isfinite(values)
    return float(ratio(np.nan_to_num(values) @ weights, weights.sum()))


def _lengths_by(lines: Centreline, inside: Flags, kinds: Indices, names: tuple[str, ...], unit: str) -> Row:
    lengths = np.bincount(kinds[inside], lines.lengths[inside], len(names))
    return {f"{name}_length_{unit}": float(length) for name, length in zip(names, lengths, strict=True)}


def _summary(network: Network, inside: Flags, area: int, frame: int, angles: tuple[Indices, Values]) -> Row:
    """The figures of the points that are `inside` a zone of `frame` pixels, of which the mask covers `area`."""
    lines, unit, pixel = network.lines, network.scale.unit, network.scale.pixel
    members, stretches = np.flatnonzero(inside), shape.cut(lines.segments, inside)
    widths = _width_columns(network, Paths(np.array([len(members)] if len(members) else [], int)), members)
    winding = shape.winding(stretches, lines.points[inside], lines.widths[inside], network.curvature_spacing)
    dimension, smallest_box, largest_box = shape.fractal_dimension(stretches, lines.points[inside], pixel)
    directions = np.rint(shape.orientation(lines.directions) / 45).astype(int) % len(DIRECTIONS)
    row = {
        f"length_{unit}": lines.lengths[inside].sum(),
        f"area_{unit}2": area * pixel**2,
        "density": area / max(frame, 1),
        **{name: column[0] if len(column) else None for name, column in widths.items()},
        **_lengths_by(lines, inside, network.bins, network.rules.bin_names, unit),
        "branch_points": np.count_nonzero(inside[lines.junctions]),
        "end_points": np.count_nonzero(inside[lines.tips]),
        "pieces": len(np.unique(lines.pieces.owner[inside])),
        "segments": len(np.unique(lines.segments.owner[inside])),
        "tortuosity": _mean(winding.tortuosity, winding.length),
        f"squared_curvature_per_{unit}2": _mean(winding.squared_curvature, winding.curvature_length),
        f"tortuosity_density_per_{unit}": _mean(winding.tortuosity_density, winding.length),
        "fractal_dimension": dimension,
        f"smallest_box_{unit}": smallest_box,
        f"largest_box_{unit}": largest_box,
        "branching_angle_deg": _mean(angles[1], inside[angles[0]].astype(float)),
        **_lengths_by(lines, inside, directions, DIRECTIONS, unit),
    }
    return {name: plain(value) for name, value in row.items()}


def plain(value: Any) -> Any:
    """A cell as JSON holds it: one of Python's own types, with None for NaN."""
    value = value.item() if isinstance(value, np.generic) else value
    return None if isinstance(value, float) and math.isnan(value) else value
