"""Layouts that no table of names covers."""

import base64
import io
import json
import os
import shlex

import numpy as np
import pytest
from etils import epath
from helpers import label, photo, save
from PIL import Image
from scipy import ndimage

from rsnet import RsnetError
from rsnet.data import images, inputs, layouts
from rsnet.data.annotations import labelme
from rsnet.data.dataset import Dataset
from rsnet.data.options import DataOptions, Patterns
from rsnet.data.pairing import matching
from rsnet.data.pairing.entries import Entry
from rsnet.runtime import outputs

SEEDS = range(1, 7)
DISC = np.hypot(*(np.indices((40, 56)) - [[[19.5]], [[27.5]]])) < 22


def write(root, pattern, make=label, seeds=SEEDS):
    for seed in seeds:
        pixels = make(seed)
        save(root / pattern.format(seed), pixels * np.uint8(255) if pixels.dtype == bool else pixels)
    return root


def write_set(root, photos="images/{}.jpg", labels="masks/{}.png", seeds=SEEDS):
    return write(write(root, photos, photo, seeds), labels, label, seeds)


def listed(data, **options):
    listing = layouts.find_samples(data, DataOptions(**options))
    assert not listing.problems + listing.unlabelled
    return listing


def pairs(root, data=None, **options):
    return {s.name: os.path.relpath(str(s.label), root) for s in listed(data or root, **options).samples}


def expected(photos, labels, seeds=SEEDS):
    return {photos.format(seed): labels.format(seed) for seed in seeds}


@pytest.mark.parametrize(
    ("photos", "labels"),
    [
        ("2016_{}.jpg", "2016_{}.png"),
        ("Pavement260/{}.jpg", "gt/{}.bmp"),
        ("A/{}.png", "B/{}.png"),
        ("0/{}.png", "1/{}.png"),
        ("{}_0.png", "{}_1.png"),
        ("Fotos/Wand {}.JPG", "Masken/Wand {} (Risse).png"),
        ("裂缝/图{}.jpg", "标注/图{}.png"),
        ("img{:03}.tif", "seg{}.tif"),
        ("t{}.tif", "GT/man_track{:03}.tif"),
        ("{}.jpg", "{}.jpg.png"),
        ("{}_sat.jpg", "{}_mask.png"),
        ("wall{}.jpg", "wall{}Mask.png"),
        (
            "leftImg8bit/train/ulm/ulm_{:06}_000019_leftImg8bit.png",
            "gtFine/train/ulm/ulm_{:06}_000019_gtFine_labelIds.png",
        ),
        ("ISIC_Training_Input/ISIC_{:07}.jpg", "ISIC_Training_GroundTruth/ISIC_{:07}_segmentation.png"),
        ("site{0}_img_{0}.png", "site{0}_ann_{0}.png"),
        ("case{}/image.png", "case{}/vessels.png"),
        ("case{0}/raw/DSC{0}0.jpg", "case{0}/drawn/trace_7{0}.png"),
        ("frames/clip{}/0001.jpg", "truth/clip{}/0001.png"),
        ("{}.jpg", "masks/{}.png"),
        ("labelled/masks_project/a/{}.jpg", "labelled/masks_project/b/{}.png"),
        ("run[1]/photos [raw]/{}.jpg", "run[1]/gt [v2]/{}.png"),
        (os.fsdecode(b"fa\xe7ade/\xe9{}.jpg"), os.fsdecode(b"gt/\xe9{}.png")),
    ],
    ids=ascii,
)
def test_pairs_are_found_by_evidence(tmp_path, photos, labels):
    assert pairs(write_set(tmp_path, photos, labels)) == expected(photos, labels)


def as_jpeg(mask):
    encoded = io.BytesIO()
    Image.fromarray(mask * np.uint8(255)).save(encoded, "JPEG", quality=70)
    return np.asarray(Image.open(encoded))


def line(seed):
    return np.abs(np.indices((40, 56))[0] - 4 * seed - np.arange(56) / 5) < 2


@pytest.mark.parametrize(
    "make",
    [
        lambda seed: as_jpeg(line(seed)),
        lambda seed: ndimage.gaussian_filter(line(seed) * 255.0, 0.7).astype(np.uint8),
        lambda seed: ~line(seed),
        lambda seed: np.kron(np.arange(70).reshape(10, 7), np.ones((4, 8))).astype(np.uint16),
        lambda seed: line(seed)[..., None] * np.array([0, 0, 0, 255], np.uint8),
        lambda seed: line(seed) & (seed == 4),
        lambda seed: line(seed) | True,
    ],
    ids=["ringing", "soft", "inverted", "instances", "transparent", "mostly blank", "full"],
)
def test_masks_of_every_kind_are_told_from_photos(tmp_path, make):
    write(write(tmp_path, "a/{}.png", lambda seed: photo(seed)[..., 0] // 8), "b/{}.png", make)
    assert pairs(tmp_path) == expected("a/{}.png", "b/{}.png")


@pytest.mark.parametrize(
    ("photo_name", "label_name"),
    [
        ("images/9.jpg", "masks/9-1.png"),
        ("images/9_left.jpg", "masks/9_right.png"),
        ("images/a/9.jpg", "masks/b/9.png"),
    ],
)
def test_a_stray_photo_and_a_stray_label_are_not_paired(tmp_path, photo_name, label_name):
    write_set(tmp_path, seeds=SEEDS)
    write_set(tmp_path, "images/{}_right.jpg", "masks/{}_right.png", [7])
    write_set(tmp_path, "images/b/{}.jpg", "masks/b/{}.png", [8])
    listing = layouts.find_samples(write_set(tmp_path, photo_name, label_name, [0]))
    assert len(listing.samples) == 8 and photo_name in listing.unlabelled[0] and label_name in listing.notes[0]


def advice(error):
    """The options of each line of a list of readings."""
    return [
        shlex.split(line.split("   takes")[0]) for line in str(error.value).splitlines() if line.startswith("    --")
    ]


@pytest.mark.parametrize(
    "rivals",
    [
        ("anna/{}.png", "ben/{}.png"),
        ("masks/{}_1.png", "masks/{}_2.png"),
        ("gt/crack/{}.png", "gt/spall/{}.png"),
        ("gt/{}.bmp", "gt/{}.png"),
        ("labels/{}.png", "masks/{}.png"),
    ],
)
def test_rival_readings_are_listed_and_each_option_picks_its_own(tmp_path, rivals):
    write(write_set(tmp_path, labels=rivals[0]), rivals[1], lambda seed: label(seed + 10))
    with pytest.raises(RsnetError, match="2 kinds of mask") as error:
        Dataset(tmp_path)
    for (option, name), labels, offset in zip(advice(error), rivals, (0, 10), strict=False):
        assert option == "--foreground" and pairs(tmp_path, foreground=name) == expected("images/{}.jpg", labels)
        np.testing.assert_array_equal(Dataset(tmp_path, DataOptions(foreground=name))[0].label, label(1 + offset))


def test_a_file_for_each_class(tmp_path):
    write_set(tmp_path, "{0}/{0}_RAW.jpg", "{0}/{0}_CRACK.png", range(1, 6))
    write(write(tmp_path, "{0}/{0}_RAW.jpg", photo, [6]), "{0}/{0}_POTHOLE.png", line, [2, 6])
    dataset = Dataset(tmp_path, DataOptions(classes={"crack": "CRACK", "hole": "pothole"}))
    np.testing.assert_array_equal(dataset[1].labels, [label(2), line(2)])
    np.testing.assert_array_equal(dataset[5].labels, [line(6) & False, line(6)])
    np.testing.assert_array_equal(
        Dataset(tmp_path, DataOptions(foreground="CRACK,POTHOLE"))[1].label, label(2) | line(2)
    )
    with pytest.raises(RsnetError, match=r"6_RAW\.jpg: has no label"):
        Dataset(tmp_path, DataOptions(foreground="CRACK"))


def test_sizes_tell_thumbnails_and_two_full_copies_are_a_choice(tmp_path):
    write(write_set(tmp_path, "full/{}.jpg"), "small/{}.jpg", lambda seed: photo(seed, (10, 14)))
    listing = layouts.find_samples(tmp_path)
    assert [sample.name for sample in listing.samples] == list(expected("full/{}.jpg", "")) and not listing.problems
    write(tmp_path, "small/{}.jpg", photo)
    with pytest.raises(RsnetError, match="say which are the photos") as error:
        Dataset(tmp_path)
    _, photos, _, labels = advice(error)[1]
    assert pairs(tmp_path, Patterns(photos, labels)) == expected("small/{}.jpg", "masks/{}.png")


def test_discs_are_fields_of_view_and_never_labels(tmp_path):
    write(write(tmp_path, "images/{}.jpg", photo), "masks/{}.gif", lambda _: DISC)
    with pytest.raises(RsnetError, match="fields of view, not labels"):
        Dataset(tmp_path)
    write(tmp_path, "vessels/{}.png")
    for data in (tmp_path, Patterns(f"{tmp_path}/images", f"{tmp_path}/vessels/*.png")):
        assert pairs(tmp_path, data) == expected("images/{}.jpg", "vessels/{}.png")
        np.testing.assert_array_equal(Dataset(data)[0].region, DISC)


def test_patterns_keep_names_splits_groups_and_fovs(tmp_path, monkeypatch):
    for split, seeds in (("train", range(1, 5)), ("test", [5, 6])):
        write_set(tmp_path, f"set/{split}/images/patient{{}}.jpg", f"set/{split}/a/patient{{}}.png", seeds)
        write(tmp_path, f"set/{split}/b/patient{{}}.png", line, seeds)
        write(tmp_path, f"set/{split}/fov/patient{{}}.png", lambda _: DISC, seeds)
    monkeypatch.chdir(tmp_path)

    def facts(data, **options):
        return [(s.name, s.split, s.group, bool(s.fov), s.label.parent.name) for s in listed(data, **options).samples]

    whole = facts("set", foreground="b")
    assert whole[0] == ("test/images/patient5.jpg", "test", "subject 5", True, "b")
    assert facts(Patterns("set/*/images", "set/**/b/*.png")) == facts(Patterns("set", f"{tmp_path}/set/*/b")) == whole
    assert facts(Patterns("set/test/images", "set/test/b")) == whole[:2]


def test_our_unedited_outputs_count_only_when_pointed_at(tmp_path):
    write(tmp_path, "{}.jpg", photo)
    for seed in SEEDS:
        for name, role, pixels in (("mask.png", "prediction", line(seed)), ("overlay.png", "picture", photo(9))):
            outputs.write(epath.Path(tmp_path / f"{seed}_{name}"), images.encode(pixels), outputs.Origin(role, ("a",)))
    with pytest.raises(RsnetError, match="own unedited output"):
        Dataset(tmp_path)
    for labels in (f"{tmp_path}/*_mask.png", str(tmp_path)):
        assert pairs(tmp_path, Patterns(str(tmp_path), labels)) == expected("{}.jpg", "{}_mask.png")
    write(tmp_path, "{}_mask.png", seeds=[2])
    assert len(Dataset(tmp_path, DataOptions(skip_unlabelled=True))) == 1


@pytest.mark.parametrize(
    "folders",
    [
        ("traindata", "valdata", "testdata"),
        ("TrainSet", "dev", "holdout"),
        ("crack_train", "crack_val", "crack_test"),
        ("a. Training Set", "Validation Set", "b. Testing Set"),
        ("train2017", "val2017", "test2017"),
    ],
)
def test_split_folders(tmp_path, folders):
    for folder in folders:
        write_set(tmp_path, f"{folder}/{{}}.jpg", f"{folder}/{{}}_mask.png", [1, 2])
    found = {sample.name.split("/")[0]: sample.split for sample in listed(tmp_path).samples}
    assert found == dict(zip(folders, ("train", "val", "test"), strict=True))


@pytest.mark.parametrize(
    "lists",
    [
        {
            "ImageSets/Segmentation/train.txt": "1\n2\n3\n",
            "ImageSets/Segmentation/trainval.txt": "1\n2\n3\n4\n5\n",
            "ImageSets/Segmentation/val.txt": "4\r\n5\r\n",
            "ImageSets/Segmentation/test.txt": "6",
            "ImageSets/Main/train.txt": "6",
        },
        {
            "train.lst": "\n".join(f"images/{i}.jpg masks/{i}.png" for i in (1, 2, 3)),
            "val.txt": "./images/4.jpg\n5.jpg",
            "test_list.txt": "6",
        },
        {"splits.json": json.dumps({"train": [1, 2, 3], "valid": ["4.jpg", "5"], "test": ["6"]})},
        {"metadata.csv": "file_name,partition\n1.jpg,train\n2,train\n3,train\n4.jpg,val\n5.jpg,val\n6.jpg,test"},
        {
            f"{split}.csv": "image,mask\n" + "\n".join(f"images/{i}.jpg,masks/{i}.png" for i in seeds)
            for split, seeds in (("train", "123"), ("val", "45"), ("test", "6"))
        },
    ],
    ids=["VOC", "text", "JSON", "metadata", "a list each"],
)
def test_files_that_give_splits(tmp_path, lists):
    write_set(tmp_path)
    for name, text in lists.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    found = dict(sorted((sample.name, sample.split) for sample in listed(tmp_path).samples))
    assert list(found.values()) == ["train"] * 3 + ["val"] * 2 + ["test"]


def listed_with(root, header, cells):
    rows = [f"images/{seed}.jpg,masks/{seed}.png,{cell}" for seed, cell in zip(SEEDS, cells.split("|"), strict=True)]
    (write_set(root) / "list.csv").write_text("\n".join([f"image,mask,{header}", *rows]))
    return layouts.find_samples(root)


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("patient_id", "a|a|a|b|B|b"),
        ("anon_patient_hash,fold", "a,0|a,0|a,0|b,0|b,0|b,0"),
        ("case", "7|7.0|7|8|8|8"),
        ("Subject No.", "1|||2||"),
        ("fold", "0|0|0|1|1|1"),
        ("video,PatientID,age", "1,a,5|1,a,5|2,a,5|3,b,5|4,b,5|4,b,5"),
    ],
)
def test_columns_that_give_groups(tmp_path, header, cells):
    groups = [sample.group for sample in listed_with(tmp_path, header, cells).samples]
    assert groups == groups[:1] * 3 + groups[3:4] * 3 and None not in groups and groups[0] != groups[3]


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("partition", "train|train|train|train|holdout|holdout"),
        ("usage", "Training|Training|Training|Training|Test set|Test set"),
        ("is_train", "1|1|TRUE|1|0|0"),
    ],
)
def test_columns_that_give_splits(tmp_path, header, cells):
    assert [sample.split for sample in listed_with(tmp_path, header, cells).samples] == ["train"] * 4 + ["test"] * 2


@pytest.mark.parametrize(
    ("header", "cells"),
    [("partition", "0|0|1|1|2|2"), ("split", "train||||test|"), ("group,patient", "a,1|a,2|a,3|b,1|b,2|b,3")],
)
def test_columns_that_are_unclear_are_refused_by_name(tmp_path, header, cells):
    assert header.split(",")[0] in listed_with(tmp_path, header, cells).problems[0]


def test_an_unknown_column_of_repeated_ids_is_named(tmp_path):
    assert "'core_id' is not used" in listed_with(tmp_path, "core_id", "1|1|2|2|3|3").notes[0]


def test_roboflow_copies_are_one_group(tmp_path):
    for source in ("a", "b"):
        write_set(tmp_path, f"{source}_jpg.rf.{{:032x}}.jpg", f"{source}_jpg.rf.{{:032x}}_mask.png", [10, 11, 12])
    assert [sample.group for sample in listed(tmp_path).samples] == ["a"] * 3 + ["b"] * 3


def test_channel_files_become_one_photo(tmp_path):
    write(tmp_path, "labelsTr/cell_{}.png")
    for channel in range(4):
        write(tmp_path, f"imagesTr/cell_{{}}_{channel:04}.png", lambda seed, c=channel: photo(seed + c)[..., 0])
    dataset = Dataset(tmp_path)
    assert (len(dataset), dataset.samples[0].name) == (6, "imagesTr/cell_1_0000.png")
    np.testing.assert_array_equal(dataset[0].photo, np.dstack([photo(1 + channel)[..., 0] for channel in range(4)]))


def test_negatives_inside_and_outside_the_set(tmp_path):
    root = write(write_set(tmp_path / "set"), "clean/{}.jpg", photo, [7, 8])
    with pytest.raises(RsnetError, match="--negatives"):
        Dataset(root)
    dataset = Dataset(root, DataOptions(negatives="clean"))
    assert [sample.name for sample in dataset.samples[:2]] == ["clean/7.jpg", "clean/8.jpg"] and len(dataset) == 8
    assert not dataset[0].label.any() and dataset[2].label.any()
    write(tmp_path, "more/{}.jpg", photo, [1])
    dataset = Dataset(root, DataOptions(negatives=f"{tmp_path}/more/*.jpg", skip_unlabelled=True))
    assert dataset.samples[-1].name == "negatives/1.jpg" and not dataset[6].label.any()


def test_link_loops_and_a_message_that_shows_what_was_found(tmp_path):
    write(write(tmp_path, "photos/DSC_{}.jpg", photo), "drawn/tracing_10{}.png")
    (tmp_path / "photos/again").symlink_to(tmp_path)
    (tmp_path / "self").symlink_to(tmp_path / "self")
    with pytest.raises(RsnetError) as error:
        Dataset(tmp_path)
    for text in (
        "photos/: 6 photos, such as DSC_1.jpg, DSC_2.jpg",
        "drawn/: 6 masks, such as tracing_101",
        "rsnet check",
    ):
        assert text in str(error.value)


def test_every_input_is_kept_or_named(tmp_path):
    photos, masks = ["beam.jpg", "beam_lab.jpg", "beam_roi.jpg", "wall.png"], ["beam_drawn.png", "wall_mask.png"]
    for name in [*photos, "beam_overlay.jpg"]:
        save(tmp_path / name, photo(0))
    for name in masks:
        save(tmp_path / name, label(0))
    (tmp_path / "raw.cr2").write_bytes(b"raw")
    for kind, kept in (("photos", photos), ("masks", masks)):
        found = inputs.expand([tmp_path, tmp_path / "missing"], kind)
        assert [path.name for path in found.paths] == kept and "missing" in found.problems[0]
        assert all(name in "".join(found.passed_over) for name in set(os.listdir(tmp_path)) - set(kept))
    assert inputs.expand([tmp_path / "wall_mask.png"], "photos").paths == [epath.Path(tmp_path / "wall_mask.png")]


def test_predictions_pair_with_labels_of_other_suffixes():
    def paths(*names):
        return [epath.Path(name) for name in names]

    wanted, offered = (
        paths("out/01_test_mask.png", "out/11_test_mask.png"),
        paths("a/11_manual1.gif", "a/01_manual1.gif"),
    )
    assert inputs.pair(wanted, offered, "label") == (dict(zip(wanted, offered[::-1], strict=True)), [])
    assert inputs.pair(wanted[:1], offered, "label") == ({wanted[0]: offered[1]}, [])
    assert "could be" in inputs.pair(paths("x_mask.png"), paths("x_anna.png", "x_ben.png"), "label")[1][0]


@pytest.mark.parametrize(
    ("photos", "labels"),
    [("a/img_{}.jpg", "b/img_{}_gt.png"), ("a/clip{}/1.jpg", "b/clip{}/1.png"), ("a/img_{}.jpg", "b/img_99999{}.png")],
)
def test_the_work_of_matching_grows_linearly(monkeypatch, photos, labels):
    """Counts how often an entry is consulted, which no clock can disturb."""
    visits = []
    monkeypatch.setattr(Entry, "folder_words", property(lambda entry: visits.append(1) or entry.folders))

    def work(count):
        visits.clear()
        matching.match(*([Entry.at(None, one.format(i).split("/")) for i in range(count)] for one in (labels, photos)))
        return len(visits)

    assert work(1200) <= 4.2 * work(300)


def test_archives_and_labelme_files_that_hold_their_own_photo(tmp_path):
    for seed in SEEDS:
        encoded = base64.b64encode(images.encode(photo(seed))).decode()
        record = json.loads(labelme.encode({"crack": label(seed)}, "gone.png")) | {"imageData": encoded}
        for name in ("arrays", "labelme"):
            (tmp_path / name).mkdir(exist_ok=True)
        (tmp_path / f"labelme/{seed}.json").write_text(json.dumps(record))
        np.savez(tmp_path / f"arrays/{seed}.npz", image=photo(seed), label=label(seed))
    for name in ("arrays", "labelme"):
        example = Dataset(tmp_path / name)[1]
        np.testing.assert_equal((example.photo, example.label), (photo(2), label(2)))


def test_a_list_of_splits_speaks_only_for_its_own_set(tmp_path):
    write_set(tmp_path / "a", seeds=[1, 2]), write_set(tmp_path / "b", seeds=[2, 3])
    (tmp_path / "a/test.txt").write_text("2\n3\n")
    assert [sample.split for sample in listed(tmp_path).samples] == [None, "test", None, None]


def test_folders_above_the_patterns_are_not_splits(tmp_path):
    write_set(tmp_path, "dev/work/wall/photos/{}.jpg", "test/labels/{}.png")
    write(tmp_path, "test/photos/{}.jpg", photo), write(tmp_path, "other/labels/{}.png")
    assert {s.split for s in listed(Patterns(f"{tmp_path}/dev/work/wall/photos", f"{tmp_path}/other")).samples} == {
        None
    }
    (tmp_path / "dev").rename(tmp_path / "old")
    assert {s.split for s in listed(Patterns(f"{tmp_path}/test/photos", f"{tmp_path}/test/labels")).samples} == {None}


@pytest.mark.parametrize(
    ("name", "options", "counts"),
    [
        ("CFD", {}, (118, 0)),
        ("Masonry", {}, (240, 76)),
        ("Roads", {"classes": {"crack": "CRACK", "pothole": "POTHOLE"}}, (214, 20)),
    ],
)
def test_real_sets_and_their_groups(real_data, name, options, counts):
    samples = listed(real_data / name, **options).samples
    assert (len(samples), len({sample.group for sample in samples} - {None})) == counts
    assert {sample.source for sample in samples} == {name}


def test_real_labels_from_another_folder(real_data):
    samples = listed(Patterns(f"{real_data}/HRF/images", f"{real_data}/HRF-AV")).samples
    assert [sample.split for sample in samples if sample.fov] == ["train"] * 15 + ["test"] * 9


def test_a_list_finds_accents_that_are_stored_the_other_way(tmp_path):
    write_set(tmp_path, "e\u0301{}.jpg", "\u00e9{}.png", [1])
    (tmp_path / "list.csv").write_text("image,mask\n\u00e91.jpg,e\u03011.png", encoding="utf-8")
    np.testing.assert_array_equal(Dataset(tmp_path / "list.csv")[0].label, label(1))


def test_masks_drawn_dark_on_white_are_not_taken_for_fields_of_view(tmp_path):
    write(write_set(tmp_path, labels="skeletons/{}.png"), "masks/{}.png", lambda seed: ~line(seed))
    with pytest.raises(RsnetError, match="2 kinds of mask"):
        Dataset(tmp_path)
    np.testing.assert_array_equal(Dataset(tmp_path, DataOptions(foreground="masks,dark"))[0].label, line(1))
