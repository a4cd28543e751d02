"""`rsnet measure` on files: what it writes, what it keeps, and what it says."""

import json
import os
import re
import shutil

import numpy as np
import pandas as pd
import pytest
import shapely
import tifffile
from helpers import save
from PIL import ExifTags, Image
from toy_models import darkness_model, lined

import rsnet
from rsnet.morphometry import measuring

ROWS, COLUMNS = np.indices((120, 128))


def bar(top, width, left=14, right=114):
    return (top <= ROWS) & (top + width > ROWS) & (left <= COLUMNS) & (right > COLUMNS)


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def masks(tmp_path):
    for name, width in (("a", 4), ("b", 8), ("c", 6)):
        save(tmp_path / f"masks/{name}_mask.png", bar(50, width))
    return tmp_path / "masks"


def test_tables_geojson_pictures_and_page(cli, masks, tmp_path):
    status, out, _ = cli("measure", "masks", "--pixel-size", "0.1mm", "--json", "--out", "out")
    printed = json.loads(out)
    row = printed["measures"][0]
    assert (status, printed["images"]) == (0, 3)
    assert [row["length_mm"], row["area_mm2"], row["max_width_mm"]] == pytest.approx([10, 4, 0.4], rel=0.01)
    assert pd.read_csv("out/measures.csv").length_mm.tolist() == pytest.approx([10] * 3, rel=0.01)
    for name in ("pieces", "segments"):
        assert pd.read_csv(f"out/{name}.csv").mean_width_mm.tolist() == pytest.approx([0.4, 0.8, 0.6], rel=0.01)

    features = json.loads((tmp_path / "out/segments.geojson").read_text())["features"]
    assert shapely.geometry.shape(features[0]["geometry"]).bounds == pytest.approx((14, 52, 114, 52), abs=0.6)
    assert features[1]["properties"]["measurements"]["mean_width_mm"] == features[1]["properties"]["mean_width_mm"]
    assert json.loads((tmp_path / "out/b_mask_segments.geojson").read_text())["features"] == features[1:2]
    assert (
        np.asarray(Image.open("out/a_mask_widths.png"))[:120, :60].astype(bool).tolist() == bar(50, 4)[:, :60].tolist()
    )

    page = (tmp_path / "out/index.html").read_text()
    assert re.findall(r"<h2>\d\. <bdi>masks/(\w)", page) == ["b", "c", "a"]
    assert all(link.startswith(("#", "data:")) for link in re.findall(r'(?:src|href)="([^"]*)', page))
    assert "mean_width_px" in cli("measure", "masks", "--out", "out")[1]  # The same inputs may be measured again.


def test_results_are_lists_and_frames_with_short_reprs(masks):
    found = rsnet.measure_files([masks])
    assert repr(found) == "Measurements(images=3, pieces=3, segments=3)" and len(repr(rsnet.measure(bar(9, 4)))) < 200
    assert found.to_frame().area_px2.tolist() == [row["area_px2"] for row in found] == found.pieces.area_px2.tolist()


def test_only_results_of_the_same_inputs_are_replaced(cli, masks, tmp_path):
    shutil.copytree(masks, "elsewhere/masks")
    assert cli("measure", "masks", "--out", "out")[0] == 0
    before = (tmp_path / "out/measures.csv").read_bytes()
    for others in ("elsewhere/masks", "masks/a_mask.png"):
        status, _, error = cli("measure", others, "--out", "out")
        assert status == 1 and "another source" in error and (tmp_path / "out/measures.csv").read_bytes() == before
    (masks / "index.html").write_text("mine")
    assert cli("measure", "masks", "--out", "masks")[0] == 1 and (masks / "index.html").read_text() == "mine"
    (masks / "index.html").unlink()
    for _ in range(2):  # The second run does not take the first one's pictures for masks.
        assert json.loads(cli("measure", "masks", "--out", "masks", "--json")[1])["images"] == 3


def test_a_bad_mask_is_named_and_the_rest_are_written(cli, masks, tmp_path):
    (masks / "cut.png").write_bytes((masks / "a_mask.png").read_bytes()[:60])
    status, out, error = cli("measure", "masks", "missing.png", "--out", "out", "--json")
    assert status == 1 and "cut.png" in error and "missing.png" in error
    assert json.loads(out)["images"] == len(pd.read_csv("out/measures.csv")) == 3
    assert "cut.png" in (tmp_path / "out/index.html").read_text()


def test_advice_is_given_once_for_all_files(cli, masks):
    status, _, error = cli("measure", "masks", "--min-length", "5mm")
    assert status == 1 and error.count("give --pixel-size") == 1 and error.count("_mask.png") == 3


def test_odd_names_stay_text(cli, masks, tmp_path):
    names = ["=1+1.png", "<img src=x onerror=alert(1)>.png", os.fsdecode(b"fa\xe7ade.png"), "裂縫.png"]
    for name in names:
        shutil.copy(masks / "a_mask.png", name)
    assert cli("measure", *names, "--out", "out")[0] == 0
    assert pd.read_csv("out/segments.csv").image.tolist() == ["'=1+1.png", names[1], r"fa\xe7ade.png", names[3]]
    page = (tmp_path / "out/index.html").read_text("utf-8")
    assert "<img src=x" not in page and "&lt;img src=x" in page


def test_classes_and_ignored_pixels(cli, tmp_path):
    upright = (COLUMNS >= 60) & (COLUMNS < 66) & (ROWS < 100)
    save(
        tmp_path / "av.png",
        np.select([ROWS >= 110, upright & bar(50, 4), upright, bar(50, 4)], [255, 3, 2, 1]).astype(np.uint8),
    )
    words = "--class", "artery=1,3", "--class", "vein=2,3", "--ignore", "255", "--out", "out"
    assert cli("measure", "av.png", *words)[0] == 0
    found = pd.read_csv("out/measures.csv")
    assert found["class"].tolist() == ["artery", "vein"] and found.branch_points.tolist() == [0, 0]
    assert found.density.tolist() == pytest.approx([400 / (110 * 128), 600 / (110 * 128)])
    segments = pd.read_csv("out/segments.csv")
    assert segments[["piece", "segment"]].values.tolist() == [[1, 1], [2, 2]]
    assert segments.orientation_deg.tolist() == pytest.approx([0, 90], abs=0.3)


def test_regions_and_rings(masks, tmp_path):
    save(tmp_path / "zones.png", np.select([COLUMNS < 44, COLUMNS < 104], [7, 200]).astype(np.uint8))
    found = rsnet.measure_files([masks / "a_mask.png"], regions="zones.png", out="out")
    table = found.to_frame()
    assert table.region.tolist() == ["all", "7", "200"] and found.segments.region.tolist() == ["200"]
    assert table.length_px.tolist() == pytest.approx([100, 30, 60], abs=1) and table.end_points.tolist() == [2, 1, 0]
    assert table.density.tolist()[1:] == pytest.approx([120 / (44 * 120), 240 / (60 * 120)])

    (tmp_path / "discs.csv").write_text("image,x,y\na,14,52\nb,64,54\nc,64,0\n")
    table = rsnet.measure_files([masks], pixel_size="0.1mm", rings="2mm,4mm", centre="discs.csv").to_frame()
    assert table.region.tolist() == ["all", "0 to 2mm", "2mm to 4mm"] * 3
    assert table.length_mm.tolist() == pytest.approx([10, 2, 2, 10, 4, 4, 10, 0, 0], abs=0.25)


@pytest.mark.parametrize(
    "text",
    [
        "image,pixel_size\na.jpg,0.1mm\nb.jpg,200um\nc.jpg,0.03 cm\n",
        "\ufeffSurvey 3\r\n\r\nID;File name;Pixel size (mm)\r\n1;c;0,3\r\n2;b;0,2\r\n3;a;0,1\r\n;;\r\n",
        "photo\tmm/px\nC:\\survey\\a_mask.png\t.1\nB.JPG\t0.2\nc\t3E-01\nunused\t9\n",
        "name,spacing,unit\na,0.1,mm\nb,200,µm\nc,0.3,mm\n",
    ],
)
def test_pixel_sizes_from_a_table(masks, tmp_path, text):
    (tmp_path / "sizes.csv").write_bytes(text.encode())
    found = rsnet.measure_files([masks], pixel_size=tmp_path / "sizes.csv")
    assert [row["length_mm"] for row in found] == pytest.approx([10, 20, 30], rel=0.01)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("image,pixel_size\na,0.1\n", "line 2: the pixel size must be"),
        ("image,pixel_size\na,1mm\na,2mm\n", "line 3: a has another value"),
        ("image,pixel_size\na,1mm\nb,1mm\nc,\n", "c_mask.png: has no row"),
        ("image,pixel_size\nnorth/a,1mm\nsouth/a,2mm\n", "a_mask.png: fits several rows"),
        ("a,1mm\n", "needs a header"),
    ],
)
def test_unclear_tables_are_refused(cli, masks, tmp_path, text, cause):
    (tmp_path / "sizes.csv").write_text(text)
    status, _, error = cli("measure", "masks", "--pixel-size", "sizes.csv")
    assert status == 1 and cause in error


def test_a_geotiff_gives_metres_and_map_coordinates(tmp_path):
    keys = (1, 1, 0, 3, 1024, 0, 1, 1, 3072, 0, 1, 32633, 3076, 0, 1, 9001)
    tags = [(33550, "d", 3, (0.02, 0.02, 0)), (33922, "d", 6, (0, 0, 0, 500_000, 4_000_000, 0)), (34735, "H", 16, keys)]
    tifffile.imwrite("road.tif", bar(50, 4) * np.uint8(255), extratags=tags)
    assert rsnet.measure_files(["road.tif"], out="out")[0]["length_m"] == pytest.approx(2, rel=0.01)
    written = json.loads((tmp_path / "out/segments.geojson").read_text())
    assert written["crs"]["properties"]["name"] == "urn:ogc:def:crs:EPSG::32633"
    bounds = shapely.geometry.shape(written["features"][0]["geometry"]).bounds
    assert bounds == pytest.approx((500_000.28, 3_999_998.96, 500_002.28, 3_999_998.96), abs=0.012)
    assert rsnet.measure_files(["road.tif"], pixel_size="1px")[0]["length_px"] == pytest.approx(100, rel=0.01)


def test_a_dicom_photo_gives_its_spacing_and_its_widths(tmp_path):
    pydicom = pytest.importorskip("pydicom")
    photo = pydicom.Dataset()
    photo.SOPClassUID, photo.PixelSpacing = pydicom.uid.SecondaryCaptureImageStorage, [0.5, 0.2]
    photo.set_pixel_data(np.where(bar(50, 8), 300, 3000).astype(np.uint16), "MONOCHROME2", 12)
    photo.save_as("scan.dcm", enforce_file_format=True)
    save(tmp_path / "scan_mask.png", bar(49, 10))
    (row,) = rsnet.measure_files(["scan_mask.png"], photos="scan.dcm", out="out")
    assert [row["length_mm"], row["mean_width_mm"], row["area_mm2"]] == pytest.approx([20, 4, 100], rel=0.02)


def test_a_mask_drawn_on_the_stored_pixels_is_turned_with_its_photo(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    save(tmp_path / "wall.png", np.where(bar(20, 8), 40, 200).astype(np.uint8), exif=exif)
    save(tmp_path / "wall_mask.png", bar(19, 10))
    found = rsnet.measure_files(["wall_mask.png"], photos="wall.png").segments
    assert [found.mean_width_px.item(), found.orientation_deg.item()] == pytest.approx([8, 90], abs=0.3)


@pytest.mark.parametrize("classes", [(), ("artery", "vein")])
def test_photos_give_the_figures_of_their_predicted_masks(tmp_path, classes):
    model, fov = darkness_model(classes), save(tmp_path / "fov.png", COLUMNS < 96)
    for seed in range(2):
        save(tmp_path / f"photos/{seed}.png", lined(seed, ROWS.shape)[0])
    (tmp_path / "sizes.csv").write_text("image,pixel_size\n0.png,1mm\n1.png,2mm\n")
    rsnet.predict_files(["photos"], model, "predicted", fov=fov)
    of_masks = rsnet.measure_files(["predicted"], photos="photos", pixel_size="sizes.csv").to_frame()
    rsnet.measure_files(["photos"], model=model, fov=fov, pixel_size="sizes.csv", out="out")
    of_photos = pd.read_csv("out/measures.csv", keep_default_na=False)
    assert of_photos["class"].tolist() == of_masks["class"].tolist() == list(classes or [""]) * 2
    for name in ("length_mm", "mean_width_mm", "density"):
        assert of_photos[name].tolist() == pytest.approx(of_masks[name].tolist())
    # The masks are measured in the field of view that they were predicted in.
    assert of_masks.density[0] == pytest.approx(lined(0, ROWS.shape)[1][:, :96].mean())


def test_processes_write_what_threads_do_and_name_a_bad_file(masks, tmp_path, monkeypatch):
    (tmp_path / "sizes.csv").write_text("image,pixel_size\na,0.1mm\nc,0.2mm\n")

    def written(out):
        with pytest.raises(rsnet.RsnetError, match=r"b_mask\.png: has no row"):
            rsnet.measure_files(["masks"], out=out, pixel_size="sizes.csv", rings="2mm", centre="60,50")
        return {path.name: path.read_bytes() for path in (tmp_path / out).glob("*.*") if path.is_file()}

    in_threads = written("threads")
    monkeypatch.setattr(measuring, "_PROCESSES_FROM", 2)
    monkeypatch.setattr(measuring, "_PROCESSES", 2)
    assert written("processes") == in_threads and len(in_threads) == 9
