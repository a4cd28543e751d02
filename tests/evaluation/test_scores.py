import csv
import itertools
import json

import numpy as np
import pytest
from etils import epath
from helpers import blobs, label, reference_bins, reference_distance, save
from hypothesis import given, strategies
from scipy import ndimage
from skimage.morphology import thin
from sklearn import metrics

import rsnet
from rsnet.data import images
from rsnet.runtime import outputs

SHAPE = (90, 110)


def example(seed):
    truth = blobs(seed, SHAPE, 9, 0.2) | blobs(seed, SHAPE, 1, 0.1)
    noise = np.random.default_rng(seed).random(SHAPE)
    return (0.6 * ndimage.gaussian_filter(truth.astype(float), 1) + 0.4 * noise).astype(np.float32), truth


def near(mask, other, distance):
    """For each pixel of `mask`, whether it lies within the distance of `other`."""
    return reference_distance(~other)[mask] <= distance


@given(
    strategies.integers(0, 10**6),
    strategies.floats(0.3, 0.7),
    strategies.sampled_from(["disc", "pixel"]),
    strategies.sampled_from([2, 1.5]),
)
def test_scores_match_independent_references(seed, cut, definition, tolerance):
    (probability, truth), region = example(seed), blobs(1, SHAPE, 8, 0.8)
    probability = np.roll(probability, seed % 7, axis=1)
    mask, bins = (probability >= np.float32(cut)) & region, reference_bins(truth, definition) * region
    pair = truth[region], mask[region]
    covered = np.array([mask[thin(truth & region)].mean(), truth[thin(mask)].mean()])
    scored = truth & region
    shares = np.array([near(scored, mask, tolerance).mean(), near(mask, scored, tolerance).mean()])
    found_line, false_line = near(thin(scored), thin(mask), 4), ~near(thin(mask), thin(scored), 4)
    expected = {
        "tolerant_f1": 2 * shares.prod() / shares.sum(),
        "cl_iou": found_line.sum() / (len(found_line) + false_line.sum()),
        "dice": metrics.f1_score(*pair),
        "iou": metrics.jaccard_score(*pair),
        "two_class_iou": metrics.jaccard_score(*pair, average="macro"),
        "precision": metrics.precision_score(*pair),
        "sensitivity": metrics.recall_score(*pair),
        "specificity": metrics.recall_score(*pair, pos_label=0),
        "cl_dice": 2 * covered.prod() / covered.sum(),
        "auc": metrics.roc_auc_score(truth[region], probability[region]),
    }
    for index, name in enumerate(rsnet.ops.BIN_NAMES, 1):
        expected[f"{name}_sensitivity"] = mask[bins == index].mean() if (bins == index).any() else None
    found = rsnet.score(probability, truth, region, threshold=cut, widths=rsnet.Widths(definition), tolerance=tolerance)
    assert {name: found[name] for name in expected} == pytest.approx(expected, abs=1e-5)


def test_images_without_a_crack():
    nothing, names = np.zeros(SHAPE, bool), ("dice", "tolerant_f1", "cl_iou", "precision", "sensitivity")
    assert [rsnet.score(nothing, nothing)[name] for name in names] == [1, 1, 1, None, None]
    assert [rsnet.score(label(0, SHAPE), nothing)[name] for name in names] == [0, 0, 0, 0, None]


def test_false_alarms_are_counted_on_empty_labels_only(tmp_path):
    # Of 9,900 pixels, 0.05% is just under five.
    for name, (predicted, labelled) in enumerate([(0, 0), (4, 0), (5, 0), (90, 0), (90, 3)]):
        for folder, pixels in {"a": predicted, "b": labelled}.items():
            save(tmp_path / f"{folder}/{name}.png", (np.arange(9900) < pixels).reshape(SHAPE))
    assert rsnet.score_files(tmp_path / "a", tmp_path / "b")["false_alarm_rate"] == 0.5
    assert rsnet.score_files(tmp_path / "a/4.png", tmp_path / "b")["false_alarm_rate"] is None


def test_ignored_pixels_leave_every_score(cli, tmp_path):
    line = label(1, SHAPE)
    rimmed = np.where(line, 1, 255 * ndimage.binary_dilation(line, iterations=3)).astype(np.uint8)
    wider = ndimage.binary_dilation(line, iterations=3)
    paths = save(tmp_path / "a/1.png", wider), save(tmp_path / "b/1.png", rimmed)
    printed = json.loads(cli("score", *paths, "--ignore", "255", "--predicted-foreground", "bright", "--json")[1])
    for scores in (printed["pooled"], rsnet.score(wider, rimmed, ignore=255)):
        assert [scores[name] for name in ("dice", "specificity", "tolerant_f1", "cl_iou")] == [1, 1, 1, 1]


def test_classes_are_scored_from_a_file_each_or_from_one(tmp_path):
    classes = {"artery": "1", "vein": "2"}
    truth, predicted = ((label(seed, SHAPE) * (1 + blobs(9, SHAPE, 6))).astype(np.uint8) for seed in (0, 1))
    predicted[:40] = truth[:40]
    save(tmp_path / "labels/eye.png", truth)
    save(tmp_path / "one/eye.png", predicted)
    for name, value in classes.items():
        save(tmp_path / f"each/eye_{name}_mask.png", predicted == int(value))
    dice = metrics.f1_score(truth.ravel(), predicted.ravel(), labels=[1, 2], average=None)
    for folder in ("one", "each"):
        scores = rsnet.score_files(tmp_path / folder, tmp_path / "labels", classes=classes)
        assert [scores["classes"][name]["pooled"]["dice"] for name in classes] == pytest.approx(dice)
        assert scores["pooled"]["dice"] == pytest.approx(dice.mean())
        assert scores.to_frame()["class"].tolist() == list(classes)
    stacked = np.stack([predicted == 1, predicted == 2], axis=2)
    assert rsnet.score(stacked, truth, classes=classes)["classes"]["vein"]["dice"] == pytest.approx(dice[1])
    (tmp_path / "each/eye_vein_mask.png").unlink()
    with pytest.raises(rsnet.RsnetError, match="each of the classes"):
        rsnet.score_files(tmp_path / "each", tmp_path / "labels", classes=classes)


def test_a_nearly_empty_probability_map_is_no_mask(tmp_path):
    for seed in range(3):
        probability, truth = example(seed)
        save(tmp_path / f"a/{seed}.png", (probability * 255 if seed else label(0, SHAPE)).astype(np.uint8))
        save(tmp_path / f"b/{seed}.png", truth & (seed > 0))
    assert rsnet.score_files(tmp_path / "a", tmp_path / "b")["false_alarm_rate"] == 0


def test_our_predictions_are_labels_only_when_pointed_at(tmp_path):
    for seed in range(2):
        save(tmp_path / f"other/{seed}.png", label(seed, SHAPE))
        save(tmp_path / f"set/{seed}.jpg", np.dstack([example(seed)[0] * 255] * 3).astype(np.uint8))
        for folder in ("set", "ours"):
            path = epath.Path(tmp_path / f"{folder}/{seed}_mask.png")
            outputs.write(path, images.encode(label(seed, SHAPE)), outputs.Origin("prediction", (str(seed),)))
    assert rsnet.score_files(tmp_path / "other", tmp_path / "ours")["pooled"]["dice"] == 1
    with pytest.raises(rsnet.RsnetError):
        rsnet.score_files(tmp_path / "other", tmp_path / "set")


def test_out_keeps_other_files_and_drops_stale_error_maps(tmp_path):
    for seed, folder in itertools.product(range(2), "abc"):
        save(tmp_path / f"{folder}/{seed}.png", label(seed, SHAPE))
    out, own = tmp_path / "out", save(tmp_path / "out/errors/mine_errors.png", label(0))
    rsnet.score_files(tmp_path / "a", tmp_path / "b", out=out)
    (tmp_path / "a/1.png").unlink()
    rsnet.score_files(tmp_path / "a", tmp_path / "b", out=out, subset=True)
    assert sorted(out.glob("errors/*.png")) == [out / "errors/0_errors.png", own]
    with pytest.raises(rsnet.RsnetError, match="another source"):
        rsnet.score_files(tmp_path / "c", tmp_path / "b", out=out)
    (out / "per_image.csv").write_text("my notes")
    with pytest.raises(rsnet.RsnetError, match=r"per_image\.csv"):
        rsnet.score_files(tmp_path / "a", tmp_path / "b", out=out, subset=True)
    assert (out / "per_image.csv").read_text() == "my notes"


def test_score_command_pairs_by_name_and_pools(cli, tmp_path):
    pairs = {name: example(seed) for seed, name in enumerate(["10", "9", "=1+1"])}
    for name, (probability, truth) in pairs.items():
        save(tmp_path / f"predicted/{name}_pred.png", (probability * 65535).astype(np.uint16))
        save(tmp_path / f"truth/{name}_manual1.gif", truth * np.uint8(255))
    status, out, _ = cli("score", tmp_path / "predicted", tmp_path / "truth", "--json", "--out", tmp_path / "out")
    scores, (probabilities, truths) = json.loads(out), map(np.ravel, zip(*pairs.values(), strict=True))
    assert (status, scores["images"]) == (0, 3)
    assert scores["pooled"]["dice"] == pytest.approx(metrics.f1_score(truths, probabilities >= 0.5), abs=1e-3)
    assert scores["pooled"]["auc"] == pytest.approx(metrics.roc_auc_score(truths, probabilities), abs=1e-5)
    rows = list(csv.DictReader((tmp_path / "out/per_image.csv").read_text().splitlines()))
    assert [row["image"] for row in rows] == ["10_pred", "9_pred", "'=1+1_pred"]
    assert scores["mean"]["dice"] == pytest.approx(np.mean([float(row["dice"]) for row in rows]))

    (tmp_path / "predicted/9_pred.png").unlink()
    status, _, error = cli("score", tmp_path / "predicted", tmp_path / "truth")
    assert status == 1 and "9_manual1.gif: has no prediction" in error and error.count("\n") == 1
    assert cli("score", tmp_path / "predicted", tmp_path / "truth", "--subset")[0] == 0


@pytest.mark.parametrize(
    ("name", "second", "definition"), [("CHASE_DB1", "*_2ndHO.png", "disc"), ("STARE", "labels-vk", "pixel")]
)
def test_second_observers(real_data, name, second, definition):
    reference = real_data.parent / "reference/observers.json"
    if not reference.exists():
        pytest.skip("there are no reference scores beside RSNET_DATA")
    expected = json.loads(reference.read_text())[name]
    scores = rsnet.score_files(real_data / name / second, real_data / name, widths=rsnet.Widths(definition))
    assert scores["images"] == expected["images"]
    assert {key: scores["pooled"][key] for key in expected[definition]} == pytest.approx(expected[definition], abs=1e-5)
