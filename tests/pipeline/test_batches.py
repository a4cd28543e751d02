import flax.struct
import jax
import numpy as np
import pytest
from helpers import label, save
from PIL import Image

from rsnet.data import tfds
from rsnet.data.dataset import Dataset
from rsnet.data.examples import Example
from rsnet.data.options import DataOptions
from rsnet.errors import RsnetError
from rsnet.pipeline import contrast, packing
from rsnet.pipeline.augment import Augmentation
from rsnet.pipeline.batches import CropSpec, Pipeline
from rsnet.pipeline.preprocessing import Preprocessing
from rsnet.runtime import files, settings

NO_FOV = DataOptions(fundus="no")
SHAPES = [(40, 56), (57, 33), (21, 19), (120, 128)]
FLIPS = Augmentation(flips=True)
WARPS = Augmentation(flips=True, rotate=True, zoom=1.5, gain=0.3, label_bias=0.4, thin_bias=0.3)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return files.cache_folder("prepared")


def write_set(root, photos, labels, options=NO_FOV):
    for number, (photo, mask) in enumerate(zip(photos, labels, strict=True)):
        save(root / f"images/{number}.png", photo)
        save(root / f"masks/{number}.png", mask)
    return Dataset(root, options)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("mixed")


@pytest.fixture(scope="module")
def mixed(folder):
    """Mixed sizes, each photo showing its own label."""
    masks = [label(seed, shape) * np.uint8(255) for seed, shape in enumerate(SHAPES)]
    return write_set(folder, masks, masks)


@pytest.fixture(scope="module")
def stripes(tmp_path_factory):
    """Stripes at the finest pitch, labelled with lines one pixel wide."""
    lines = np.zeros((120, 120), np.uint8)
    lines[:, 5::11] = 255
    return write_set(tmp_path_factory.mktemp("stripes"), [np.tile(np.uint8([60, 180]), (120, 60))], [lines])


def crops(dataset, augmentation=FLIPS, side=32, steps=range(4), inputs=None, editor=None, marks=False, **options):
    """The crops of these steps, one after another."""
    call, is_streamed = options.pop("call", 1), options.pop("is_streamed", False)
    changes = {f"data.{name}": value for name, value in options.items()}
    config = settings.load("base", {"train.batch": 4, "train.steps": steps.stop} | changes)
    spec = CropSpec(side, 8, augmentation, "float32", call)
    pipeline = Pipeline(dataset, range(len(dataset)), inputs or Preprocessing(), config, spec, marks)
    pipeline.is_resident = not is_streamed
    calls = jax.device_get(list(pipeline.batches(steps.start, editor)))
    return jax.tree.map(lambda *parts: np.concatenate([x.reshape(-1, *x.shape[3:]) for x in parts]), *calls)


def assert_same(first, second):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), first, second)


@pytest.mark.parametrize(("side", "augmentation", "scale"), [(32, FLIPS, 1), (32, WARPS, 1), (32, FLIPS, 0.75)])
def test_photo_and_label_stay_aligned(mixed, side, augmentation, scale):
    batch = crops(mixed, augmentation, side, inputs=Preprocessing(scale), marks=augmentation is WARPS)
    for image, truth, region in zip(batch.image, batch.label, batch.valid[..., 0] > 0, strict=True):
        assert np.corrcoef(image[region, 0], truth[region, 0])[0, 1] > 0.98
        assert not image[~region].any()


def test_whole_images_hold_every_pixel_once(mixed):
    batch = crops(mixed, side=0)
    expected = {(np.prod(shape), label(seed, shape).sum()) for seed, shape in enumerate(SHAPES)}
    assert set(zip(batch.valid.sum(axis=(1, 2, 3)), batch.label.sum(axis=(1, 2, 3)), strict=True)) == expected
    assert_same(crops(mixed, side=0, is_streamed=True), batch)


def test_a_batch_depends_on_the_step_alone(mixed):
    straight = crops(mixed, steps=range(8))
    assert len({image.tobytes() for image in straight.image}) == 32
    assert_same(crops(mixed, steps=range(5, 8)), jax.tree.map(lambda part: part[20:], straight))
    # From step 3, a call of one step is followed by calls of two.
    assert_same(crops(mixed, steps=range(3, 8), call=2), jax.tree.map(lambda part: part[12:], straight))


@pytest.mark.parametrize(("augmentation", "call"), [(FLIPS, 2), (WARPS, 1)])
def test_streaming_gives_the_resident_batches(tmp_path, augmentation, call):
    masks = [label(seed, shape) * np.uint8(255) for seed, shape in enumerate([(120, 500), (100, 390), (30, 40)])]
    options = {"steps": range(60, 140), "call": call, "marks": augmentation is WARPS}
    dataset = write_set(tmp_path, masks, masks)
    assert_same(crops(dataset, augmentation, is_streamed=True, **options), crops(dataset, augmentation, **options))


def test_an_image_is_prepared_once_until_it_changes(tmp_path, cache, monkeypatch):
    prepared, pack = [], packing.pack_example
    monkeypatch.setattr(packing, "pack_example", lambda *given: prepared.append(1) or pack(*given))
    masks = [label(seed) * np.uint8(255) for seed in range(4)]
    dataset = write_set(tmp_path, masks, masks)
    first = crops(dataset)
    assert_same(crops(dataset), first)
    assert len(prepared) == 4
    cut_short, unwritten = sorted(cache.iterdir())[:2]
    cut_short.write_bytes(cut_short.read_bytes()[:99])
    unwritten.write_bytes(bytes(unwritten.stat().length))
    assert_same(crops(dataset), first)
    assert len(prepared) == 6
    relabelled = crops(write_set(tmp_path, masks, [masks[1], *masks[1:]]))
    assert len(prepared) == 7 and (relabelled.label != first.label).any()


def test_a_set_larger_than_the_cache_is_all_seen_within_the_limit(tmp_path, cache):
    masks = [np.zeros((128, 128), np.uint8) for _ in range(40)]
    for number, mask in enumerate(masks):
        mask[:, 0:128:8][: number + 1] = 255
    dataset, options = write_set(tmp_path, masks, masks), {"side": 0, "is_streamed": True, "cache_gb": 0.001}
    batch = crops(dataset, steps=range(80), **options)
    assert len(set(batch.label.sum(axis=(1, 2, 3)))) == 40
    assert 0.8e6 < sum(path.stat().length for path in cache.iterdir()) <= 1e6
    assert_same(crops(dataset, steps=range(77, 80), **options), jax.tree.map(lambda part: part[-12:], batch))


def test_training_goes_on_without_a_cache(mixed, tmp_path, monkeypatch, caplog):
    expected = crops(mixed)
    monkeypatch.setenv("XDG_CACHE_HOME", str(save(tmp_path / "a_file.png", label(0))))
    assert_same(crops(mixed), expected)
    assert caplog.text.count("cannot be kept") == 1


def test_tfds_gives_the_same_images(mixed, folder, tmp_path, monkeypatch):
    path = tfds.build(folder, tmp_path)
    monkeypatch.setattr("tensorflow_datasets.core.constants.DATA_DIR", str(tmp_path))
    expected = [(facts.digest, facts.label_digest) for facts in mixed.facts]
    for name in (path, "tfds:rsnet/custom"):
        dataset = Dataset(name, NO_FOV)
        assert [(facts.digest, facts.label_digest) for facts in dataset.facts] == expected
    assert_same(crops(dataset), crops(mixed))


@pytest.mark.parametrize(("channels", "bits", "classes", "words"), [(3, 8, 1, 1), (1, 16, 2, 1), (5, 16, 4, 4)])
def test_packing_keeps_every_field(channels, bits, classes, words):
    random, layout = np.random.default_rng(0), packing.Layout(channels, bits, classes)
    photo = random.integers(2**bits, size=(40, 56, channels)).astype(f"uint{bits}")
    labels, (region, ignored) = random.random((classes, 40, 56)) < 0.5, random.random((2, 40, 56)) < 0.5
    settings = Preprocessing(channels=channels, bits=bits)
    packed, statistics = jax.device_get(
        packing.pack_example(Example(photo, labels, region, ignored), settings, (40, 56), with_marks=False)
    )
    assert packed.shape == (128, 128, words) and layout.region(packed).sum() == region.sum()
    packed, level = packed[:40, :56], 255 / (2**bits - 1)
    np.testing.assert_array_equal(np.rint(layout.levels(packed) / level), photo)
    np.testing.assert_array_equal(layout.label(packed), np.moveaxis(labels & ~ignored, 0, 2))
    np.testing.assert_array_equal(layout.valid(packed)[..., 0], region & ~ignored)
    np.testing.assert_allclose(statistics / level, [photo[region].mean(axis=0), photo[region].std(axis=0)], rtol=1e-5)


def test_classes_ignored_pixels_and_sixteen_bits_reach_the_crops(tmp_path):
    values = np.select([label(seed, (60, 60)) for seed in range(3)], [1, 2, 255], 0).astype(np.uint8)
    # These four greys differ by less than one 8-bit level.
    photo = 30000 + 40 * np.minimum(values, 3).astype(np.uint16)
    options = DataOptions(fundus="no", classes={"a": "1", "b": "2"}, ignore="255")
    batch = crops(write_set(tmp_path, [photo], [values], options), side=0, inputs=Preprocessing(channels=1, bits=16))
    seen = np.rint((batch.image[..., 0] * photo.std() + photo.mean() - 30000) / 40) * (batch.image[..., 0] != 0)
    np.testing.assert_array_equal(batch.label, np.stack([seen == 1, seen == 2], axis=3))
    assert (seen == 3).any() and not batch.valid[seen == 3].any() and batch.valid[0].sum() == (values != 255).sum()


def test_bars_count_in_neither_the_loss_nor_the_statistics(tmp_path):
    photo, mask = np.random.default_rng(0).integers(90, 170, (40, 56, 3), np.uint8), label(0) * np.uint8(255)
    batch = crops(
        write_set(tmp_path, [np.pad(photo, ((9, 15), (0, 0), (0, 0)))], [np.pad(mask, ((9, 15), (0, 0)))]), side=0
    )
    inside = batch.valid[0, ..., 0] > 0
    assert inside.sum() == 40 * 56 and batch.image[0, inside].std() == pytest.approx(1, abs=1e-3)


def test_shadows_dim_the_light_of_half_the_crops(tmp_path):
    dataset = write_set(tmp_path, [np.full((64, 64, 3), (200, 120, 60), np.uint8)], [label(0, (64, 64))])
    plain, shaded = (crops(dataset, Augmentation(True, shadows=depth), steps=range(25)) for depth in (0, 0.8))
    assert_same(plain[1:], shaded[1:])
    light = 1 + shaded.image / np.array([200, 120, 60])  # A flat photo's unit of contrast is 1.
    assert np.ptp(light, axis=3).max() < 1e-4 and 0.2 <= light.min() < 0.5 and light.max() < 1 + 1e-4
    assert 0.25 < (light.min(axis=(1, 2, 3)) < 0.99).mean() < 0.6


@flax.struct.dataclass
class Relabel:
    value: float
    share: float = flax.struct.field(pytree_node=False)

    def __call__(self, key, crop, moments, magnification):
        return crop._replace(label=0 * crop.label + self.value)


@pytest.mark.parametrize(("share", "edited", "is_streamed"), [(0.05, 1, False), (0.6, 2, True), (1.0, 4, False)])
def test_an_editor_changes_its_share_of_the_same_crops(mixed, share, edited, is_streamed):
    plain, batch = crops(mixed), crops(mixed, editor=Relabel(7.0, share), is_streamed=is_streamed)
    is_edited = batch.label.reshape(4, 4, -1) == 7
    assert (is_edited.all(axis=2).sum(axis=1) == edited).all() and is_edited.any(axis=2).sum() == 4 * edited
    assert all(any(np.allclose(a, b, atol=1e-5) for b in batch.image) for a in plain.image)


def invert(key, image, label, white=0.0):
    return white - image, label[:, ::-1]


def drop_label(key, image, label):
    return image


def test_extras_see_raw_pixels_and_the_marks_follow_the_label(stripes):
    extra = {"mine": {"name": f"{__name__}:invert", "args": {"white": 240 / 255}}}
    plain, changed = crops(stripes), crops(stripes, Augmentation(flips=True, extra=extra), marks=True)
    np.testing.assert_allclose(changed.image, -plain.image, atol=1e-4)  # The greys 60 and 180 have changed places.
    np.testing.assert_array_equal(changed.label, plain.label[:, :, ::-1])
    assert (changed.label != plain.label).any()
    assert_same((changed.skeleton, changed.thin), (changed.label, changed.label))
    with pytest.raises(RsnetError, match=r"augment.extra.bad must return \(image, label\)"):
        crops(stripes, Augmentation(extra={"bad": {"name": f"{__name__}:drop_label"}}))


@pytest.mark.parametrize("scale", [0.5, 0.3])
def test_marks_survive_shrinking(stripes, scale):
    example, side = stripes[0], round(120 * scale)
    words = np.asarray(packing.pack_example(example, Preprocessing(scale), (side, side), with_marks=True)[0])
    for marks in (packing.Layout().skeleton(words), packing.Layout().thin(words)):
        assert (marks[:side].sum(axis=1) == 11).all()


def test_zooming_out_keeps_marks_and_does_not_alias(stripes):
    batch, shrunk = crops(stripes, Augmentation(zoom=3), steps=range(12), marks=True), 0
    for image, truth, valid, _, skeleton in zip(*(part[:, 16, :, 0] for part in batch), strict=True):
        lines = np.count_nonzero(np.diff((truth[2:-2] > 0).astype(int)) == 1)
        assert skeleton.sum() >= lines
        if lines >= 6 and valid.all():  # It has shrunk about twice or more. The stripes began at ±1.
            shrunk += 1
            assert np.abs(image[1:-1]).max() < 0.4
    assert shrunk


def test_local_contrast_is_found_from_each_crop(stripes):
    plain, local = crops(stripes), crops(stripes, inputs=Preprocessing(contrast="local"))
    pixels = (120 + 60 * plain.image) / 255
    np.testing.assert_allclose(local.image, jax.vmap(contrast.standardise)(pixels, plain.valid), atol=1e-3)


def test_brightness_contrast_ignores_the_exposure_and_the_rest_of_the_photo():
    def depth_of_line(surface, other_half):
        pixels = np.full((40, 40, 3), surface, np.uint8)
        pixels[:20, ::2], pixels[:20, 1::2], pixels[30] = surface - other_half, surface + other_half, surface // 2
        example = Example(pixels, np.zeros((1, 40, 40), bool))
        mean, unit = packing.pack_example(example, Preprocessing(contrast="brightness"), (40, 40), False)[1]
        return float((surface // 2 - mean[0]) / unit[0])

    assert depth_of_line(200, 50) == pytest.approx(depth_of_line(200, 0), abs=1e-4) and depth_of_line(200, 0) < -2
    assert depth_of_line(100, 0) == pytest.approx(depth_of_line(200, 0), rel=0.06)


def test_a_field_of_view_between_the_two_diameters_keeps_its_size():
    inputs = Preprocessing(diameter=100, max_diameter=200)
    assert [inputs.scaled_size((d, 2 * d), d) for d in (50, 150, 400)] == [(100, 200), (150, 300), (200, 400)]


def test_labels_shrink_by_area_to_the_nearest_pixel_or_by_any_pixel():
    label = np.random.default_rng(0).random((60, 90)) < 0.1
    example, blocks = (
        Example(np.random.default_rng(1).integers(0, 256, (60, 90, 3), np.uint8), label[None]),
        label.reshape(20, 3, 30, 3),
    )
    area = np.array(Image.fromarray(label.astype(np.float32)).resize((30, 20), Image.Resampling.BILINEAR))
    for mode, expected in {"area": area, "nearest": blocks[:, 1, :, 1], "any": blocks.any(axis=(1, 3))}.items():
        words, _ = packing.pack_example(example, Preprocessing(labels=mode), (20, 30), with_marks=False)
        np.testing.assert_allclose(packing.Layout(3).label(words)[:20, :30, 0], expected, atol=0.02)
