"""Widths from the photo's profile across the centreline, which resolves lines that a mask cannot.

Blur spreads a line's dip, but keeps its area. A wide line still reaches its full depth, and its width is that of the
dip at half depth. A narrow line does not, so its width is its area over the depth that the photo's wide lines reach.
In a photo without wide lines, the area over the line's own depth is only an upper bound.
"""

import dataclasses
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, UInt
from scipy import ndimage

from rsnet.data.masks import Mask
from rsnet.morphometry import pixels
from rsnet.morphometry.centreline import BASES, Centreline
from rsnet.morphometry.paths import Flags, Paths, Values, normal, ratio

Light = Float[np.ndarray, "h w"]
_LUMINANCE = (0.2126, 0.7152, 0.0722)
_FLANK = 6  # Samples on either side of the dip, which give the background.
_ACROSS = np.arange(-18, 19) / 12  # Where a profile is sampled. The dip lies from -1 to 1.
_RUN = 12  # Profiles are averaged over this many points each way along the line.
_WIDE = 4.5  # A line this many standard deviations of the blur wide reaches 97.5% of its full depth.
_CHUNK = 2**15


class Dips(NamedTuple):
    """What the averaged profile shows at each point of the centreline. Distances are in pixels."""

    is_seen: Flags
    area: Values
    depth: Values
    width: Values  # At half depth.
    blur: Values  # The standard deviation of the Gaussian that would give such edges.
    centre: Values  # Along the normal.


def luminance(photo: UInt[np.ndarray, "h w channels"], is_srgb: bool) -> Light:
    """The photo as one channel that is in proportion to light, which is what a lens blurs."""
    white = np.iinfo(photo.dtype).max
    levels = np.arange(white + 1, dtype=np.float32) / white
    if is_srgb:
        levels = np.where(levels > 0.04045, ((levels + 0.055) / 1.055) ** 2.4, levels / 12.92)
    channels = photo.shape[2]
    light = np.zeros(photo.shape[:2], np.float32)
    for channel, weight in enumerate(_LUMINANCE if channels == 3 else [1 / channels] * channels):
        light += (levels * weight)[photo[..., channel]]
    return light


def with_photo_widths(lines: Centreline, light: Light, occupied: Mask) -> Centreline:
    """Replaces the mask's widths by the photo's, in each segment where the photo shows the line.

    Args:
        lines: The centreline, in pixels.
        light: The photo, from `luminance`.
        occupied: Where the photo is no background: on any line, or outside the field of view.
    """
    if not lines.is_clear.any():
        return lines
    # An opening that is much wider than the line around it is averaged apart, so that it keeps its width.
    is_opening = lines.widths > 1.3 * lines.segments.window_mean(lines.widths, _RUN) + 1
    runs = Paths.starting_at((lines.segments.rank == 0) | (is_opening != np.roll(is_opening, 1)))

    # The first look finds the dip, which the mask may miss by a little. The second frames it closely, because the
    # surface's texture adds noise to the area in proportion to the frame.
    dips = _find_dips(lines, runs, light, occupied, np.zeros(len(lines.points)), 0.75 * lines.widths + 4)
    if dips.is_seen.any():
        centre = runs.window_mean(runs.fill(np.where(dips.is_seen, dips.centre, 0), dips.is_seen), _RUN)
        width = runs.window_mean(runs.fill(np.where(dips.is_seen, dips.width, lines.widths), dips.is_seen), _RUN)
        frame = np.maximum(width / 2 + 2 * _blur(lines, dips), lines.widths / 2 + np.abs(centre)) + 0.5
        dips = _find_dips(lines, runs, light, occupied, centre, frame)
    if not dips.is_seen.any():
        return lines

    # A stain beside a narrow line widens its dip too, but not for long.
    is_wide = dips.is_seen & (dips.width > _WIDE * _blur(lines, dips))
    is_wide &= runs.window_sum(is_wide, 2 * _RUN) > 0.8 * runs.window_sum(dips.is_seen, 2 * _RUN)
    full_depth = _full_depth(lines, dips, is_wide)
    widths = np.where(is_wide, dips.width, ratio(dips.area, np.fmax(dips.depth, full_depth)))
    basis = np.where(is_wide | np.isfinite(full_depth), BASES.index("photo"), BASES.index("upper bound"))
    widths = lines.segments.fill(np.where(dips.is_seen, widths, lines.widths), dips.is_seen)
    basis = lines.segments.fill(np.where(dips.is_seen, basis, lines.basis), dips.is_seen)
    return dataclasses.replace(lines, widths=widths, basis=basis)


def _quantile(values: Values, weights: Values, share: float) -> float:
    return float(np.quantile(values, share, weights=weights + 1e-9, method="inverted_cdf"))


def _blur(lines: Centreline, dips: Dips) -> float:
    """The photo's blur. Only the deepest dips have true edges, and a line's own shape can only soften those."""
    is_deep = dips.is_seen & (dips.depth > 0.8 * _quantile(dips.depth[dips.is_seen], lines.lengths[dips.is_seen], 0.95))
    return _quantile(dips.blur[is_deep], lines.lengths[is_deep], 0.3)


def _full_depth(lines: Centreline, dips: Dips, is_wide: Flags) -> float:
    """The depth that wide lines reach, or NaN if there are too few to tell them from stains on narrow ones."""
    if lines.lengths[is_wide].sum() < max(20, 0.03 * lines.lengths[dips.is_seen].sum()):
        return np.nan
    depth = _quantile((dips.area / dips.width)[is_wide], lines.lengths[is_wide], 0.5)
    is_narrow = dips.is_seen & ~is_wide
    is_too_pale = is_narrow.any() and depth < _quantile(dips.depth[is_narrow], lines.lengths[is_narrow], 0.25)
    return np.nan if is_too_pale else depth


def _find_dips(lines: Centreline, runs: Paths, light: Light, occupied: Mask, centre: Values, frame: Values) -> Dips:
    """Measures the dip that lies within `frame` pixels of `centre`, along the normal at each point."""
    profiles, is_free = _sample(lines, light, occupied, centre, frame)
    weights = (is_free & lines.is_clear).astype(float)
    totals = np.maximum(runs.window_sum(weights, _RUN), 1)
    profiles = (runs.window_sum(profiles * weights[:, None], _RUN) / totals[:, None]).astype(np.float32)
    frame = runs.window_sum(frame * weights, _RUN) / totals

    flanks = np.stack([profiles[:, :_FLANK], profiles[:, -_FLANK:]], axis=1).mean(axis=2)
    slope = (flanks[:, 1] - flanks[:, 0]) / (2 * _ACROSS[-_FLANK:].mean())
    background = flanks.mean(axis=1, keepdims=True) + slope[:, None].astype(np.float32) * _ACROSS.astype(np.float32)
    contrast = background - profiles
    # A dark line takes away a share of the light, in sun or shade. A bright one, such as a dye, adds its own.
    is_dark = np.sign(contrast.sum(axis=1)) @ weights >= 0
    contrast = contrast / np.maximum(background, 1e-6) if is_dark else -contrast

    dip, step = contrast[:, _FLANK:-_FLANK], frame * (_ACROSS[1] - _ACROSS[0])
    area, depth = dip.sum(axis=1) * step, dip.max(axis=1)
    noise = np.sqrt((np.c_[contrast[:, :_FLANK], contrast[:, -_FLANK:]] ** 2).mean(axis=1))
    foot, width, crown = (_width_at(dip, share * depth) * step for share in (0.25, 0.5, 0.75))
    # From a quarter to three quarters of the depth is 1.35 σ on a blurred edge, and 0.91 σ on a blurred hairline.
    blur = (foot - crown) / 2 / np.interp(ratio(crown, foot), (0.46, 0.6), (0.91, 1.35))
    core = np.maximum(dip - depth[:, None] / 2, 0)
    shift = ratio(core @ _ACROSS[_FLANK:-_FLANK], core.sum(axis=1)) * frame
    # The noise is judged over a longer run. Point by point, only those that it happens to deepen would be seen.
    signal, noise = (runs.window_sum(weights * values, 4 * _RUN) for values in (depth, noise + 1e-4))
    is_seen = (weights > 0) & (signal > 3 * noise) & (area > 0)
    return Dips(is_seen, area, depth, np.maximum(width, 1e-6), blur, centre + shift)


def _sample(
    lines: Centreline, light: Light, occupied: Mask, centre: Values, frame: Values
) -> tuple[Float[np.ndarray, "n samples"], Flags]:
    """Each point's profile, and whether both of its flanks lie on the background."""
    normals = normal(lines.directions)
    profiles, is_free = np.empty((len(normals), len(_ACROSS)), np.float32), np.empty(len(normals), bool)
    for start in range(0, len(normals), _CHUNK):
        part = np.s_[start : start + _CHUNK]
        offsets = centre[part, None] + frame[part, None] * _ACROSS
        where = lines.points[part, None] + offsets[..., None] * normals[part, None]
        profiles[part] = ndimage.map_coordinates(light, np.moveaxis(where, 2, 0), order=1, mode="nearest")
        on_flanks = where[:, np.r_[:_FLANK, -_FLANK:0]]
        is_free[part] = ~pixels.sample(occupied, on_flanks, order=0, outside=1).any(axis=1)
    return profiles, is_free


def _width_at(dip: Float[np.ndarray, "n samples"], level: Values) -> Values:
    """Over how many steps the linearly interpolated dip exceeds the level."""
    higher, rise = np.maximum(dip[:, 1:], dip[:, :-1]), np.abs(np.diff(dip, axis=1))
    return np.clip((higher - level[:, None]) / np.maximum(rise, 1e-9), 0, 1).sum(axis=1)
