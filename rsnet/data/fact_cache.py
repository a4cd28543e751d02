"""Remembers what was found in each file, so that opening a set again does not decode it again.

An entry's key is a digest of the files' content and of rsnet's code, so no entry can be out of date. The folder
is safe to delete at any time, and a damaged entry is made again.
"""

import base64
import contextlib
import hashlib
import json
import os
import pathlib
import uuid
from collections.abc import Callable
from typing import Any

import numpy as np

from rsnet.runtime import files
from rsnet.runtime.code_version import code_version

_FOLDERS = 256
_ENTRIES_PER_FOLDER = 512  # Each sample has two entries, of a few kilobytes together.


def remember(key: str, make: Callable[[], Any]) -> Any:
    """What `make` gives, as JSON values and arrays, from the cache if it is there.

    Args:
        key: A text that changes whenever the result could.
        make: Computes the result. Its tuples come back as lists, also the first time.
    """
    name = hashlib.sha256(f"{code_version('rsnet')} {key}".encode()).hexdigest()
    path = os.path.join(files.cache_folder("facts"), str(int(name[:8], 16) % _FOLDERS), name[8:40])
    content = _read(path, name)
    if content is None:
        content = json.dumps(make(), default=_encode_array).encode()
        _write(pathlib.Path(path), _checksum(name, content) + content)
    return json.loads(content, object_hook=_decode_array)


def _checksum(name: str, content: bytes) -> bytes:
    return hashlib.sha256(name.encode() + content).digest()


def _read(path: str, name: str) -> bytes | None:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        checksum, content = file.read(32), file.read()
        return content if checksum == _checksum(name, content) else None
    return None


def _write(path: pathlib.Path, content: bytes) -> None:
    # A cache that cannot be written, such as one in a read-only home, only makes the next start slower.
    with contextlib.suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        if len(names := os.listdir(path.parent)) >= _ENTRIES_PER_FOLDER:
            oldest_first = sorted((path.parent / name for name in names), key=os.path.getmtime)
            for old in oldest_first[: len(names) - _ENTRIES_PER_FOLDER * 7 // 8]:
                old.unlink()
        partial = path.with_name(uuid.uuid4().hex)
        partial.write_bytes(content)
        partial.replace(path)


def _encode_array(array: np.ndarray) -> dict[str, Any]:
    return {"array": [array.dtype.str, array.shape, base64.b64encode(array.tobytes()).decode()]}


def _decode_array(fields: dict[str, Any]) -> Any:
    if not isinstance(fields.get("array"), list):
        return fields
    dtype, shape, content = fields["array"]
    return np.frombuffer(base64.b64decode(content), dtype).reshape(shape)
