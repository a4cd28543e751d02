"""Limits what XLA fuses. It fuses a cheap step into each of its readers, even if that redoes the step many times."""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from jaxtyping import Array

from rsnet import parallel


def stored(function: Callable[..., Array], *arguments: Any) -> Array:
    """`function(*arguments)`, computed once and written to memory."""
    if parallel.on_accelerator():
        return lax.optimization_barrier(function(*arguments))
    # The CPU compiler can fuse through a barrier, but not through a call that it may not inline.
    return set_xla_metadata(jax.jit(function)(*arguments), inlineable="false")
