"""Keeps traced programs between runs, so that a second `predict` need not import Flax or trace its network.

JAX's own cache is keyed by the traced program, and so saves only the compiling.
"""

import contextlib
import functools
import hashlib
import pathlib
import threading
from collections.abc import Callable, Hashable
from importlib import metadata
from typing import Any

import jax
from jaxtyping import PyTree

from rsnet.runtime import compile_cache

_TRACING = threading.Lock()  # Threads that need the same program then trace it once.


def call(function: Callable[..., Any], settings: Hashable, *arguments: PyTree) -> Any:
    """`function(settings, *arguments)`, compiled. Its result holds only arrays, lists, tuples and dicts.

    The function may depend only on rsnet's own code and on `settings`, whose `repr` must tell it from any other.
    """
    leaves, structure = jax.tree.flatten(arguments)
    shapes = tuple((leaf.shape, leaf.dtype) for leaf in leaves)
    with _TRACING:
        program = _program(function, settings, structure, shapes)
    return program(*leaves)


@functools.cache
def _program(function: Callable[..., Any], settings: Hashable, structure: Any, shapes: tuple) -> Callable[..., Any]:
    options = [jax.config.values[name] for name in ("jax_enable_x64", "jax_default_matmul_precision")]
    described = function.__module__, function.__name__, settings, structure, shapes, jax.default_backend(), options
    key, cache = "traced-" + hashlib.sha256(repr((described, _code())).encode()).hexdigest(), compile_cache.store()
    if cache and (entry := cache.load(key)):
        with contextlib.suppress(Exception):  # A damaged entry is made again.
            return jax.jit(jax.export.deserialize(bytearray(entry)).call)
    flat = jax.jit(lambda *leaves: function(settings, *structure.unflatten(leaves)))
    exported = jax.export.export(flat)(*(jax.ShapeDtypeStruct(*shape) for shape in shapes))
    if cache:
        cache.save(key, bytes(exported.serialize()))
    return jax.jit(exported.call)


@functools.cache
def _code() -> list[object]:
    """Changes whenever rsnet is edited, or it or a library under it is installed anew."""
    sources = sorted(pathlib.Path(__file__).parents[1].rglob("*.py"))
    return [
        jax.__version__,
        metadata.version("flax"),
        *((path.stat().st_mtime_ns, path.stat().st_size) for path in sources),
    ]
