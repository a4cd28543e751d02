"""Finds the parts of a frame that show nothing: padding around the picture, or the whole of a blank frame.

Padding is an area of one flat colour that lies along the frame's border and meets the picture in a straight, abrupt
edge. Bars and the corners that a rotation leaves are padding. A plain background, or the dark surround of a round
field of view, has no such edge and is not.
"""

import itertools
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Shaped

from rsnet.data.images import Photo
from rsnet.data.masks import Mask

_FLAT = 2  # Pixels within this many levels of each other have one colour.
_CLEAR_STEP = 12  # A step of this many levels is more than the ripples that JPEG leaves beside an edge.
_RIPPLE_LINES = 16  # How far from the edge those ripples reach.
_SMALLEST_PICTURE = 32
_SMALLEST_WEDGE = 24  # Along a shorter edge, an arc cannot be told from a straight line.
_SAMPLES = 128  # How many places along a side are looked at.
_BLOCK = 4  # The side of the blocks whose means tell detail from noise.
_GROWING_SPANS = (0, *(4**power for power in range(9)))  # Most photos are settled by their first line.
Lines = Shaped[np.ndarray, "depth along channels"]  # A photo, turned so that one of its sides comes first.


class Picture(NamedTuple):
    """The part of a frame that is not padding."""

    box: tuple[slice, slice]
    inside: Mask | None  # Within the box. None is all of it.
    is_blank: bool

    def limit(self, region: Mask | None) -> Mask | None:
        """The part of a frame's region that lies in the picture, cut to the box. None is all of it."""
        if region is None:
            return self.inside
        return region[self.box] if self.inside is None else region[self.box] & self.inside

    def place(self, region: Mask | None, shape: tuple[int, ...]) -> Mask | None:
        """A region of the box as one of the whole frame, which has the given shape."""
        if tuple(part.stop - part.start for part in self.box) == shape[:2]:
            return region
        placed = np.zeros(shape[:2], bool)
        placed[self.box] = True if region is None else region
        return placed


def find_picture(photo: Photo) -> Picture:
    """The picture inside any padding, for a photo of the shape (h, w, channels)."""
    top, bottom, left, right = 0, photo.shape[0], 0, photo.shape[1]
    while any(bars := _bars(photo[top:bottom, left:right])):  # Bars of another colour can lie inside the first ones.
        top, bottom, left, right = top + bars[0], bottom - bars[1], left + bars[2], right - bars[3]
    box = slice(top, bottom), slice(left, right)
    picture, inside = photo[box], None
    for down, across in itertools.product((1, -1), repeat=2):
        corner = picture[::down, ::across]
        if min(picture.shape[:2]) < _SMALLEST_PICTURE or _departure(corner[:3, :3], corner[0, 0]).max() > 2 * _FLAT:
            continue
        # A triangle is followed along its longer leg, since a slight turn leaves one that is only a few pixels deep.
        side, top_edge = (_run_length(_departure(leg, corner[0, 0]) <= _FLAT) for leg in (corner[:, 0], corner[0]))
        axes = (0, 1) if side >= top_edge else (1, 0)
        if (widths := _wedge(corner.transpose(*axes, 2))) is not None:
            inside = np.ones(picture.shape[:2], bool) if inside is None else inside
            turned = inside[::down, ::across].transpose(axes)
            turned &= np.arange(turned.shape[1]) >= widths[:, None]
    return Picture(box, inside, is_blank(picture))


def _sides(photo: Photo) -> list[Lines]:
    return [photo, photo[::-1], photo.swapaxes(0, 1), photo.swapaxes(0, 1)[::-1]]


def _sample(lines: Lines) -> Lines:
    return lines[:, :: max(lines.shape[1] // _SAMPLES, 1)]


def _departure(pixels: np.ndarray, colour: np.ndarray) -> np.ndarray:
    """How far each pixel is from the colour, in the channel where it is farthest."""
    # With the channels first, NumPy's inner loops are long ones.
    differences = np.subtract(pixels.T, colour.reshape(-1, *[1] * (pixels.ndim - 1)), dtype=np.int32, order="C")
    return np.abs(differences).max(axis=0).T


def _flat_lines(lines: Lines) -> int:
    """How many lines in a row have the first pixel's colour."""
    for start, stop in itertools.pairwise(_GROWING_SPANS):
        is_flat = _departure(lines[start:stop], lines[0, 0]).max(axis=1) <= _FLAT
        if not is_flat.all():
            return int(start + is_flat.argmin())
    return len(lines)


def _bars(photo: Photo) -> list[int]:
    """The depth of the bar at the top, at the bottom, on the left and on the right."""
    flat = [_flat_lines(_sample(lines)) for lines in _sides(photo)]
    inner = photo[flat[0] : len(photo) - flat[1], flat[2] : photo.shape[1] - flat[3]]
    if not any(flat) or min(inner.shape[:2]) < _SMALLEST_PICTURE:
        return [0] * 4
    depths = []
    for count, outer_lines, inner_lines in zip(flat, _sides(photo), _sides(inner), strict=True):
        edge = _find_edge(_departure(_sample(inner_lines[: 2 * _RIPPLE_LINES]), outer_lines[0, 0])) if count else None
        # The samples could have missed a thin line, so a bar is checked in full before it is dropped.
        is_bar = edge is not None and _flat_lines(outer_lines[:count]) >= max(count - _RIPPLE_LINES, 1)
        depths.append(count + (edge or 0) if is_bar else 0)
    return depths


def _find_edge(departure: Shaped[np.ndarray, "depth along"]) -> int | None:
    """The first line of the picture among those that follow a flat area, or None if no abrupt edge lies there."""
    typical = np.median(departure, axis=1)
    steps = np.diff(typical, prepend=0)
    is_step = steps[:_RIPPLE_LINES] > np.clip(typical[:_RIPPLE_LINES].max() / 3, _FLAT, _CLEAR_STEP)
    edge = int(is_step.argmax())
    is_straight = edge == 0 or np.quantile(departure[edge - 1], 0.9) < typical[edge + 1] / 2 + 2 * _FLAT
    if not (is_step.any() and is_straight and (typical[edge : edge + _RIPPLE_LINES] > _FLAT).all()):
        return None
    # Resizing leaves one line that is a blend of the bar and the picture.
    return edge + int(steps[edge + 1] > max(_CLEAR_STEP, typical[edge + 1] / 4))


def _wedge(photo: Photo) -> Float[np.ndarray, " h"] | None:
    """How far a triangle of padding in the top left corner reaches along each row, or None if there is none."""
    colour = photo[0, 0]
    # A turned picture can stop a pixel or two short of the side, so a few columns are looked at.
    side = _departure(photo[:, :4], colour).max(axis=1)
    for tolerance in (_FLAT, _CLEAR_STEP, 3 * _CLEAR_STEP):  # The wider ones see through JPEG's ripples.
        height = int(_run_length(side <= tolerance))
        if height < _SMALLEST_WEDGE:
            continue
        rows = np.linspace(0, height - 1, _SMALLEST_WEDGE).astype(int)
        # A triangle is widest at its top, so the rest of each row need not be read.
        reach = 2 * int(_run_length(_departure(photo[rows[:3]], colour) <= tolerance).max()) + 4 * _RIPPLE_LINES
        departure = _departure(photo[rows, :reach], colour)
        runs = _run_length(departure <= tolerance)
        # Medians fit the line, because a dark or pale patch of the picture lengthens some of the runs.
        half = len(rows) // 2
        slope = np.median((runs[half:] - runs[:half]) / (rows[half:] - rows[:half]))
        widths = np.median(runs - slope * rows) + slope * np.arange(len(photo))
        pixel = np.hypot(1, slope)  # One pixel across the edge, measured along a row.
        if slope >= 0 or np.quantile(np.abs(runs - widths[rows]), 0.75) > 1.2 * pixel:
            continue
        beyond = (np.arange(departure.shape[1]) - widths[rows, None]) / pixel
        rim = departure[(beyond > 2) & (beyond < 8)]
        if rim.size and np.median(rim) > max(2 * tolerance, _CLEAR_STEP / 2):
            padding = _departure(photo[np.arange(photo.shape[1]) < widths[:, None] - 2 * pixel], colour)
            if padding.size and np.median(padding) <= _FLAT and np.quantile(padding, 0.999) <= tolerance:
                return widths + 2 * pixel
    return None


def _run_length(is_set: np.ndarray) -> np.ndarray:
    """How many values in a row are true, from the start of the last axis."""
    return np.where(is_set.all(axis=-1), is_set.shape[-1], is_set.argmin(axis=-1))


def is_blank(photo: Photo) -> bool:
    """Whether the photo shows nothing but a smooth tone and a sensor's noise."""
    height, width = (side // _BLOCK * _BLOCK for side in photo.shape[:2])
    if min(height, width) < 2 * _BLOCK:
        return False
    # A photo with any detail is known by its first band, so the middle comes first.
    largest, block_energy, pixel_energy = 0.0, 0.0, 0.0
    for top in sorted(range(0, height - _BLOCK, 4 * _BLOCK), key=lambda top: abs(top - height // 2)):
        band = photo[top : min(top + 5 * _BLOCK, height), :width].astype(np.float32)
        strips = band.reshape(-1, _BLOCK, width // _BLOCK, _BLOCK, band.shape[2]).sum(axis=1)
        blocks = sum(strips[:, :, i] for i in range(_BLOCK)) / _BLOCK**2
        steps = np.concatenate([np.diff(blocks, axis=axis).ravel() for axis in (0, 1)])
        largest = max(largest, np.abs(steps).max())
        if largest > _CLEAR_STEP:
            return False
        block_energy += np.mean(steps**2) * _BLOCK**2
        pixel_energy += np.mean(np.diff(band, axis=1) ** 2)
    # Noise shrinks in a block's mean by the block's side. Anything with a shape shrinks less.
    return bool(largest <= 2 * _FLAT or block_energy < 1.05 * pixel_energy)
