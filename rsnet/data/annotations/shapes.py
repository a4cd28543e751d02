"""An annotation as a list of shapes, and the rules by which labelling tools turn shapes into pixels."""

import dataclasses
import functools
import unicodedata
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from etils import epath
from jaxtyping import Bool, Float, Int
from PIL import Image, ImageDraw

from rsnet.data import images
from rsnet.errors import RsnetError

MAX_CLASSES = 64  # In one photo.
MAX_COORDINATE = 100_000
MAX_OUTLINE = 4_000_000  # The length of one shape's outline, in pixels.
BACKGROUND = "_background_"  # A shape of this class cuts a hole into the shapes before it.
# What a parser or a painter raises when a file's values are not of the types or sizes that its format requires.
MALFORMED = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)
_COCO_SCALE = 5
Points = Float[np.ndarray, "n 2"]  # (x, y) in pixels.


class Brush(NamedTuple):
    canvas: Image.Image
    ink: int
    line_width: float


class Shape(NamedTuple):
    name: str  # Of its class.
    paint: Callable[..., None]  # Called with a brush, and then `arguments`.
    arguments: tuple[Any, ...] = ()


@dataclasses.dataclass(eq=False)
class Annotation:
    """What one file says about one photo. It decodes to a mask for each class that it mentions."""

    path: epath.Path
    tool: str
    photo_names: tuple[str, ...]  # What the photo's file may be called, the likeliest first.
    shapes: list[Shape]
    size: tuple[int, int] | None = None  # Height and width. Without it, the photo gives them.
    is_shared: bool = False  # Whether the file describes other photos too.
    subset: str = ""  # The split that the file gives, in its own words.
    photo: Any = None
    line_width: float = 0.0

    def __str__(self) -> str:
        return f"{self.path}, {self.photo_names[0]}" if self.is_shared else str(self.path)

    @property
    def has_only_boxes(self) -> bool:
        return all(shape.paint is refuse_box for shape in self.shapes)

    def decode(self) -> images.Decoded:
        height, width = self.size or images.decode(self.photo).pixels.shape[:2]
        images.check_size(height, width, self)
        names = tuple(dict.fromkeys(shape.name for shape in self.shapes if shape.name != BACKGROUND))
        if len(names) > MAX_CLASSES:
            raise RsnetError(f"{self}: has {len(names)} classes in one photo, and the limit is {MAX_CLASSES}")
        canvases = {name: Image.new("L", (width, height)) for name in names}
        for name, paint, arguments in self.shapes:
            try:
                for canvas in canvases.values() if name == BACKGROUND else [canvases[name]]:
                    paint(Brush(canvas, int(name != BACKGROUND), self.line_width), *arguments)
            except (RsnetError, *MALFORMED) as error:
                raise RsnetError(f"{self}: a shape of the class {name!r}: {error}") from error
        pixels = np.zeros((height, width, len(names)), bool)
        for index, canvas in enumerate(canvases.values()):
            pixels[..., index] = canvas
        return images.Decoded(pixels, class_names=names)


def text(value: object) -> str:
    """A name or an id. Exporters write the same id as `7`, `7.0` and `"7"`, even within one file."""
    if not isinstance(value, str | int | float):
        raise TypeError(f"a name or an id must be text or a number, not {type(value).__name__}")
    return unicodedata.normalize("NFC", value.strip()) if isinstance(value, str) else str(value).removesuffix(".0")


def size(height: Any, width: Any) -> tuple[int, int] | None:
    """Some exporters write no size, or zeros."""
    return (int(float(height)), int(float(width))) if height and width else None


def points(values: Any) -> Points:
    """Pairs of coordinates, from nested or flat numbers, within the limits."""
    found = np.array(values, float).reshape(-1, 2)
    if not (np.abs(found) <= MAX_COORDINATE).all():
        raise ValueError(f"coordinates must be numbers within ±{MAX_COORDINATE}")
    if np.abs(np.diff(found, axis=0)).max(axis=1).sum() > MAX_OUTLINE:
        raise ValueError(f"an outline is longer than the limit of {MAX_OUTLINE} pixels")
    return found


def refuse_box(_: Brush) -> None:
    raise RsnetError("it is a bounding box without an outline; export the labels for segmentation")


def fill_connected(brush: Brush, corners: Points) -> None:
    """Fills a polygon as `fill_centres` does, but keeps it in one piece where it is narrower than a pixel.

    LabelMe and YOLO themselves fill every pixel that the edge touches, which makes a thin shape much wider than it was
    drawn. Here those pixels are added only along a hairline, which would otherwise fall apart into dots.
    """
    from scipy import ndimage

    if not len(corners):
        return
    low = np.floor(corners.min(axis=0)).clip(0, brush.canvas.size).astype(int)
    high = np.floor(corners.max(axis=0) + 1).clip(0, brush.canvas.size).astype(int)
    if (high <= low).any():
        return
    inside, touched = (Image.new("L", tuple((high - low).tolist())) for _ in range(2))
    fill_centres(Brush(inside, 1, 0), corners, tuple(low.tolist()))
    mask, around = np.asarray(inside) > 0, np.ones((3, 3), bool)
    if ndimage.label(mask, around)[1] != 1:
        ImageDraw.Draw(touched).line((np.floor([*corners, corners[0]]) - low).ravel().tolist(), fill=1)
        edge, body = np.asarray(touched) > 0, ndimage.binary_opening(mask, np.ones((2, 2)))
        mask |= edge & ndimage.binary_dilation(edge & ~ndimage.binary_dilation(body, around), around)
    paste(brush, mask, *low.tolist())


def stroke(brush: Brush, corners: Points) -> None:
    """Draws a polyline as LabelMe does, but at the user's width: no format stores one."""
    if not 0 < brush.line_width <= 1000:
        raise RsnetError("it is a line; give its width in pixels, as in --line-width 3 (in a config, data.line_width)")
    width = max(round(brush.line_width), 1)
    ImageDraw.Draw(brush.canvas).line(corners.ravel().tolist(), fill=brush.ink, width=width)


def paste(brush: Brush, mask: Bool[np.ndarray, "h w"], left: int = 0, top: int = 0) -> None:
    if mask.size:
        brush.canvas.paste(brush.ink, (left, top), Image.fromarray(mask))


def fill_centres(brush: Brush, corners: Points, origin: tuple[int, ...] = (0, 0)) -> None:
    """Fills the pixels whose centres lie inside a polygon, rounding exactly as pycocotools does.

    That library walks along the outline on a grid five times finer than the pixels. Wherever the walk crosses the
    middle of a column, the pixels below change between outside and inside. `origin` is the (x, y) of the canvas's first
    pixel, if the canvas is only a part of the photo.
    """
    if len(corners) < 3:
        return
    width, height = brush.canvas.size
    x, y = (_walk((corners * _COCO_SCALE + 0.5).astype(np.int64)) - _COCO_SCALE * np.array(origin)).T
    steps = np.flatnonzero(np.diff(x))
    left, upper = np.minimum(x[steps], x[steps + 1]), np.minimum(y[steps], y[steps + 1])
    columns, offsets = np.divmod(left, _COCO_SCALE)
    rows = np.ceil(np.clip((upper + 0.5) / _COCO_SCALE - 0.5, 0, height)).astype(int)
    crosses = (offsets == _COCO_SCALE // 2) & (columns >= 0) & (columns < width)
    if not crosses.any():
        return
    rows, columns = rows[crosses], columns[crosses]
    changes = np.zeros((np.ptp(rows) + 1, np.ptp(columns) + 1), bool)
    np.logical_xor.at(changes, (rows - rows.min(), columns - columns.min()), True)
    paste(brush, np.logical_xor.accumulate(changes), int(columns.min()), int(rows.min()))


def _walk(corners: Int[np.ndarray, "n 2"]) -> Int[np.ndarray, "steps 2"]:
    """Every grid point along a closed outline. Each edge is computed from its lower end along its longer axis."""
    starts, ends = corners, np.roll(corners, -1, axis=0)
    spans = np.abs(ends - starts)
    lengths, longer_axis = spans.max(axis=1), spans.argmax(axis=1)
    is_flipped = (starts > ends)[np.arange(len(corners)), longer_axis]
    origins = np.where(is_flipped[:, None], ends, starts)
    slopes = (np.where(is_flipped[:, None], starts, ends) - origins) / np.maximum(lengths, 1)[:, None]
    edge = np.repeat(np.arange(len(corners)), lengths + 1)
    along = np.arange(len(edge)) - (np.cumsum(lengths + 1) - lengths - 1)[edge]
    along = np.where(is_flipped[edge], lengths[edge] - along, along)
    return (origins[edge] + slopes[edge] * along[:, None] + 0.5).astype(np.int64)


def from_runs(runs: Sequence[int], count: int) -> Bool[np.ndarray, " count"]:
    """Expands run lengths that alternate between background and foreground."""
    lengths = np.array(runs, np.int64)
    if lengths.ndim != 1 or ((lengths < 0) | (lengths > count)).any() or lengths.sum() != count:
        raise ValueError(f"its runs do not add up to its {count} pixels")
    return np.repeat(np.arange(len(lengths)) % 2 == 1, lengths)


@functools.cache
def unit_circle() -> Points:
    angles = np.linspace(0, 2 * np.pi, 360, endpoint=False)
    return np.c_[np.cos(angles), np.sin(angles)]


def turned(corners: Points, degrees: float, centre: Any) -> Points:
    """The points turned clockwise, as the picture is seen."""
    cos, sin = np.cos(np.radians(degrees % 360)), np.sin(np.radians(degrees % 360))
    return points((corners - centre) @ np.array([[cos, sin], [-sin, cos]]) + centre)


def box(left: float, top: float, right: float, bottom: float) -> Points:
    return points([left, top, right, top, right, bottom, left, bottom])
