"""Photos of many sizes share a few compiled networks, and get the results that they would get alone."""

import dataclasses

import jax
import numpy as np
import pytest
from toy_models import lined

from rsnet.inference import tiled
from rsnet.inference.canvases import Canvases
from rsnet.inference.model import Model
from rsnet.inference.spec import ModelSpec
from rsnet.models import NETWORKS, Architecture
from rsnet.pipeline.preprocessing import Preprocessing
from rsnet.runtime import settings

MIXED = [(384, 512), (640, 384), (512, 512), (384, 640), (512, 384)]


def shifted_weights(architecture):
    """A new network's biases are zero, and it would then give zeros on an empty canvas without being confined."""
    random = np.random.default_rng(0)
    return jax.tree.map(lambda x: x + random.uniform(0, 0.1, x.shape).astype(x.dtype), architecture.initialise(0))


def choices(shapes, ahead=32):
    canvases = Canvases(passes=1)
    return [canvases.choose(shape, 1, shapes[number : number + ahead]) for number, shape in enumerate(shapes)]


@pytest.mark.parametrize("name", NETWORKS)
def test_a_confined_network_sees_only_its_part_of_the_canvas(name):
    architecture = Architecture(name, (4, 6), fold=3)  # Its stride divides neither the image's sides nor the canvas's.
    variables, image = shifted_weights(architecture), np.random.default_rng(0).normal(size=(1, 20, 40, 3))
    canvas = np.pad(image, ((0, 0), (0, 44), (0, 24), (0, 0)))

    def both(variables, image, canvas, sizes):
        return architecture.logits(variables, image), architecture.logits(variables, canvas, sizes=sizes)

    quick = jax.jit(both, compiler_options={"xla_backend_optimization_level": 0})
    alone, confined = quick(variables, image, canvas, np.array([[20, 40]]))
    np.testing.assert_allclose(confined[:, :20, :40], alone, rtol=1e-4, atol=1e-4)


def test_a_canvas_changes_no_probability(monkeypatch):
    architecture = Architecture("unet", (4, 4))
    spec = ModelSpec(architecture, Preprocessing(contrast="local"))
    model = Model(spec, [shifted_weights(architecture)], settings.read("base"), flips=True)
    photos = [lined(seed, shape)[0] for seed, shape in enumerate([(128, 128), (70, 250), (130, 128)])]
    alone, shapes, run = dataclasses.replace(model).probabilities(photos[0]), set(), tiled.Runner.__call__
    monkeypatch.setattr(
        tiled.Runner, "__call__", lambda self, batch: shapes.add(batch[0].inside.shape) or run(self, batch)
    )
    together = model.probabilities(photos)
    assert shapes == {(256, 256)} and [own.shape for own in together] == [own.shape[:2] for own in photos]
    np.testing.assert_allclose(together[0], alone, atol=1e-5)


def test_one_cameras_photos_need_no_canvas():
    assert set(choices([(384, 640), (640, 384), (128, 256), (256, 128)] * 5)) == {None}


def test_mixed_sizes_share_a_canvas_until_one_has_wasted_the_time_of_a_compilation():
    chosen = choices(MIXED * 200)
    assert set(chosen[:100]) == {(640, 640)} and set(chosen[-100:]) == {None}


def test_photos_that_come_one_at_a_time_soon_share_a_canvas_too():
    assert choices(MIXED, ahead=1) == [None, None, (640, 512), (640, 640), (640, 512)]


def test_a_canvas_holds_its_tile_and_is_never_far_larger():
    shapes = [tuple(shape) for shape in (128 * np.random.default_rng(0).integers(1, 13, (300, 2))).tolist()]
    pairs = np.array([(shape, canvas) for shape, canvas in zip(shapes, choices(shapes), strict=True) if canvas])
    assert len(pairs) > 250 and (pairs[:, 0] <= pairs[:, 1]).all() and (pairs[:, 1] <= 2 * pairs[:, 0]).all()
    assert len(np.unique(pairs[:, 1], axis=0)) + len(set(shapes) - set(map(tuple, pairs[:, 0]))) < len(set(shapes)) / 3
