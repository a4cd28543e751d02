"""A network's first weights, from its own initialisers.

XLA compiles JAX's default generator again for every layer, which takes ten seconds for a U-Net on a CPU. Here the
initialisers get keys of a far simpler counter-based generator, which compiles at once and is ample for first weights.
"""

import functools
import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.random import define_prng_impl
from jaxtyping import Array, PyTree, UInt32

from rsnet import parallel


def _hash(x: UInt32[Array, "*shape"]) -> UInt32[Array, "*shape"]:
    """MurmurHash3's finaliser: a one-to-one map in which every input bit affects every output bit."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def _random_bits(key: UInt32[Array, "1"], bit_width: int, shape: tuple[int, ...]) -> Array:
    counters = jnp.arange(1, math.prod(shape) + 1, dtype=jnp.uint32).reshape(shape)
    bits = _hash(_hash(counters) + key[0]).astype(f"uint{bit_width}")
    return bits << max(bit_width - 32, 0)


_GENERATOR = define_prng_impl(
    key_shape=(1,),
    seed=lambda seed: _hash(seed.astype(jnp.uint32))[None],
    split=lambda key, shape: _random_bits(key, 32, (*shape, 1)),
    random_bits=_random_bits,
    fold_in=lambda key, data: _hash(key + _hash(jnp.uint32(data + 1))),
    name="rsnet_initialiser",
)


def _init(network: nn.Module, example: PyTree, options: dict[str, Any], seed: Any) -> PyTree:
    inputs = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), example)
    variables = network.init(jax.random.key(seed, impl=_GENERATOR), *inputs, **options)
    return {"params": {}} | nn.unbox(variables)


@parallel.default_numerics()
def shapes(network: nn.Module, *example: PyTree, **options: Any) -> PyTree:
    """The shapes and dtypes of what `initialise` gives."""
    return jax.eval_shape(functools.partial(_init, network, example, options), np.uint32(0))


@parallel.default_numerics()
def initialise(network: nn.Module, seed: int, *example: PyTree, **options: Any) -> PyTree:
    """`network.init(key, *example, **options)`, as NumPy arrays. Only the example's shapes and dtypes matter."""
    # The program runs once, so optimising it would take longer than it saves.
    unoptimised = {"xla_backend_optimization_level": 0}
    program = jax.jit(functools.partial(_init, network, example, options), compiler_options=unoptimised)
    return jax.device_get(program(np.uint32(seed % 2**32)))
