import csv
import json
import shutil

import numpy as np
import pytest
from helpers import save
from PIL import Image
from pycocotools.coco import COCO
from scipy import ndimage
from toy_models import darkness_model, lined

import rsnet
from rsnet.data import synthetic
from rsnet.inference import quality
from rsnet.inference.details import details_of
from rsnet.pipeline import frames

MODEL = darkness_model()


def predict(out, *photos, model=MODEL, **options):
    return [path.name for path in rsnet.predict_files(photos, model, out, **options)]


def listed(folder):
    return sorted(path.name for path in folder.iterdir() if path.is_file())


def rows(folder):
    with open(folder / "predictions.csv", encoding="utf-8-sig", newline="") as file:
        return {row["name"]: row for row in csv.DictReader(file)}


def test_it_goes_on_past_bad_files_and_names_all_that_it_leaves(cli, tmp_path):
    for seed, name in enumerate(["a/x.png", "b/x.png", "z.png", "z_lab.png"]):
        save(tmp_path / "in" / name, lined(seed)[0])
    save(tmp_path / "in/z_mask.png", lined(2)[1])
    (tmp_path / "in/bad.jpg").write_bytes(b"no")
    bundle, out = rsnet.export(MODEL, tmp_path / "toy.rsnet"), tmp_path / "out"
    words = "predict", tmp_path / "in", tmp_path / "gone.png", "--model", bundle, "--out", out, "--probabilities"
    assert "--trust-code" in cli(*words)[2]
    status, _, error = cli(*words, "--trust-code")
    assert status == 1 and all(name in error for name in ("bad.jpg", "gone.png", "z_mask.png"))
    assert list(rows(out)) == ["a_x", "b_x", "z", "z_lab"]
    for seed, stem in enumerate(rows(out)):
        np.testing.assert_array_equal(rsnet.read_mask(out / f"{stem}_mask.png"), lined(seed)[1])
    stored = np.asarray(Image.open(out / "z_prob.png")) / 65535
    np.testing.assert_allclose(stored, MODEL.probabilities(lined(2)[0]), atol=1e-5)


def test_it_replaces_its_own_outputs_but_not_a_label_or_a_correction(tmp_path):
    for seed, name in enumerate(["corrected", "labelled", "plain"]):
        save(tmp_path / f"{name}.png", lined(seed)[0])
    assert predict(tmp_path, tmp_path / "corrected.png") == predict(tmp_path, tmp_path / "corrected.png")
    kept = {name: save(tmp_path / f"{name}_mask.png", lined(5)[1]).read_bytes() for name in ("corrected", "labelled")}
    with pytest.raises(rsnet.RsnetError, match=r"(?s)corrected_mask.png.*is kept.*labelled_mask.png.*is kept"):
        predict(tmp_path, tmp_path)
    assert all((tmp_path / f"{name}_mask.png").read_bytes() == content for name, content in kept.items())
    assert list(rows(tmp_path)) == ["corrected", "plain"]


def test_another_photo_takes_another_name_and_keeps_it(tmp_path, caplog):
    out = tmp_path / "out"
    photos = [save(tmp_path / folder / "1.png", lined(seed)[0]) for seed, folder in enumerate(["a", "x/b", "y/b"])]
    names = ["1_mask.png", "b_1_mask.png", "b-2_1_mask.png"]
    for _ in range(2):
        assert [predict(out, photo)[0] for photo in photos] == names
    assert "so this one's are called b_1" in caplog.text and len(rows(out)) == 3
    for seed, name in enumerate(names):
        np.testing.assert_array_equal(rsnet.read_mask(out / name), lined(seed)[1])
    # A photo stays the same one when it is moved, and when it is edited in place.
    moved = shutil.move(tmp_path / "a", tmp_path / "moved") / "1.png"
    assert predict(out, moved) == predict(out, save(moved, lined(7)[0])) == names[:1]


def test_nothing_of_an_earlier_run_stays_beside_a_new_mask(tmp_path):
    photo, other, out = save(tmp_path / "x.png", lined(0)[0]), save(tmp_path / "x_b.png", lined(1)[0]), tmp_path / "out"
    two = darkness_model(classes=("a", "../c"))
    assert predict(out, photo, model=two, probabilities=True, format="labelme") == ["x_a_mask.png", "x_..%2Fc_mask.png"]
    assert len(listed(out)) == 7 and details_of(out / "x_..%2Fc_mask.png") == ("x", "../c", None)
    predict(out, other, overlays=False)
    predict(out, photo, overlays=False)
    assert listed(out) == listed(out / ".rsnet") == ["predictions.csv", "x_b_mask.png", "x_mask.png"]


def test_the_table_merges_and_stays_text_and_a_users_table_is_kept(tmp_path):
    out, photos = tmp_path / "out", [save(tmp_path / name, lined(0)[0]) for name in ("=1+1.png", "façade.png")]
    for photo, threshold in zip([*photos, *photos[:1]], (0.5, 0.5, 0.6), strict=True):
        predict(out, photo, threshold=threshold)
    assert {name: row["threshold"] for name, row in rows(out).items()} == {"'=1+1": "0.6", "façade": "0.5"}
    (out / "predictions.csv").write_text("mine")
    with pytest.raises(rsnet.RsnetError, match=r"predictions.csv.*is kept"):
        predict(out, photos[0])
    assert (out / "predictions.csv").read_text() == "mine"


def test_the_field_of_view_and_the_scale_are_reported_and_stored(tmp_path):
    photo, model = synthetic.draw_vessels(0, 96)[0], darkness_model(fundus=True, diameter=64)
    save(tmp_path / "in/eye.png", photo), save(tmp_path / "in/blank.png", np.zeros_like(photo))
    predict(tmp_path, tmp_path / "in", model=model)
    region, (blank, eye) = model.default_region(photo), rows(tmp_path).values()
    assert (eye["fov"], float(eye["fov_share"])) == ("estimated", pytest.approx(region.mean(), abs=1e-4))
    assert 80 < int(eye["fov_diameter"]) <= 96 and float(eye["scale"]) == round(64 / int(eye["fov_diameter"]), 4)
    assert blank["flag"] == "blank" and not rsnet.read_mask(tmp_path / "blank_mask.png").any()
    corrected = save(tmp_path / "eye_mask.png", region)
    np.testing.assert_array_equal(details_of(corrected).region, region)
    assert details_of(tmp_path / "in/eye.png") is None


def test_annotations_hold_the_masks_of_every_run_and_none_that_is_stale(tmp_path):
    out, photos = tmp_path / "out", [save(tmp_path / f"in/{seed}.png", lined(seed)[0]) for seed in range(3)]
    predict(out, *photos[:2], format="coco")
    predict(out, *photos[1:], format="coco")
    predict(out, photos[1], format="labelme")
    coco = COCO(out / "annotations.json")
    assert [image["file_name"] for image in coco.imgs.values()] == ["0.png", "2.png"]
    for number, seed in zip(coco.imgs, (0, 2), strict=True):
        np.testing.assert_array_equal(sum(map(coco.annToMask, coco.imgToAnns[number])), lined(seed)[1])
    labelme = json.loads((out / "1.json").read_text())
    assert labelme["imagePath"] == "../in/1.png" and labelme["shapes"]


@pytest.mark.parametrize(
    ("change", "flags"),
    [
        (lambda photo: photo, []),
        (lambda photo: photo // 5, ["dark"]),
        (lambda photo: ndimage.gaussian_filter(photo, (5, 5, 0)), ["blurred"]),
        (lambda photo: photo[300:700, 300:700], []),
        (lambda photo: np.tile(lined(0)[0], (4, 4, 1)), ["no fundus"]),
    ],
)
def test_flags(real_data, change, flags):
    photo = change(rsnet.read_photo(real_data / "CHASE_DB1/Image_03L.jpg"))
    assert (
        quality.assess(photo, frames.find_picture(photo), darkness_model(fundus=True).default_region(photo), True).flags
        == flags
    )


@pytest.mark.parametrize(("folder", "channels", "photos"), [("scans", 4, 1), ("imagesTs", 3, 1), ("frames", 3, 3)])
def test_a_file_for_each_channel_is_one_photo(tmp_path, folder, channels, photos):
    planes = [lined(seed)[0][..., 0] for seed in range(channels)]
    for index, plane in enumerate(planes):
        save(tmp_path / folder / f"case_{index:04}.png", plane)
    model = darkness_model(channels=channels)
    assert len(predict(tmp_path / "out", tmp_path / folder, model=model)) == photos
    expected = model.predict(np.dstack(planes) if photos == 1 else planes[0])
    assert expected.any() and (rsnet.read_mask(tmp_path / "out/case_0000_mask.png") == expected).all()
