"""LabelMe's JSON: one file for each photo. AnyLabeling writes the same."""

import base64
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from etils import epath
from jaxtyping import Bool

from rsnet.data import images
from rsnet.data.annotations import outlines, shapes
from rsnet.data.annotations.shapes import Annotation, Brush, Shape
from rsnet.errors import RsnetError
from rsnet.runtime import files

_POINT_RADIUS = 5


class _EmbeddedPhoto(NamedTuple):
    """The copy of the photo inside the JSON, which serves if the photo's own file is missing."""

    path: epath.Path

    def __str__(self) -> str:
        return str(self.path)

    def read_bytes(self) -> bytes:
        try:
            return base64.b64decode(json.loads(files.read_bytes(self.path))["imageData"])
        except shapes.MALFORMED as error:
            raise RsnetError(f"{self.path}: its imageData is damaged") from error


class _EmbeddedMask(NamedTuple):
    text: str

    def __str__(self) -> str:
        return "its embedded mask"

    def read_bytes(self) -> bytes:
        return base64.b64decode(self.text)


def parse(path: epath.Path, record: dict[str, Any]) -> list[Annotation]:
    """The file's own name comes before `imagePath`, which goes stale when a photo and its JSON are renamed together."""
    stated = str(record.get("imagePath") or "").replace("\\", "/").rpartition("/")[2]
    size = shapes.size(record.get("imageHeight"), record.get("imageWidth"))
    photo = _EmbeddedPhoto(path) if record.get("imageData") else None
    return [Annotation(path, "LabelMe", (path.name, stated), list(map(_shape, record["shapes"])), size, photo=photo)]


def _shape(record: dict[str, Any]) -> Shape:
    name, kind = shapes.text(record["label"]), record.get("shape_type") or "polygon"
    corners = shapes.points(record["points"])
    if kind == "mask":
        return Shape(name, _paste, (_EmbeddedMask(record["mask"]), *map(int, corners[0])))
    if kind == "rectangle":
        return Shape(name, shapes.fill_connected, (shapes.box(*corners.min(axis=0), *corners.max(axis=0)),))
    if kind in ("circle", "point"):
        radius = np.linalg.norm(corners[1] - corners[0]) if kind == "circle" else _POINT_RADIUS
        return Shape(name, shapes.fill_connected, (shapes.points(corners[0] + radius * shapes.unit_circle()),))
    if kind in ("line", "linestrip"):
        return Shape(name, shapes.stroke, (corners,))
    if kind in ("polygon", "rotation", "oriented_rectangle"):
        return Shape(name, shapes.fill_connected, (corners,))
    raise ValueError(f"the shape type {kind!r} is not known")


def _paste(brush: Brush, picture: _EmbeddedMask, left: int, top: int) -> None:
    shapes.paste(brush, np.atleast_3d(images.decode(picture).pixels)[..., 0] != 0, left, top)


def encode(masks: Mapping[str, Bool[np.ndarray, "h w"]], image_path: str) -> bytes:
    """A LabelMe file whose polygons give exactly these masks.

    Args:
        masks: Each class's mask, by its name.
        image_path: The photo's path, relative to the folder that the file will be in.
    """
    height, width = next(iter(masks.values())).shape
    found: list[dict[str, Any]] = [
        {"label": name, "shape_type": "polygon", "points": _corners(piece), "group_id": None, "flags": {}}
        for name, mask in masks.items()
        for piece in outlines.pieces(mask)
    ]
    record: dict[str, Any] = {
        "version": "5.4.1",
        "flags": {},
        "shapes": found,
        "imagePath": image_path,
        "imageData": None,
    }
    return json.dumps(record | {"imageHeight": height, "imageWidth": width}).encode()


def _corners(piece: outlines.Piece) -> list[list[float]]:
    # LabelMe's own export fills every pixel that a polygon's edge touches. So each point moves from the border between
    # two pixels to just inside the piece's own, where that rule and filling by pixel centres agree.
    lower, upper = np.floor(piece.outline).astype(int), np.ceil(piece.outline).astype(int)
    own = np.where(piece.mask[lower[:, 1], lower[:, 0], None], lower, upper)
    return (outlines.corners_only(own + 0.5 + 0.75 * (piece.outline - own)) + piece.corner).tolist()
