"""Real processes: several devices, several hosts, signals and a full disk."""

import os
import resource
import signal
import threading
import time

import faults
import hosts
import jax
import numpy as np
import pytest
from faults import Fault
from helpers import TINY, flags

import rsnet
from rsnet import cluster
from rsnet.runtime import checkpoints
from rsnet.runtime.workdir import Workdir
from rsnet.training import loop

SAVING = TINY | {"train.steps": 24, "train.validations": 4, "train.save_seconds": 0}
RARELY_SAVING = SAVING | {"train.save_seconds": 1000}


def words(data, workdir, overrides):
    return ["rsnet", "train", "--data", data, "--workdir", workdir, *flags(overrides)]


def statuses(outcomes):
    assert all("Traceback" not in outcome.stderr for outcome in outcomes), outcomes
    return [outcome.status for outcome in outcomes]


def latest(workdir):
    return checkpoints.restore(Workdir(workdir).checkpoints)


def assert_same_run(one, other):
    jax.tree.map(np.testing.assert_array_equal, (one.state, one.best), (other.state, other.best))
    assert one.best_scores == other.best_scores


@pytest.mark.parametrize(
    ("count", "devices", "changes"),
    [(1, 4, {}), (2, 2, {"input.scale": 3.0, "data.resident_mb": 1, "data.reuse": 0.03})],
)
def test_any_layout_of_devices_matches_one_device(vessels, tmp_path, count, devices, changes):
    overrides = TINY | changes | {"data.val_fraction": 0.4}
    rsnet.train("vessels/fast", vessels, tmp_path / "one", overrides)
    outcomes = hosts.run(words(vessels, tmp_path / "many", overrides), count, devices, slurm=count > 1)
    assert statuses(outcomes) == [0] * count
    one, many = latest(tmp_path / "one"), latest(tmp_path / "many")
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, atol=2e-4), one.state["variables"], many.state["variables"]
    )
    for name in ("train/loss", "val/dice"):
        assert many.history[-1][name] == pytest.approx(one.history[-1][name], abs=1e-3)
    assert len(list((tmp_path / "many/tensorboard").iterdir())) == 1


def test_a_batch_that_does_not_divide_says_what_would(vessels, tmp_path):
    outcomes = hosts.run(words(vessels, tmp_path, TINY | {"train.batch": 6}), devices=4)
    assert statuses(outcomes) == [1] and "set train.batch to 4 or 8" in outcomes[0].stderr


def fill_the_disk(_host):
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))


def terminate_in_endless_validation(host):
    def validate(_run):
        if host == jax.process_count() - 1:
            os.kill(os.getpid(), signal.SIGTERM)
        threading.Event().wait()

    loop._Run._validate = validate


def test_signals_and_a_full_disk_lose_nothing(vessels, tmp_path):
    run = tmp_path / "run[lr=1]"
    rsnet.train("vessels/fast", vessels, tmp_path / "straight", RARELY_SAVING)
    command = words(vessels, run, RARELY_SAVING)
    (outcome,) = hosts.run(command, setup=Fault("SIGINT", "validation"))
    assert statuses([outcome]) == [75] and f"saved at step {latest(run).step};" in outcome.stderr

    saved = latest(run).step
    (outcome,) = hosts.run(command, setup=fill_the_disk)
    assert statuses([outcome]) == [1] and "earlier checkpoints are intact" in outcome.stderr
    assert latest(run).step == saved

    assert statuses(hosts.run(command, setup=terminate_in_endless_validation)) == [75]
    assert latest(run).step == 12 and latest(run).is_validation_due

    rsnet.train("vessels/fast", vessels, run, RARELY_SAVING)
    assert_same_run(latest(run), latest(tmp_path / "straight"))
    assert [row["step"] for row in latest(run).history if "val/dice" in row] == [6, 12, 18, 24]


def test_one_hosts_trouble_ends_them_all(vessels, tmp_path):
    command = words(vessels, tmp_path, RARELY_SAVING)
    for fault in (Fault("SIGTERM", "start-up", host=1), Fault("error", "start-up", host=1)):
        outcomes = hosts.run(command, 2, setup=fault)
        assert fault.problem(outcomes) is None and "process 1: " in outcomes[0].stderr, outcomes

    assert statuses(hosts.run(command, 2, setup=terminate_in_endless_validation)) == [75, 75]
    assert latest(tmp_path).step == 6 and not any((tmp_path / ".leases").iterdir())

    fault = Fault("error", "save")
    outcomes = hosts.run(command, 2, setup=fault)
    assert fault.problem(outcomes) is None, outcomes


def terminate_while_joining(_host):
    def initialize(**_options):
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(600)

    jax.distributed.initialize = initialize


def test_sigterm_ends_a_host_that_waits_for_the_others(vessels, tmp_path):
    assert statuses(hosts.run(words(vessels, tmp_path, TINY), slurm=True, setup=terminate_while_joining)) == [75]


def test_random_faults_resume(tmp_path):
    (record,) = faults.run_trials(tmp_path, 1, host_count=1, seed=4)
    assert (record["kind"], record["phase"], record["statuses"]) == ("SIGKILL", "save", [-9])


@pytest.fixture
def initialize_options(monkeypatch):
    """What `cluster.join` would ask of JAX. Nothing is started."""

    def options(*arguments):
        def initialize(**given):
            raise InterruptedError(given)

        monkeypatch.setattr(jax.distributed, "initialize", initialize)
        with pytest.raises(InterruptedError) as stopped:
            cluster.join(*arguments)
        return stopped.value.args[0]

    monkeypatch.setenv("XLA_FLAGS", "")
    for name in ("SLURM_STEP_NODELIST", "OMPI_MCA_orte_hnp_uri"):
        monkeypatch.delenv(name, raising=False)
    return options


def test_the_coordinator_listens_on_loopback_only_when_asked(initialize_options):
    assert initialize_options("host0:1234", 2, 0)["coordinator_bind_address"] is None  # JAX then takes [::]:1234.
    assert initialize_options("127.0.0.1:1234", 2, 0)["coordinator_bind_address"] == "127.0.0.1:1234"
    assert "--xla_gpu_shard_autotuning=false" in os.environ["XLA_FLAGS"]


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [((), "not started by srun"), (("host0", 2, 0), "HOST:PORT"), (("host0:1", 2, 2), "from 0 to N - 1")],
)
def test_a_cluster_that_cannot_be_is_refused(initialize_options, arguments, advice):
    with pytest.raises(rsnet.RsnetError, match=advice):
        initialize_options(*arguments)
