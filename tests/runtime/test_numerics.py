"""A program that has changed JAX's types or broadcasting for itself gets the same results from rsnet."""

import contextlib

import jax
import numpy as np
from helpers import TINY

import cracks
import rsnet
from cracks.demo import draw_crack

PHOTO, MASK = draw_crack(1, (100, 120))
UNUSUAL = {"jax_enable_x64": True, "jax_numpy_rank_promotion": "raise", "jax_numpy_dtype_promotion": "strict"}


@contextlib.contextmanager
def unusual_numerics():
    """Sets them for all threads, as a program's first lines would."""
    before = {name: jax.config.values[name] for name in UNUSUAL}
    try:
        for name, value in UNUSUAL.items():
            jax.config.update(name, value)
        yield
    finally:
        for name, value in before.items():
            jax.config.update(name, value)


def assert_unchanged(work):
    with unusual_numerics():
        found = work("unusual")
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), found, work("usual"))


def test_training_predicting_and_exporting(vessels, tmp_path):
    def work(name):
        model = rsnet.train("vessels/fast", vessels, tmp_path / name, TINY | {"train.steps": 4})
        rsnet.export(model, tmp_path / f"{name}.onnx")
        return model.members, model.probabilities([PHOTO, 0 * PHOTO]), (tmp_path / f"{name}.onnx").stat().st_size

    assert_unchanged(work)


def test_a_seed_grows_the_same_crack():
    assert_unchanged(lambda _: cracks.load_grower().grow(PHOTO, MASK, 3)[:2])


def test_scores_and_measures():
    assert_unchanged(lambda _: (dict(rsnet.score(np.roll(MASK, 2, 0), MASK)), dict(rsnet.measure(MASK))))


def test_ops_within_the_callers_own_trace():
    def chain(mask):
        bins, depth = rsnet.ops.width_bins(mask), rsnet.ops.distance_transform(mask)
        return bins, rsnet.ops.resize(depth, (50, 60)), rsnet.ops.connected_to(rsnet.ops.skeletonize(mask), mask)

    assert_unchanged(lambda _: jax.jit(jax.vmap(chain))(np.stack([MASK, MASK[::-1]])))
