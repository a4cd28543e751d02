import unicodedata

import numpy as np
import pytest
from helpers import label, photo, save

from rsnet import RsnetError
from rsnet.data import naming, splits
from rsnet.data.dataset import Dataset

# Each row is an image, its label, and optionally its split, FOV and second observer.
LAYOUTS = {
    "DRIVE": [
        (
            "training/images/21_training.tif",
            "training/1st_manual/21_manual1.gif",
            "train",
            "training/mask/21_training_mask.gif",
        ),
        (
            "test/images/01_test.tif",
            "test/1st_manual/01_manual1.gif",
            "test",
            "test/mask/01_test_mask.gif",
            "test/2nd_manual/01_manual2.gif",
        ),
    ],
    "STARE": [("stare-images/im0001.ppm", "labels-ah/im0001.ah.ppm", None, None, "labels-vk/im0001.vk.ppm")],
    "CHASE_DB1": [
        ("Image_04R.jpg", "Image_04R_1stHO.png", "train", None, "Image_04R_2ndHO.png"),
        ("Image_05L.jpg", "Image_05L_1stHO.png", "test"),
    ],
    "HRF": [
        ("images/05_dr.JPG", "manual1/05_dr.tif", "train", "mask/05_dr_mask.tif"),
        ("images/06_h.jpg", "manual1/06_h.tif", "test", "mask/06_h_mask.tif"),
    ],
    "FIVES": [(f"{split}/Original/1_A.png", f"{split}/Ground truth/1_A.png", split) for split in ("train", "test")],
    "DeepCrack": [(f"{split}_img/11289-1.jpg", f"{split}_lab/11289-1.png", split) for split in ("train", "test")],
    "plain": [
        (f"{n}/images/a.png", f"{n}/{name}/a.png")
        for n, name in enumerate(("masks", "labels", "manual", "gt", "groundTruth"))
    ],
    "split above": [(f"{split}/images/a.jpg", f"{split}/masks/a.png", split) for split in ("train", "val", "test")],
    "split below": [(f"images/{split}/a.jpg", f"labels/{split}/a.png", split) for split in ("train", "val")],
    "side by side": [("x.jpg", "x_mask.png"), ("x_1.jpg", "x_1_mask.png"), ("load_test.jpg", "load_test_mask.png")],
    "nnU-Net": [("imagesTr/x_0000.png", "labelsTr/x.png", "train"), ("imagesTs/y_0000.png", "labelsTs/y.png", "test")],
    "odd names": [
        ("images/My Eye v1.2.PNG", "masks/my eye v1.2.Tif"),
        ("images/rétine.png", unicodedata.normalize("NFD", "masks/rétine.png")),
        ("images/10.png", "masks/10_gt.png"),
        ("images/1.png", "masks/1_gt.png"),
    ],
}


def write(root, rows):
    for seed, row in enumerate(rows):
        image, truth, _, fov, second = (*row, None, None, None)[:5]
        save(root / image, photo(seed))
        for name, mask in ((truth, label(seed)), (fov, ~label(99)), (second, label(98))):
            if name:
                save(root / name, mask * np.uint8(255))
    return root


def plain(count):
    return [(f"images/{index}.png", f"masks/{index}.png") for index in range(count)]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_are_found_and_paired_by_name(tmp_path, layout):
    rows = LAYOUTS[layout]
    folder = (write(tmp_path, rows) / rows[0][0]).parent
    for junk in (".DS_Store", "._a.png", "Thumbs.db"):
        (folder / junk).write_bytes(b"junk")
    dataset = Dataset(tmp_path)
    index_of = {sample.name: index for index, sample in enumerate(dataset.samples)}
    assert len(dataset) == len(rows)
    for seed, row in enumerate(rows):
        image, _, split, fov = (*row, None, None)[:4]
        sample = dataset.samples[index_of[image]]
        assert (sample.split, sample.fov is not None) == (split, fov is not None)
        assert sample.source == (layout if layout[0].isupper() else "")
        np.testing.assert_array_equal(dataset[index_of[image]].label, label(seed))


def test_drive_without_test_labels_says_so_and_holds_images_out(tmp_path):
    rows = [(f"training/images/2{i}_training.tif", f"training/1st_manual/2{i}_manual1.gif") for i in range(1, 7)]
    dataset = Dataset(write(tmp_path, [*rows, ("test/images/01_test.tif", None, None, "test/mask/01_test_mask.gif")]))
    assert len(dataset) == 6 and "no labels" in dataset.notes[0]
    assert splits.make_split(dataset).test


def test_all_problems_are_named_in_one_go(tmp_path):
    write(tmp_path, plain(6))
    (tmp_path / "masks/0.png").unlink()
    save(tmp_path / "masks/1.png", label(1, (9, 9)))
    (tmp_path / "images/2.png").write_bytes((tmp_path / "images/2.png").read_bytes()[:200])
    save(tmp_path / "masks/3.tif", label(3))
    with pytest.raises(RsnetError) as caught:
        Dataset(tmp_path)
    for text in ("4 problems", "0.png: has no label", "1.png: is 9×9", "2.png: damaged", "3.png: its label could be"):
        assert text in str(caught.value)


@pytest.mark.parametrize(
    "text",
    [
        "image,mask,split,group\nimages/0.png,masks/0.png,train,p1\nimages/1.png,masks/1.png,test,p2\n",
        "\ufeffMy eyes;;\r\n\r\nImage Path;Group;Label; Split\r\n"
        '"images\\0.png";p1;masks\\0.png; Train\r\n;;;\r\nimages/1.png;p2;masks/1.png;TEST\r\n',
    ],
)
def test_lists_as_spreadsheets_save_them(tmp_path, text):
    (write(tmp_path, plain(3)) / "list.csv").write_bytes(text.encode())
    for data in (tmp_path, tmp_path / "list.csv"):
        found = [(sample.name, sample.split, sample.group) for sample in Dataset(data).samples]
        assert found == [("images/0.png", "train", "p1"), ("images/1.png", "test", "p2")]


def test_a_list_in_another_encoding_is_not_passed_over(tmp_path):
    (write(tmp_path, plain(3)) / "list.csv").write_bytes(
        "image,mask,split\nimages/é.png,masks/0.png,test\n".encode("cp1252")
    )
    with pytest.raises(RsnetError, match="UTF-8"):
        Dataset(tmp_path)


def test_folds_cover_each_image_once_and_keep_subjects_and_duplicates_together(tmp_path):
    write(tmp_path, plain(12))
    save(tmp_path / "images/11.png", np.rot90(photo(0), 2)[:, ::-1] // 2)
    rows = [f"images/{index}.png,masks/{index}.png,{index // 2 if index < 8 else ''}" for index in range(12)]
    (tmp_path / "list.csv").write_text("\n".join(["image,mask,group", *rows]))
    dataset = Dataset(tmp_path)
    folds = [splits.make_split(dataset, 3, fold) for fold in range(3)]
    assert sorted(index for split in folds for index in split.test) == list(range(12))
    for split in folds:
        assert sorted(split.train + split.val + split.test) == list(range(12)) and split.val
        for together in ({0, 1, 11}, {2, 3}, {4, 5}, {6, 7}):
            assert any(together <= set(part) for part in split)


def test_output_names_never_clash():
    stems = naming.output_stems(["a/x.png", "b/x.png", "a/x.jpg", "a/X.PNG", "c/a/x.png", "y.ppm.gz"])
    assert len({stem.lower() for stem in stems}) == 6 and stems[-1] == "y"


@pytest.mark.parametrize(("name", "sizes"), [("CHASE_DB1", (8, 20)), ("STARE", (16, 4)), ("DeepCrack", (300, 237))])
def test_real_sets(real_data, name, sizes):
    dataset = Dataset(real_data / name)
    split = splits.make_split(dataset)
    assert (len(split.train + split.val), len(split.test)) == sizes
    assert dataset.is_fundus == (name != "DeepCrack")


def test_real_near_duplicates(real_data):
    dataset = Dataset(real_data / "FIVES")
    assert [[dataset.samples[i].name[-8:] for i in pair] for pair in dataset.near_duplicates] == [
        ["22_A.png", "23_A.png"]
    ]
