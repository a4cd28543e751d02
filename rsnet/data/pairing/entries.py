"""Lists the files that a folder or a pattern stands for."""

import dataclasses
import fnmatch
import functools
import itertools
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from etils import epath

from rsnet.data import images, naming
from rsnet.errors import RsnetError
from rsnet.runtime import files, outputs

_DEBRIS = ("__macosx", "@eadir", "thumbs.db", "desktop.ini")
_OWN_ROLES = ("prediction", "probability", "picture")


@dataclasses.dataclass(eq=False)
class Entry:
    """A photo or a label, as far as pairing needs to know it."""

    source: Any  # A path, or an object that decodes to pixels.
    folders: tuple[str, ...]  # Below the root of the set.
    name: str
    stem: str  # The part of the name that is compared.
    split: str | None = None
    tool: str = ""  # The format of an annotation. It is empty for a file of pixels.

    @classmethod
    def at(cls, source: Any, parts: Sequence[str], tool: str = "") -> "Entry":
        """The entry whose path below the root has these parts. The innermost folder that names a split gives it."""
        split = next(filter(None, map(naming.folder_split, reversed(parts[:-1]))), None)
        return cls(source, tuple(parts[:-1]), parts[-1], naming.stem(parts[-1]), split, tool)

    @functools.cached_property
    def folder_words(self) -> tuple[str, ...]:
        return tuple(word for folder in self.folders for word in naming.folder_words(folder))

    @property
    def relative(self) -> str:
        return "/".join((*self.folders, self.name))

    @property
    def extension(self) -> str:
        return self.name[len(naming.stem(self.name)) :].lower()

    def __str__(self) -> str:
        return str(self.source)


class Found(NamedTuple):
    """The files that one argument stands for."""

    base: epath.Path  # The folder that holds them all.
    paths: list[epath.Path]  # Sorted, and without hidden files.
    own: dict[epath.Path, str]  # The role of those that are rsnet's unedited predictions or pictures.


def is_image(path: epath.Path) -> bool:
    return path.name.lower().removesuffix(".gz").endswith(images.EXTENSIONS)


def find(given: files.PathLike) -> Found:
    """Lists a file, a folder, or a pattern such as `data/*/x_*.png`, in which `**` stands for any folders.

    Raises:
        RsnetError: If nothing has that name.
    """
    path = files.to_path(given)
    if path.is_dir():
        return _found(path, files.walk(path))
    if path.exists():
        return Found(path.parent, [path], {})
    # Brackets are part of the name in the folders that exist, and a set of characters after them.
    depth = len(list(itertools.takewhile(lambda part: not re.search(r"[*?]", part), path.parts[:-1])))
    base = path.parents[len(path.parts) - depth - 1]
    pattern = path.parts[depth:]
    if "**" in pattern:
        listed = [below for below in files.walk(base) if _matches(below.parts[depth:], pattern)]
    else:
        matched = files.glob(base, "/".join(pattern)) if re.search(r"[*?\[]", "".join(pattern)) else []
        listed = [below for one in matched for below in (not is_image(one) and files.walk(one)) or [one]]
    if not listed:
        raise RsnetError(f"{path}: no such file or folder")
    return among(base, listed)


def among(base: epath.Path, paths: list[epath.Path]) -> Found:
    """The same as `find` gives, for files that were listed without the hidden records beside them."""
    records = [record for folder in {path.parent for path in paths} for record in files.walk(folder / outputs.RECORDS)]
    return _found(base, paths + records)


def _matches(parts: Sequence[str], pattern: Sequence[str]) -> bool:
    """Whether the pattern matches the path or one of its folders."""
    if not (pattern and parts):
        return not pattern
    if pattern[0] == "**":
        return any(_matches(parts[skipped:], pattern[1:]) for skipped in range(len(parts)))
    return fnmatch.fnmatchcase(parts[0], pattern[0]) and _matches(parts[1:], pattern[1:])


def _is_hidden(name: str) -> bool:
    return (name.startswith(".") and name != "..") or name.lower() in _DEBRIS


def _found(base: epath.Path, listed: list[epath.Path]) -> Found:
    depth = len(base.parts)
    paths = [
        path
        for path in listed
        if path.parts[-2:-1] != (outputs.RECORDS,) and not any(map(_is_hidden, (path.name, *path.parts[depth:-1])))
    ]
    recorded = {path.parent.parent / path.name for path in listed if path.parts[-2:-1] == (outputs.RECORDS,)}
    suspects = [path for path in paths if path in recorded] if recorded else []
    roles = zip(suspects, files.map_all(outputs.role_of, suspects), strict=True)
    return Found(base, paths, {path: role for path, role in roles if role in _OWN_ROLES})


def below_common_folder(paths: Sequence[epath.Path]) -> list[Entry]:
    """An entry for each path, with the folders that all of them share left out."""
    depth = len(common_parts(path.parts[:-1] for path in paths))
    return [Entry.at(path, path.parts[depth:]) for path in paths]


def common_parts(paths: Iterable[Sequence[str]]) -> tuple[str, ...]:
    columns = itertools.takewhile(lambda column: len(set(column)) == 1, zip(*paths, strict=False))
    return tuple(column[0] for column in columns)
