import io
import json

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

from rsnet.data import duplicates, provenance, synthetic
from rsnet.data.dataset import Dataset
from rsnet.data.splits import Split, keep_stored, make_split


def wall(seed, shape=(120, 160)):
    """Mottled concrete. All walls have the same joint across them, and the same lighting."""
    noise = np.random.default_rng(seed).normal(size=(2, *shape))
    grey = 110 + np.linspace(0, 60, shape[1]) + 40 * ndimage.gaussian_filter(noise[0], 1.5) + 3 * noise[1]
    grey[40:44] *= 0.4
    return np.dstack([grey.clip(0, 255).astype(np.uint8)] * 3)


def as_jpeg(picture):
    saved = io.BytesIO()
    picture.save(saved, "JPEG", quality=70)
    return np.asarray(Image.open(saved))


def turned(photo, angle, **options):
    return Image.fromarray(ndimage.rotate(photo, angle, order=1, **options))


COPIES = {
    "recompressed": Image.fromarray,
    "enlarged": lambda photo: Image.fromarray(photo).resize((370, 278)),
    "stretched and turned": lambda photo: Image.fromarray(photo).resize((160, 160)).rotate(12, Image.BILINEAR),
    "flipped and turned": lambda photo: turned(photo[::-1], 127, reshape=False, cval=255),
    "reflected corners": lambda photo: turned(photo, -14, reshape=False, mode="reflect"),
    "larger canvas": lambda photo: turned(photo, 33),
}


def examples(photos, **columns):
    """A data set in memory. Each column gives a value, such as the split, for every photo."""
    rows = [{"image": photo, "mask": np.eye(*photo.shape[:2], dtype=bool)} for photo in photos]
    return Dataset([row | {key: values[i] for key, values in columns.items()} for i, row in enumerate(rows)])


def trained_on(dataset, split, inherited=()):
    """A model's record, as it comes back from its files."""
    return json.loads(json.dumps(provenance.seen_images(provenance.describe_split(dataset, split), inherited)))


@pytest.mark.parametrize("copy", COPIES.values(), ids=COPIES)
def test_copies_are_one_subject_and_a_model_knows_them(copy):
    originals = [wall(0), wall(1), synthetic.draw_vessels(0, 160)[0], synthetic.draw_vessels(1, 160)[0]]
    copies = [as_jpeg(copy(photo)) for photo in originals]
    assert provenance.subjects(examples(originals + copies)) == [0, 1, 2, 3] * 2
    for learnt, scored in [(originals, copies), (copies, originals)]:
        seen = trained_on(examples(learnt[::2]), Split([0], [1], []))
        assert provenance.select(examples(scored), seen, "test") == ([1, 3], [0, 2], [])


def test_alike_photos_are_not_joined():
    blank = [np.full((64, 64, 3), level, np.uint8) for level in range(10)]
    framed = [np.pad(wall(seed), ((90, 60), (50, 80), (0, 0))) for seed in range(100, 120)]
    photos = [*blank, *framed, *map(wall, range(40)), *(synthetic.draw_vessels(seed, 64)[0] for seed in range(30))]
    assert duplicates.near_duplicates([duplicates.signature(photo) for photo in photos]) == []


def test_copies_are_found_in_a_large_set_and_many_copies_make_few_pairs():
    random = np.random.default_rng(0)
    signatures = random.integers(0, 2**32, (1000, *duplicates.signature(wall(0)).shape), np.uint32)
    errors = np.packbits(random.random((50, *signatures.shape[1:], 32)) < 0.15, axis=-1).view(np.uint32)[..., 0]
    signatures[-50:] = signatures[:50] ^ errors
    assert duplicates.near_duplicates(list(signatures)) == [(index, 950 + index) for index in range(50)]
    signatures[:] = signatures[0]
    assert len(duplicates.near_duplicates(list(signatures[:500]))) < 500 * 10


def test_a_model_knows_its_subjects_without_their_names():
    seen = trained_on(
        examples([wall(0), wall(1)], group=["Ann Lee", "Bo Ek"], name=["ann1", "bo1"]), Split([0], [], [1])
    )
    later = examples([wall(2), wall(3), wall(4)], group=["Ann Lee", "Bo Ek", ""])
    assert provenance.select(later, seen, "test").scored == [1, 2]
    assert "Ann Lee" not in str(seen) and "ann1" not in str(seen) and len(json.dumps(seen)) < 400


def test_an_image_made_from_another_is_its_subject_both_ways():
    sources = examples([wall(0), wall(1)])
    made = examples([wall(2), wall(3)], group=[provenance.group_for_copies(sources, index) for index in (0, 1)])
    for learnt, scored in [(sources, made), (made, sources)]:
        assert provenance.select(scored, trained_on(learnt, Split([0], [], [])), "test").scored == [1]


def test_a_version_1_record_rules_out_the_subjects_of_its_digests():
    dataset = examples([wall(0), wall(0)[::-1], wall(1), wall(2)], group=["", "a", "a", "b"])
    assert provenance.select(dataset, {"train": [dataset.facts[0].digest]}, "test").scored == [3]


def test_a_published_split_stays_but_not_what_a_parent_learnt():
    dataset = examples([wall(0), wall(1), wall(0)[::-1], wall(2), wall(3)], split=["train"] * 2 + ["test"] * 3)
    split = make_split(dataset)
    assert provenance.select(dataset, trained_on(dataset, split), "test") == ([2, 3, 4], [], [2])
    parent = trained_on(examples([as_jpeg(Image.fromarray(wall(3)))]), Split([0], [], []))
    child = trained_on(dataset, split, provenance.learnt_from(parent))
    assert provenance.select(dataset, child, "test") == ([2, 3], [4], [2])


def test_an_ensemble_holds_out_only_what_all_members_do():
    dataset = examples(map(wall, range(4)))
    members = [trained_on(dataset, Split([0], [], [1, 2])), trained_on(dataset, Split([1], [], [2, 0]))]
    assert provenance.select(dataset, provenance.combine(members), "test").scored == [2]


def test_a_version_1_run_keeps_its_split_and_is_not_scored_on_its_leak(tmp_path):
    dataset = examples([wall(0), wall(1), wall(2), np.asarray(turned(wall(0), 11, reshape=False))])
    leaky, record = Split([1, 0], [], [2, 3]), tmp_path / "split.json"
    for version, expected in [(1, leaky), (2, make_split(dataset))]:
        stamp = {"format": "rsnet.split", "version": version}
        record.write_text(json.dumps(stamp | provenance.describe_split(dataset, leaky)))
        assert keep_stored(dataset, make_split(dataset), record) == expected
    assert provenance.select(dataset, trained_on(dataset, leaky), "test") == ([2], [3], [])
