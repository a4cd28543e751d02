import base64
import copy
import json
import random

import cv2
import numpy as np
import pytest
from etils import epath
from helpers import edge_cases, masks, photo, save
from hypothesis import given
from PIL import Image, ImageDraw
from pycocotools import mask as coco_masks
from pycocotools.coco import COCO
from scipy import ndimage

from rsnet import RsnetError
from rsnet.data import images, inputs
from rsnet.data.annotations import coco, labelme, reading
from rsnet.data.dataset import Dataset
from rsnet.data.options import DataOptions, Patterns

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:pycocotools")
HEIGHT, WIDTH = 40, 56
SQUARE = [[10, 10], [30, 10], [30, 30], [10, 30]]
HOLE = [[15, 15], [20, 15], [20, 20], [15, 20]]


def write(path, content):
    path = epath.Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    content = content if isinstance(content, str | bytes) else json.dumps(content)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def decoded(path, content, **fields):
    """The masks of a file's first photo, by class."""
    annotation = reading.read(write(path, content))[0]
    vars(annotation).update(fields)
    found = annotation.decode()
    return dict(zip(found.class_names, np.moveaxis(found.pixels, 2, 0), strict=True))


def block(top, bottom, left, right):
    mask = np.zeros((HEIGHT, WIDTH), bool)
    mask[top:bottom, left:right] = True
    return mask


def polygons(count):
    """Some cross themselves, and some leave the frame."""
    rng = np.random.default_rng(0)
    return [rng.uniform(-8, 64, (rng.integers(3, 9), 2)).round(rng.integers(3)) for _ in range(count)]


def by_pycocotools(corners):
    return coco_masks.decode(coco_masks.frPyObjects([np.ravel(corners).tolist()], HEIGHT, WIDTH))[..., 0] > 0


def labelme_file(*shapes, name="0.jpg"):
    shapes = [{"label": label, "shape_type": kind, "points": points} for label, kind, points in shapes]
    return {"shapes": shapes, "imagePath": name, "imageHeight": HEIGHT, "imageWidth": WIDTH}


def coco_file(*segmentations, names=("0.jpg",)):
    return {
        "categories": [{"id": 0, "name": "unused"}, {"id": 7, "name": "crack"}],
        "images": [{"id": i, "file_name": name, "height": HEIGHT, "width": WIDTH} for i, name in enumerate(names)],
        "annotations": [{"image_id": "0", "category_id": 7.0, "segmentation": one} for one in segmentations],
    }


def cvat_file(body, more=""):
    return f'<annotations><image name="0.jpg" width="{WIDTH}" height="{HEIGHT}">{body}</image>{more}</annotations>'


def studio_file(kind, **value):
    region = {"type": kind, "original_width": WIDTH, "original_height": HEIGHT, "value": {kind: ["crack"], **value}}
    return [{"data": {"image": "/data/upload/3/0a1b2c3d-0.jpg"}, "annotations": [{"result": [region]}]}]


def brush(mask):
    """Label Studio's bit stream, with one repeating run for each pixel."""
    runs = "".join(f"100{3:03b}{255 * int(value):08b}" for value in mask.ravel())
    bits = f"{4 * mask.size:032b}{7:05b}{2:04b}{3:04b}{7:04b}{15:04b}{runs}"
    return np.packbits([int(bit) for bit in bits]).tolist()


def test_coco_polygons_match_pycocotools(tmp_path):
    for corners in polygons(200):
        found = decoded(tmp_path / "a.json", coco_file([corners.ravel().tolist()]))
        np.testing.assert_array_equal(found["crack"], by_pycocotools(corners))


def test_coco_runs_match_pycocotools(tmp_path):
    for mask in map(by_pycocotools, polygons(20)):
        packed = coco_masks.encode(np.asfortranarray(mask.astype(np.uint8)))["counts"].decode()
        changes = np.flatnonzero(np.diff(mask.T.ravel(), prepend=False))
        for counts in (packed, np.diff([0, *changes, mask.size]).tolist()):
            found = decoded(tmp_path / "a.json", coco_file({"counts": counts, "size": [HEIGHT, WIDTH]}))
            np.testing.assert_array_equal(found["crack"], mask)


def by_pillow(corners, shape=(HEIGHT, WIDTH)):
    """LabelMe's own export."""
    canvas = Image.new("L", shape[::-1])
    ImageDraw.Draw(canvas).polygon(np.ravel(corners).tolist(), outline=1, fill=1)
    return np.asarray(canvas) > 0


def by_opencv(corners):
    """What Ultralytics trains on."""
    return cv2.fillPoly(np.zeros((HEIGHT, WIDTH), np.uint8), [np.int32(corners)], 1) > 0


def as_labelme_and_yolo(folder, corners):
    text = "0 " + " ".join(map(str, (np.array(corners) / [WIDTH, HEIGHT]).ravel()))
    yield decoded(folder / "0.json", labelme_file(("0", "polygon", np.array(corners).tolist())))["0"]
    yield decoded(folder / "0.txt", text, size=(HEIGHT, WIDTH))["0"]


def test_labelme_and_yolo_polygons_differ_from_their_tools_only_along_the_edge(tmp_path):
    rng, around = np.random.default_rng(0), np.ones((3, 3))
    for _ in range(30):
        angles = np.linspace(0, 2 * np.pi, 8, endpoint=False) + rng.uniform(0, 0.4, 8)
        corners = [28, 20] + rng.uniform(9, 18, (8, 1)) * np.c_[np.cos(angles), np.sin(angles)]
        for found, theirs in zip(as_labelme_and_yolo(tmp_path, corners), (by_pillow, by_opencv), strict=True):
            np.testing.assert_array_equal(found, by_pycocotools(corners))
            is_edge = ndimage.binary_dilation(found, around) & ~ndimage.binary_erosion(found, around)
            assert (found != theirs(corners))[~is_edge].sum() <= 2  # Sharp tips reach a little farther.


def test_a_hairline_stays_a_connected_line(tmp_path):
    corners = [[2, 3.1], [50, 30.1], [54, 30], [54, 36], [48, 36], [50, 30.4], [2, 3.4]]
    assert ndimage.label(by_pycocotools(corners), np.ones((3, 3)))[1] > 5
    for found in as_labelme_and_yolo(tmp_path, corners):
        assert ndimage.label(found, np.ones((3, 3)))[1] == 1 and found[3, 2] and found.sum() < 110


def test_labelme_shapes(tmp_path):
    line, drawn = [[2.5, 3.5], [40.2, 20.7], [50, 5]], Image.new("L", (WIDTH, HEIGHT))
    ImageDraw.Draw(drawn).line([tuple(point) for point in line], fill=1, width=3)
    content = labelme_file(
        ("ring", "polygon", SQUARE),
        ("_background_", "polygon", HOLE),
        ("box", "rectangle", [[9, 8], [2, 1]]),
        ("round", "circle", [[20, 20], [23, 24]]),
        ("line", "linestrip", line),
    )
    patch = base64.b64encode(images.encode(np.ones((2, 3), bool))).decode()
    content["shapes"].append({"label": "patch", "shape_type": "mask", "points": [[4, 5], [6, 6]], "mask": patch})
    found = decoded(tmp_path / "0.json", content, line_width=3)
    np.testing.assert_array_equal(found["ring"], block(10, 30, 10, 30) & ~block(15, 20, 15, 20))
    np.testing.assert_equal([found[name] for name in ("box", "patch")], [block(1, 8, 2, 9), block(5, 7, 4, 7)])
    np.testing.assert_array_equal(found["line"], np.asarray(drawn) > 0)
    assert found["round"].sum() == pytest.approx(25 * np.pi, abs=5) and found["round"][17:23, 17:23].all()
    with pytest.raises(RsnetError, match="--line-width 3"):
        decoded(tmp_path / "0.json", content)


def test_cvat_shapes(tmp_path):
    corners = polygons(1)[0]
    found = decoded(
        tmp_path / "annotations.xml",
        cvat_file(
            '<box label="background" xtl="15" ytl="15" xbr="20" ybr="20" z_order="1"/>'
            '<box label="ring" xtl="10" ytl="10" xbr="30" ybr="30"/><tag label="wet"/>'
            f'<polygon label="any" z_order="2" points="{";".join(f"{x},{y}" for x, y in corners)}"/>'
            '<box label="turned" xtl="40" ytl="18" xbr="50" ybr="22" rotation="90"/>'
            '<mask label="patch" rle="1, 2, 3" left="4" top="5" width="3" height="2"/>'
        ),
    )
    np.testing.assert_array_equal(found["ring"], block(10, 30, 10, 30) & ~block(15, 20, 15, 20))
    np.testing.assert_array_equal(found["any"], by_pycocotools(corners))
    np.testing.assert_array_equal(found["turned"], block(15, 25, 43, 47))
    np.testing.assert_array_equal(found["patch"], block(5, 6, 5, 7))


def test_label_studio_regions(tmp_path):
    expected = block(10, 30, 14, 28)
    for content in (
        studio_file("polygonlabels", points=[[25, 25], [50, 25], [50, 75], [25, 75]]),
        studio_file("rectanglelabels", x=25, y=25, width=25, height=50, rotation=0),
        studio_file("brushlabels", rle=brush(expected)),
    ):
        np.testing.assert_array_equal(decoded(tmp_path / "a.json", content)["crack"], expected)


def assert_reads_back(folder, mask):
    classes = {"a": mask, "b": ~mask | np.roll(mask, 1)}
    present = {name: own for name, own in classes.items() if own.any()}
    path = folder / "a.json"
    np.testing.assert_equal(decoded(path, labelme.encode(classes, "a.png")), present)
    np.testing.assert_equal(decoded(path, coco.encode([coco.describe(classes, "a.png")])), present)
    pieces = [by_pillow(one["points"], mask.shape) for one in json.loads(labelme.encode({"a": mask}, ""))["shapes"]]
    np.testing.assert_array_equal(sum(pieces, np.zeros(mask.shape)), mask)
    theirs = COCO(path)
    for number, own in enumerate(classes.values(), 1):
        pieces = map(theirs.annToMask, theirs.loadAnns(theirs.getAnnIds(catIds=[number])))
        np.testing.assert_array_equal(sum(pieces, np.zeros(mask.shape)), own)


@given(mask=masks)
def test_written_shapes_give_the_same_masks(tmp_path_factory, mask):
    assert_reads_back(tmp_path_factory.mktemp("written"), mask)


def test_written_shapes_at_the_extremes_and_as_editable_polygons(tmp_path):
    for mask in edge_cases():
        assert_reads_back(tmp_path, mask)
    ring = block(10, 31, 10, 31) & ~block(15, 21, 15, 21)
    [shape] = json.loads(labelme.encode({"crack": ring}, "a.png"))["shapes"]
    assert shape["shape_type"] == "polygon" and len(shape["points"]) < 25


EXPORTS = {
    "LabelMe": {"0.json": labelme_file(("crack", "polygon", SQUARE), name="old.jpg"), "1.json": labelme_file()},
    "LabelMe, renamed": {
        "a.json": labelme_file(("crack", "polygon", SQUARE), name="..\\x\\0.jpg"),
        "1.json": labelme_file(),
    },
    "COCO": {"_annotations.coco.json": coco_file([np.ravel(SQUARE).tolist()], names=("C:\\me\\0.jpg", "1.JPG"))},
    "CVAT": {
        "../annotations.xml": cvat_file(
            '<box label="crack" xtl="10" ytl="10" xbr="30" ybr="30"/>', '<image name="1.jpg"/>'
        )
    },
    "YOLO": {"../labels/0.txt": "0 .18 .25 .54 .25 .54 .75 .18 .75\r\n", "../data.yaml": "names: {0: crack}"},
    "Label Studio": {
        "../export.json": [
            *studio_file("rectanglelabels", x=18, y=25, width=36, height=50),
            {"data": {"image": "/data/local-files/?d=set/1.jpg"}, "annotations": [{"result": []}]},
        ]
    },
}


@pytest.mark.parametrize("export", EXPORTS)
def test_exports_pair_with_their_photos_and_keep_empty_ones(tmp_path, export):
    for seed in range(2):
        save(tmp_path / f"images/{seed}.jpg", photo(seed))
    write(tmp_path / "notes.json", {"camera": "x"})
    for name, content in EXPORTS[export].items():
        write(tmp_path / "images" / name, content)
    for data in (tmp_path, Patterns(str(tmp_path / "images"), str(tmp_path))):
        dataset = Dataset(data, DataOptions(classes={"damage": "crack"}))
        assert [sample.name for sample in dataset.samples] == ["images/0.jpg", "images/1.jpg"]
        assert dataset[0].label[12:29, 12:29].all() and dataset[0].label.sum() <= 21 * 21
        assert not dataset[1].label.any() and export.split(",")[0] in dataset.rule[0]
    assert len(inputs.find_labels(tmp_path).sources) == 2


def test_coco_files_give_splits_and_boxes_are_not_outlines(tmp_path):
    for seed, split in enumerate(("train", "val")):
        save(tmp_path / f"images/{seed}.jpg", photo(seed))
        content = coco_file([np.ravel(SQUARE).tolist()], names=(f"{seed}.jpg",))
        write(tmp_path / f"annotations/instances_{split}2017.json", content)
    assert [sample.split for sample in Dataset(tmp_path).samples] == ["train", "val"]
    write(tmp_path / "annotations/instances_val2017.json", coco_file([], names=("1.jpg",)))
    with pytest.raises(RsnetError, match=r"1\.jpg.*bounding box"):
        Dataset(tmp_path)


def test_a_damaged_yolo_file_is_not_an_empty_label(tmp_path):
    for seed, text in enumerate(("0 .1 .1 .5 .1 .5 .5", "0,1 0,2", "0 10 10 30 10 30 30")):
        save(tmp_path / f"images/{seed}.jpg", photo(seed))
        write(tmp_path / f"labels/{seed}.txt", text)
    dataset = Dataset(tmp_path, strict=False)
    assert len(dataset) == 1 and "1.txt" in dataset.problems[0] and "fractions" in dataset.problems[1]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.xml", '<!DOCTYPE a [<!ENTITY b "c">]><annotations>&b;</annotations>', "entities"),
        ("a.json", '{"shapes": ' + "[" * 200_000, "nested too deeply"),
        ("a.json", labelme_file() | {"imageHeight": 10**6}, "outside the limits"),
        ("a.json", labelme_file(("a", "polygon", [[0, 0], [1e12, 0], [0, 1]])), "coordinates"),
        ("a.json", coco_file([[0, 0, 9e4, 9e4] * 100]), "outline is longer"),
        ("a.json", coco_file({"counts": [2**62] * 4 + [HEIGHT * WIDTH], "size": [HEIGHT, WIDTH]}), "add up"),
        ("a.json", labelme_file(*[(str(number), "polygon", SQUARE) for number in range(65)]), "65 classes"),
    ],
    ids=range(7),
)
def test_limits(tmp_path, name, content, message):
    with pytest.raises(RsnetError, match=message):
        decoded(tmp_path / name, content)


def test_a_file_past_the_size_limit_is_not_read(tmp_path):
    with (tmp_path / "a.json").open("wb") as file:
        file.truncate(reading.MAX_BYTES + 1)
    with pytest.raises(RsnetError, match="512 MB"):
        reading.read(epath.Path(tmp_path / "a.json"))


def with_one_value_replaced(content, rng):
    content = holder = copy.deepcopy(content)
    while True:
        key = rng.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
        if not (holder[key] and isinstance(holder[key], dict | list)) or rng.random() < 0.15:
            holder[key] = rng.choice([None, "", "x", -1, 0, 1e300, float("nan"), 10**30, [], [[]], {}, True, [1, "a"]])
            return content
        holder = holder[key]


def with_bytes_replaced(content, rng):
    content = bytearray((content if isinstance(content, str) else json.dumps(content)).encode())
    for _ in range(rng.randint(1, 3)):
        start = rng.randrange(len(content))
        content[start : start + rng.randint(0, 3)] = rng.choice([b"", b"-", b"9", b"e99", b"nan", b'"', b"\xff", b" "])
    return bytes(content)


def test_damaged_files_give_masks_or_a_message(tmp_path):
    source, rng, outcomes = save(tmp_path / "0.jpg", photo(0)), random.Random(0), set()
    packed = coco_masks.encode(np.asfortranarray(block(3, 9, 4, 20).astype(np.uint8)))["counts"].decode()
    samples = [(name.rpartition("/")[2], one) for export in EXPORTS.values() for name, one in export.items()]
    samples = [sample for sample in samples if sample[0] != "data.yaml"] + [
        ("a.json", labelme_file(("a", "circle", SQUARE[:2]), ("a", "line", SQUARE[:2]), ("b", "rectangle", HOLE))),
        ("a.json", coco_file({"counts": packed, "size": [HEIGHT, WIDTH]})),
        ("a.json", studio_file("brushlabels", rle=brush(block(1, 2, 3, 4))[:40])),
        ("a.xml", cvat_file('<mask label="a" rle="1, 2, 3" left="4" top="5" width="3" height="2"/>')),
        ("a.xml", cvat_file('<ellipse label="a" cx="9" cy="9" rx="3" ry="2" rotation="9"/>')),
    ]
    for name, content in samples * 60:
        damage = with_bytes_replaced if isinstance(content, str) or rng.random() < 0.3 else with_one_value_replaced
        try:
            for annotation in reading.read(write(tmp_path / name, damage(content, rng))):
                annotation.photo, annotation.line_width = source, 3
                outcomes.add(annotation.decode().pixels.dtype.name)
        except RsnetError:
            outcomes.add("refused")
    assert outcomes == {"bool", "refused"}
