"""Keeps compiled programs between runs."""

import functools
import os
import pathlib

import jax
import numpy as np
from jax import lax


@functools.cache
def enable() -> None:
    """Keeps compiled programs between runs, in `JAX_COMPILATION_CACHE_DIR` or else the user's cache folder."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        home = os.environ.get("XDG_CACHE_HOME") or pathlib.Path.home() / ".cache"
        jax.config.update("jax_compilation_cache_dir", os.path.join(home, "rsnet", "xla"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
    if jax.default_backend() == "gpu":
        # A cached program skips the tuning that starts cuDNN, and cuDNN cannot start inside a CUDA graph.
        image, kernel = np.ones((1, 8, 8, 8), np.float32), np.ones((8, 8, 3, 3), np.float32)
        lax.conv(jax.device_put(image), jax.device_put(kernel), (1, 1), "SAME").block_until_ready()
