"""Label Studio's JSON export: a list of tasks, with polygons, brush strokes, rectangles and ellipses."""

import re
import urllib.parse
from typing import Any

import numpy as np
from etils import epath

from rsnet.data import images
from rsnet.data.annotations import shapes
from rsnet.data.annotations.shapes import Annotation, Brush, Shape


def parse(path: epath.Path, tasks: list[dict[str, Any]]) -> list[Annotation]:
    """A task that was submitted empty shows nothing. One that was skipped or never opened has no label."""
    found = []
    for task in tasks:
        submitted = [one for one in task["annotations"] if not one.get("was_cancelled")]
        for annotation in [one for one in submitted if one.get("ground_truth")] or submitted:
            regions = [region for region in annotation["result"] if "original_width" in region]
            # Where the labels are a control of their own, they come as a second result with the region's id.
            names = {
                region.get("id"): region["value"].get("labels") for region in regions if region["type"] == "labels"
            }
            drawn = [_shape(region, names.get(region.get("id"))) for region in regions if region["type"] != "labels"]
            size = shapes.size(regions[0]["original_height"], regions[0]["original_width"]) if regions else None
            found.append(Annotation(path, "Label Studio", _names(task), list(filter(None, drawn)), size, True))
    return found


def _names(task: dict[str, Any]) -> tuple[str, ...]:
    """The photo's address ends with its name. An upload gets eight characters and a dash in front."""
    addresses = [urllib.parse.unquote(value) for value in task["data"].values() if isinstance(value, str)]
    paths = [address.split("?d=")[-1].split("?")[0] for address in addresses]
    name = next((one for one in paths if one.lower().endswith(images.EXTENSIONS)), paths[0]).rpartition("/")[2]
    return name, re.sub(r"^[0-9a-f]{8}-", "", name)


def _shape(region: dict[str, Any], labels: list[str] | None) -> Shape | None:
    kind, value = region["type"].removesuffix("labels"), region["value"]
    name = shapes.text((value.get(region["type"]) or labels or ["foreground"])[0])
    if kind == "brush":
        return Shape(name, _paste_brush, (bytes(list(value["rle"])),))
    if kind in ("choices", "textarea", "rating", "number", "taxonomy"):
        return None  # These describe a region, and are not one.
    scale = shapes.points([region["original_width"], region["original_height"]]) / 100
    if kind == "polygon":
        return Shape(name, shapes.fill_centres, (shapes.points(shapes.points(value["points"]) * scale),))
    if kind not in ("rectangle", "ellipse"):
        raise ValueError(f"regions of the type {region['type']!r} cannot be read; export them as PNG or COCO")
    anchor = shapes.points([value["x"], value["y"]]) * scale
    if kind == "rectangle":
        upright = shapes.box(0, 0, value["width"], value["height"])
    else:
        upright = shapes.unit_circle() * shapes.points([value["radiusX"], value["radiusY"]])
    corners = shapes.turned(upright * scale + anchor, float(value.get("rotation", 0)), anchor)
    return Shape(name, shapes.fill_centres, (corners,))


def _paste_brush(brush: Brush, packed: bytes) -> None:
    """A brush stroke is an RGBA picture as a stream of bits: a header, then runs that repeat or list their values."""
    bits = (np.unpackbits(np.frombuffer(packed, np.uint8)) + ord("0")).tobytes()
    position = 0

    def read(count: int) -> int:
        nonlocal position
        position += count
        if position > len(bits):
            raise ValueError("its brush data ends early")
        return int(bits[position - count : position], 2)

    width, height = brush.canvas.size
    if read(32) != 4 * width * height:
        raise ValueError(f"its brush data is not for {width}×{height} pixels")
    value_bits = read(5) + 1
    length_bits = [read(4) + 1 for _ in range(4)]
    is_marked, filled = np.zeros(4 * width * height, bool), 0
    while filled < len(is_marked):
        repeats = read(1)
        length = read(length_bits[read(2)]) + 1
        values = read(value_bits) if repeats else np.array([read(value_bits) for _ in range(length)])
        is_marked[filled : filled + length] = values > 127  # The edge of a stroke is soft.
        filled += length
    shapes.paste(brush, is_marked.reshape(height, width, 4)[..., 3])
