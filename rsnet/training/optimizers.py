"""AdamW with a warm-up and a cosine decay.

The settings are part of the state, so runs that differ only in them share compiled code. Weights are updated as
one flat vector, which takes a few kernels in place of a few per layer.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import PyTree
from ml_collections import ConfigDict

from rsnet import parallel

_FIRST_SHARE = 0.04  # Of the peak rate.


def start(params: PyTree, settings: ConfigDict, momentum: float = 0.9, pace: float = 1.0) -> PyTree:
    """The optimiser's first state, from a config's `train` section. `pace` multiplies its rate."""
    moment = np.zeros(sum(leaf.size for leaf in jax.tree.leaves(params)), np.float32)
    warmup = int(settings.warmup * settings.steps)
    schedule = np.array(
        [pace * settings.learning_rate, warmup, settings.steps, settings.weight_decay, momentum], np.float32
    )
    return {"count": np.int32(0), "mu": moment, "nu": moment, "settings": schedule}


def update(params: PyTree, gradients: PyTree, state: PyTree) -> tuple[PyTree, PyTree]:
    """One step on the gradients' mean over devices."""
    peak, warmup, steps, decay, momentum = state["settings"]
    rising = _FIRST_SHARE + (1 - _FIRST_SHARE) * state["count"] / jnp.maximum(warmup, 1)
    falling = (1 + jnp.cos(jnp.pi * (state["count"] - warmup) / (steps - warmup))) / 2
    rate = peak * jnp.where(state["count"] < warmup, rising, falling)
    adam = optax.ScaleByAdamState(state["count"], state["mu"], state["nu"])
    directions, adam = optax.flatten(optax.scale_by_adam(momentum, 0.99)).update(parallel.mean(gradients), adam)
    params = jax.tree.map(lambda weight, direction: weight - rate * (direction + decay * weight), params, directions)
    return params, state | adam._asdict()
