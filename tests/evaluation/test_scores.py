import csv
import json

import numpy as np
import pytest
from helpers import blobs, label, reference_bins, save
from hypothesis import given, strategies
from scipy import ndimage
from skimage.morphology import thin
from sklearn import metrics

import rsnet
from rsnet.evaluation import threshold
from rsnet.evaluation.counts import count
from rsnet.ops import tiles

SHAPE = (90, 110)


def example(seed):
    truth = blobs(seed, SHAPE, 9, 0.2) | blobs(seed, SHAPE, 1, 0.1)
    noise = np.random.default_rng(seed).random(SHAPE)
    return (0.6 * ndimage.gaussian_filter(truth.astype(float), 1) + 0.4 * noise).astype(np.float32), truth


@given(strategies.integers(0, 10**6), strategies.floats(0.3, 0.7), strategies.sampled_from(["disc", "pixel"]))
def test_scores_match_independent_references(seed, cut, definition):
    (probability, truth), region = example(seed), blobs(1, SHAPE, 8, 0.8)
    mask, bins = (probability >= np.float32(cut)) & region, reference_bins(truth, definition) * region
    pair = truth[region], mask[region]
    covered = np.array([mask[thin(truth & region)].mean(), truth[thin(mask)].mean()])
    expected = {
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
    found = rsnet.score(probability, truth, region, threshold=cut, widths=rsnet.Widths(definition))
    assert {name: found[name] for name in expected} == pytest.approx(expected, abs=1e-5)


def test_images_without_a_crack():
    nothing = np.zeros(SHAPE, bool)
    assert rsnet.score(nothing, nothing)["dice"] == 1
    false_alarm = rsnet.score(label(0, SHAPE), nothing)
    assert (false_alarm["dice"], false_alarm["precision"], false_alarm["sensitivity"], false_alarm["thin_pixels"]) == (
        0,
        0,
        None,
        0,
    )


def test_threshold_curves_match_a_search():
    probability, truth = example(0)
    curve = count(tiles.pad_to_bucket(probability), truth, None, 0.5, rsnet.Widths())[0].curve
    dice = [metrics.f1_score(truth.ravel(), probability.ravel() >= cut) for cut in threshold.THRESHOLDS]
    assert threshold.best_threshold(curve) == threshold.THRESHOLDS[np.argmax(dice)]
    assert threshold.ods_and_ois([curve]) == pytest.approx({"ods": max(dice), "ois": max(dice)})
    matched = threshold.confusion_at_precision(curve, 0.9)
    assert matched[1:, 1].sum() / matched[:, 1].sum() == pytest.approx(0.9, abs=2e-3)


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


@pytest.mark.parametrize("definition", ["disc", "pixel"])
@pytest.mark.parametrize(("name", "second"), [("CHASE_DB1", "*_2ndHO.png"), ("STARE", "labels-vk")])
def test_second_observers(real_data, name, second, definition):
    reference = real_data.parent / "reference/observers.json"
    if not reference.exists():
        pytest.skip("there are no reference scores beside RSNET_DATA")
    expected = json.loads(reference.read_text())[name]
    scores = rsnet.score_files(real_data / name / second, real_data / name, widths=rsnet.Widths(definition))
    assert scores["images"] == expected["images"]
    assert {key: scores["pooled"][key] for key in expected[definition]} == pytest.approx(expected[definition], abs=1e-5)
