"""A segmenter's training state, and one step on it."""

import dataclasses

import jax
import numpy as np
from jaxtyping import Array, PyTree
from ml_collections import ConfigDict

from rsnet import parallel
from rsnet.models import Architecture, migration
from rsnet.pipeline.augment import Crop
from rsnet.training import optimizers
from rsnet.training.losses import Objective

_DROPOUT_STREAM = 2**31  # No step has this number, so dropout's keys differ from those of the batches.


@dataclasses.dataclass(frozen=True)
class SegmentationStep:
    """One step of training, on one device's share of a batch. Equal steps share compiled code."""

    architecture: Architecture
    objective: Objective
    optimizer: optimizers.Optimizer
    sync_batch_norm: bool = True

    @classmethod
    def from_config(cls, architecture: Architecture, config: ConfigDict) -> "SegmentationStep":
        """The step of a checked config, for the network that was settled for its run."""
        objective, optimizer = Objective.from_config(config.loss), optimizers.Optimizer.from_config(config.train)
        return cls(architecture, objective, optimizer, config.train.sync_batch_norm)

    def first_state(self, variables: PyTree, config: ConfigDict) -> PyTree:
        """The state before the first step: the network's `variables`, the `optimizer` and dropout's `seed`."""
        optimizer = self.optimizer.init(variables["params"], config.train)
        return {"variables": variables, "optimizer": optimizer, "seed": np.uint32(config.seed)}

    def __call__(self, state: PyTree, batch: Crop) -> tuple[PyTree, dict[str, Array]]:
        """The next state, and the values to log."""
        key = jax.random.key(state["seed"])
        for number in (_DROPOUT_STREAM, state["optimizer"]["step"], parallel.device_index()):
            key = jax.random.fold_in(key, number)

        def loss_of(params: PyTree) -> tuple[Array, tuple[dict[str, Array], PyTree]]:
            variables = state["variables"] | {"params": params}
            (logits, *sides), updated = self.architecture.training_logits(
                variables, batch.image, key, self.sync_batch_norm
            )
            loss, logged = self.objective(logits, batch)
            # Together, the side outputs count as much as the prediction.
            loss += sum(self.objective(side, batch)[0] / len(sides) for side in sides)
            return loss, (logged | {"loss": loss}, updated)

        params = state["variables"]["params"]
        gradients, (logged, updated) = jax.grad(loss_of, has_aux=True)(params)
        params, optimizer = self.optimizer.update(params, gradients, state["optimizer"])
        variables = {**state["variables"], **updated, "params": params}
        return state | {"variables": variables, "optimizer": optimizer}, parallel.mean(logged)

    def upgrade_variables(self, variables: PyTree) -> PyTree:
        """Converts the variables in a version 1 checkpoint. Newer ones are returned as they are."""
        return migration.upgrade(variables) if self.architecture.is_built_in else variables

    def upgrade_state(self, state: PyTree) -> PyTree:
        """Converts the state in a version 1 checkpoint. A newer one is returned as it is."""
        if "seed" in state:
            return state

        def upgrade_moment(flat: np.ndarray) -> np.ndarray:
            old, structure = jax.tree.flatten(state["variables"]["params"])
            parts = np.split(flat, np.cumsum([leaf.size for leaf in old[:-1]]))
            tree = jax.tree.unflatten(
                structure, [part.reshape(leaf.shape) for part, leaf in zip(parts, old, strict=True)]
            )
            return np.concatenate([leaf.ravel() for leaf in jax.tree.leaves(self.upgrade_variables(tree))])

        return {
            "variables": self.upgrade_variables(state["variables"]),
            "optimizer": optimizers.upgrade(state["optimizer"], upgrade_moment),
            "seed": np.uint32(0),  # The networks of version 1 had no dropout, so any seed serves.
        }
