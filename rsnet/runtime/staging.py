"""Shows orbax any folder of checkpoints as a local one with a plain name.

Orbax reads `[` in a path as a pattern, and it would reach a bucket through three more clients, each with its own
credentials. So an oddly named folder is reached through a link, and a bucket's checkpoints pass through the disk.
"""

import contextlib
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

from etils import epath

from rsnet.runtime import files

_COMMIT_FILE = "commit_success.txt"  # In a bucket, orbax takes a checkpoint for complete once this exists.


def steps(folder: epath.Path) -> list[int]:
    """The complete checkpoints, oldest first. An unfinished one has another name or, in a bucket, no commit file."""
    if files.is_remote(folder):
        paths = [path.parent for path in files.glob(folder, f"*/{_COMMIT_FILE}")]
    else:
        paths = files.glob(folder, "*")
    return sorted(int(path.name) for path in paths if path.name.isdecimal())


@contextlib.contextmanager
def _plainly_named(folder: epath.Path) -> Iterator[Path]:
    real = Path(files.absolute(folder))
    if re.fullmatch(r"[\w ./\\:=,+-]+", str(real), re.ASCII):
        yield real
        return
    with tempfile.TemporaryDirectory() as scratch:
        link = Path(scratch, "checkpoints")
        link.symlink_to(real)
        yield link


@contextlib.contextmanager
def for_reading(checkpoint: epath.Path) -> Iterator[Path]:
    """One step's folder, where orbax can read it."""
    if not files.is_remote(checkpoint):
        with _plainly_named(checkpoint.parent) as folder:
            yield folder / checkpoint.name
        return
    with tempfile.TemporaryDirectory() as scratch:
        files.copy_files(files.walk(checkpoint), checkpoint.parent, files.to_path(scratch))
        yield Path(scratch, checkpoint.name)


@contextlib.contextmanager
def for_saving(folder: epath.Path) -> Iterator[Path]:
    """A folder for orbax's manager. The step that it adds there, and those that it deletes, reach `folder`."""
    if not files.is_remote(folder):
        folder.mkdir(parents=True, exist_ok=True)
        with _plainly_named(folder) as local:
            yield local
        return
    with tempfile.TemporaryDirectory() as scratch:
        # Empty folders stand for the bucket's checkpoints, so that the manager decides which of them to keep.
        for step in steps(folder):
            Path(scratch, str(step)).mkdir()
        yield Path(scratch)
        _upload(files.to_path(scratch), folder)


def _upload(local: epath.Path, folder: epath.Path) -> None:
    """Makes the bucket hold the steps that `local` does. At every moment, a step with a commit file is complete."""
    kept = steps(local)
    new = str(kept[-1])
    _delete(folder / new)  # A killed save may have left a part of it.
    commit = local / new / _COMMIT_FILE
    files.copy_files([path for path in files.walk(local / new) if path != commit], local, folder)
    files.write_bytes(folder / new / _COMMIT_FILE, b"")
    for path in files.glob(folder, "*"):
        if path.name.isdecimal() and int(path.name) not in kept:
            _delete(path)


def _delete(checkpoint: epath.Path) -> None:
    files.remove(checkpoint / _COMMIT_FILE)
    files.map_all(files.remove, files.walk(checkpoint))
