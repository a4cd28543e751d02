"""Pictures of a network, coloured by width and labelled with its ids."""

import functools
from collections.abc import Iterable
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from scipy import spatial

from rsnet.data.images import Photo
from rsnet.evaluation import pictures
from rsnet.morphometry import pixels
from rsnet.morphometry.analysis import Network
from rsnet.morphometry.figures import Columns
from rsnet.morphometry.paths import Indices, Paths

_SHADES = ("#5b8cff", "#27c4e8", "#3ee08f", "#c6ef34", "#ffc226", "#ff7326", "#ff2e63")
_STEPS = np.array([0, 2, 3, 5, 8, 13, 21])  # The widths in pixels at which the shades begin.
_OVERLAY_SIDE = 800
_font = functools.cache(ImageFont.load_default)


def shades(network: Network) -> tuple[Indices, dict[str, str]]:
    """Each point's shade, and the shades' names and colours. They follow the limits of the bins, if there are any."""
    scale, limits = network.scale, network.rules.limits
    if 0 < len(limits) < len(_SHADES):
        edges = np.array([0, *map(scale.convert, limits)])
    else:
        edges = _STEPS * max(round(network.in_pixels.widths.max(initial=0) / 40), 1) * scale.pixel
    colours = [_SHADES[index] for index in np.linspace(0, len(_SHADES) - 1, len(edges)).round().astype(int)]
    names = [f"{edge:.4g}+ {scale.unit}" for edge in edges]
    return np.digitize(network.lines.widths, edges) - 1, dict(zip(names, colours, strict=True))


def widths_picture(network: Network, segments: Columns) -> Image.Image:
    """The mask at its own size, with each pixel in the shade of the nearest centreline, and the segments' ids."""
    shade, colours = shades(network)
    mask, classes = network.traced, np.zeros(network.traced.shape, np.uint8)
    if len(shade):
        # In a large picture, and in wide lines, small blocks of pixels share one search.
        rows, columns = pixels.coordinates(mask).T
        block = max(-(-max(mask.shape) // 1000), int(np.quantile(network.in_pixels.widths, 0.25) / 4))
        blocks = np.zeros(np.array(mask.shape) // block + 1, np.uint8)
        blocks[rows // block, columns // block] = 1
        used = pixels.coordinates(blocks > 0)
        tree = spatial.KDTree(network.in_pixels.points, balanced_tree=False)
        blocks[*used.T] = 1 + shade[tree.query((used + 0.5) * block - 0.5)[1]]
        classes[rows, columns] = blocks[rows // block, columns // block]
    picture = pictures.paint(classes, colours | {"segment ids": "#ffffff"})
    longest_first = np.argsort(-segments[f"length_{network.scale.unit}"])
    labels = zip(*(segments[name][longest_first] for name in ("segment", "x", "y")), strict=True)
    size = int(np.clip(max(mask.shape) // 150, 10, 40))
    above_legend = picture.crop((0, 0, picture.width, len(mask)))
    _label(above_legend, labels, size, fill=len(colours) + 1, ground=0)
    picture.paste(above_legend)
    return picture


def overlay(network: Network, photo: Photo | None, pieces: Columns, listed: Indices) -> Image.Image:
    """A small picture of the centreline on the photo. The `listed` pieces get their id, at their widest place."""
    height, width = network.mask.shape
    zoom = min(_OVERLAY_SIDE / max(height, width), max(1, _OVERLAY_SIDE / 2 / max(height, width)))
    size = max(round(width * zoom), 1), max(round(height * zoom), 1)
    ground = Image.fromarray(network.mask * np.uint8(110) if photo is None else photo)
    picture = ground.resize(size, Image.Resampling.BILINEAR, reducing_gap=2).convert("RGB")
    draw, (shade, colours) = ImageDraw.Draw(picture), shades(network)
    points, segments = (network.in_pixels.points[:, ::-1] + 0.5) * zoom - 0.5, network.lines.segments
    strokes, palette = Paths.starting_at((segments.rank == 0) | (shade != np.roll(shade, 1))), list(colours.values())
    for first, last in strokes.ends:
        start = first - (segments.rank[first] > 0)
        draw.line(points[start : last + 1].round().ravel().tolist(), palette[shade[first]], 2)
    x, y = (pieces[name][listed] * zoom for name in ("max_width_x", "max_width_y"))
    for centre in zip(x, y, strict=True):
        draw.circle(centre, 8, outline="black", width=3)
        draw.circle(centre, 7, outline="white")
    _label(picture, zip(pieces["piece"][listed], x + 9, y - 22, strict=True), 13, fill="white", ground="black")
    return picture


def _label(picture: Image.Image, labels: Iterable[tuple[int, float, float]], size: int, fill: Any, ground: Any) -> None:
    """Writes each number below and to the right of its place, unless an earlier one is in the way."""
    draw, taken, digit = ImageDraw.Draw(picture), np.zeros(picture.size, bool), 0.6 * size
    for number, x, y in labels:
        width, height = round(digit * len(str(number))) + 2, size + 1
        left, top = (
            int(max(min(at + 1, room), 0)) for at, room in ((x, picture.width - width), (y, picture.height - height))
        )
        space = taken[left : left + width, top : top + height]
        if not space.any():
            space[:] = True
            draw.rectangle((left, top, left + width - 1, top + height - 1), ground)
            draw.text((left + 1, top - 1), str(number), fill, _font(size))
