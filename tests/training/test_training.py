import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from helpers import TINY, flags, label, photo, save

import rsnet
from rsnet.runtime import checkpoints
from rsnet.runtime.workdir import Workdir

V1 = Path(__file__).parents[1] / "fixtures/v1"
EVERY_LOG = TINY | {"train.save_seconds": 0}


def assert_same_weights(a, b):
    jax.tree.map(np.testing.assert_array_equal, a.members, b.members)


def read_log(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def tinted(seed, masks):
    """A noisy photo with one channel for each mask, which is brighter where that mask is set."""
    return np.random.default_rng(seed).integers(60, 100, (*masks[0].shape, len(masks)), np.uint8) + np.uint8(
        90
    ) * np.stack(masks, -1)


def dice(mask, truth):
    return 2 * (mask & truth).sum() / (mask.sum() + truth.sum())


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ({"train.stpes": 5}, "Did you mean 'train.steps'"),
        ({"train.steps": "many"}, "must be a whole number"),
        ({"train.steps": 0}, "at least 1"),
        ({"input.mode": "shrink"}, "one of native, resize, blur, fold"),
        ({"input.mode": "native", "input.scale": 0.5}, "needs input.mode"),
        ({"model.name": "vit"}, "Valid: unet"),
        ({"model.args.depth": 3}, "model.args for unet"),
        ({"loss.bce": 0, "loss.dice": 0}, "every loss has a weight of 0"),
        ({"loss.extra.own.name": "no_lab:loss"}, "cannot load no_lab:loss"),
        ({"augment.extra.own.name": "no_lab:warp"}, "cannot load no_lab:warp"),
        ({"eval.extra.own.name": "math:sqrt"}, "cannot call math:sqrt(probabilities, labels, valid)"),
        ({"train.crop": 50}, "such as 64"),
    ],
)
def test_a_bad_config_fails_before_the_data_is_read(cli, tmp_path, override, message):
    status, _, error = cli("train", "--data", tmp_path / "missing", "--workdir", tmp_path / "run", *flags(override))
    assert status == 1 and message in error and error.count("\n") == 1 and not (tmp_path / "run").exists()


def test_a_run_keeps_its_best_validation_step_and_its_logs(trained, vessels):
    rows = read_log(trained)
    assert rows[-1]["step"] == 150 and rows[-1]["train/loss"] < 0.6 * rows[0]["train/loss"]
    best = max(row.get("val/dice", 0) for row in rows)
    assert rsnet.evaluate(trained, vessels, "val")["pooled"]["dice"] == pytest.approx(best, abs=1e-4)
    assert (trained / "curves.png").exists() and list((trained / "tensorboard").glob("events.*"))


@pytest.mark.parametrize(
    "changes",
    [
        {"input.mode": "blur", "input.scale": 0.75, "train.crop": 0, "train.profile": True},
        {"input.mode": "auto", "data.resident_mb": 1, "eval.tune_threshold": True, "train.precision": "bfloat16"},
    ],
)
def test_photos_of_mixed_sizes_are_learnt_beside_empty_ones(tmp_path, changes):
    largest = (9, 9) if "train.crop" in changes else (500, 520)  # Whole images are padded to it; crops are streamed.
    for seed, shape in enumerate([(40, 56), (57, 33), (21, 19), (48, 48), (30, 60), largest]):
        marked = label(seed, shape) & (seed % 3 != 2)
        save(tmp_path / f"data/train/images/{seed}.png", tinted(seed, [marked, marked, marked]))
        save(tmp_path / f"data/train/masks/{seed}.png", marked)
    longer = TINY | {"train.steps": 100, "train.validations": 1, "train.log_every": 50, "data.val_fraction": 0.3}
    model = rsnet.train("vessels/fast", tmp_path / "data", tmp_path / "run", longer | changes)
    unseen = label(10, (50, 45))
    assert dice(model.predict(tinted(10, [unseen] * 3)), unseen) > 0.85
    assert bool(list((tmp_path / "run/tensorboard").rglob("*.xplane.pb"))) == ("train.profile" in changes)


def test_overlapping_classes_are_learnt_from_16_bit_bands_around_ignored_pixels(trained, tmp_path):
    def example(seed):
        a, b = label(seed, (48, 48)), label(seed + 50, (48, 48))
        # Only the fourth band shows `b`, and both lie within what would be one 8-bit level.
        return 30_000 + tinted(seed, [a, a, a & False, b]).astype(np.uint16), a + 2 * b.astype(np.uint8)

    photos, values = map(np.stack, zip(*map(example, range(8)), strict=True))
    values[:, 16:] = 255  # Read as background or as a class, these rows would outvote the others.
    classes = {"data.classes": {"b": "2,3", "a": "1,3"}, "data.ignore": 255}
    tuning = {"train.init_from": str(trained), "train.steps": 150, "train.log_every": 75}
    model = rsnet.train("vessels/fast", (photos, values), tmp_path, TINY | classes | tuning)
    assert model.spec.classes == ("a", "b") and (model.spec.preprocessing.channels, model.spec.preprocessing.bits) == (
        4,
        16,
    )
    unseen, truth = example(20)
    masks = model.predict(unseen)
    assert dice(masks[..., 0], truth % 2 == 1) > 0.85 and dice(masks[..., 1], truth >= 2) > 0.85
    last = read_log(tmp_path)[-1]
    assert last["val/dice"] == pytest.approx((last["val/dice/a"] + last["val/dice/b"]) / 2)


def test_validation_without_foreground_chooses_nothing(vessels, tmp_path, caplog):
    data = tmp_path / "data"
    for name in ("images", "masks"):
        shutil.copytree(vessels / name, data / "train" / name)
    save(data / "val/images/blank.png", photo(0, (96, 96)))
    save(data / "val/masks/blank.png", np.zeros((96, 96), bool))
    model = rsnet.train("vessels/fast", data, tmp_path / "run", TINY | {"eval.tune_threshold": True})
    kept = checkpoints.restore(tmp_path / "run/checkpoints")
    assert model.threshold == 0.5 and kept.best_scores == {"step": 6} and "all empty" in caplog.text
    assert not any("val/dice" in row for row in read_log(tmp_path / "run"))


def test_labels_with_nothing_to_learn_are_refused(tmp_path):
    examples = [{"image": photo(seed), "mask": np.zeros((40, 56), np.uint8), "split": "train"} for seed in range(3)]
    with pytest.raises(rsnet.RsnetError, match="training labels are empty"):
        rsnet.train("vessels/fast", examples, tmp_path / "run", TINY)
    examples = [example | {"mask": label(0).astype(np.uint8)} for example in examples]
    examples.append({"image": photo(9), "mask": 2 * label(0).astype(np.uint8), "split": "test"})
    with pytest.raises(rsnet.RsnetError, match="no training image shows pothole"):
        rsnet.train("vessels/fast", examples, tmp_path / "run", TINY | {"data.classes": {"crack": 1, "pothole": 2}})
    assert not (tmp_path / "run").exists()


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
    assert [row["step"] for row in read_log(tmp_path)] == [3, 6]


def test_nan_stops_the_run_and_keeps_the_last_good_checkpoint(vessels, tmp_path):
    diverging = EVERY_LOG | {"train.learning_rate": 1e9, "train.log_every": 1, "train.steps": 20}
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


def test_a_resumed_run_keeps_its_spec_whatever_the_newer_fields_say(tmp_path):
    run = shutil.copytree(V1 / "run", tmp_path / "run")
    stored = json.loads((run / "run.json").read_text())["config"]
    model = rsnet.train("base", V1 / "data", run, stored | {"input.contrast": "local"})
    assert model.spec == rsnet.load_model(V1 / "run").spec and model.spec.preprocessing.contrast == "spread"
    assert_same_weights(model, rsnet.load_model(V1 / "run"))
    record = json.loads((run / "run.json").read_text())
    record["config"]["input"]["contrast"] = "spread"  # As release 0.3.0 stored its default.
    (run / "run.json").write_text(json.dumps(record))
    assert rsnet.train("base", V1 / "data", run, stored).spec == model.spec
    for change in ({"input.contrast": "local"}, {"train.optimizer": "optax:lion"}, {"loss.extra.own.name": "cl_dice"}):
        with pytest.raises(rsnet.RsnetError, match="holds a different run"):
            rsnet.train("base", V1 / "data", run, stored | change)


def test_resuming_imports_no_network_that_the_config_does_not_name(tmp_path):
    run = shutil.copytree(V1 / "run", tmp_path / "run")
    record = json.loads((run / "run.json").read_text())
    record["design"]["architecture"]["name"] = "no_lab:Net"
    (run / "run.json").write_text(json.dumps(record))
    with pytest.raises(rsnet.RsnetError, match="names the network no_lab:Net"):
        rsnet.train("base", V1 / "data", run, record["config"])


def test_a_run_that_failed_before_its_first_step_can_be_corrected(vessels, tmp_path):
    with pytest.raises(rsnet.RsnetError, match=r"loss\.extra\.own must return a scalar"):
        rsnet.train("vessels/fast", vessels, tmp_path, TINY | {"loss.extra.own.name": "jax.numpy:where"})
    rsnet.train("vessels/fast", vessels, tmp_path, TINY)
    run = json.loads((tmp_path / "run.json").read_text())
    assert run["config"]["loss"]["extra"] == {} and run["pairing"] and run["meaning"]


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
    assert set(rsnet.load_model(trained).seen["train"]) <= set(tuned.seen["inherited"])


def test_epochs_set_the_steps_and_validation_logs_the_tolerant_scores(vessels, tmp_path):
    for _ in range(2):  # The second call finds the same run.
        model = rsnet.train("vessels/fast", vessels, tmp_path, TINY | {"train.epochs": 5})
    last = read_log(tmp_path)[-1]
    images = [row["split"] for row in json.loads((tmp_path / "split.json").read_text())["images"]].count("train")
    assert last["step"] == model.config["train"]["steps"] == -(-5 * images // 4)
    assert 0 <= last["val/cl_iou"] <= 1 and 0 <= last["val/tolerant_f1"] <= 1
