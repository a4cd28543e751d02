"""Writes results into folders that belong to the user, and replaces only what rsnet wrote for the same source.

Each output has a small record in a hidden folder beside it, which says what it was made from and what it held. A file
without a record, or one that has been edited since, is the user's own.
"""

import hashlib
import os
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from etils import epath

from rsnet.errors import RsnetError
from rsnet.runtime import files

RECORDS = ".rsnet"


class Origin(NamedTuple):
    """What an output is, and what it was made from."""

    role: str  # Such as "prediction", "picture" or "table".
    # Strings that identify the source, such as its absolute path and a digest of its content. Two sources are the
    # same if they share one.
    source: tuple[str, ...]


class Record(NamedTuple):
    """What was noted when an output was written."""

    role: str
    source: list[str]  # Digests of the origin's strings.
    digests: list[str]  # Of the content, and of the content that it replaced.
    details: Mapping[str, Any]  # Whatever else its writer noted.

    def is_from(self, source: Iterable[str]) -> bool:
        """Whether the output was made from this source."""
        return not set(_hashed(source)).isdisjoint(self.source)


def digest(content: bytes) -> str:
    """A short name for the content."""
    return hashlib.sha256(content).hexdigest()[:16]


def _hashed(source: Iterable[str]) -> list[str]:
    # Records hold no paths, because those can identify a patient and the folder may be passed on.
    return sorted({digest(part.encode(errors="surrogateescape")) for part in source})


def _record_path(path: epath.Path) -> epath.Path:
    return path.parent / RECORDS / path.name


def record_of(path: epath.Path) -> Record | None:
    """The file's record, whether or not the file has been edited since. It is None if there is no sound record."""
    try:
        fields = files.read_json(_record_path(path), "output")
        return Record(fields["role"], list(fields["source"]), list(fields["digests"]), dict(fields.get("details", {})))
    except (RsnetError, KeyError, TypeError, ValueError):
        return None


def _if_unedited(path: epath.Path) -> tuple[Record, str] | None:
    """The file's record and its digest, if the file is still as rsnet wrote it."""
    if (record := record_of(path)) is None:
        return None
    try:
        current = digest(files.read_bytes(path))
    except RsnetError:
        return None
    return (record, current) if current in record.digests else None


def role_of(path: epath.Path) -> str | None:
    """The role that rsnet wrote the file in, or None if the file is the user's."""
    unedited = _if_unedited(path)
    return unedited[0].role if unedited else None


def _replaceable(path: epath.Path, origin: Origin) -> list[str]:
    """The digest of the file that a write would replace, if there is one. Refuses if that file must be kept."""
    with files.explained(path):
        if not path.exists():
            return []
    unedited = _if_unedited(path)
    if unedited and unedited[0].role == origin.role and unedited[0].is_from(origin.source):
        return [unedited[1]]
    reason = "was made from another source" if unedited else "is not rsnet's, or has been edited"
    raise RsnetError(f"{path}: {reason}, so it is kept; choose another --out, or delete it")


def may_write(path: epath.Path, origin: Origin) -> bool:
    """Whether the path is free, or holds an unedited output of the same source."""
    try:
        _replaceable(path, origin)
    except RsnetError:
        return False
    return True


def check(planned: Iterable[tuple[epath.Path, Origin]]) -> None:
    """Refuses, before any work is done, if one of the outputs would replace a file that must be kept."""
    # On a disk, looking for a file takes far less time than starting a thread.
    doubtful = [(path, origin) for path, origin in planned if files.is_remote(path) or os.path.lexists(path)]
    files.map_all(lambda output: _replaceable(*output), doubtful)


def write(path: epath.Path, content: bytes, origin: Origin, details: Mapping[str, Any] | None = None) -> None:
    """Writes an output and its record, or refuses as `check` does. `details` are JSON values for `record_of`."""
    # The record goes first and covers the old content too, so a kill between the two writes disowns nothing.
    record = Record(origin.role, _hashed(origin.source), [digest(content), *_replaceable(path, origin)], details or {})
    files.write_json(_record_path(path), "output", record._asdict(), indent=None)
    files.write_bytes(path, content)


def remove(path: epath.Path, origin: Origin) -> None:
    """Deletes an output that has gone stale, unless it is the user's file or another source's."""
    if may_write(path, origin):
        files.remove(path)
        files.remove(_record_path(path))
