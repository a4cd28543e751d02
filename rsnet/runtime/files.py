"""Reading and writing whole files, on a disk or in a bucket. A reader never sees half a file."""

import concurrent.futures
import contextlib
import io
import json
import os
import uuid
import zipfile
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Protocol, TypeVar

import numpy as np
from etils import epath

from rsnet.errors import RsnetError, raise_all

PathLike = str | os.PathLike[str]
# The version that each stored format is written in. Raise one when older releases could misread the new content.
VERSIONS = {
    "bundle": 1,
    "checkpoint": 1,
    "grower": 1,
    "manifest": 1,
    "onnx": 1,
    "result": 1,
    "run": 1,
    "scores": 1,
    "split": 1,
}
FORMAT_VERSION = VERSIONS["manifest"]
THREADS = min(16, os.cpu_count() or 1)
T = TypeVar("T")
R = TypeVar("R")


class Source(Protocol):
    """A file, or a record that stands for one. `str()` names it in messages."""

    def read_bytes(self) -> bytes: ...


def absolute(path: PathLike) -> epath.Path:
    """The path without links or relative parts. One in a bucket stays as it is: `resolve` would make it local."""
    return epath.Path(path) if "://" in os.fspath(path) else epath.Path(os.path.realpath(path))


def read_bytes(source: Source) -> bytes:
    try:
        return source.read_bytes()
    except OSError as error:
        raise RsnetError(f"{source}: {error.strerror or error}") from error


def write_bytes(path: epath.Path, content: bytes) -> None:
    partial = path.parent / f".{uuid.uuid4().hex}.partial"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(content)
        partial.replace(path)
    except OSError as error:
        with contextlib.suppress(OSError):
            partial.unlink()
        raise RsnetError(f"cannot write {path}: {error.strerror or error}") from error


def stamp(kind: str, content: Mapping[str, Any]) -> dict[str, Any]:
    """Marks stored content with its format and version. A format that `VERSIONS` does not list is at version 1."""
    return {"format": f"rsnet.{kind}", "version": VERSIONS.get(kind, 1), **content}


def check_stamp(kind: str, content: Any, origin: object) -> dict[str, Any]:
    """Returns `content` if it is a `kind` in a version that this release reads. Errors name `origin`."""
    if not isinstance(content, dict) or content.get("format") != f"rsnet.{kind}":
        raise RsnetError(f"{origin}: not an rsnet {kind} file")
    version = content.get("version")
    if type(version) is not int or version < 1:
        raise RsnetError(f"{origin}: damaged: its format version is {version!r}, not a whole number from 1")
    if version > VERSIONS.get(kind, 1):
        raise RsnetError(f"{origin}: {kind} format {version} needs a newer rsnet")
    return content


def write_json(path: epath.Path, kind: str, content: Mapping[str, Any], indent: int | None = 1) -> None:
    write_bytes(path, json.dumps(stamp(kind, content), indent=indent).encode() + b"\n")


def read_json(path: epath.Path, kind: str) -> dict[str, Any]:
    try:
        return check_stamp(kind, json.loads(read_bytes(path)), path)
    except ValueError as error:
        raise RsnetError(f"{path}: damaged ({error})") from error


def map_ahead(work: Callable[[T], R], items: Iterable[T], threads: int = THREADS) -> Iterator[R | RsnetError]:
    """Maps in threads, in order, a bounded way ahead of the consumer. A bad item yields its error."""

    def attempt(item: T) -> R | RsnetError:
        try:
            return work(item)
        except RsnetError as error:
            return RsnetError(str(error))  # Without the traceback, which would keep its arrays alive.

    pending: deque[concurrent.futures.Future[R | RsnetError]] = deque()
    with concurrent.futures.ThreadPoolExecutor(threads) as pool:
        for item in items:
            pending.append(pool.submit(attempt, item))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def map_all(work: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Maps in threads. If any item is bad, one error names them all."""
    outcomes = list(map_ahead(work, items))
    raise_all([str(outcome) for outcome in outcomes if isinstance(outcome, RsnetError)])
    return [outcome for outcome in outcomes if not isinstance(outcome, RsnetError)]


def write_arrays(path: epath.Path, kind: str, header: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> None:
    """A NumPy `.npz` archive, with a JSON header among its arrays."""
    archive = io.BytesIO()
    np.savez(
        archive, allow_pickle=False, header=np.frombuffer(json.dumps(stamp(kind, header)).encode(), np.uint8), **arrays
    )
    write_bytes(path, archive.getvalue())


def read_arrays(path: epath.Path, kind: str) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Never unpickles, so a file cannot run code."""
    try:
        arrays = dict(np.lib.npyio.NpzFile(io.BytesIO(read_bytes(path)), allow_pickle=False))
        return check_stamp(kind, json.loads(arrays.pop("header").tobytes()), path), arrays
    except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, ValueError) as error:
        raise RsnetError(f"{path}: not an rsnet {kind} file, or damaged ({error})") from error
