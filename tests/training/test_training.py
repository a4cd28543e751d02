import json
import shutil

import jax
import numpy as np
import pytest
from helpers import TINY, flags, label, photo, save

import rsnet
from rsnet.runtime import checkpoints
from rsnet.runtime.workdir import Workdir

EVERY_LOG = TINY | {"train.save_seconds": 0}


def assert_same_weights(a, b):
    jax.tree.map(np.testing.assert_array_equal, a.members, b.members)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ({"train.stpes": 5}, "Did you mean 'train.steps'"),
        ({"train.steps": "many"}, "must be a whole number"),
        ({"train.steps": 0}, "at least 1"),
        ({"input.mode": "shrink"}, "one of native, resize, blur, fold"),
        ({"input.mode": "native", "input.scale": 0.5}, "needs input.mode"),
        ({"model.name": "vit"}, "Valid: unet"),
        ({"train.crop": 50}, "such as 64"),
    ],
)
def test_a_bad_config_fails_before_the_data_is_read(cli, tmp_path, override, message):
    status, _, error = cli("train", "--data", tmp_path / "missing", "--workdir", tmp_path / "run", *flags(override))
    assert status == 1 and message in error and error.count("\n") == 1 and not (tmp_path / "run").exists()


def test_a_run_keeps_its_best_validation_step_and_its_logs(trained, vessels):
    rows = [json.loads(line) for line in (trained / "metrics.jsonl").read_text().splitlines()]
    assert rows[-1]["step"] == 150 and rows[-1]["train/loss"] < 0.6 * rows[0]["train/loss"]
    best = max(row.get("val/dice", 0) for row in rows)
    assert rsnet.evaluate(trained, vessels, "val")["pooled"]["dice"] == pytest.approx(best, abs=1e-4)
    assert (trained / "curves.png").exists() and list((trained / "tensorboard").glob("events.*"))


@pytest.mark.parametrize(
    "changes",
    [
        {"input.mode": "blur", "input.scale": 0.5, "train.crop": 0, "train.profile": True},
        {"input.mode": "auto", "data.resident_mb": 1, "eval.tune_threshold": True, "train.precision": "bfloat16"},
    ],
)
def test_mixed_sizes_and_empty_labels_train(tmp_path, changes):
    for seed, shape in enumerate(
        [(40, 56), (57, 33), (21, 19), (64, 64), (30, 90), (500, 520) if "train.crop" not in changes else (9, 9)]
    ):
        save(tmp_path / f"data/train/images/{seed}.png", photo(seed, shape))
        save(tmp_path / f"data/train/masks/{seed}.png", label(seed, shape) & (seed % 2 == 1))
    model = rsnet.train("vessels/fast", tmp_path / "data", tmp_path / "run", TINY | changes)
    assert 0 <= rsnet.evaluate(model, tmp_path / "data", "all")["pooled"]["specificity"] <= 1
    assert bool(list((tmp_path / "run/tensorboard").rglob("*.xplane.pb"))) == ("train.profile" in changes)


def test_a_damaged_checkpoint_falls_back_and_the_result_is_the_same(vessels, tmp_path, caplog):
    first = rsnet.train("vessels/fast", vessels, tmp_path, EVERY_LOG)
    largest = max(
        (path for path in (tmp_path / "checkpoints/6").rglob("*") if path.is_file()),
        key=lambda path: path.stat().st_size,
    )
    content = bytearray(largest.read_bytes())
    content[len(content) // 2] ^= 0xFF
    largest.write_bytes(content)
    assert_same_weights(rsnet.train("vessels/fast", vessels, tmp_path, EVERY_LOG), first)
    assert "is damaged" in caplog.text
    assert_same_weights(rsnet.load_model(tmp_path), first)
    assert [json.loads(line)["step"] for line in (tmp_path / "metrics.jsonl").read_text().splitlines()] == [3, 6]


def test_nan_stops_the_run_and_keeps_the_last_good_checkpoint(vessels, tmp_path):
    diverging = EVERY_LOG | {"train.weight_decay": 1e9, "train.log_every": 1, "train.steps": 20}
    with pytest.raises(rsnet.RsnetError, match="NaN"):
        rsnet.train("vessels/fast", vessels, tmp_path, diverging)
    kept = checkpoints.restore(Workdir(tmp_path).checkpoints)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(kept.state))


def test_another_run_is_refused_with_the_difference(trained, vessels, tmp_path):
    same, run = TINY | {"train.steps": 150}, shutil.copytree(trained, tmp_path / "run")
    assert_same_weights(rsnet.train("vessels/fast", vessels, run, same), rsnet.load_model(trained))
    with pytest.raises(rsnet.RsnetError, match=r"train\.batch was 4, now 2"):
        rsnet.train("vessels/fast", vessels, run, same | {"train.batch": 2})
    changed = shutil.copytree(vessels, tmp_path / "data")
    save(changed / "masks/synthetic_03.png", label(0, (96, 96)))
    with pytest.raises(rsnet.RsnetError, match=r"synthetic_03\.png has a changed label"):
        rsnet.train("vessels/fast", changed, run, same)
    with Workdir(run).lease(), pytest.raises(rsnet.RsnetError, match="in use by process"):
        rsnet.train("vessels/fast", vessels, run, same)


def test_a_folder_of_other_checkpoints_is_left_alone(vessels, tmp_path):
    (tmp_path / "checkpoints/100").mkdir(parents=True)
    with pytest.raises(rsnet.RsnetError, match="not an rsnet run"):
        rsnet.train("vessels/fast", vessels, tmp_path, TINY)
    assert (tmp_path / "checkpoints/100").exists()


def test_fine_tuning_starts_from_a_bundle(trained, vessels, tmp_path):
    bundle = rsnet.export(trained, tmp_path / "start.rsnet")
    tuned = rsnet.train(
        "vessels/fast",
        vessels,
        tmp_path / "run",
        TINY | {"train.init_from": str(bundle), "train.learning_rate": 1e-4, "model.widths": (4, 4)},
    )
    assert tuned.spec.architecture.widths == (8, 16) and rsnet.evaluate(tuned, vessels)["pooled"]["dice"] > 0.75
