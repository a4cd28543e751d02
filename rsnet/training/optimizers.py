"""Runs any optax optimiser with a linear warm-up and a cosine decay."""

import dataclasses
import logging
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, PyTree
from ml_collections import ConfigDict

from rsnet import parallel
from rsnet.errors import RsnetError
from rsnet.runtime import plugins

log = logging.getLogger(__name__)
BUILT_IN = {"adamw": "optax:adamw"}
_BUILT_IN_ARGS = {"adamw": {"b2": 0.99}}
# These treat every weight alike, so they can update all of them as one vector. That takes a few kernels in place of
# a few for each layer.
_ELEMENTWISE = (optax.adamw, optax.adam, optax.lion, optax.sgd, optax.rmsprop)
# Both phases run from 0 to 1, because optax takes a schedule's length only as a constant of the compiled code.
_WARM_UP = optax.linear_schedule(0.04, 1.0, transition_steps=1)
_DECAY = optax.cosine_decay_schedule(1.0, decay_steps=1)


@dataclasses.dataclass(frozen=True)
class Optimizer:
    """The optimiser that a config's `train` section names.

    Its state holds the `step`, the `schedule` and optax's own state, as `inner`. Runs that differ only in their
    learning rate or length therefore share compiled code.
    """

    make: plugins.Plugin  # From a learning rate to an `optax.GradientTransformation`.

    @classmethod
    def from_config(cls, train: ConfigDict, **defaults: Any) -> "Optimizer":
        """Finds the optimiser. It gets those of `defaults` that it takes, unless `train.optimizer_args` has them."""
        function = plugins.find(train.optimizer, "train.optimizer", BUILT_IN)
        defaults |= {"weight_decay": train.weight_decay} | _BUILT_IN_ARGS.get(train.optimizer, {})
        args = {name: value for name, value in defaults.items() if plugins.takes(function, name)}
        entry = {"name": train.optimizer, "args": args | train.optimizer_args.to_dict()}
        make = plugins.Plugin.load("train.optimizer", entry, "learning_rate", BUILT_IN)
        if not isinstance(made := make(train.learning_rate), optax.GradientTransformation):
            kind = type(made).__name__
            raise RsnetError(f"train.optimizer: {train.optimizer} must return an optax optimiser, not a {kind}")
        return cls(make)

    @parallel.default_numerics()
    def init(self, params: PyTree, train: ConfigDict, rate_factor: float = 1.0) -> PyTree:
        """The first state. The peak learning rate is `rate_factor` times the config's."""
        if train.weight_decay and "weight_decay" not in self.make.args:
            log.warning("%s takes no weight_decay, so train.weight_decay does not apply", train.optimizer)
        peak = rate_factor * train.learning_rate
        with plugins.blaming("train.optimizer"):
            inner = jax.jit(self._at_rate(peak).init)(params)
        return _state(0, peak, int(train.warmup * train.steps), train.steps, inner)

    def update(self, params: PyTree, gradients: PyTree, state: PyTree) -> tuple[PyTree, PyTree]:
        """Takes one step on the gradients' mean over devices, and returns the new parameters and state."""
        optimizer = self._at_rate(learning_rate(state["step"], **state["schedule"]))
        gradients = parallel.mean(gradients)
        with plugins.blaming("train.optimizer"):
            updates, inner = optimizer.update(gradients, state["inner"], params)
            return optax.apply_updates(params, updates), state | {"step": state["step"] + 1, "inner": inner}

    def _at_rate(self, rate: float | Array) -> optax.GradientTransformation:
        is_elementwise = self.make.function in _ELEMENTWISE and "mask" not in self.make.args
        return optax.flatten(self.make(rate)) if is_elementwise else self.make(rate)


def learning_rate(step: Array, peak: Array, warmup_steps: Array, steps: Array) -> Float[Array, ""]:
    """`optax.warmup_cosine_decay_schedule` from 4% of `peak` to 0, with arguments that may be traced."""
    rising = _WARM_UP(step / jnp.maximum(warmup_steps, 1))
    falling = _DECAY((step - warmup_steps) / (steps - warmup_steps))
    return peak * jnp.where(step < warmup_steps, rising, falling)


def _state(step: int, peak: float, warmup_steps: int, steps: int, inner: PyTree) -> PyTree:
    schedule = {"peak": np.float32(peak), "warmup_steps": np.int32(warmup_steps), "steps": np.int32(steps)}
    return {"step": np.int32(step), "schedule": schedule, "inner": inner}


def upgrade(state: PyTree, upgrade_moment: Callable[[np.ndarray], np.ndarray] = lambda moment: moment) -> PyTree:
    """Converts the AdamW state of a version 1 checkpoint. A newer state is returned as it is.

    Args:
        state: The stored state, as nested dicts.
        upgrade_moment: Reorders a flat vector of moments, if the weights' layout has changed too.
    """
    if "settings" not in state:
        return state
    peak, warmup_steps, steps, *_ = state["settings"]
    adam = optax.ScaleByAdamState(state["count"], upgrade_moment(state["mu"]), upgrade_moment(state["nu"]))  # type: ignore[arg-type]
    return _state(state["count"], peak, warmup_steps, steps, (adam, optax.EmptyState(), optax.EmptyState()))
