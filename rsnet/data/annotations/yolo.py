"""YOLO's segmentation text: one file for each photo, with a class number and a polygon on each line."""

from collections.abc import Mapping

from etils import epath

from rsnet.data.annotations import shapes
from rsnet.data.annotations.shapes import Annotation, Brush, Points, Shape

_MAX_NAMES_FILE = 1_000_000


def parse(path: epath.Path, text: str, names: Mapping[int, str]) -> list[Annotation]:
    """An empty file means that the photo shows nothing. A class without a name is called by its number."""
    found = []
    for number, line in enumerate(text.splitlines(), 1):
        if not (fields := line.split()):
            continue
        try:
            found.append(_shape([float(field) for field in fields], names))
        except shapes.MALFORMED as error:
            raise ValueError(f"line {number}: {error}") from error
    return [Annotation(path, "YOLO", (path.name,), found)]


def _shape(numbers: list[float], names: Mapping[int, str]) -> Shape:
    if len(numbers) < 5 or numbers[0] != int(numbers[0]):
        raise ValueError("need a class number and then x y x y ...")
    name = names.get(int(numbers[0]), str(int(numbers[0])))
    if len(numbers) <= 6:
        return Shape(name, shapes.refuse_box)
    if len(numbers) % 2 == 0:
        raise ValueError("an x has no y")
    corners = shapes.points(numbers[1:])
    if not ((corners > -0.1) & (corners < 1.1)).all():
        raise ValueError("coordinates must be fractions of the photo's width and height, from 0 to 1")
    return Shape(name, _fill, (corners,))


def _fill(brush: Brush, fractions: Points) -> None:
    shapes.fill_connected(brush, shapes.points(fractions * brush.canvas.size))


def read_names(path: epath.Path, text: str) -> dict[int, str]:
    """The class names in a `data.yaml`, or in a `classes.txt` with a name on each line."""
    if len(text) > _MAX_NAMES_FILE:
        return {}
    if path.suffix.lower() not in (".yaml", ".yml"):
        return dict(enumerate(filter(None, map(str.strip, text.splitlines()))))
    import yaml

    try:
        content = yaml.safe_load(text)
    except yaml.YAMLError as error:
        raise ValueError(" ".join(str(error).split())) from error
    names = content.get("names", {}) if isinstance(content, dict) else {}
    numbered = names.items() if isinstance(names, dict) else enumerate(names)
    return {int(number): shapes.text(name) for number, name in numbered}
