from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
from etils import epath

from rsnet import parallel
from rsnet.models import Architecture
from rsnet.pipeline.augment import Crop
from rsnet.runtime import checkpoints, settings
from rsnet.training import specs
from rsnet.training.step import SegmentationStep


class Probe(nn.Module):
    """Its logits are its dropout mask, which a loss then logs."""

    num_classes: int
    normalise: bool = False

    @nn.compact
    def __call__(self, images, train):
        if self.normalise:
            images = nn.BatchNorm(use_running_average=not train, momentum=0.5)(images)
        kept = nn.Dropout(0.5, deterministic=not train)(1 + 0 * images[..., :1])
        return kept + 0 * nn.Dense(self.num_classes)(images)


def fingerprint(logits, labels, valid):
    return (logits.ravel() * np.sqrt(np.arange(logits.size))).sum()


def two_device_step(**args):
    """`vmap` stands in for `pmap`. The two devices' photos are 0 and 4 everywhere."""
    config = settings.load("base", {"loss.extra.mask": {"name": f"{__name__}:fingerprint", "weight": 0}})
    step = SegmentationStep.from_config(Architecture(f"{__name__}:Probe", args=args), config)
    ones = np.ones((2, 1, 8, 8, 1), np.float32)
    batch = Crop(ones * np.float32([0, 4]).reshape(2, 1, 1, 1, 1) * np.ones(3, np.float32), ones, ones, ones, ones)
    state = step.first_state(step.architecture.initialise(0), config)
    return jax.jit(lambda state: jax.vmap(step, (None, 0), axis_name=parallel.AXIS)(state, batch)), state


def test_dropout_is_a_function_of_the_seed_the_step_and_the_device(monkeypatch):
    monkeypatch.setattr(parallel, "mean", lambda tree: tree)  # Each device then logs its own mask.
    run, state = two_device_step()
    later = state | {"optimizer": state["optimizer"] | {"step": np.int32(1)}}
    first, again, *others = (
        run(own)[1]["mask"].tolist() for own in (state, state, later, state | {"seed": np.uint32(1)})
    )
    assert first == again and len({*first, *others[0], *others[1]}) == 6


def test_a_users_batch_statistics_stay_equal_across_devices():
    run, state = two_device_step(normalise=True)
    np.testing.assert_allclose(run(state)[0]["variables"]["batch_stats"]["BatchNorm_0"]["mean"], np.ones((2, 3)))


def test_version_1_moments_move_with_their_weights():
    stored = checkpoints.restore(epath.Path(Path(__file__).parents[1] / "fixtures/v1/run/checkpoints")).state

    def flat(state):
        return np.concatenate([leaf.ravel() for leaf in jax.tree.leaves(state["variables"]["params"])])

    stored["optimizer"] |= {"mu": flat(stored), "nu": flat(stored) ** 2}
    step = SegmentationStep.from_config(Architecture("unet", (4, 4), 2), settings.load("base"))
    state = step.upgrade_state(stored)
    adam = state["optimizer"]["inner"][0]
    assert (flat(state) != flat(stored)).any() and adam.count == state["optimizer"]["step"] == 60
    np.testing.assert_array_equal([adam.mu, adam.nu], [flat(state), flat(state) ** 2])
    assert step.upgrade_state(state) is state


def test_other_classes_and_channels_restart_only_the_outer_layers():
    parent = Architecture("unet", (4, 4)).initialise(0)
    fresh = Architecture("unet", (4, 4), num_classes=2, channels=4).initialise(1)
    moved = specs.transfer_weights(parent, fresh)
    is_parents = jax.tree_util.tree_leaves_with_path(jax.tree.map(np.array_equal, moved, parent))
    assert {path[1].key for path, is_same in is_parents if not is_same} == {"down0", "head"}
    assert jax.tree.map(np.shape, moved) == jax.tree.map(np.shape, fresh)
