"""The XML that CVAT exports as "CVAT for images 1.1": one file for many photos."""

from typing import TYPE_CHECKING

import numpy as np
from etils import epath

from rsnet.data.annotations import shapes
from rsnet.data.annotations.shapes import Annotation, Brush, Shape

if TYPE_CHECKING:
    from xml.etree.ElementTree import Element


def parse(path: epath.Path, root: "Element") -> list[Annotation]:
    """A photo without shapes shows nothing. Shapes of the class `background` cut holes into those below them."""
    if root.find("track") is not None:
        raise ValueError('it holds video tracks; export it as "CVAT for images"')
    found = []
    for image in root.iterfind("image"):
        drawn = sorted((item for item in image if item.tag != "tag"), key=lambda item: int(item.get("z_order", 0)))
        size, name = shapes.size(image.get("height"), image.get("width")), image.attrib["name"]
        found.append(Annotation(path, "CVAT", (name,), list(map(_shape, drawn)), size, True, image.get("subset", "")))
    return found


def _shape(item: "Element") -> Shape:
    def numbers(*names: str) -> list[float]:
        return [float(item.attrib[name]) for name in names]

    name = shapes.text(item.attrib["label"])
    name = shapes.BACKGROUND if name.lower() == "background" else name
    rotation = float(item.get("rotation", 0))
    if item.tag == "mask":
        bounds = shapes.points(numbers("left", "top", "width", "height")).astype(int).ravel().tolist()
        return Shape(name, _paste_runs, (item.attrib["rle"], *bounds))
    if item.tag in ("polygon", "polyline"):
        corners = shapes.points([pair.split(",") for pair in item.attrib["points"].strip("; ").split(";")])
    elif item.tag == "box":
        upright = shapes.box(*numbers("xtl", "ytl", "xbr", "ybr"))
        corners = shapes.turned(upright, rotation, upright.mean(axis=0))
    elif item.tag == "ellipse":
        centre, radii = shapes.points(numbers("cx", "cy", "rx", "ry"))
        corners = shapes.turned(shapes.unit_circle() * radii + centre, rotation, centre)
    else:
        raise ValueError(f"<{item.tag}> has no area; delete those shapes, or export without them")
    # CVAT's own mask export fills its shapes with pycocotools.
    return Shape(name, shapes.stroke if item.tag == "polyline" else shapes.fill_centres, (corners,))


def _paste_runs(brush: Brush, text: str, left: int, top: int, width: int, height: int) -> None:
    if not (0 < width <= brush.canvas.width + 1 and 0 < height <= brush.canvas.height + 1):
        raise ValueError(f"its mask of {width}×{height} pixels does not fit the image")
    runs = np.array(text.split(","), np.int64).tolist()
    shapes.paste(brush, shapes.from_runs(runs, width * height).reshape(height, width), left, top)
