"""Data and runs in a bucket, on a Cloud Storage emulator that listens on loopback."""

import json
import sys

import fsspec.config
import hosts
import jax
import numpy as np
import pytest
from etils import epath
from faults import Fault
from gcp_storage_emulator.server import create_server
from helpers import TINY, flags, save

import cracks
import rsnet
from cracks.demo import draw_crack
from rsnet.runtime import checkpoints, files
from rsnet.runtime.checkpoints import Checkpoint

# gcsfs is the only client that rsnet uses. These make it anonymous, and turn off each of its look-ups.
OFFLINE = {
    "FSSPEC_GCS": '{"token": "anon"}',
    "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",  # Its gRPC clients would not use the emulator.
    "GCSFS_NO_TELEMETRY": "true",  # Its telemetry asks the metadata server, even when anonymous.
    "NO_GCE_CHECK": "true",
    "GOOGLE_API_USE_CLIENT_CERTIFICATE": "false",
    "EPATH_USE_TF": "false",
}
BUCKET = epath.Path("gs://bucket")
SAVING = TINY | {"train.steps": 12, "train.save_seconds": 0}


@pytest.fixture(scope="module", autouse=True)
def emulator():
    assert "gcsfs" not in sys.modules, "gcsfs reads its settings when it is imported"
    port = hosts.free_port()
    with pytest.MonkeyPatch.context() as patch, create_server("127.0.0.1", port, True, BUCKET.name):
        for name, value in (OFFLINE | {"STORAGE_EMULATOR_HOST": f"http://127.0.0.1:{port}"}).items():
            patch.setenv(name, value)
        fsspec.config.set_conf_env(fsspec.config.conf)
        client = epath.backend.fsspec_backend.fs(BUCKET)
        assert client.credentials.method == "anon" and client.base.startswith(f"http://127.0.0.1:{port}/")
        yield


@pytest.fixture(scope="module")
def data(emulator, vessels):
    source = epath.Path(vessels)
    files.copy_files(files.walk(source), source, BUCKET / "data[1]")
    return BUCKET / "data[1]"


def succeed(*words, count=2, devices=1):
    outcomes = hosts.run(words, count, devices)
    assert [outcome.status for outcome in outcomes] == [0] * count, outcomes
    assert not any(outcome.stdout for outcome in outcomes[1:])
    return outcomes[0].stdout


def test_files_in_a_bucket():
    folder = BUCKET / "files[a=1]"
    for name in ("a/run.json", "a/b/run.json", ".hidden"):
        files.write_bytes(folder / name, b"x")
    files.write_bytes(BUCKET / "files[a=1]-sibling/run.json", b"x")
    assert files.glob(folder, "*/run.json") == [folder / "a/run.json"] and files.names_in(folder) == {"a", ".hidden"}
    for _ in range(2):
        files.remove(folder / "a/run.json")
    assert files.walk(folder) == [folder / ".hidden", folder / "a/b/run.json"]
    with pytest.raises(rsnet.RsnetError, match=r"gs://bucket/files\[a=1\]/a/run.json: No such file"):
        files.read_bytes(folder / "a/run.json")
    with pytest.raises(rsnet.RsnetError, match="cannot write gs://missing/x"):
        files.write_bytes(epath.Path("gs://missing/x"), b"x")


def test_half_an_upload_is_ignored_and_cleared():
    folder = BUCKET / "checkpoints"
    for step in (1, 2):
        checkpoints.save(folder, Checkpoint(step, {"variables": {"w": np.full(3, step)}}))
    files.remove(folder / "2/commit_success.txt")
    assert checkpoints.restore(folder).step == 1
    for step, kept in ((3, {"1", "3"}), (4, {"3", "4"})):
        checkpoints.save(folder, Checkpoint(step, {"variables": {"w": np.full(3, step)}}))
        assert files.names_in(folder) == kept
    assert checkpoints.restore(folder).state["variables"]["w"].tolist() == [4, 4, 4]


@pytest.mark.parametrize("count", [1, 2])
def test_train_kill_resume_evaluate_and_export(data, vessels, tmp_path, count):
    run = BUCKET / f"run[hosts={count}]"
    train = ["rsnet", "train", "--data", data, "--workdir", run, *flags(SAVING)]
    kill = Fault("SIGKILL", "validation", host=0)
    outcomes = hosts.run(train, count, setup=kill)
    assert kill.problem(outcomes) is None and checkpoints.restore(run / "checkpoints").step == 3, outcomes
    succeed(*train, count=count)
    assert files.names_in(run) >= {"curves.png", "metrics.jsonl", "tensorboard"}

    on_disk = rsnet.train("vessels/fast", vessels, tmp_path, SAVING)
    rsnet.export(run, run / "model.rsnet")
    model = rsnet.load_model(run / "model.rsnet")
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-3), model.members, on_disk.members)

    scores = json.loads(succeed("rsnet", "evaluate", run, "--data", data, "--json", count=count))
    assert scores["pooled"] == pytest.approx(rsnet.evaluate(model, vessels)["pooled"])
    assert files.glob(run, "evaluation/*/scores.json")


@pytest.mark.parametrize("count", [1, 2])
def test_sweep_and_report(data, tmp_path, count):
    config = tmp_path / "study.py"
    config.write_text(
        "from ml_collections import ConfigDict\n"
        "from rsnet.runtime import settings\n"
        "def get_config():\n"
        f"    return ConfigDict(dict(run=settings.load('vessels/fast', {TINY}), arms=dict(a={{}}), folds=2))\n"
    )
    study = BUCKET / f"study[{count}]"
    printed = succeed("rsnet", "sweep", "--config", config, "--data", data, "--workdir", study, count=count)
    assert printed.count("finished") == 2
    assert b"<table" in files.read_bytes(rsnet.report(study, study / "report"))


def test_two_hosts_of_two_devices_predict_what_one_device_does(data, vessels, trained, tmp_path):
    rsnet.predict_files([vessels / "images"], trained, tmp_path)
    out = BUCKET / "masks[1]"
    succeed("rsnet", "predict", data / "images", "--model", trained, "--out", out, devices=2)
    masks = sorted(tmp_path.glob("*_mask.png"))
    assert len(masks) == 10 and files.names_in(out) == files.names_in(epath.Path(tmp_path))
    for path in masks:
        assert (rsnet.read_mask(out / path.name) != rsnet.read_mask(path)).mean() < 1e-3
    assert len(files.read_bytes(out / "predictions.csv").splitlines()) == 11


def test_two_hosts_synthesize_what_one_does(tmp_path):
    for seed in range(3):
        photo, mask = draw_crack(seed, (100, 120))
        save(tmp_path / f"data/images/{seed}.png", photo)
        save(tmp_path / f"data/masks/{seed}.png", mask)
    rows = cracks.synthesize(tmp_path / "data", 3, tmp_path / "out", split="all")
    out, expected = BUCKET / "grown[1]", epath.Path(tmp_path / "out")
    succeed("cracks", "synthesize", tmp_path / "data", "--split=all", "--out", out)
    assert [row["status"] for row in rows] == ["grown"] * 3
    for path in [expected / "manifest.csv", *files.glob(expected, "*/*.png")]:
        assert files.read_bytes(out / path.relative_to(expected)) == path.read_bytes()
