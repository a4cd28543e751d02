"""Keeps compiled programs between runs."""

import contextlib
import functools
import os
from typing import Any

import jax
import numpy as np
from jax import lax
from jax._src import compilation_cache
from jax._src.compilation_cache_interface import CacheInterface
from jax.extend import backend

from rsnet.errors import RsnetError
from rsnet.runtime import files

LIMIT_BYTES = 10**9
_SUFFIX = "-cache"


@functools.cache
def enable() -> None:
    """Keeps compiled programs between runs, in `JAX_COMPILATION_CACHE_DIR` or else the user's cache folder.

    Only the second is ours to trim. If `JAX_COMPILATION_CACHE_MAX_SIZE` is set, JAX manages the folder by itself.
    """
    is_ours = jax.config.values["jax_compilation_cache_dir"] is None
    if is_ours:
        jax.config.update("jax_compilation_cache_dir", str(files.cache_folder("xla")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    if jax.config.values["jax_compilation_cache_max_size"] == -1:
        compilation_cache.get_file_cache = lambda path: (FolderCache(path, LIMIT_BYTES if is_ours else None), path)
        compilation_cache.reset_cache()
    if jax.default_backend() == "gpu":
        # A cached program skips the tuning that starts cuDNN, and cuDNN cannot start inside a CUDA graph.
        image, kernel = np.ones((1, 8, 8, 8), np.float32), np.ones((8, 8, 3, 3), np.float32)
        lax.conv(jax.device_put(image), jax.device_put(kernel), (1, 1), "SAME").block_until_ready()


def store() -> "FolderCache | None":
    """The cache that `enable` set up, or None if there is none or JAX manages it."""
    path = jax.config.values["jax_compilation_cache_dir"]
    cache = (
        compilation_cache.get_file_cache(path) if path and jax.config.values["jax_enable_compilation_cache"] else None
    )
    return cache[0] if cache and isinstance(cache[0], FolderCache) else None


def target() -> str:
    """Changes with all that an executable depends on besides its program: the hardware, XLA's version and its flags."""
    nothing: Any = jax.jit(lambda: None).lower().compiler_ir()
    options = backend.get_compile_options(num_replicas=1, num_partitions=1)
    return compilation_cache.get_cache_key(nothing, np.array(jax.devices()), options, backend.get_backend())


class FolderCache(CacheInterface):
    """JAX's cache, in JAX's format, made safe against kills.

    JAX's own writes entries in place and never replaces one. An entry that a kill cut short would then cost a
    warning and a compilation in every later run.
    """

    def __init__(self, folder: str, limit_bytes: int | None) -> None:
        self._folder, self._limit = files.to_path(folder), limit_bytes
        self._path = self._folder  # type: ignore[assignment]  # JAX reads this name.
        self._room = 0  # How many more bytes may be written before the folder must be measured again.
        with contextlib.suppress(OSError):
            if not files.is_remote(folder):
                self._folder.mkdir(parents=True, exist_ok=True)  # XLA keeps its tuning results in here too.

    def get(self, key: str) -> bytes | None:
        """The entry, or None if it is missing or damaged. JAX then compiles the program, and calls `put`."""
        path = self._folder / f"{key}{_SUFFIX}"
        try:
            entry = files.read_bytes(path)
            compilation_cache.decompress_executable(entry)
        except Exception:  # Each compression library has its own kind of error.
            return None
        if self._limit is not None:
            with contextlib.suppress(OSError):
                os.utime(path)  # The entries that were used longest ago are the first to go.
        return entry

    def put(self, key: str, value: bytes) -> None:
        """Stores an entry. A full or read-only disk costs only the next run's time."""
        with contextlib.suppress(RsnetError, OSError):
            files.write_bytes(self._folder / f"{key}{_SUFFIX}", value)
            self._room -= len(value)
            if self._limit is not None and self._room < 0:
                self._trim(self._limit)

    def load(self, key: str) -> bytes | None:
        """What `save` stored."""
        entry = self.get(key)
        return entry and compilation_cache.decompress_executable(entry)

    def save(self, key: str, content: bytes) -> None:
        """Stores any bytes as an entry. Compression gives them the checksum by which `get` notices damage."""
        self.put(key, compilation_cache.compress_executable(content))

    def _trim(self, limit: int) -> None:
        entries = [(path.stat(), path.path) for path in os.scandir(self._folder) if path.is_file()]
        self._room = limit
        for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
            self._room -= status.st_size
            if self._room < 0:
                os.remove(path)
        self._room = max(self._room, 0)
