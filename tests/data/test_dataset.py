import hashlib
import os

import grain
import numpy as np
import pytest
import tifffile
from etils import epath
from helpers import label, photo, save

from rsnet import RsnetError
from rsnet.data import fact_cache, formats, tfds
from rsnet.data.dataset import Dataset, open_dataset
from rsnet.data.options import DataOptions
from rsnet.data.samples import Listing, Sample

PHOTOS, MASKS = np.stack([photo(seed) for seed in range(4)]), np.stack([label(seed) for seed in range(4)])
# Class 1, class 2, both at once as 3, and a band of ignored pixels.
VALUES = np.where(np.arange(56) < 50, MASKS + 2 * MASKS[::-1], 255).astype(np.uint8)
CLASSES = DataOptions(classes={"a": "1,3", "b": "2,3"}, ignore="255")
BANDS = np.random.default_rng(0).integers(0, 4096, (4, 40, 56, 4), np.uint16)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def decoded(monkeypatch):
    """The names of the files that are decoded."""
    names, decode = [], formats.decode_bytes
    monkeypatch.setattr(
        formats, "decode_bytes", lambda content, name, *rest: names.append(name) or decode(content, name, *rest)
    )
    return names


def listing(folder, photos, masks):
    samples = []
    for number, (pixels, mask) in enumerate(zip(photos, masks, strict=True)):
        label_path = save(folder / f"{number}_mask.png", mask)
        tifffile.imwrite(folder / f"{number}.tif", pixels)
        samples.append(Sample(str(number), epath.Path(folder / f"{number}.tif"), epath.Path(label_path)))
    return Listing(samples)


def digests(dataset):
    return [(facts.digest, facts.label_digest) for facts in dataset.facts]


def assert_has_classes_and_bands(dataset):
    assert (dataset.classes, dataset.channels, dataset.bits) == (("a", "b"), 4, 16)
    counted = VALUES[1] != 255
    np.testing.assert_array_equal(dataset[1].photo, BANDS[1], strict=True)
    np.testing.assert_array_equal(dataset[1].labels, [MASKS[1] & counted, MASKS[2] & counted])
    np.testing.assert_array_equal(dataset[1].valid, counted)


def test_classes_ignored_pixels_and_bands_survive_tfds(tmp_path):
    dataset = Dataset(listing(tmp_path, BANDS, VALUES), CLASSES)
    assert_has_classes_and_bands(dataset)
    prepared = Dataset(tfds.build(dataset, tmp_path / "tfds"))
    assert_has_classes_and_bands(prepared)
    assert digests(prepared) == digests(dataset)


def test_digests_are_those_that_stored_runs_hold(tmp_path):
    dataset = Dataset(listing(tmp_path, [PHOTOS[0], PHOTOS[1][..., 0]], MASKS[:2]))
    rgb = [PHOTOS[0], PHOTOS[1][..., [0, 0, 0]]]
    assert digests(dataset) == [
        tuple(hashlib.sha256(part.tobytes()).hexdigest()[:16] for part in (pixels, np.packbits(mask)))
        for pixels, mask in zip(rgb, MASKS, strict=False)
    ]
    np.testing.assert_array_equal([dataset[0].photo, dataset[1].photo], rgb)


def test_a_photo_with_other_channels_is_named(tmp_path):
    with pytest.raises(RsnetError, match=r"2\.tif: has 4 channels, but most photos of the set have 3"):
        Dataset(listing(tmp_path, [*PHOTOS[:2], BANDS[0]], MASKS[:3]))


def test_advice_is_given_once(tmp_path):
    dataset = Dataset(listing(tmp_path, PHOTOS, VALUES), strict=False)
    assert len(dataset.problems) == 1 and "--ignore 255" in dataset.problems[0]


def test_a_remembered_meaning_holds_only_for_its_own_set(tmp_path):
    first = Dataset(listing(tmp_path / "own", PHOTOS[:3], VALUES[:3]), CLASSES)
    remembered = first.meaning, [facts.digest for facts in first.facts]
    assert open_dataset(tmp_path / "own", remembered=remembered).meaning == first.meaning
    relabelled = Dataset(listing(tmp_path / "relabelled", PHOTOS, MASKS * np.uint8(200)), remembered=remembered)
    assert relabelled.meaning.foreground == ("200",)
    with pytest.raises(RsnetError, match="several classes"):
        Dataset(listing(tmp_path / "other", PHOTOS[3:], VALUES[3:]), remembered=remembered)


SOURCES = {
    "stacks": lambda: (PHOTOS, MASKS),
    "channels first, in floats": lambda: (np.moveaxis(PHOTOS, 3, 1) / np.float32(255), MASKS[:, None] * 1.0),
    "lists": lambda: (list(PHOTOS), list(MASKS)),
    "two lists of two": lambda: (list(PHOTOS[:2]), list(MASKS[:2])),
    "two pairs": lambda: list(zip(PHOTOS[:2], MASKS[:2], strict=True)),
    "columns": lambda: {"image": PHOTOS, "label": MASKS},
    "grain": lambda: grain.MapDataset.range(4).map(lambda i: {"image": PHOTOS[i], "mask": MASKS[i], "label": 7}),
}


@pytest.mark.parametrize("name", SOURCES)
def test_arrays_and_sources_read_as_files_do(tmp_path, name):
    dataset = open_dataset(SOURCES[name]())
    assert len(dataset) == (2 if "two" in name else 4)
    assert digests(dataset) == digests(Dataset(listing(tmp_path, PHOTOS, MASKS)))[: len(dataset)]


def test_examples_may_give_more():
    region = np.arange(56) * np.ones((40, 1)) > 9
    dataset = open_dataset([{"image": PHOTOS[0], "mask": MASKS[0], "fov": region, "split": "Valid", "group": 7}])
    assert (dataset.samples[0].split, dataset.samples[0].group) == ("val", "7")
    np.testing.assert_array_equal(dataset[0].region, region)


class Augmented:
    random = np.random.default_rng(0)

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return np.roll(PHOTOS[index], self.random.integers(9), 0), MASKS[index]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ((PHOTOS, MASKS[:3]), "differ in length"),
        ((PHOTOS[0], MASKS[0]), "one photo"),
        ((PHOTOS, MASKS[:, :30]), r"data\[0\]'s label: is 56×30"),
        ([{"x": PHOTOS[0]}], "needs the keys"),
        ([], "no examples"),
        (iter([]), "must be a path"),
        (Augmented(), "random augmentation"),
    ],
)
def test_bad_sources_are_refused(data, cause):
    with pytest.raises(RsnetError, match=cause):
        open_dataset(data)


def test_unchanged_files_are_not_decoded_again(tmp_path, decoded):
    samples = listing(tmp_path, PHOTOS, VALUES)
    first = Dataset(samples, CLASSES)
    decoded.clear()
    second = Dataset(samples, CLASSES)
    assert not decoded
    np.testing.assert_equal(second.facts, first.facts)
    other = Dataset(samples, DataOptions(foreground="2"))
    assert [facts.label_pixels for facts in other.facts] == list((VALUES == 2).sum(axis=(1, 2)))
    assert other.fingerprint(0) != first.fingerprint(0) == second.fingerprint(0)


def test_a_changed_file_is_read_even_with_the_same_size_and_time(tmp_path):
    samples = listing(tmp_path, PHOTOS, MASKS)
    before, path = Dataset(samples), tmp_path / "0.tif"
    status = path.stat()
    tifffile.imwrite(path, PHOTOS[1])
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert path.stat().st_size == status.st_size and Dataset(samples).facts[0].digest == before.facts[1].digest


def test_the_cache_may_be_damaged_or_unwritable(tmp_path, cache, monkeypatch):
    samples = listing(tmp_path, PHOTOS, MASKS)
    expected = Dataset(samples).facts
    entries = [path for path in cache.rglob("*") if path.is_file()]
    assert len(entries) == 8
    for number, path in enumerate(entries):
        path.write_bytes(path.read_bytes().replace(b"1", b"2")[: None if number % 2 else 40])
    np.testing.assert_equal(Dataset(samples).facts, expected)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "0.tif"))
    np.testing.assert_equal(Dataset(samples).facts, expected)


def test_the_cache_is_bounded(cache, monkeypatch):
    monkeypatch.setattr(fact_cache, "_FOLDERS", 2)
    monkeypatch.setattr(fact_cache, "_ENTRIES_PER_FOLDER", 8)
    assert [fact_cache.remember(str(key), lambda key=key: key) for key in range(60)] == list(range(60))
    assert sum(path.is_file() for path in cache.rglob("*")) <= 16
