"""COCO's JSON: one file for many photos, with polygons or run lengths (RLE)."""

import collections
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from etils import epath
from jaxtyping import Bool

from rsnet.data.annotations import outlines, shapes
from rsnet.data.annotations.shapes import Annotation, Brush, Shape


def parse(path: epath.Path, record: dict[str, Any]) -> list[Annotation]:
    """A photo that is listed but has no annotations shows nothing."""
    names = {shapes.text(category["id"]): shapes.text(category["name"]) for category in record.get("categories") or ()}
    drawn: dict[str, list[shapes.Shape]] = collections.defaultdict(list)
    for item in record["annotations"]:
        category = shapes.text(item.get("category_id", "foreground"))
        drawn[shapes.text(item["image_id"])] += _shapes(names.get(category, category), item.get("segmentation"))
    found = {}
    for image in record["images"]:
        key, size = shapes.text(image["id"]), shapes.size(image.get("height"), image.get("width"))
        if key in found:
            raise ValueError(f"two images have the id {key}")
        found[key] = Annotation(
            path, "COCO", (shapes.text(image["file_name"]),), drawn.pop(key, []), size, is_shared=True
        )
    if drawn:
        raise ValueError(f"an annotation belongs to the image {next(iter(drawn))}, which is not listed")
    return list(found.values())


def _shapes(name: str, segmentation: Any) -> list[Shape]:
    if not segmentation:
        return [Shape(name, shapes.refuse_box)]
    if isinstance(segmentation, dict):
        return [Shape(name, _paste_runs, (segmentation["counts"], tuple(segmentation["size"])))]
    polygons = segmentation if isinstance(segmentation[0], list) else [segmentation]
    return [Shape(name, shapes.fill_centres, (shapes.points(polygon),)) for polygon in polygons]


def _paste_runs(brush: Brush, counts: str | list[int], size: tuple[int, int]) -> None:
    width, height = brush.canvas.size
    if size != (height, width):
        raise ValueError(f"its runs are for {size[1]}×{size[0]} pixels, but the image has {width}×{height}")
    runs = _unpack(counts) if isinstance(counts, str) else counts
    shapes.paste(brush, shapes.from_runs(runs, height * width).reshape(width, height).T)


def _unpack(text: str) -> list[int]:
    """Compressed runs. A character holds five bits and a flag for "more", and later runs are stored as differences."""
    runs: list[int] = []
    value = shift = 0
    for character in text:
        bits = ord(character) - 48
        if not 0 <= bits < 64 or shift > 35:
            raise ValueError("its compressed runs are damaged")
        value, shift = value | (bits & 31) << shift, shift + 5
        if bits < 32:
            value -= 1 << shift if bits & 16 else 0
            runs.append(value + (runs[-2] if len(runs) > 2 else 0))
            value = shift = 0
    return runs


class Record(NamedTuple):
    """One photo's part of a COCO file."""

    image: dict[str, Any]
    annotations: dict[str, list[dict[str, Any]]]  # By class.


def describe(masks: Mapping[str, Bool[np.ndarray, "h w"]], file_name: str) -> Record:
    """Polygons that give exactly these masks, one for each connected piece.

    Args:
        masks: Each class's mask, by its name.
        file_name: The photo's name, as the labelling tool will know it.
    """
    height, width = next(iter(masks.values())).shape
    found = {name: list(map(_describe, outlines.pieces(mask))) for name, mask in masks.items()}
    return Record({"file_name": file_name, "height": height, "width": width}, found)


def _describe(piece: outlines.Piece) -> dict[str, Any]:
    corners = outlines.corners_only(piece.outline) + piece.corner + 0.5  # In COCO, pixel 0 reaches from 0 to 1.
    bounds = [*corners.min(axis=0).tolist(), *np.ptp(corners, axis=0).tolist()]
    return {"segmentation": [corners.ravel().tolist()], "area": int(piece.mask.sum()), "bbox": bounds, "iscrowd": 0}


def encode(records: Sequence[Record]) -> bytes:
    """The COCO file that holds these records."""
    names = dict.fromkeys(name for record in records for name in record.annotations)
    ids = {name: number for number, name in enumerate(names, 1)}
    annotations = [
        {"image_id": image_id, "category_id": ids[name], **item}
        for image_id, record in enumerate(records, 1)
        for name, items in record.annotations.items()
        for item in items
    ]
    content = {
        "info": {"description": "Predicted by rsnet"},
        "licenses": [],
        "categories": [{"id": number, "name": name, "supercategory": ""} for name, number in ids.items()],
        "images": [{"id": number, **record.image} for number, record in enumerate(records, 1)],
        "annotations": [{"id": number, **item} for number, item in enumerate(annotations, 1)],
    }
    return json.dumps(content).encode()
