"""Shares work between processes, where it spends so long in Python that threads would only take turns."""

import gc
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import jax
import joblib

from rsnet.errors import RsnetError
from rsnet.runtime import compile_cache, files

T = TypeVar("T")
R = TypeVar("R")
_IDLE_SECONDS = 60  # Workers outlive a parent that is killed by this long.


def map_ahead(work: Callable[[T], R], items: Iterable[T], processes: int) -> Iterator[R | RsnetError]:
    """Like `files.map_ahead`. `work` is pickled with each item, computes on a CPU, and should open no files."""
    pool = joblib.Parallel(
        processes,
        backend="loky",  # It does not run the caller's script again, so that needs no `__main__` guard.
        return_as="generator",
        batch_size=1,
        max_nbytes=None,  # Large arrays would otherwise pass through temporary files.
        initializer=_start,
        idle_worker_timeout=_IDLE_SECONDS,
    )
    return pool(joblib.delayed(files.attempt)(work, item) for item in items)


def _start() -> None:
    jax.config.update("jax_platforms", "cpu")  # An accelerator belongs to the parent.
    compile_cache.enable()
    gc.freeze()  # Searching all of JAX's objects for garbage, now and at the exit, would find none.
