"""Values that differ from image to image, from a user's CSV: pixel sizes, and the centres of rings."""

import collections
import re
from collections.abc import Callable, Mapping
from typing import TypeVar

from etils import epath

from rsnet.data import images, naming, spreadsheets
from rsnet.errors import RsnetError, raise_all
from rsnet.morphometry import units
from rsnet.morphometry.units import Scale
from rsnet.runtime import files

T = TypeVar("T")
Lookup = Callable[[epath.Path], T]
_IMAGE = r"(image|img|photo|mask|file|name|path|id)s?( ?(file|name|filename|path|id))?"
_ROLE_WORDS = "|".join(sorted(naming.LABEL_WORDS | naming.PHOTO_WORDS | naming.PREDICTION_WORDS))
_ENDING = re.compile(rf"([-_. ](({_ROLE_WORDS})s?|manual[12]|1stho|2ndho|ah|vk|segmentation))+$")
_UNIT = rf"({units.UNITS})"
_PER_PIXEL = r" (per )?(px|pixel)"
_PIXEL_SIZE = rf"(pixel ?size|(pixel ?)?spacing|gsd)( in)?( {_UNIT}({_PER_PIXEL})?)?|{_UNIT}{_PER_PIXEL}"


def pixel_sizes(given: str) -> Lookup[Scale]:
    """Each image's pixel size, from one length for all, or from a CSV with the columns `image` and `pixel_size`."""
    if not _is_table(given):
        scale = units.parse_pixel_size(given)
        return lambda _: scale

    def parse(cells: list[str], headings: list[str], where: str) -> Scale:
        in_heading = re.search(rf"\b({'|'.join(units.MILLIMETRES)})\b(?! ({'|'.join(units.MILLIMETRES)}))", headings[0])
        unit = units.normalise(cells[1]) or (in_heading[1] if in_heading else "")
        return units.parse_pixel_size(cells[0], f"{where}: the pixel size", unit)

    scales = _read(files.to_path(given), {"pixel_size": _PIXEL_SIZE}, parse, optional="units?")
    # One unit for the whole table keeps all the results in the same columns.
    common = Scale(unit=next((scale.unit for scale in scales.values() if scale.unit != "px"), "px"))
    for name, scale in scales.items():
        if scale.unit != "px":
            size = common.convert(units.Length(scale.spacing[0], scale.unit))
            scales[name] = Scale((size, size), common.unit)
    return _by_name(scales, given)


def centres(given: str) -> Lookup[tuple[float, float]]:
    """Each image's point (x, y) in pixels, from `X,Y` for all, or from a CSV with the columns `image`, `x` and `y`."""

    def parse(cells: list[str], _: list[str], where: str) -> tuple[float, float]:
        if len(cells) != 2 or not all(re.fullmatch(r"\s*[-+]?\d+(\.\d*|,\d\d?)?\s*", cell) for cell in cells):
            raise RsnetError(f"{where}: the centre must be x and y in pixels, such as 480,510, not {','.join(cells)!r}")
        return float(cells[0].replace(",", ".")), float(cells[1].replace(",", "."))

    if not _is_table(given):
        centre = parse(given.split(","), [], "--centre")
        return lambda _: centre
    columns = {axis: rf"((centre|center|disc) )?{axis}( px)?" for axis in "xy"}
    return _by_name(_read(files.to_path(given), columns, parse), given)


def _is_table(given: str) -> bool:
    return given.lower().endswith((".csv", ".tsv", ".txt"))


def _read(
    path: epath.Path, columns: Mapping[str, str], parse: Callable[[list[str], list[str], str], T], optional: str = ""
) -> dict[str, T]:
    """The parsed value of each image that the table names. `columns` gives the pattern of each needed heading."""

    def plain(heading: str) -> str:
        return " ".join(re.findall(r"[a-z0-9]+", units.normalise(heading)))

    def find(pattern: str, header: list[str]) -> list[int]:
        return [index for index, heading in enumerate(header) if re.fullmatch(pattern, plain(heading))]

    table = spreadsheets.read(path, lambda row: all(find(pattern, row) for pattern in (_IMAGE, *columns.values())))
    if table is None:
        raise RsnetError(f"{path}: needs a header with the columns {', '.join(['image', *columns])}")
    # Beside `image`, a column `id` or `name` is something else.
    image = min(find(_IMAGE, table.header), key=lambda index: plain(table.header[index]) in ("id", "name"))
    found = {name: find(pattern, table.header) for name, pattern in columns.items()}
    raise_all([f"{path}: several columns could be {name}; keep one" for name in found if len(found[name]) > 1])
    wanted = [indices[0] for indices in found.values()]
    values: dict[str, T] = {}
    for line, cells in table.rows:
        given = [cells[index] for index in wanted]
        if cells[image] and any(given):
            extra = ["".join(cells[index] for index in find(optional, table.header)[:1])] if optional else []
            value = parse(given + extra, [plain(table.header[index]) for index in wanted], f"{path}, line {line}")
            if values.setdefault(cells[image], value) != value:
                raise RsnetError(f"{path}, line {line}: {cells[image]} has another value in an earlier line; keep one")
    return values


def _by_name(values: Mapping[str, T], table: str) -> Lookup[T]:
    """Finds an image's row by its name, with or without its folders, its extension and an ending such as `_mask`.

    Files are paired by likeness, but a wrong pixel size would show nowhere, so here the names must be the same.
    """
    rows = collections.defaultdict(list)
    for text, value in values.items():
        path = files.to_path(text.replace("\\", "/"))
        stem = naming.stem(path.name) if path.name.lower().endswith((*images.EXTENSIONS, ".gz")) else path.name
        rows[_ENDING.sub("", naming.fold(stem))].append((path, stem, value))

    def look_up(image: epath.Path) -> T:
        own = naming.stem(image.name)
        found = collections.defaultdict(set)
        for path, stem, value in rows.get(_ENDING.sub("", naming.fold(own)), ()):
            found[len(set(path.parent.parts) & set(image.parent.parts)), stem == own, path.name == image.name].add(
                value
            )
        if not found:
            raise RsnetError(f"has no row with a value in {table}")
        if len(found[max(found)]) > 1:
            raise RsnetError(f"fits several rows in {table}; give their folders there too")
        return next(iter(found[max(found)]))

    return look_up
