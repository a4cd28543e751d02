import numpy as np

from cracks.evaluation import classifiers


def nearest_neighbour(patches, is_painted, folds):
    levels = patches.mean(axis=(1, 2, 3))
    for held in folds:
        gaps = np.abs(levels[held, None] - levels)
        yield gaps[:, ~held & ~is_painted].min(axis=1) - gaps[:, ~held & is_painted].min(axis=1)


def auc_of(levels):
    """Each photo's patches are alike, so a classifier that had seen a photo would recognise the rest of it."""
    photos = [np.full((5, 4, 4, 3), level, np.uint8) for level in levels]
    return classifiers.score({"near": nearest_neighbour}, photos[:30], photos[30:], range(60), 0)


def test_the_auc_is_of_unseen_photos_and_has_an_interval():
    alike, apart = auc_of(np.random.default_rng(0).permutation(200)[:60]), auc_of(np.r_[0:30, 100:130])
    assert alike["near_low"] < 0.5 < alike["near_high"] and apart["near_low"] == apart["near_auc"] == 1


def test_too_few_subjects_give_no_auc():
    patches = [np.zeros((5, 4, 4, 3), np.uint8)]
    assert classifiers.score({"near": nearest_neighbour}, patches, patches, [0, 1], 0)["near_auc"] is None
