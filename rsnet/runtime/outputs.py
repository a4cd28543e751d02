"""Writes results into folders that belong to the user, and replaces only what rsnet wrote for the same source.

Each output has a small record in a hidden folder beside it, which says what it was made from and what it held. A file
without a record, or one that has been edited since, is the user's own.
"""

import hashlib
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from etils import epath

from rsnet.errors import RsnetError, raise_all
from rsnet.runtime import files

RECORDS = ".rsnet"


class Origin(NamedTuple):
    """What an output is, and what it was made from."""

    role: str  # Such as "prediction", "picture" or "table".
    # Strings that identify the source, such as its absolute path and a digest of its content. Two sources are the
    # same if they share one.
    source: tuple[str, ...]


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _record_path(path: epath.Path) -> epath.Path:
    return path.parent / RECORDS / path.name


def _record(path: epath.Path) -> dict[str, Any] | None:
    """The file's record, if the file is still as rsnet wrote it."""
    try:
        record = files.read_json(_record_path(path), "output")
        return record if digest(files.read_bytes(path)) in record["digests"] else None
    except RsnetError:
        return None


def role_of(path: epath.Path) -> str | None:
    """The role that rsnet wrote the file in, or None if the file is the user's."""
    record = _record(path)
    return record["role"] if record else None


def _hashed(origin: Origin) -> set[str]:
    # Records hold no paths, because those can identify a patient and the folder may be passed on.
    return {digest(part.encode(errors="surrogateescape")) for part in origin.source}


def may_write(path: epath.Path, origin: Origin) -> bool:
    """Whether the path is free, or holds an unedited output of the same source."""
    if not path.exists():
        return True
    record = _record(path)
    return record is not None and record["role"] == origin.role and not _hashed(origin).isdisjoint(record["source"])


def check(planned: Iterable[tuple[epath.Path, Origin]]) -> None:
    """Refuses, before any work is done, if one of the outputs would replace a file that must be kept."""
    reasons: Mapping[bool, str] = {True: "was made from another source", False: "is not rsnet's, or has been edited"}
    raise_all(
        [
            f"{path}: {reasons[_record(path) is not None]}, so it is kept; choose another --out, or delete it"
            for path, origin in planned
            if not may_write(path, origin)
        ]
    )


def write(path: epath.Path, content: bytes, origin: Origin) -> None:
    """Writes an output and its record, or refuses as `check` does."""
    check([(path, origin)])
    # The record goes first and covers the old content too, so a kill between the two writes disowns nothing.
    digests = [digest(content), *([digest(files.read_bytes(path))] if path.exists() else [])]
    record = {"role": origin.role, "source": sorted(_hashed(origin)), "digests": digests}
    files.write_json(_record_path(path), "output", record, indent=None)
    files.write_bytes(path, content)


def remove(path: epath.Path, origin: Origin) -> None:
    """Deletes an output that has gone stale, unless it is the user's file or another source's."""
    if path.exists() and may_write(path, origin):
        path.unlink()
        _record_path(path).unlink()
