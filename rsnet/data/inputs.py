"""Expands the files, folders and patterns that a command is given. Every file is either kept or named."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from etils import epath

from rsnet.data import layouts, naming
from rsnet.data.naming import pair as pair
from rsnet.data.options import DEFAULT_OPTIONS, DataOptions
from rsnet.runtime import files

Kind = Literal["photos", "masks", "predictions"]


class Inputs(NamedTuple):
    paths: list[epath.Path]
    passed_over: list[str]
    problems: list[str]


class Labels(NamedTuple):
    sources: dict[epath.Path, files.Source]
    options: DataOptions
    notes: list[str]


def expand(given: Sequence[files.PathLike], kind: Kind) -> Inputs:
    found, problems = naming.expand_all(given)
    direct = {epath.Path(path) for path in given}
    stems = {(path.parent, naming.keys(path)[0]) for path in found}

    def is_kept(path: epath.Path) -> bool:
        role = naming.suffix_role(path)
        if kind == "photos":
            return role in (None, "image") or (path.parent, naming.keys(path)[1]) not in stems
        return role != "picture" and (kind == "predictions" or role != "probability")

    paths = [path for path in found if path in direct or is_kept(path)]
    return Inputs(paths, [f"{path}: passed over" for path in sorted(set(found) - set(paths))], problems)


def partners(
    wanted: Sequence[epath.Path], given: files.PathLike, what: str, kind: Kind = "masks"
) -> dict[epath.Path, epath.Path]:
    return naming.partners(wanted, given, what)


def is_probability_map(path: epath.Path) -> bool:
    return naming.suffix_role(path) == "probability"


def find_labels(given: files.PathLike, options: DataOptions = DEFAULT_OPTIONS) -> Labels:
    found = naming.expand(given)
    if epath.Path(given).is_dir():
        found = [epath.Path(str(sample.label)) for sample in layouts.list_folder(epath.Path(given)).samples] or found
    return Labels({path: path for path in found}, options, [])
