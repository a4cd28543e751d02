"""Reads CSV lists: of photos and their labels, or of each photo's split and subject."""

import dataclasses
import itertools
import re
import unicodedata
from typing import Any, NamedTuple

from etils import epath

from rsnet.data import naming, spreadsheets
from rsnet.data.annotations import reading
from rsnet.data.options import DataOptions
from rsnet.data.samples import SPLIT_WORDS, Listing, Sample
from rsnet.errors import RsnetError
from rsnet.runtime import files, outputs

_FILE = "s?(path|file|filename|filepath|name)?s?"
_NUMBER = "s?(id|no|nr|num|number|code|name|key|uid|identifier|idx|index)?"
_COLUMNS = {
    "image": f"(image|img|photo|picture|input){_FILE}",
    "label": f"(label|gt|groundtruth|annotation|seg|segmentation|target){_FILE}",
    "mask": f"mask{_FILE}",
    "fov": f"(fov|fovmask|roi){_FILE}",
    "split": "(data|dataset)?(split|set|subset|partition|phase|traintest|trainvaltest)s?(name|type)?"
    "|(split|partition)id",
    "group": "(id)?(group|subject|subj|patient|pat|participant|person|individual|volunteer|donor|animal|mouse|case"
    f"|specimen|sourceimage|sourcephoto|video|sequence|scene|wall|bridge|pid|mrn){_NUMBER}"
    "|.*(patient|subject|participant)(id|uid|uuid|hash|no|nr|number|code|key)",
    "fold": "(cv|k)?fold(id)?",
    "flag": f"(is|in|for)?({'|'.join(SPLIT_WORDS)})(set)?",
    "name": "file|filename|filepath|path|name|id|(image|img|photo)id",
}
_YES, _NO = ("1", "1.0", "true", "yes", "y", "x"), ("", "0", "0.0", "false", "no", "n")
_MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "none", "-")


class Row(NamedTuple):
    line: int
    image: str
    label: str
    fov: str
    split: str | None
    group: str | None


class PhotoList(NamedTuple):
    rows: list[Row]
    has_labels: bool
    rule: str  # Which column is read as what.
    problems: list[str]
    notes: list[str]


def _role(heading: str) -> str | None:
    return next((role for role, pattern in _COLUMNS.items() if re.fullmatch(pattern, naming.squeeze(heading))), None)


def _is_header(cells: list[str]) -> bool:
    roles = set(map(_role, cells))
    return bool(roles & {"image", "name"}) and bool(roles - {"image", "name", "fov", None})


def read_table(path: epath.Path) -> PhotoList | None:
    """Reads a list's columns. The result is None for some other table."""
    table = spreadsheets.read(path, _is_header)
    if table is None:
        return None
    columns: dict[str | None, dict[str, list[str]]] = {}
    problems = []
    for index, heading in enumerate(table.header):
        cells = [row[index] for _, row in table.rows]
        role = _role(heading)
        if role in (None, "fold", "group") and _holds_splits(cells):
            role = "split"
        elif role in ("label", "mask") and any(cells) and not any(re.search(r"\.[A-Za-z]", cell) for cell in cells):
            role = None  # It holds a diagnosis or a class, and no files.
        if role and heading in columns.get(role, ()):
            problems.append(f"{path}: has more than one column called {heading}")
        columns.setdefault(role, {})[heading] = cells
    if "image" not in columns:
        heading = max(columns["name"], key=lambda name: sum("." in cell for cell in columns["name"][name]))
        columns["image"] = {heading: columns["name"].pop(heading)}
    if "label" in columns and "mask" in columns:
        problems.append(f"{path}: has both a label and a mask column; keep one, or rename mask to fov")
    columns["label"] = columns.pop("mask", {}) or columns.get("label", {})
    for role in ("image", "label", "fov", "split"):
        if len(columns.get(role, ())) > 1:
            problems.append(f"{path}: has more than one {role} column ({', '.join(columns[role])}); keep one")

    if "group" in columns:
        columns.setdefault(None, {}).update(columns.pop("fold", {}))
    notes = [
        f"{path}: the column {heading!r} is not used; if it names subjects that must stay together, call it group"
        for heading, cells in columns.get(None, {}).items()
        if "group" not in columns and naming.squeeze(heading).endswith("id") and 1 < len(set(cells)) < len(cells)
    ]

    lines = [line for line, _ in table.rows]
    paths = [
        [cell.replace("\\", "/") for cell in next(iter(columns.get(role, {}).values()), [""] * len(lines))]
        for role in ("image", "label", "fov")
    ]
    splits, groups = _splits(path, lines, columns, problems), _groups(path, len(lines), columns, problems)
    used = ("image", "label", "fov", "split", "flag", "group", "fold")
    rule = ", ".join(f"{role} from {heading!r}" for role in used for heading in columns.get(role, ()))
    unused = [heading for role in (None, "name") for heading in columns.get(role, ()) if heading]
    rule += f"; not used: {', '.join(map(repr, unused))}" if unused else ""
    rows = list(itertools.starmap(Row, zip(lines, *paths, splits, groups, strict=True)))
    return PhotoList(rows, bool(columns["label"]), f"{path}: {rule}", problems, notes)


def _holds_splits(cells: list[str]) -> bool:
    return any(cells) and all(naming.folder_split(cell) for cell in cells if cell)


def _is_merged(cells: list[str]) -> bool:
    """Whether each value stands only on the first of its rows, which is how a spreadsheet saves merged cells."""
    return bool(cells and cells[0]) and "" in cells and not any(a and a == b for a, b in itertools.pairwise(cells))


def _splits(
    path: epath.Path, lines: list[int], columns: dict[str | None, dict[str, list[str]]], problems: list[str]
) -> list[str | None]:
    found: list[str | None] = [None] * len(lines)
    for heading, cells in columns.get("split", {}).items():
        if _is_merged(cells) and naming.folder_split(cells[0]) == "train":
            problems.append(f"{path}: the column {heading!r} is filled only where it changes; fill it on every row")
        found = list(map(naming.folder_split, cells))
        wrong = {cell: line for line, cell, split in zip(lines, cells, found, strict=True) if cell and not split}
        problems += [
            f"{path}, line {line}: {heading} must be train, val or test, not {cell!r}" for cell, line in wrong.items()
        ][:3]
    for heading, cells in columns.get("flag", {}).items():
        split = SPLIT_WORDS[re.fullmatch(_COLUMNS["flag"], naming.squeeze(heading))[2]]  # type: ignore[index]
        if not all(cell.lower() in _YES + _NO for cell in cells):
            problems.append(f"{path}: the column {heading!r} must hold 1 or 0 if it gives the split; else rename it")
        # With `is_train` alone, the other photos are held out.
        other = "test" if split == "train" and len(columns["flag"]) == 1 else None
        found = [split if cell.lower() in _YES else known or other for cell, known in zip(cells, found, strict=True)]
    return found


def _groups(
    path: epath.Path, count: int, columns: dict[str | None, dict[str, list[str]]], problems: list[str]
) -> list[str | None]:
    """Of several columns, such as patients and their videos, the one whose groups hold those of the others."""
    given = {}
    # Models remember groups from set to set, and every list numbers its folds alike.
    prefix = "" if "group" in columns else f"{outputs.digest(repr(columns['image']).encode())} fold "
    for heading, cells in (columns.get("group") or columns.get("fold", {})).items():
        # Filling in may join photos that are independent. That is safe, whereas parting a subject is a leak.
        if _is_merged(cells):
            cells = list(itertools.accumulate(cells, lambda above, cell: str(cell or above)))
        spellings: dict[str, str] = {}  # `P1` and `p1`, or `7` and `7.0`, are one subject, under the first spelling.
        given[heading] = [
            None
            if cell.lower() in _MISSING
            else prefix + spellings.setdefault(naming.fold(cell).removesuffix(".0"), cell)
            for cell in cells
        ]
    if not given:
        return [None] * count

    def number(groups: list[str | None]) -> int:
        return len(set(groups) - {None}) + groups.count(None)

    widest = min(given.values(), key=number)
    for groups in given.values():
        pairs = {(inner, outer) for inner, outer in zip(groups, widest, strict=True) if inner}
        if len(pairs) > len(dict(pairs)):
            problems.append(f"{path}: the columns {', '.join(given)} group the photos differently; keep one of them")
            break
    return widest


def read_list(path: epath.Path, options: DataOptions) -> Listing:
    """The samples that a list names. Its paths are relative to the list."""
    table = read_table(path)
    if table is None or not table.has_labels:
        raise RsnetError(
            f"{path}: needs UTF-8 text and a header with the columns image and mask (optional: fov, split, group)"
        )
    listing = Listing(problems=list(table.problems), notes=table.notes, rule=[table.rule])
    lines: dict[str, int] = {}
    for row in [] if table.problems else table.rows:
        place = f"{path}, line {row.line}"
        if not row.image:
            listing.problems.append(f"{place}: names no image")
        elif "\ufffd" in row.image + row.label + row.fov + (row.group or ""):
            listing.problems.append(f"{place}: is not UTF-8; save the list as 'CSV UTF-8'")
        elif lines.setdefault(row.image, row.line) != row.line:
            listing.problems.append(f"{place}: {row.image} is already on line {lines[row.image]}")
        elif row.label.lower() in _MISSING:
            listing.unlabelled.append(f"{place}: {row.image} has no label")
        else:
            photo, label, fov = (_beside(path, name) for name in (row.image, row.label, row.fov))
            try:
                label = _annotation(label, photo, options) if row.label.lower().endswith(reading.EXTENSIONS) else label
            except RsnetError as error:
                listing.problems.append(str(error))
                continue
            listing.samples.append(
                Sample(row.image, photo, label, fov, row.split, row.group or naming.group_of(row.image))
            )
    return listing


def _beside(path: epath.Path, name: str) -> Any:
    if name.lower() in _MISSING:
        return None
    # macOS stores accents as separate characters, and a list may spell them the other way.
    spellings = dict.fromkeys([name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name)])
    found = [files.to_path(one) if files.is_remote(one) else path.parent / one for one in spellings]
    return next((one for one in found if len(found) > 1 and one.exists()), found[0])


def _annotation(path: epath.Path, photo: epath.Path, options: DataOptions) -> Any:
    found = reading.read(path)
    if len(found) != 1 or found[0].is_shared:
        raise RsnetError(
            f"{path}: a list takes one mask, LabelMe or YOLO file for each photo; use --images and --labels"
        )
    return dataclasses.replace(found[0], photo=photo, line_width=options.line_width)


def find_list(folder: epath.Path, paths: list[epath.Path], options: DataOptions) -> Listing | None:
    """The samples of the list in a folder, or of its lists for each split, such as `train.csv` and `test.csv`."""
    found = {}
    for path in paths:
        if is_list_in(folder, path):
            found[path] = read_list(path, options)
    if len(found) < 2:
        return next(iter(found.values()), None)
    splits = [naming.mentioned_split(path.stem) for path in found]
    if not all(splits) or len(set(splits)) < len(splits):
        raise RsnetError(f"{folder}: holds several lists ({', '.join(p.name for p in found)}); give one as the data")
    merged = Listing()
    seen: dict[str, epath.Path] = {}
    for (path, listing), split in zip(found.items(), splits, strict=True):
        for sample in listing.samples:
            if seen.setdefault(sample.name, path) == path:
                merged.samples.append(dataclasses.replace(sample, split=sample.split or split))
            else:
                merged.problems.append(f"{path}: {sample.name} is also in {seen[sample.name].name}")
        merged.problems += listing.problems
        merged.unlabelled += listing.unlabelled
        merged.notes += listing.notes
        merged.rule += listing.rule
    return merged


def is_list_in(folder: epath.Path, path: epath.Path) -> bool:
    """Whether the file lies directly in the folder, and lists its photos with their labels."""
    if not path.name.lower().endswith((".csv", ".tsv")) or path.parent != folder:
        return False
    try:
        table = read_table(path)
    except RsnetError:
        return False  # It is no table at all.
    if table is None or not table.has_labels:
        return False
    return bool(table.problems) or not table.rows or any(_exists(path, row) for row in table.rows)


def _exists(path: epath.Path, row: Row) -> bool:
    """A name in the wrong encoding counts, so that the list is refused and not passed over."""
    return "\ufffd" in row.image or (row.image.lower() not in _MISSING and _beside(path, row.image).is_file())
