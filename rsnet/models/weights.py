"""First weights, drawn on the host: compiling one random draw per layer takes longer than a short run's training."""

import functools
import math

import flax.linen as nn
import jax
import numpy as np
from jaxtyping import PyTree


def initialise(network: nn.Module, seed: int, *example: PyTree) -> PyTree:
    """Layers declare their kernels as zeros; here those become uniform within 1/√fan-in.

    BatchNorm makes a kernel's scale irrelevant to the output, and a small one learns faster under Adam.
    """
    generator = np.random.default_rng(seed)

    def draw(path: jax.tree_util.KeyPath, declared: np.ndarray) -> np.ndarray:
        if not jax.tree_util.keystr(path, simple=True).endswith("kernel"):
            return declared
        limit = math.prod(declared.shape[:-1]) ** -0.5
        return generator.uniform(-limit, limit, declared.shape).astype(np.float32)

    return jax.tree.map_with_path(draw, jax.device_get(_declare(network, *example)))


@functools.partial(jax.jit, static_argnums=0)
def _declare(network: nn.Module, *example: PyTree) -> PyTree:
    return network.init(jax.random.key(0), *example)
