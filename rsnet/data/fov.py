"""Finds the field of view (FOV) of a fundus photograph: the disc, or several, inside a flat surround of any colour.

SciPy is imported where it is used, because predicting with a model that has no field of view must start quickly.
"""

import itertools
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int, UInt8
from PIL import Image, ImageDraw

from rsnet.data import images
from rsnet.data.images import Photo
from rsnet.data.masks import Mask

_THUMBNAIL = 400
_LEVELS = (0.07, 0.13, 0.2, 0.28, 0.38, 0.5)  # Of the retina's typical contrast with the surround.
_SHARP_FROM = 0.9  # A step in log contrast. In the public sets, rims lie above 1.1 and shading mostly below 0.5.
Box = tuple[slice, slice]


class Outline(NamedTuple):
    """The field of view as convex polygons, one for each eye. A blank frame has none."""

    polygons: tuple[Float[np.ndarray, "n 2"], ...]  # (x, y) in the photo's pixels.
    is_round: bool  # Whether each is a disc, perhaps cut by the frame.


def estimate_fov(photo: Photo) -> Mask:
    """The field of view (height, width). A photo without a surround is all field of view, and a blank one has none."""
    return fill(find_outline(photo), photo.shape)


def find_outline(photo: Photo) -> Outline | None:
    """The outline of the field of view, or None if the photo has no surround."""
    return _search(photo, depth=2)


def fill(outline: Outline | None, shape: tuple[int, ...]) -> Mask:
    """The pixels inside an outline. None stands for the whole image."""
    if outline is None:
        return np.ones(shape[:2], bool)
    canvas = Image.new("L", (shape[1], shape[0]))
    for corners in outline.polygons:
        ImageDraw.Draw(canvas).polygon(corners.ravel().tolist(), fill=1)
    return np.asarray(canvas).view(bool)


def diameter(region: Mask) -> int:
    """The longer side of the region's bounding box or, if it has several eyes, of the largest one's."""
    step = -(-max(region.shape) // _THUMBNAIL)
    if len(eyes := _split(region[::step, ::step], step)) > 1:
        return max(diameter(region[box]) for box in eyes)
    spans = [np.flatnonzero(region.any(axis=axis)) for axis in (0, 1)]
    return max(int(span[-1] - span[0]) + 1 for span in spans) if spans[0].size else max(region.shape)


def _search(photo: Photo, depth: int) -> Outline | None:
    """Tries each colour that the surround may have. `depth` limits how often it looks into parts of the frame."""
    from scipy import ndimage

    step = -(-max(photo.shape[:2]) // _THUMBNAIL)
    thumbnail = photo[step // 2 :: step, step // 2 :: step]
    if min(thumbnail.shape[:2]) < 16:
        return None
    thumbnail = images.conform(thumbnail)
    if _is_blank(thumbnail):
        return Outline((), is_round=False)
    fallback = None
    for surround in _surround_colours(thumbnail):
        difference = np.abs(thumbnail - surround)
        contrast = ndimage.uniform_filter(np.maximum(difference[..., 0], difference.mean(axis=2)), 2)
        if not _is_black_or_white(surround):  # The retina has this colour in places, which would cut it apart.
            contrast = ndimage.grey_closing(ndimage.uniform_filter(difference.max(axis=2), 2), 5, mode="nearest")
        # An opening removes burnt-in text and the camera's orientation notch.
        contrast = ndimage.grey_opening(contrast, 2 * (max(contrast.shape) // 50) + 1, mode="nearest")
        typical = float(np.median(contrast[contrast >= contrast.mean() / 2]))
        lit = contrast > max(0.2 * typical, 2)
        if depth and len(eyes := _split(lit, step)) > 1 and (several := _search_parts(photo, eyes, depth - 1)):
            return several
        whole = _sharpest_outline(contrast, typical, step, photo.shape)
        if whole and whole.is_round:
            return whole
        # The eye may be small in its frame, or the frame may be padded in another colour than the eye's surround.
        if depth and (inner := _bounds(lit, step)) and (padded := _search_parts(photo, [inner], depth - 1)):
            return padded
        # Around a shape that is not round, any other colour may be part of the scene, unless it is perfectly flat.
        if _is_black_or_white(surround) or np.mean(difference.max(axis=2) < 2) > 0.9 * np.mean(~lit):
            fallback = fallback or whole
    return fallback


def _search_parts(photo: Photo, boxes: list[Box], depth: int) -> Outline | None:
    """The outlines in all of the boxes, if each has a round one."""
    polygons = []
    for rows, columns in boxes:
        outline = _search(photo[rows, columns], depth)
        if not (outline and outline.is_round):
            return None
        polygons += [corners + np.array([columns.start, rows.start]) for corners in outline.polygons]
    return Outline(tuple(polygons), is_round=True)


def _is_blank(thumbnail: UInt8[np.ndarray, "h w 3"]) -> bool:
    """Whether the frame holds only sensor noise, apart from its corners and edges, where cameras print text."""
    height, width = thumbnail.shape[:2]
    middle = thumbnail[height // 8 : -height // 8, width // 8 : -width // 8]
    block = min(8, min(middle.shape[:2]) // 4)
    height, width = (side - side % block for side in middle.shape[:2])
    means = np.asarray(Image.fromarray(middle[:height, :width]).reduce(block))
    spread = np.ptp(means, axis=(0, 1)).max()
    return bool(spread < 16 and spread <= 3 + 8 / block * np.abs(np.diff(middle.astype(np.int16), axis=1)).mean())


def _surround_colours(thumbnail: UInt8[np.ndarray, "h w 3"]) -> list[Float[np.ndarray, " 3"]]:
    """The corners' colours that may be the surround's, the likeliest first."""
    from scipy import ndimage

    side = max(min(thumbnail.shape[:2]) // 25, 2)
    corners = [thumbnail[::down, ::across][: side + 1, : side + 1] for down in (1, -1) for across in (1, -1)]
    smooth = ndimage.uniform_filter(np.stack(corners).astype(np.float32), (1, 3, 3, 1))
    patches = smooth[:, :side, :side].reshape(4, -1, 3)
    colours = np.median(patches, axis=1)
    unevenness = np.median(np.abs(patches - colours[:, None]), axis=1).max(axis=1)
    usual = sorted((colour for colour in colours[unevenness < 2.5] if _is_black_or_white(colour)), key=np.sum)
    found = [usual[(len(usual) - 1) // 2]] if usual else []
    for colour, uneven in zip(colours, unevenness, strict=True):
        # Walls have flat corners too, so any other colour needs more evidence.
        is_shared = np.count_nonzero(np.abs(colours - colour).max(axis=1) < 4) > 1
        is_new = all(np.abs(colour - other).max() > 12 for other in found)
        is_flat = uneven < (2.5 if is_shared else 0.5)
        if is_new and is_flat and ((is_shared and uneven < 0.1) or _stands_apart(colour, thumbnail[::4, ::4])):
            found.append(colour)
    # Film grain, noise or text can leave a dark surround without one flat corner.
    darkest = colours[colours.sum(axis=1).argmin()]
    return found or ([darkest] if darkest.max() < 80 else [])


def _stands_apart(colour: Float[np.ndarray, " 3"], pixels: UInt8[np.ndarray, "h w 3"]) -> bool:
    """Whether most pixels either have this colour or are far from it. A wall's colours shade into one another."""
    distance = np.abs(pixels - colour).max(axis=2)
    return bool(2 * np.mean((distance > 5) & (distance < 15)) < np.mean(distance >= 15))


def _is_black_or_white(colour: Float[np.ndarray, " 3"]) -> bool:
    return bool(np.ptp(colour) < 30 and (colour.max() < 60 or colour.min() > 225))


def _split(lit: Mask, step: int) -> list[Box]:
    """Boxes, `step` times larger, around discs that lie side by side, or else one above the other."""
    for level, axis in itertools.product((0.4, 0.85), (0, 1)):  # Discs that the frame cuts meet along a wide neck.
        profile = np.count_nonzero(lit, axis=axis)
        humps = np.flatnonzero(np.diff(profile > level * profile.max(), prepend=False, append=False)).reshape(-1, 2)
        humps = humps[humps[:, 1] - humps[:, 0] > max(0.15 * profile.max(), 0.05 * len(profile))]
        valleys = [(end, profile[end:start]) for (_, end), (start, _) in itertools.pairwise(humps)]
        if cuts := [step * (end + int(np.flatnonzero(low == low.min()).mean())) for end, low in valleys]:
            parts, whole = itertools.starmap(slice, itertools.pairwise([0, *cuts, None])), slice(0, None)
            return [(part, whole) if axis else (whole, part) for part in parts]
    return [(slice(0, None), slice(0, None))]


def _bounds(lit: Mask, step: int) -> Box | None:
    """The box around what is lit, `step` times larger, if that is clearly smaller than the frame."""
    rows, columns = (np.flatnonzero(lit.any(axis=axis)) for axis in (1, 0))
    if not 0 < len(rows) * len(columns) < 0.97 * lit.size or max(len(rows), len(columns)) < 0.15 * max(lit.shape):
        return None
    return slice(step * rows[0], step * (rows[-1] + 1)), slice(step * columns[0], step * (columns[-1] + 1))


def _sharpest_outline(
    contrast: Float[np.ndarray, "h w"], typical: float, step: int, shape: tuple[int, ...]
) -> Outline | None:
    """No one level suits both a dim retina and a glowing surround, so this takes the one with the sharpest edge."""
    from scipy import ndimage

    sharpness = ndimage.morphological_gradient(np.log(contrast + 0.1 * typical + 1), 3)
    sharpness[[0, -1]] = sharpness[:, [0, -1]] = 0
    hulls = [hull for level in _LEVELS if (hull := _hull(contrast > max(level * typical, 2))) is not None]
    if not hulls:
        return None
    hull = max(hulls, key=lambda hull: np.sqrt(sharpness[*_trace(hull).T[::-1]]).mean())
    rim = _rim(hull, contrast.shape)
    circle = _fit_circle(rim, max(contrast.shape))
    # Shading can have a round outline, and a dark corner a sharp one, but only a rim is both or is very sharp.
    if not len(rim) or np.percentile(sharpness[*rim.T[::-1]], 70) < _SHARP_FROM / (1 if circle is None else 2):
        return None
    if circle is not None:
        centre, radius = circle
        offsets = np.linalg.norm(rim - centre, axis=1) / radius - 1
        # A caption's box may touch the disc. An oval field of view has no part that is so exactly round.
        if np.mean(offsets > 0.06) > 0.03 and np.mean(np.abs(offsets) < 0.01) > 0.5:
            rows, columns = np.indices(contrast.shape)
            is_inside = np.hypot(columns - centre[0], rows - centre[1]) < 1.01 * radius
            return _sharpest_outline(contrast * is_inside, typical, step, shape)
    last = np.array(contrast.shape[::-1]) - 1
    corners = np.select([hull == 0, hull == last], [0, shape[1::-1]], hull * step)
    return Outline((corners.astype(float),), is_round=circle is not None)


def _rim(hull: Int[np.ndarray, "n 2"], shape: tuple[int, ...]) -> Int[np.ndarray, "m 2"]:
    """Points along the part of an outline that is not the frame's edge."""
    points = _trace(hull)
    return points[((points > 0) & (points < np.array(shape[::-1]) - 1)).all(axis=1)]


def _hull(lit: Mask) -> Int[np.ndarray, "n 2"] | None:
    """The corners (x, y) of the largest piece's convex hull, if it is large enough to be a field of view."""
    from scipy import ndimage, spatial

    pieces, count = ndimage.label(lit)
    piece = pieces == np.bincount(pieces[lit]).argmax() if count else lit
    if piece.mean() < 0.15:
        return None
    rows = np.flatnonzero(piece.any(axis=1))
    ends = piece[rows].argmax(axis=1), piece.shape[1] - 1 - piece[rows, ::-1].argmax(axis=1)
    points = np.concatenate([np.stack([columns, rows], axis=1) for columns in ends])
    return points[spatial.ConvexHull(points, qhull_options="QJ").vertices]


def _trace(corners: Int[np.ndarray, "n 2"], count: int = 720) -> Int[np.ndarray, "count 2"]:
    """Evenly spaced points along a closed polygon."""
    loop = np.concatenate([corners, corners[:1]])
    travelled = np.r_[0, np.linalg.norm(np.diff(loop, axis=0), axis=1).cumsum()]
    stops = np.linspace(0, travelled[-1], count, endpoint=False)
    return np.rint([np.interp(stops, travelled, axis) for axis in loop.T]).T.astype(int)


def _fit_circle(points: Int[np.ndarray, "n 2"], frame: int) -> tuple[Float[np.ndarray, " 2"], float] | None:
    """The centre and radius of a circle, about as large as the frame, on which most of the points lie."""
    if len(points) < 100:
        return None

    def fit(some: np.ndarray) -> tuple[float, np.ndarray, float]:
        centre = np.linalg.lstsq(np.c_[2 * some, np.ones(len(some))], (some**2).sum(axis=1))[0][:2]
        radii = np.linalg.norm(points - centre, axis=1)
        radius = float(np.median(radii))
        return float(np.percentile(np.abs(radii - radius), 60)), centre, radius

    error, centre, radius = fit(points)
    if error > 0.005 * radius:  # Each of these fits leaves out another third, so one of them is not pulled by a bump.
        count = len(points)
        parts = [np.roll(points, start, axis=0)[: 2 * count // 3] for start in range(0, count, count // 12)]
        error, centre, radius = min(map(fit, [points, *parts]), key=lambda found: found[0])
    return (centre, radius) if 0.2 * frame < radius < 0.75 * frame and error < 0.03 * radius else None
