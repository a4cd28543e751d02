import itertools

import interval_coverage
import numpy as np
import pytest
from helpers import blobs
from hypothesis import given, strategies
from sklearn import metrics

import rsnet
from rsnet.evaluation import intervals, threshold
from rsnet.evaluation.counts import count
from rsnet.ops import tiles


def curve(best, pixels=1000):
    """An image whose Dice peaks at the threshold `best`: label pixels grow commoner with the probability."""
    share = 1 / (1 + np.exp(-12 * ((np.arange(128) + 0.5) / 128 - best)))
    return np.rint(pixels * np.stack([1 - share, share, *np.zeros((5, 128))])).astype(int)


def test_threshold_curves_match_a_search():
    truth = blobs(0, (90, 110))
    probability = (0.3 * truth + 0.7 * np.random.default_rng(0).random(truth.shape)).astype(np.float32)
    found = count(tiles.pad_to_bucket(probability), truth, None, 0.5, rsnet.Widths(), False)[0].curve
    dice = [metrics.f1_score(truth.ravel(), probability.ravel() >= cut) for cut in threshold.THRESHOLDS]
    np.testing.assert_allclose(threshold.dice_curve(found), dice)
    assert threshold.best_threshold(found) == threshold.THRESHOLDS[np.argmax(dice)]
    matched = threshold.confusion_at_precision(found, 0.9)
    assert matched[1:, 1].sum() / matched[:, 1].sum() == pytest.approx(0.9, abs=2e-3)


@given(
    strategies.lists(strategies.tuples(strategies.floats(0, 1), strategies.integers(1, 999)), min_size=2, max_size=2)
)
def test_ois_is_the_best_choice_of_a_threshold_per_image(images):
    curves = [curve(*image) for image in images]
    first, second = map(threshold.confusions, curves)
    pooled = (first[:, None] + second[None]).reshape(-1, 7, 2)
    hits, errors = pooled[:, 1, 1], pooled[:, 1, 0] + pooled[:, 0, 1]
    found = threshold.ods_and_ois(curves)
    assert found["ois"] >= found["ods"]
    assert found["ois"] == pytest.approx(np.where(hits + errors, 2 * hits / np.maximum(2 * hits + errors, 1), 1).max())


def test_the_threshold_moves_as_far_as_the_subjects_agree():
    def chosen(*peaks):
        return threshold.supported_threshold(np.array([[curve(peak)] for peak in peaks]))

    quarrel = (0.1, 0.2, 0.6)
    assert threshold.best_threshold(sum(map(curve, quarrel))) < 0.35
    assert chosen(*quarrel) == chosen(0.1) == 0.5
    assert chosen(*quarrel * 20) < 0.4
    assert chosen(0.2, 0.22, 0.24) == pytest.approx(threshold.best_threshold(curve(0.22)), abs=0.05)


@pytest.mark.parametrize(("population", "subjects"), list(itertools.product(["normal", "skewed, unequal"], [4, 10])))
def test_intervals_cover_the_truth(population, subjects):
    assert 0.93 <= interval_coverage.coverage(population, subjects, 500) < 1


def test_one_odd_subject_does_not_make_the_interval_useless():
    gains = np.array([0, 1e-5, -1e-5, 2e-5, 0, 0.006])
    found = intervals.around(gains.mean(), gains, np.ones(6))
    assert -0.02 < found.low < 0 < found.high < 0.02
