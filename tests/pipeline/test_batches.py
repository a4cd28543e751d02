import itertools

import flax.struct
import jax
import numpy as np
import pytest
from helpers import label, save

from rsnet.data import tfds
from rsnet.data.dataset import Dataset
from rsnet.data.options import DataOptions
from rsnet.pipeline.augment import Augmentation
from rsnet.pipeline.batches import CropSpec, Pipeline
from rsnet.pipeline.preprocessing import Preprocessing, prepare, standardise
from rsnet.runtime import settings

NO_FOV = DataOptions(fundus="no")
SHAPES = [(40, 56), (57, 33), (21, 19), (300, 420)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Mixed sizes, each photo showing its own label."""
    root = tmp_path_factory.mktemp("mixed")
    for seed, shape in enumerate([*SHAPES, (301, 420)]):
        for kind in ("images", "masks"):
            save(root / f"{kind}/{seed}.png", label(seed, shape) * np.uint8(255))
    return root


def batches(dataset, indices, side, augmentation, start=0, inputs=None, count=4, editor=None, **changes):
    config = settings.load("base", {"train.batch": 4, **{f"data.{name}": value for name, value in changes.items()}})
    pipeline = Pipeline(
        dataset, indices, inputs or Preprocessing(), config, CropSpec(side, 8, augmentation, "float32", 1)
    )
    assert pipeline.is_resident == (not changes)
    return [
        jax.tree.map(lambda part: np.squeeze(np.asarray(part)[0, 0]), crop)
        for crop in itertools.islice(pipeline.batches(start, editor), count)
    ]


@pytest.mark.parametrize(
    ("side", "augmentation", "scale"),
    [
        (32, Augmentation(flips=True), 1),
        (32, Augmentation(True, True, 1.5, 0.3), 1),
        (32, Augmentation(True), 0.75),
        (0, Augmentation(True), 1),
    ],
)
def test_photo_and_label_stay_aligned(folder, side, augmentation, scale):
    for crop in batches(Dataset(folder, NO_FOV), range(3), side, augmentation, inputs=Preprocessing(scale)):
        for image, truth, region in zip(crop.image, crop.label, crop.valid > 0, strict=True):
            assert np.corrcoef(image[region, 0], truth[region])[0, 1] > 0.98
            assert not image[~region].any()


def test_shadows_dim_the_light_of_half_the_crops(tmp_path):
    save(tmp_path / "images/0.png", np.full((64, 64, 3), (200, 120, 60), np.uint8))
    save(tmp_path / "masks/0.png", label(0, (64, 64)) * np.uint8(255))
    arguments = Dataset(tmp_path, NO_FOV), [0], 32
    plain, shaded = (
        jax.tree.map(lambda *parts: np.concatenate(parts), *batches(*arguments, Augmentation(shadows=depth), count=25))
        for depth in (0, 0.8)
    )
    jax.tree.map(np.testing.assert_array_equal, plain[1:], shaded[1:])
    light = 1 + shaded.image / np.array([200, 120, 60])  # A flat photo's unit of contrast is 1.
    assert np.ptp(light, axis=3).max() < 1e-4 and 0.2 <= light.min() < 0.5 and light.max() < 1 + 1e-4
    assert 0.25 < (light.min(axis=(1, 2, 3)) < 0.99).mean() < 0.6


def test_whole_images_hold_every_pixel_once(folder):
    crop = batches(Dataset(folder, NO_FOV), range(3), 0, Augmentation(flips=True))[0]
    expected = {(np.prod(shape), label(seed, shape).sum()) for seed, shape in enumerate(SHAPES)}
    assert set(zip(crop.valid.sum(axis=(1, 2)), crop.label.sum(axis=(1, 2)), strict=True)) <= expected


@pytest.mark.parametrize("changes", [{}, {"resident_mb": 1, "reuse": 0.05}], ids=["resident", "streamed"])
def test_a_batch_depends_on_the_step_alone(folder, changes):
    dataset, augmentation = Dataset(folder, NO_FOV), Augmentation(flips=True)
    straight = batches(dataset, range(5), 32, augmentation, count=8, **changes)
    resumed = batches(dataset, range(5), 32, augmentation, start=5, count=3, **changes)
    jax.tree.map(np.testing.assert_array_equal, straight[5:], resumed)
    assert len({crop.image.tobytes() for crop in straight}) == 8
    assert all(np.corrcoef(crop.image[crop.valid > 0, 0], crop.label[crop.valid > 0])[0, 1] > 0.9 for crop in straight)


def test_tfds_gives_the_same_images(folder, tmp_path, monkeypatch):
    path = tfds.build(folder, tmp_path)
    monkeypatch.setattr("tensorflow_datasets.core.constants.DATA_DIR", str(tmp_path))
    expected = [(facts.digest, facts.label_digest) for facts in Dataset(folder).facts]
    for name in (path, "tfds:rsnet/custom"):
        dataset = Dataset(name, NO_FOV)
        assert [(facts.digest, facts.label_digest) for facts in dataset.facts] == expected
    assert batches(dataset, range(3), 32, Augmentation(flips=True))[0].label.any()


def test_several_steps_a_call_give_the_same_batches_from_any_start(folder):
    dataset, augmentation = Dataset(folder, NO_FOV), Augmentation(flips=True)
    config = settings.load("base", {"train.batch": 4, "train.steps": 8})
    pipeline = Pipeline(dataset, range(3), Preprocessing(), config, CropSpec(32, 8, augmentation, "float32", 4))
    calls = [np.asarray(crop.image)[0] for crop in pipeline.batches(3)]
    singles = [crop.image for crop in batches(dataset, range(3), 32, augmentation, start=3, count=5)]
    assert [len(call) for call in calls] == [1, 4]
    np.testing.assert_allclose(np.concatenate(calls), singles, atol=1e-6)


@flax.struct.dataclass
class Relabel:
    value: float
    share: float = flax.struct.field(pytree_node=False)

    def __call__(self, key, crop, moments, magnification):
        return crop._replace(label=0 * crop.label + self.value)


@pytest.mark.parametrize(("share", "edited"), [(0.05, 1), (0.6, 2), (1.0, 4)])
def test_an_editor_changes_its_share_of_the_same_crops(folder, share, edited):
    arguments = Dataset(folder, NO_FOV), range(3), 32, Augmentation(flips=True)
    for plain, mixed in zip(batches(*arguments), batches(*arguments, editor=Relabel(7.0, share)), strict=True):
        assert (mixed.label == 7).all(axis=(1, 2)).sum() == (mixed.label == 7).any(axis=(1, 2)).sum() == edited
        assert all(any(np.allclose(a, b, atol=1e-5) for b in mixed.image) for a in plain.image)


def test_brightness_contrast_ignores_the_exposure_and_the_rest_of_the_photo():
    def depth_of_line(surface, other_half):
        pixels = np.full((40, 40, 3), surface, np.uint8)
        pixels[:10], pixels[10:20], pixels[30] = surface - other_half, surface + other_half, surface // 2
        words, moments, *_ = prepare(Preprocessing(contrast="brightness"), pixels, None)
        return float(standardise(words, moments)[30, 0, 0])

    assert depth_of_line(200, 50) == pytest.approx(depth_of_line(200, 0), abs=1e-4) and depth_of_line(200, 0) < -2
    assert depth_of_line(100, 0) == pytest.approx(depth_of_line(200, 0), rel=0.06)
