import itertools

import flax.struct
import jax
import numpy as np
import pytest
from helpers import label, save

from rsnet.data import tfds
from rsnet.data.dataset import Dataset
from rsnet.data.options import DataOptions
from rsnet.errors import RsnetError
from rsnet.pipeline import contrast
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


def batches(
    dataset, indices, side, augmentation, start=0, inputs=None, count=4, editor=None, mark_thin=False, **changes
):
    config = settings.load("base", {"train.batch": 4, **{f"data.{name}": value for name, value in changes.items()}})
    pipeline = Pipeline(
        dataset, indices, inputs or Preprocessing(), config, CropSpec(side, 8, augmentation, "float32", 1), mark_thin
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


def invert(key, image, label, keep=0.0):
    return 1 - keep * image, label[:, ::-1]


def drop_label(key, image, label):
    return image


def test_extras_see_raw_pixels_and_the_marks_follow_the_label(folder):
    extra = {"mine": {"name": f"{__name__}:invert", "args": {"keep": 1.0}}}
    arguments = Dataset(folder, NO_FOV), [3], 32
    plain, changed = (
        batches(*arguments, Augmentation(label_bias=1, extra=given), count=1, mark_thin=True)[0]
        for given in ({}, extra)
    )
    np.testing.assert_array_equal(changed.label, plain.label[:, :, ::-1])
    assert changed.skeleton.any() and (changed.skeleton <= changed.label).all()
    assert (changed.thin <= changed.label).all() and not (plain.skeleton <= changed.label).all()
    # The photo is 0 or 255, so inverting it swaps its two standardised values.
    np.testing.assert_allclose(changed.image + plain.image, plain.image.min() + plain.image.max(), atol=1e-4)
    with pytest.raises(RsnetError, match=r"augment.extra.bad must return \(image, label\)"):
        batches(*arguments, Augmentation(extra={"bad": {"name": f"{__name__}:drop_label"}}))


@pytest.fixture(scope="module")
def stripes(tmp_path_factory):
    """Stripes at the finest pitch, labelled with lines one pixel wide."""
    root, lines = tmp_path_factory.mktemp("stripes"), np.zeros((120, 120), np.uint8)
    lines[:, 5::11] = 255
    save(root / "images/0.png", np.tile(np.uint8([60, 180]), (120, 60)))
    save(root / "masks/0.png", lines)
    return Dataset(root, NO_FOV)


@pytest.mark.parametrize("scale", [0.5, 0.3])
def test_marks_survive_shrinking(stripes, scale):
    crop = batches(stripes, [0], 0, Augmentation(), inputs=Preprocessing(scale), count=1, mark_thin=True)[0]
    assert (crop.skeleton[:, 16].sum(axis=1) == 11).all() and (crop.thin[:, 16].sum(axis=1) == 11).all()


def test_zooming_out_keeps_marks_and_does_not_alias(stripes):
    shrunk = 0
    for crop in batches(stripes, [0], 32, Augmentation(zoom=3), count=12, mark_thin=True):
        for image, truth, skeleton, valid in zip(
            *(part[:, 16] for part in (crop[0], crop[1], crop[4], crop[2])), strict=True
        ):
            lines = np.count_nonzero(np.diff((truth[2:-2] > 0).astype(int)) == 1)
            assert skeleton.sum() >= lines
            if lines >= 6 and valid.all():  # Shrunk about twice or more. The stripes began at ±1.
                shrunk += 1
                assert np.abs(image[1:-1]).max() < 0.4
    assert shrunk


def test_local_contrast_is_found_from_each_crop(stripes):
    crop = batches(stripes, [0], 32, Augmentation(), inputs=Preprocessing(contrast="local"), count=1)[0]
    for image, valid in zip(crop.image, crop.valid > 0, strict=True):
        pixels = np.where(image[..., 0] > 0, 180, 60).astype(np.float32) / 255
        np.testing.assert_allclose(
            image[..., :1], contrast.standardise(pixels[..., None], np.float32(valid[..., None])), atol=1e-3
        )
