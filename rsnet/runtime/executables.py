"""Keeps whole executables between runs, so that a second `predict` need not import Flax or trace its network.

JAX's own cache is keyed by the traced program, and so saves only the compiling.
"""

import contextlib
import functools
import hashlib
import pickle
import threading
import uuid
from collections.abc import Callable, Hashable
from importlib import metadata
from typing import Any

import jax
from jax.experimental import serialize_executable
from jax.extend import backend
from jaxtyping import PyTree

from rsnet.runtime import compile_cache
from rsnet.runtime.code_version import code_version

_locks: dict[Hashable, threading.Lock] = {}  # Threads that need the same program then compile it once.


def call(function: Callable[..., Any], settings: Hashable, *arguments: PyTree) -> Any:
    """`function(settings, *arguments)`, compiled. Its result holds only arrays, lists, tuples and dicts.

    The function may depend only on rsnet's own code and on `settings`, whose `repr` must tell it from any other.
    """
    leaves, structure = jax.tree.flatten(arguments)
    shapes = tuple((leaf.shape, leaf.dtype) for leaf in leaves)
    described = function, settings, structure, shapes, backend.get_default_device()
    with _locks.setdefault(described, threading.Lock()):
        program = _program(*described)
    return program(*leaves)


@functools.cache
def _program(
    function: Callable[..., Any], settings: Hashable, structure: Any, shapes: tuple, device: jax.Device
) -> Callable[..., Any]:
    options = [jax.config.values[name] for name in ("jax_enable_x64", "jax_default_matmul_precision")]
    versions = code_version(), jax.__version__, metadata.version("flax"), compile_cache.target(device)
    described = function.__module__, function.__name__, settings, structure, shapes, options, versions
    key, cache = "executable-" + hashlib.sha256(repr(described).encode()).hexdigest(), compile_cache.store()
    if cache and (entry := cache.load(key)):
        # Like any entry of JAX's cache, this one is code that will be run. A damaged one is made again.
        with contextlib.suppress(Exception):
            return serialize_executable.deserialize_and_load(*pickle.loads(entry), device.client, [device])

    def flat(*leaves: jax.Array) -> Any:
        return function(settings, *structure.unflatten(leaves))

    # In JAX 0.10, a program that came from JAX's cache is serialised without its kernels. A new name is never found.
    flat.__name__ += uuid.uuid4().hex
    compiled = jax.jit(flat).lower(*(jax.ShapeDtypeStruct(*shape) for shape in shapes)).compile()
    if cache:
        cache.save(key, pickle.dumps(serialize_executable.serialize(compiled)))
    return compiled
