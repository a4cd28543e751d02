"""Keeps whole executables between runs, so that a second command need not trace them, or import Flax to do so.

JAX's own cache is keyed by the traced program, and so saves only the compiling.
"""

import contextlib
import functools
import hashlib
import inspect
import math
import pickle
import threading
import uuid
from collections.abc import Callable, Hashable
from importlib import metadata
from typing import Any

import jax
from jax._src import config as jax_config
from jax.experimental import serialize_executable

from rsnet import parallel
from rsnet.runtime import compile_cache
from rsnet.runtime.code_version import code_version

Function = Callable[..., Any]


def jit(*static_argnames: str) -> Callable[[Function], Function]:
    """Like `jax.jit`, with `parallel.default_numerics`. On one CPU device, the executables are also stored.

    The function may depend only on its own package's code, on rsnet's, and on its arguments. The `repr` of a static
    argument must tell it from any other.
    """

    def decorate(function: Function) -> Function:
        jitted, signature = jax.jit(function, static_argnames=static_argnames), inspect.signature(function)
        programs: dict[Hashable, Function | None] = {}
        locks: dict[Hashable, threading.Lock] = {}  # Threads that need the same program then compile it once.

        def find(static: dict[str, Any], structure: Any, leaves: list[Any]) -> Function | None:
            key = tuple(static.items()), structure, tuple(map(jax.typeof, leaves))
            with locks.setdefault(key, threading.Lock()):
                if key not in programs:
                    programs[key] = _load_or_compile(function, static, structure, leaves)
            return programs[key]

        @functools.wraps(function)
        def call(*args: Any, **keywords: Any) -> Any:
            arguments = signature.bind(*args, **keywords).arguments
            static = {name: arguments.pop(name) for name in static_argnames if name in arguments}
            leaves, structure = jax.tree.flatten(arguments)
            is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in leaves)
            with parallel.default_numerics(keep_x64=is_traced):
                program = find(static, structure, leaves) if _can_store() and not is_traced else None
                return program(*leaves) if program else jitted(*args, **keywords)

        return call

    return decorate


def _can_store() -> bool:
    """An executable is tied to its device, and storing an accelerator's is untried."""
    return not parallel.on_accelerator() and parallel.device_count() == 1 and not jax.config.jax_disable_jit  # type: ignore[attr-defined]


def _load_or_compile(function: Function, static: dict[str, Any], structure: Any, leaves: list[Any]) -> Function | None:
    """The executable, which takes the leaves of the arguments that are not static. None if there is no cache."""
    if not (cache := compile_cache.store()):
        return None
    types = [(own.shape, own.dtype, own.weak_type) for own in map(jax.typeof, leaves)]
    package = function.__module__.split(".")[0]
    code = function.__module__, function.__qualname__, code_version("rsnet"), code_version(package)
    described = code, static, structure, types, sorted(jax.config.values.items()), _libraries()
    name = "executable-" + hashlib.sha256(repr(described).encode()).hexdigest()
    if entry := cache.load(name):
        # Like any entry of JAX's cache, this one is code that will be run. A damaged one is made again.
        with contextlib.suppress(Exception):
            return serialize_executable.deserialize_and_load(*pickle.loads(entry))

    def flat(*leaves: jax.Array) -> Any:
        return function(**static, **structure.unflatten(leaves))

    # In JAX 0.10, a program that came from JAX's cache is serialised without its kernels. A new name is never found.
    flat.__name__ = f"{function.__name__}_{uuid.uuid4().hex}"
    with jax_config.persistent_cache_min_compile_time_secs(math.inf):  # Nor need it be written there.
        compiled = jax.jit(flat).lower(*leaves).compile()
    cache.save(name, pickle.dumps(serialize_executable.serialize(compiled)))
    return compiled


@functools.cache
def _libraries() -> tuple[str, ...]:
    return jax.__version__, metadata.version("flax"), compile_cache.target()
