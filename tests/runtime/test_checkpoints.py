import json
import shutil
from pathlib import Path

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from etils import epath

from rsnet import parallel
from rsnet.errors import RsnetError
from rsnet.runtime import checkpoints
from rsnet.runtime.checkpoints import Checkpoint

V1 = Path(__file__).parents[1] / "fixtures/v1/run/checkpoints"


def checkpoint(step):
    weights = np.random.default_rng(step).normal(size=(40, 40)).astype(np.float32)
    best = {"params": {"w": -weights}}
    return Checkpoint(step, {"variables": {"params": {"w": weights}}}, best, {"dice": 0.5}, [{"step": step}])


def saved(folder, *steps):
    for step in steps:
        checkpoints.save(epath.Path(folder), checkpoint(step))
    return epath.Path(folder)


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def assert_holds(folder, step):
    jax.tree.map(np.testing.assert_array_equal, vars(checkpoints.restore(folder)), vars(checkpoint(step)))


@pytest.mark.parametrize("name", ["run", "run[lr=1]", "caf\udce9 50% #1?*"])
def test_the_two_newest_are_kept_under_any_name(tmp_path, name):
    folder = saved(tmp_path / name, 1, 2)
    (folder / "3.orbax-checkpoint-tmp").mkdir()  # What a kill inside a save leaves.
    assert_holds(folder, 2)
    assert names(saved(folder, 4)) == ["2", "4"]
    assert_holds(folder, 4)


def test_orbax_alone_restores_a_checkpoint(tmp_path):
    with ocp.CheckpointManager(saved(tmp_path, 7)) as manager:
        restored = manager.restore(manager.latest_step())
    np.testing.assert_array_equal(restored["best"]["params"]["w"], checkpoint(7).best["params"]["w"])
    assert restored["notes"]["history"] == [{"step": 7}]


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.adamw(1e-3, mu_dtype="bfloat16", mask={"a.b": True, "c/d": False, "empty": False}),
        optax.MultiSteps(optax.inject_hyperparams(optax.adafactor)(1e-3), 2),
        optax.partition({"x": optax.sgd(0.1), "y": optax.lion(0.1)}, {"a.b": "x", "c/d": "y", "empty": "y"}),
        optax.noisy_sgd(0.1, key=3),
    ],
)
def test_any_optax_state_survives_the_devices_and_the_disk(tmp_path, optimizer):
    params = {"a.b": np.ones((2, 3), np.float32), "c/d": np.ones(3, np.float32), "empty": np.ones(0, np.float32)}
    fresh = {"variables": params, "optimizer": optimizer.init(params)}
    state = jax.tree.map(lambda x: jax.random.key(9) if parallel.is_random_key(x) else np.ones_like(x), fresh)
    checkpoints.save(epath.Path(tmp_path), Checkpoint(1, parallel.unreplicate(parallel.replicate(state))))
    restored = checkpoints.restore(epath.Path(tmp_path))
    filled = checkpoints.fill(fresh, restored.state)
    assert jax.tree.all(jax.tree.map(lambda a, b: a.dtype == b.dtype and (a == b).all(), filled, state))
    assert restored.best is None


def test_a_state_of_another_shape_is_refused():
    with pytest.raises(RsnetError, match=r"does not fit.*params/w"):
        checkpoints.fill({"params": {"w": np.ones(3)}}, {"params": {"w": np.ones(4)}})


def test_damage_to_any_file_is_found_or_harmless(tmp_path):
    folder, found = saved(tmp_path, 1, 2), 0
    for path in [path for path in (tmp_path / "2").rglob("*") if path.is_file() and path.stat().st_size]:
        sound = path.read_bytes()
        middle = len(sound) // 2
        path.write_bytes(sound[:middle] + bytes([sound[middle] ^ 1]) + sound[middle + 1 :])
        step = checkpoints.restore(folder).step
        assert_holds(folder, step)
        found += step == 1
        path.write_bytes(sound)
    assert found >= 3


def test_a_damaged_checkpoint_never_displaces_a_sound_one(tmp_path):
    folder = saved(tmp_path, 10, 20)
    (folder / "20/_CHECKPOINT_METADATA").write_text("{")
    (folder / "20/notes/metadata").write_text("{")
    assert_holds(folder, 10)
    assert names(saved(folder, 15)) == ["10", "15"]


def test_a_newer_version_is_refused_and_not_called_damaged(tmp_path):
    notes = saved(tmp_path, 1) / "1/notes/metadata"
    notes.write_text(json.dumps(json.loads(notes.read_text()) | {"version": 99}))
    with pytest.raises(RsnetError, match="needs a newer rsnet"):
        checkpoints.restore(epath.Path(tmp_path))


def test_version_1_opens_even_as_it_was_written_under_brackets(tmp_path):
    folder = epath.Path(shutil.copytree(V1, tmp_path / "run[lr=1]"))
    (folder / "60/manifest.ocdbt").unlink()
    assert checkpoints.restore(folder).step == 60
    assert names(saved(folder, 61)) == ["60", "61"]
