"""Finds the field of view (FOV) of a fundus photograph: the convex region inside a flat dark or white surround."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from PIL import Image, ImageDraw
from scipy import ndimage, spatial

from rsnet.data.images import Photo
from rsnet.data.masks import Mask

_THUMBNAIL = 400
_LEVELS = (0.07, 0.13, 0.2, 0.28, 0.38, 0.5)  # Of the retina's typical contrast with the surround.


class Outline(NamedTuple):
    corners: Float[np.ndarray, "n 2"]  # (x, y) in the photo's pixels.
    is_round: bool  # Whether it is a disc, perhaps cut by the frame.


def find_outline(photo: Photo) -> Outline | None:
    """The FOV's convex hull, or None if the photo has no surround."""
    step = -(-max(photo.shape[:2]) // _THUMBNAIL)
    thumbnail = photo[step // 2 :: step, step // 2 :: step]
    if min(thumbnail.shape[:2]) < 16:
        return None
    smooth = ndimage.uniform_filter(thumbnail.astype(np.float32), (3, 3, 1))
    surround = _surround_colour(smooth)
    if surround is None:
        return None
    difference = np.abs(thumbnail - surround)
    contrast = ndimage.uniform_filter(np.maximum(difference[..., 0], difference.mean(axis=2)), 2)
    # An opening removes burnt-in text and the camera's orientation notch.
    contrast = ndimage.grey_opening(contrast, 2 * (max(contrast.shape) // 50) + 1, mode="nearest")
    typical = np.median(contrast[contrast >= contrast.mean() / 2])
    # No one level suits both a dim retina and a glowing surround, so take the outline with the sharpest edge.
    sharpness = ndimage.morphological_gradient(np.log(contrast + 0.1 * typical + 1), 3)
    sharpness[[0, -1]] = sharpness[:, [0, -1]] = 0
    hulls = [hull for level in _LEVELS if (hull := _hull(contrast > max(level * typical, 2))) is not None]
    if not hulls:
        return None
    hull = max(hulls, key=lambda hull: np.sqrt(sharpness[*_trace(hull).T[::-1]]).mean())
    last = np.array(contrast.shape[::-1]) - 1
    corners = np.select([hull == 0, hull == last], [0, photo.shape[1::-1]], hull * step)
    rim = _trace(hull)
    return Outline(corners.astype(float), _is_arc(rim[((rim > 0) & (rim < last)).all(axis=1)], max(contrast.shape)))


def _hull(lit: Mask) -> Int[np.ndarray, "n 2"] | None:
    """The corners (x, y) of the largest piece's convex hull, if it is large enough to be a field of view."""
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


def _surround_colour(smooth: Float[np.ndarray, "h w 3"]) -> Float[np.ndarray, " 3"] | None:
    """The colour of the corners that are flat, and nearly black or white."""
    side = max(min(smooth.shape[:2]) // 25, 2)
    ends = np.s_[:side], np.s_[-side:]
    patches = np.stack([smooth[rows, columns].reshape(-1, 3) for rows in ends for columns in ends])
    colours = np.median(patches, axis=1)
    is_flat = np.median(np.abs(patches - colours[:, None]), axis=1).max(axis=1) < 2.5
    is_neutral = np.ptp(colours, axis=1) < 30
    chosen = colours[is_flat & is_neutral & ((colours.max(axis=1) < 60) | (colours.min(axis=1) > 225))]
    return chosen[np.argsort(chosen.sum(axis=1))[(len(chosen) - 1) // 2]] if len(chosen) else None


def _is_arc(points: np.ndarray, frame: int) -> bool:
    """Whether the points lie on one circle that is about as large as the frame."""
    if len(points) < 100:
        return False
    centre = np.linalg.lstsq(np.c_[2 * points, np.ones(len(points))], (points**2).sum(axis=1))[0][:2]
    radii = np.linalg.norm(points - centre, axis=1)
    radius = np.median(radii)
    return bool(0.2 * frame < radius < 0.75 * frame and np.percentile(np.abs(radii - radius), 60) < 0.03 * radius)


def fill(outline: Outline | None, shape: tuple[int, ...]) -> Mask:
    if outline is None:
        return np.ones(shape[:2], bool)
    canvas = Image.new("L", (shape[1], shape[0]))
    ImageDraw.Draw(canvas).polygon(outline.corners.ravel().tolist(), fill=1)
    return np.asarray(canvas).view(bool)


def estimate_fov(photo: Photo) -> Mask:
    """The field of view. A photo without a surround is all field of view."""
    return fill(find_outline(photo), photo.shape)


def diameter(region: Mask) -> int:
    """The longer side of the region's bounding box."""
    spans = [np.flatnonzero(region.any(axis=axis)) for axis in (0, 1)]
    return max(int(span[-1] - span[0]) + 1 for span in spans) if spans[0].size else max(region.shape)
