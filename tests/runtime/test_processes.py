"""Real processes: several devices, several hosts, signals and a full disk."""

import resource
import signal
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from faults import launch, wait_for_checkpoint
from helpers import TINY, flags

import rsnet
from rsnet.runtime import checkpoints
from rsnet.runtime.workdir import Workdir

SLOW = TINY | {"train.steps": 300, "train.log_every": 10, "train.save_seconds": 0}


def words(data, workdir, overrides):
    return ["rsnet", "train", "--data", str(data), "--workdir", str(workdir), *flags(overrides)]


def finish(processes):
    errors = [process.communicate(timeout=300)[1] for process in processes]
    assert all("Traceback" not in error for error in errors), errors
    return [process.returncode for process in processes], errors[0]


def latest(workdir):
    return checkpoints.restore(Workdir(workdir).checkpoints)


@pytest.mark.parametrize(
    ("hosts", "devices", "changes"),
    [(1, 4, {}), (2, 2, {"input.scale": 3.0, "data.resident_mb": 1, "data.reuse": 0.03})],
)
def test_any_layout_of_devices_matches_one_device(vessels, tmp_path, hosts, devices, changes):
    overrides = TINY | changes | {"data.val_fraction": 0.4}
    rsnet.train("vessels/fast", vessels, tmp_path / "one", overrides)
    assert finish(launch(words(vessels, tmp_path / "many", overrides), hosts, devices))[0] == [0] * hosts
    one, many = latest(tmp_path / "one"), latest(tmp_path / "many")
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, atol=2e-4), one.state["variables"], many.state["variables"]
    )
    for name in ("train/loss", "val/dice"):
        assert many.history[-1][name] == pytest.approx(one.history[-1][name], abs=1e-3)
    assert len(list((tmp_path / "many/tensorboard").iterdir())) == 1


def test_a_batch_that_does_not_divide_says_what_would(vessels, tmp_path):
    statuses, error = finish(launch(words(vessels, tmp_path, TINY | {"train.batch": 6}), devices=4))
    assert statuses == [1] and "set train.batch to 4 or 8" in error


def test_signals_and_a_full_disk_lose_nothing(vessels, tmp_path):
    rsnet.train("vessels/fast", vessels, tmp_path / "straight", SLOW)
    command = words(vessels, tmp_path / "run", SLOW)
    for number in (signal.SIGTERM, signal.SIGINT):
        processes = launch(command)
        wait_for_checkpoint(tmp_path / "run", processes)
        processes[0].send_signal(number)
        statuses, error = finish(processes)
        assert statuses == [75] and f"saved at step {latest(tmp_path / 'run').step};" in error

    saved = latest(tmp_path / "run").step
    processes = launch(command)
    resource.prlimit(processes[0].pid, resource.RLIMIT_FSIZE, (20_000, 20_000))
    statuses, error = finish(processes)
    assert statuses == [1] and "earlier checkpoints are intact" in error and latest(tmp_path / "run").step == saved

    rsnet.train("vessels/fast", vessels, tmp_path / "run", SLOW)
    jax.tree.map(np.testing.assert_array_equal, latest(tmp_path / "run").state, latest(tmp_path / "straight").state)


def test_random_kills():
    script = Path(__file__).parents[2] / "tools/faults.py"
    result = subprocess.run(
        [sys.executable, script, "--kills", "2", "--hosts", "1"], capture_output=True, text=True, check=False
    )
    assert result.returncode == 0 and "2 kills" in result.stdout, result.stderr
