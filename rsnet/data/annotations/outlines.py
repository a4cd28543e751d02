"""Turns a mask into polygons that give the same mask back."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool

from rsnet.data.annotations.shapes import Points


class Piece(NamedTuple):
    """One 8-connected part of a mask, cut out with a margin of one pixel."""

    mask: Bool[np.ndarray, "h w"]
    corner: tuple[int, int]  # The (x, y) of the cut-out's first pixel in the whole mask.
    outline: Points  # Halfway between the piece's pixels and their neighbours, in the cut-out's pixel indices.


def pieces(mask: Bool[np.ndarray, "h w"]) -> Iterator[Piece]:
    from scipy import ndimage

    numbered, _ = ndimage.label(mask, np.ones((3, 3)))
    for number, (rows, columns) in enumerate(ndimage.find_objects(numbered), 1):
        piece = np.pad(numbered[rows, columns] == number, 1)
        yield Piece(piece, (columns.start - 1, rows.start - 1), _outline(piece))


def _outline(piece: Bool[np.ndarray, "h w"]) -> Points:
    """One closed path around a piece and all its holes.

    Polygons in LabelMe and COCO have no holes. So the path reaches each hole through a cut of no width, straight down
    from the edge above it, goes around the hole, and returns through the same cut.
    """
    from skimage.measure import find_contours

    rings = [list(map(tuple, ring[:-1].tolist())) for ring in find_contours(piece, 0.5, fully_connected="high")]
    outer, *holes = sorted(rings, key=min)
    on_edge = {point for ring in rings for point in ring}
    detours = {}
    for hole in holes:
        start = hole.index(min(hole))
        row, column = hole[start]
        while (row := row - 1, column) not in on_edge:
            pass
        detours[row, column] = [*hole[start:], *hole[: start + 1], (row, column)]
    path, ahead = [], outer[::-1]
    while ahead:
        path.append(ahead.pop())
        ahead += detours.pop(path[-1], [])[::-1]
    return np.array(path)[:, ::-1]


def corners_only(path: Points) -> Points:
    """Drops the points in the middle of a straight stretch."""
    before, after = path - np.roll(path, 1, axis=0), np.roll(path, -1, axis=0) - path
    is_straight = (before[:, 0] * after[:, 1] == before[:, 1] * after[:, 0]) & ((before * after).sum(axis=1) > 0)
    return path[~is_straight]
