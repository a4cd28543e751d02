"""Reading and writing whole files, on a disk or in a bucket. A reader never sees half a file."""

import concurrent.futures
import contextlib
import errno
import io
import json
import math
import os
import pathlib
import threading
import uuid
import zipfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from glob import escape
from typing import IO, Any, Protocol, TypeVar

import numpy as np
from etils import epath

from rsnet.errors import RsnetError, raise_all

PathLike = str | os.PathLike[str]
# The version that each stored format is written in. Raise one when older releases could misread the new content.
VERSIONS = {
    "bundle": 4,
    "checkpoint": 2,
    "grower": 3,
    "manifest": 1,
    "onnx": 1,
    "result": 2,
    "run": 3,
    "scores": 2,
    "split": 2,
}
# A scheduler gives a job only some of a node's cores, and each thread holds a photo.
THREADS = min(16, len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1)
_PARSING = threading.Lock()
T = TypeVar("T")
R = TypeVar("R")


class Source(Protocol):
    """A file, or a record that stands for one. `str()` names it in messages."""

    def read_bytes(self) -> bytes: ...


def to_path(path: PathLike, *parts: PathLike) -> epath.Path:
    """A path on a disk or in a bucket, in which a leading `~/` is the home folder. Any other address is refused."""
    try:
        return epath.Path(os.path.expanduser(path) if os.fspath(path)[:2] in ("~", "~/") else path, *parts)
    except KeyError as error:
        raise RsnetError(
            f"{path}: rsnet reads paths and buckets, not {error.args[0]} addresses; give the path of a local copy"
        ) from error


def is_remote(path: PathLike) -> bool:
    """Whether the path is in an object store, which has no links, no renames and no empty folders."""
    return "://" in os.fspath(path)


def absolute(path: PathLike) -> epath.Path:
    """The path without links or relative parts. One in a bucket stays as it is: `resolve` would make it local."""
    return to_path(path if is_remote(path) else os.path.realpath(to_path(path)))


def cache_folder(name: str) -> epath.Path:
    """Where rsnet keeps the things called `name`, which it can make again."""
    return epath.Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "rsnet", name)


def _store(path: PathLike) -> Any:
    """The fsspec file system that `epath` uses for a bucket. It retries the requests that fail for a passing reason."""
    return epath.backend.fsspec_backend.fs(path)


@contextlib.contextmanager
def explained(path: object, action: str = "") -> Iterator[None]:
    """Turns a failed operation into a message. The clients of object stores raise many kinds of error."""
    try:
        yield
    except Exception as error:
        if not (isinstance(error, OSError) or (isinstance(path, os.PathLike) and is_remote(path))):
            raise
        reason = os.strerror(errno.ENOENT) if isinstance(error, FileNotFoundError) else getattr(error, "strerror", None)
        raise RsnetError(f"{action}{path}: {reason or error}") from error


def read_bytes(source: Source) -> bytes:
    """The whole content of a file or a record. Raises `RsnetError`, with its name, if it cannot be read."""
    with explained(source):
        if isinstance(source, epath.Path) and is_remote(source):
            return _store(source).cat_file(str(source))  # This takes one request, and opening the file takes three.
        return source.read_bytes()


def write_bytes(path: epath.Path, content: bytes) -> None:
    """Writes a whole file, and makes its folder. The old content stays until the new one is complete."""
    with explained(path, "cannot write "):
        if is_remote(path):
            _store(path).pipe_file(str(path), content)  # An object appears only when its upload is complete.
            return
        target = pathlib.Path(path)  # Each of epath's own operations takes longer than writing a small file.
        if not target.parent.is_dir():
            target.parent.mkdir(parents=True, exist_ok=True)
        partial = target.with_name(f".{uuid.uuid4().hex}.partial")
        try:
            partial.write_bytes(content)
            partial.replace(target)
        except BaseException:
            partial.unlink(missing_ok=True)
            raise


def remove(path: epath.Path) -> None:
    """Deletes a file, if it exists. In a bucket, `unlink` would read the path as a pattern."""
    with explained(path, "cannot delete "), contextlib.suppress(FileNotFoundError):
        if is_remote(path):
            _store(path).rm_file(str(path))
        else:
            path.unlink()


def copy_files(paths: Iterable[epath.Path], source: epath.Path, target: epath.Path) -> None:
    """Copies files that lie below the folder `source` to the same places below `target`, several at a time."""
    map_all(lambda path: write_bytes(target / path.relative_to(source), read_bytes(path)), paths)


@contextlib.contextmanager
def _listing(folder: epath.Path) -> Iterator[None]:
    """A bucket's client remembers listings forever, and would then deny the files that other processes write."""
    forget = _store(folder).invalidate_cache if is_remote(folder) else lambda: None
    forget()
    yield
    forget()


def glob(folder: epath.Path, pattern: str) -> list[epath.Path]:
    """The sorted paths that match `pattern` in `folder`, whose own name may hold `[`, `*` or `?`."""
    with explained(folder), _listing(folder):
        return sorted(epath.Path(escape(str(folder))).glob(pattern))


def names_in(folder: epath.Path) -> set[str]:
    """The names directly in `folder`, hidden ones too. There are none if it is not a folder."""
    with explained(folder), _listing(folder):
        return {path.name for path in folder.iterdir()} if folder.is_dir() else set()


def walk(folder: epath.Path) -> list[epath.Path]:
    """Every file below `folder`, hidden ones too, sorted. Links are followed, unless they lead back up."""
    if not is_remote(folder):
        return sorted(_walk_disk(folder, frozenset())) if folder.is_dir() else []
    scheme = str(folder).partition("://")[0]
    with explained(folder), _listing(folder):
        # Some tools store an empty object whose name ends in a slash, to stand for a folder.
        names = [name for name in _store(folder).find(str(folder)) if not name.endswith("/")]
    return sorted({epath.Path(f"{scheme}://{name}") for name in names} - {folder})


def _walk_disk(folder: epath.Path, above: frozenset[epath.Path]) -> Iterator[epath.Path]:
    real = absolute(folder)
    if any(inner.is_relative_to(real) for inner in above):
        return
    with explained(folder):
        paths = list(folder.iterdir())
    for path in paths:
        yield from _walk_disk(path, above | {real}) if path.is_dir() else [path]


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


def to_json(content: Any, indent: int | None = None) -> str:
    """Like `json.dumps`, but it also takes NumPy's and JAX's numbers, which a caller may have given as settings."""
    return json.dumps(content, indent=indent, default=lambda value: value.tolist())


def write_json(path: epath.Path, kind: str, content: Mapping[str, Any], indent: int | None = 1) -> None:
    """Writes a JSON object, stamped as a `kind`."""
    write_bytes(path, to_json(stamp(kind, content), indent).encode() + b"\n")


def read_json(path: epath.Path, kind: str) -> dict[str, Any]:
    """Reads what `write_json` wrote, and checks its stamp."""
    try:
        return check_stamp(kind, json.loads(read_bytes(path)), path)
    except (ValueError, RecursionError) as error:
        raise RsnetError(f"{path}: damaged ({error})") from error


def attempt(work: Callable[[T], R], item: T) -> R | RsnetError:
    """The result, or the error of a bad item."""
    try:
        return work(item)
    except RsnetError as error:
        return RsnetError(str(error))  # Without the traceback, which would keep its arrays alive.


def map_ahead(work: Callable[[T], R], items: Iterable[T], threads: int = THREADS) -> Iterator[R | RsnetError]:
    """Maps in threads, in order, a bounded way ahead of the consumer. A bad item yields its error."""
    pending: deque[concurrent.futures.Future[R | RsnetError]] = deque()
    with concurrent.futures.ThreadPoolExecutor(threads) as pool:
        for item in items:
            pending.append(pool.submit(attempt, work, item))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def or_raise(outcomes: Iterable[R | RsnetError]) -> Iterator[R]:
    """What `map_ahead` gave, up to the first error, which is raised."""
    for outcome in outcomes:
        if isinstance(outcome, RsnetError):
            raise outcome
        yield outcome


def map_all(work: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Maps in threads. If any item is bad, one error names them all."""
    outcomes = list(map_ahead(work, items))
    raise_all([str(outcome) for outcome in outcomes if isinstance(outcome, RsnetError)])
    return [outcome for outcome in outcomes if not isinstance(outcome, RsnetError)]


def write_arrays(path: epath.Path, kind: str, header: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> None:
    """A NumPy `.npz` archive, with a JSON header among its arrays."""
    archive = io.BytesIO()
    np.savez(
        archive, allow_pickle=False, header=np.frombuffer(to_json(stamp(kind, header)).encode(), np.uint8), **arrays
    )
    write_bytes(path, archive.getvalue())


def read_arrays(path: epath.Path, kind: str) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The header and the arrays that `write_arrays` wrote. Never unpickles, so a file cannot run code."""
    content = read_bytes(path)
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            members = archive.infolist()
            is_compressed = any(member.compress_type != zipfile.ZIP_STORED for member in members)
            if is_compressed or sum(member.compress_size for member in members) > len(content):
                raise ValueError("its arrays are compressed, or larger than the file")
            arrays = {member.filename.removesuffix(".npy"): _parse_array(archive.read(member)) for member in members}
        header = json.loads(arrays.pop("header").tobytes())
    except Exception as error:  # The zip, array and JSON parsers raise many kinds, by where the damage lies.
        raise RsnetError(f"{path}: not an rsnet {kind} file, or damaged ({error})") from error
    return check_stamp(kind, header, path), arrays


def _parse_array(content: bytes) -> np.ndarray:
    stream = io.BytesIO(content)
    return read_npy_values(stream, *read_npy_header(stream))


def read_npy_header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    """An `.npy` file's shape, whether it is in Fortran's order, and its dtype."""
    npy = np.lib.format
    read = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
    # NumPy parses the header with `ast`, which fails now and then in threads on early releases of Python 3.11.
    with _PARSING:
        return read(stream)


def read_npy_values(stream: IO[bytes], shape: tuple[int, ...], is_fortran: bool, dtype: np.dtype) -> np.ndarray:
    """The array that follows a header. `np.load` would first allocate whatever size the header claims."""
    values = np.frombuffer(stream.read(math.prod(shape) * dtype.itemsize), dtype)
    return values.reshape(shape, order="F" if is_fortran else "C").copy()
