"""Reads a data set from a CSV list of paths."""

import csv
import io
import re

from etils import epath

from rsnet.data.samples import SPLIT_WORDS, Listing, Sample
from rsnet.errors import RsnetError
from rsnet.runtime import files

_COLUMNS = {
    "image": ("image", "img", "photo"),
    "label": ("label", "gt", "groundtruth"),
    "mask": ("mask",),
    "fov": ("fov",),
    "split": ("split", "set", "subset"),
    "group": ("group", "subject", "patient"),
}


def _role(heading: str) -> str | None:
    word = re.sub(r"s?(path|file|filename|name)?$", "", re.sub(r"[\W_]", "", heading.lower()))
    return next((role for role, words in _COLUMNS.items() if word in words), None)


def _rows(path: epath.Path) -> list[tuple[int, dict[str, str]]]:
    """The non-empty rows below the header, with their line numbers."""
    try:
        text = files.read_bytes(path).decode("utf-8-sig", errors="replace")
        for delimiter in ",;\t":
            reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
            for header in reader:
                roles = [_role(heading) for heading in header]
                if "image" not in roles or not {"label", "mask"} & set(roles):
                    continue
                if repeated := [role for role in _COLUMNS if roles.count(role) > 1]:
                    raise RsnetError(f"{path}: has more than one {repeated[0]} column")
                rows = [(reader.line_num, row) for row in reader if "".join(row).strip() and row != header]
                return [
                    (line, {r: cell.strip() for r, cell in zip(roles, row, strict=False) if r}) for line, row in rows
                ]
    except csv.Error as error:
        raise RsnetError(f"{path}: not a CSV file ({error})") from error
    raise RsnetError(
        f"{path}: needs UTF-8 text, and a header with the columns image and mask, and optionally fov, split and group"
    )


def read_list(path: epath.Path) -> Listing:
    """Paths are relative to the list."""
    listing = Listing()
    lines: dict[str, int] = {}
    for line, row in _rows(path):
        if "label" in row and "mask" in row:
            listing.problems.append(f"{path}: has both a label and a mask column; keep one, or rename mask to fov")
            break
        name, label, fov = (
            row.get(role, "").replace("\\", "/") for role in ("image", "mask" if "mask" in row else "label", "fov")
        )
        split = row.get("split", "").lower()
        if not name:
            listing.problems.append(f"{path}, line {line}: names no image")
        elif "\ufffd" in name + label + fov:
            listing.problems.append(f"{path}, line {line}: is not UTF-8; save the list as 'CSV UTF-8'")
        elif split and split not in SPLIT_WORDS:
            listing.problems.append(f"{path}, line {line}: split must be train, val or test, not {split!r}")
        elif lines.setdefault(name, line) != line:
            listing.problems.append(f"{path}, line {line}: {name} is already on line {lines[name]}")
        elif not label:
            listing.unlabelled.append(f"{path}, line {line}: {name} has no label")
        else:
            sources = path.parent / name, path.parent / label, path.parent / fov if fov else None
            listing.samples.append(
                Sample(name, *sources, SPLIT_WORDS.get(split), row.get("group", "").casefold() or None)
            )
    return listing


def find_list(folder: epath.Path) -> Listing | None:
    """The listing of the one CSV file in a folder that names its images."""
    found = {}
    for path in sorted(folder.iterdir()):
        if path.suffix.lower() == ".csv" and not path.name.startswith("."):
            try:
                listing = read_list(path)
            except RsnetError:
                continue  # Some other table.
            if listing.problems or any((folder / sample.name).is_file() for sample in listing.samples):
                found[path.name] = listing
    if len(found) > 1:
        raise RsnetError(f"{folder}: holds several lists ({', '.join(found)}); give one of them as the data")
    return next(iter(found.values()), None)
