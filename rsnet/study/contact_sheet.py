"""Draws a data set's images as they are read."""

from collections.abc import Mapping

import numpy as np
from PIL import Image, ImageDraw

from rsnet.data import images
from rsnet.data.dataset import Dataset
from rsnet.runtime import files

_CELL, _COLUMNS = 256, 6
_CLASS_COLOURS = ((0, 255, 200), (255, 60, 200), (255, 220, 0), (70, 130, 255), (255, 120, 0), (255, 255, 255))
_NOT_COUNTED = (30, 40, 90)


def draw(dataset: Dataset, captions: Mapping[int, str]) -> Image.Image:
    """The photos at the given indices, with a colour for each class, and with what is not counted in dark blue."""
    rows = -(-len(captions) // _COLUMNS)
    sheet = Image.new("RGB", (_CELL * min(_COLUMNS, len(captions)), _CELL * rows), "white")
    pictures = files.map_all(lambda index: _cell(dataset, index), captions)
    for place, (picture, caption) in enumerate(zip(pictures, captions.values(), strict=True)):
        left, top = place % _COLUMNS * _CELL + 2, place // _COLUMNS * _CELL
        sheet.paste(picture, (left, top + 16))
        ImageDraw.Draw(sheet).text((left, top + 3), caption.encode(errors="replace").decode(), fill="black")
    return sheet


def _cell(dataset: Dataset, index: int) -> Image.Image:
    example = dataset[index]
    marked = images.conform(example.photo).copy()
    for number, mask in enumerate(example.labels):
        marked[mask] = marked[mask] // 4 + np.array(_CLASS_COLOURS[number % len(_CLASS_COLOURS)], np.uint8) // 4 * 3
    if (valid := example.valid) is not None:
        marked[~valid] = _NOT_COUNTED
    picture = Image.fromarray(marked)
    picture.thumbnail((_CELL - 4, _CELL - 18))
    return picture
