import gzip
import json
import re
import shlex

import numpy as np
import pytest
from etils import epath
from helpers import label, photo, save
from PIL import Image
from scipy import ndimage

import rsnet
from rsnet import RsnetError, read_mask
from rsnet.data import labels, masks
from rsnet.data.images import Decoded
from rsnet.data.options import DataOptions

MASK = label(0)
GREY = MASK * np.uint8(255)


def coloured(on, off):
    return np.where(MASK[..., None], np.uint8(on), np.uint8(off))


def paletted(indices, *colours):
    image = Image.fromarray(indices.astype(np.uint8))
    image.putpalette(np.ravel(colours).tolist())
    return image


MASK_FILES = {
    "ones.png": MASK.astype(np.uint8),
    "grey.png": GREY,
    "grey.ppm": GREY,
    "bit.png": MASK,
    "bit.tif": MASK,
    "deep.png": MASK * np.uint16(65535),
    "deep_ones.png": MASK.astype(np.uint16),
    "float.tif": MASK.astype(np.float32),
    "palette.png": paletted(MASK, (0, 0, 0), (128, 0, 0)),
    "reversed.png": paletted(~MASK, (255, 255, 255), (0, 0, 0)),
    "nearly.gif": paletted(MASK, (4, 2, 4), (252, 254, 252)),
    "viridis.png": coloured((253, 231, 36), (68, 1, 84)),
    "rgb.png": coloured((255, 255, 255), (0, 0, 0)),
    "red.png": coloured((255, 0, 0), (0, 0, 0)),
    "blue.bmp": coloured((0, 0, 255), (0, 0, 0)),
    "opaque.png": coloured((255, 255, 255, 255), (0, 0, 0, 255)),
    "black_on_clear.png": coloured((0, 0, 0, 255), (255, 255, 255, 0)),
    "faint_red_on_clear.png": coloured((255, 0, 0, 100), (0, 0, 0, 0)),
    "grey_on_clear.png": coloured((40, 255), (0, 0)),
    "ringing.jpg": GREY,
    "red_ringing.jpg": coloured((255, 0, 0), (0, 0, 0)),
}


@pytest.mark.parametrize("name", MASK_FILES)
def test_every_form_gives_the_same_mask(tmp_path, name):
    path = save(tmp_path / name, MASK_FILES[name], **({"quality": 90} if name.endswith("jpg") else {}))
    np.testing.assert_array_equal(read_mask(path), MASK)


@pytest.mark.parametrize("quality", [75, 100])
def test_a_jpeg_that_was_saved_again_as_png(tmp_path, quality):
    once = Image.open(save(tmp_path / "once.jpg", GREY, quality=quality))
    np.testing.assert_array_equal(read_mask(save(tmp_path / "twice.png", once)), MASK)


def test_a_blurred_label_is_not_several_classes(tmp_path):
    wide = np.pad(np.kron(MASK, np.ones((5, 5))), 80)
    blurred = (255 * ndimage.gaussian_filter(wide, 2)).astype(np.uint8)
    assert (read_mask(save(tmp_path / "blurred.png", blurred)) != (blurred > 127)).mean() < 0.001


def test_soft_edges_are_cut_halfway(tmp_path):
    big = np.kron(MASK, np.ones((4, 4)))
    soft = (255 * ndimage.gaussian_filter(big, 0.8)).astype(np.uint8)
    assert (read_mask(save(tmp_path / "soft.png", soft)) != big).mean() < 0.002


def test_gzip_and_blank_masks(tmp_path):
    (tmp_path / "a.ppm.gz").write_bytes(gzip.compress(save(tmp_path / "a.ppm", GREY).read_bytes()))
    np.testing.assert_array_equal(read_mask(tmp_path / "a.ppm.gz"), MASK)
    for name in ("blank.png", "blank.jpg"):
        assert not read_mask(save(tmp_path / name, 0 * GREY)).any()


CLASSES = MASK * (1 + (np.arange(MASK.shape[1]) > 30))


@pytest.mark.parametrize(
    ("pixels", "named", "choice", "expected"),
    [
        (CLASSES.astype(np.uint8), "values 0, 1, 2", "2", CLASSES == 2),
        (CLASSES.astype(np.uint8), "--foreground nonzero", "nonzero", MASK),
        (np.uint8([(0, 0, 0), (255, 0, 0), (0, 255, 0)])[CLASSES], "#ff0000", "#ff0000", CLASSES == 1),
        (paletted(CLASSES, (0, 0, 0), (128, 0, 0), (0, 128, 0)), "2 = #008000", "1,2", MASK),
        (255 - GREY, "--foreground dark", "dark", MASK),
        (coloured((255, 0, 0), (255, 255, 255)), "mostly bright", "dark", MASK),
        (np.full_like(GREY, 255), "mostly bright", "dark", MASK & False),
    ],
)
def test_ambiguous_masks_name_their_values_and_the_option(tmp_path, pixels, named, choice, expected):
    path = save(tmp_path / "mask.png", pixels)
    with pytest.raises(RsnetError, match=named):
        read_mask(path)
    np.testing.assert_array_equal(read_mask(path, choice), expected)


def test_classes_in_a_jpeg_are_refused(tmp_path):
    with pytest.raises(RsnetError, match="several classes"):
        read_mask(save(tmp_path / "mask.jpg", np.kron(CLASSES * 127, np.ones((3, 3))).astype(np.uint8)))


def label_set(folder, pictures, suffix=".png", **options):
    paths = [epath.Path(save(folder / f"{number}{suffix}", pixels)) for number, pixels in enumerate(pictures)]
    return labels.LabelSet(paths, DataOptions(**options)), paths


def read_all(folder, pictures, suffix=".png", **options):
    found, paths = label_set(folder, pictures, suffix, **options)
    return [found.read(path) for path in paths]


def follow_advice(folder, pictures):
    """Reads a set with the first options that its refusal suggests."""
    with pytest.raises(RsnetError) as refusal:
        label_set(folder, pictures)
    assert str(refusal.value).count("Say") == 1
    words = shlex.split(re.search(r"Say (.*?) (for|if) ", str(refusal.value))[1])
    return read_all(folder, pictures, **{name[2:]: value for name, value in zip(words[::2], words[1::2], strict=True)})


def bars(count, thickness):
    ids = np.zeros((8 * count + 8, 64), np.uint16 if count > 254 else np.uint8)
    for number in range(count):
        ids[8 * number + 4 : 8 * number + 4 + thickness, 8:56] = number + 1
    return ids


def with_rim(values):
    return np.where(values, values, 255 * ndimage.binary_dilation(values, iterations=2)).astype(np.uint8)


@pytest.mark.parametrize("ids", [bars(3, 2), bars(20, 1), bars(20, 2), bars(200, 2), bars(300, 3), 12 * bars(20, 2)])
def test_instance_ids_are_not_soft_edges(tmp_path, ids):
    np.testing.assert_array_equal(follow_advice(tmp_path, [ids, ids])[0].any, ids > 0)
    assert not masks.is_probability(Decoded(ids))


@pytest.mark.parametrize("values", [MASK, CLASSES, bars(120, 2)], ids=["one class", "two", "instances"])
@pytest.mark.parametrize("has_palette", [False, True])
def test_advice_ignores_a_rim(tmp_path, values, has_palette):
    picture = with_rim(values)
    palette = [(0, 0, 0), *((128, index, 0) for index in range(254)), (224, 224, 192)]
    found = follow_advice(tmp_path, [paletted(picture, *palette) if has_palette else picture] * 2)[0]
    np.testing.assert_array_equal(found.any, values > 0)
    np.testing.assert_array_equal(found.ignored, picture == 255)


def test_an_ignored_index_may_have_the_colour_of_the_background(tmp_path):
    palette = [(0, 0, 0), (128, 64, 128), *[(0, 0, 0)] * 254]
    rimmed, plain = follow_advice(tmp_path, [paletted(with_rim(MASK), *palette), paletted(MASK, *palette)])
    np.testing.assert_array_equal([rimmed.any, plain.any, rimmed.ignored], [MASK, MASK, with_rim(MASK) == 255])


@pytest.mark.parametrize(
    "colours",
    [
        [((250, 250, 55), (120, 70, 30)), ((255, 255, 255), (0, 0, 0))],
        [((255, 0, 0), (255, 255, 255)), ((0, 0, 0), (255, 255, 255))],
    ],
)
def test_advice_for_files_in_different_colours(tmp_path, colours):
    assert all((found.any == MASK).all() for found in follow_advice(tmp_path, [coloured(*pair) for pair in colours]))


def test_advice_picks_the_value_that_every_file_has(tmp_path):
    plain = 1 + MASK.astype(np.uint8)
    pieces = np.where(~MASK & (np.arange(56) > 40), 3, plain).astype(np.uint8)
    for found in follow_advice(tmp_path, [plain, pieces, pieces]):
        np.testing.assert_array_equal(found.any, MASK)


def test_classes_that_never_share_a_file_are_refused(tmp_path):
    first, second = MASK.astype(np.uint8), 2 * MASK.astype(np.uint8)
    assert all((found.any == MASK).all() for found in follow_advice(tmp_path, [first, second]))
    a, b = read_all(tmp_path, [first, second], classes={"a": 1, "b": 2})
    np.testing.assert_array_equal([a.masks, b.masks], [[MASK, MASK & False], [MASK & False, MASK]])


def test_spellings_of_black_and_white_mix(tmp_path):
    names = ["ones.png", "grey.png", "bit.png", "deep.png", "reversed.png", "nearly.gif", "rgb.png", "ringing.jpg"]
    paths = [epath.Path(save(tmp_path / name, MASK_FILES[name], quality=90)) for name in names]
    found = labels.LabelSet(paths)
    for path in paths:
        np.testing.assert_array_equal(found.read(path).any, MASK, path.name)


def test_classes_overlap_and_take_colours(tmp_path):
    picture = np.uint8([(0, 0, 0), (255, 0, 0), (0, 255, 0), (0, 0, 255)])[CLASSES + (CLASSES > 0) * label(1)]
    red, green, blue = np.moveaxis(picture > 0, 2, 0)
    found, (path,) = label_set(tmp_path, [picture], classes={"vein": "#0000FF,#00ff00", "artery": "#ff0000, #00ff00"})
    np.testing.assert_array_equal(found.read(path).masks, [red | green, blue | green])
    assert found.meaning.describe() == "artery #00ff00, #ff0000; vein #0000ff, #00ff00; background 0"
    assert labels.Meaning.from_json(json.loads(json.dumps(found.meaning.to_json()))) == found.meaning


@pytest.mark.parametrize("foreground", ["", "bright"])
@pytest.mark.parametrize(("on", "off"), [((250, 250, 55), (120, 70, 30)), ((0, 0, 0, 255), (255, 255, 255, 0))])
def test_a_blank_mask_is_blank_on_any_ground(tmp_path, foreground, on, off):
    drawn, blank = read_all(tmp_path, [coloured(on, off), coloured(off, off)], foreground=foreground)
    assert (drawn.any == MASK).all() and not blank.any.any()
    assert not read_mask(tmp_path / "1.png", foreground).any()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"foreground": "1"}, "1 occurs in no label, which hold values 0, 255"),
        ({"classes": {"a": "255", "b": "#ff0000"}}, "#ff0000 occurs in no label"),
        ({"ignore": "255"}, "leaves no foreground"),
        ({"ignore": "255", "foreground": "255"}, "both"),
        ({"foreground": "white"}, "must be dark, bright"),
    ],
)
def test_options_that_do_not_fit_the_set_are_refused(tmp_path, options, cause):
    with pytest.raises(RsnetError, match=cause):
        label_set(tmp_path, [GREY, GREY], **options)


@pytest.mark.parametrize("foreground", ["", "bright"])
@pytest.mark.parametrize("width", [64, 120])
def test_fields_of_view_are_not_labels(tmp_path, foreground, width):
    disc = np.hypot(*(np.indices((64, width)) - np.array([32, width / 2])[:, None, None])) < 31
    with pytest.raises(RsnetError, match="fields of view"):
        label_set(tmp_path, [disc, disc], foreground=foreground)


def test_one_odd_file_costs_only_itself(tmp_path):
    wide = np.arange(56) * np.ones((40, 1)) < 33
    found, paths = label_set(tmp_path, [GREY, GREY, wide, 255 - GREY, (127 * CLASSES).astype(np.uint8)])
    np.testing.assert_array_equal([found.read(path).any for path in paths[:3]], [MASK, MASK, wide])
    for path, cause in zip(paths[3:], ("mostly bright, unlike", "several classes"), strict=True):
        with pytest.raises(RsnetError, match=f"{path.name}: {cause}"):
            found.read(path)


def test_dark_does_not_fill_labels_that_are_white_on_black(tmp_path):
    with pytest.raises(RsnetError, match=r"mostly dark; .* say --foreground bright"):
        read_all(tmp_path, [GREY, GREY], foreground="dark")
    drawn, blank = read_all(tmp_path, [255 - GREY, np.full_like(GREY, 255)], foreground="dark")
    assert (drawn.any == MASK).all() and not blank.any.any()


def test_faint_shades_are_cut_where_the_set_is(tmp_path):
    soft = (255 * ndimage.gaussian_filter(np.kron(MASK, np.ones((4, 4))), 0.8)).astype(np.uint8)
    speck = np.zeros_like(soft)
    speck[5, 5] = 40
    _, faint, dot = read_all(tmp_path, [soft, soft // 3, speck])
    assert not faint.any.any() and not dot.any.any()


@pytest.mark.parametrize("grain", [0, 2])
def test_a_photo_is_no_label(tmp_path, grain):
    with pytest.raises(RsnetError, match="is a photo"):
        read_mask(save(tmp_path / "photo.png", ndimage.gaussian_filter(photo(0), (grain, grain, 0))), "bright")


def test_jpeg_values_cannot_be_picked(tmp_path):
    with pytest.raises(RsnetError, match="JPEG compression changes values"):
        label_set(tmp_path, [GREY], ".jpg", ignore="128")
    with pytest.raises(RsnetError, match="destroyed"):
        read_mask(save(tmp_path / "ones.jpg", np.kron(MASK, np.ones((4, 4), np.uint8)), quality=95))


def test_named_classes():
    other = label(1)
    drawn = Decoded(np.stack([MASK, other, label(2)], axis=2), class_names=("Crack", "spall", "__ignore__"))
    empty = Decoded(np.zeros((*MASK.shape, 0), bool), class_names=())
    surveyed = {"a": labels.survey(drawn, "a"), "b": labels.survey(empty, "b")}
    with pytest.raises(RsnetError, match=r"several classes \(Crack, spall\)"):
        labels.decide(surveyed)
    for options, expected in (
        ({"foreground": "crack"}, [MASK]),
        ({"foreground": "nonzero"}, [MASK | other]),
        ({"classes": {"crack": "", "spall": "spall"}}, [MASK, other]),
    ):
        meaning = labels.decide(surveyed, DataOptions(**options)).meaning
        np.testing.assert_array_equal(meaning.read(drawn).masks, expected & ~label(2))
        np.testing.assert_array_equal(meaning.read(drawn).ignored, label(2))
        assert not meaning.read(empty).any.any()


def test_an_array_may_have_a_channel_for_each_class():
    planes, options = np.stack([MASK, label(1), label(2)]), DataOptions(classes={"a": 0, "b": 1, "c": 2})
    for array in (planes, np.moveaxis(planes, 0, 2)):
        np.testing.assert_array_equal(labels.read_array(array, options).masks, planes)
        assert not labels.read_array(array & False, options).any.any()
    np.testing.assert_array_equal(labels.read_array(np.stack([~MASK, MASK]) * 1.0).any, MASK)


@pytest.mark.parametrize("array", [MASK, ~MASK, GREY, MASK * 1.0, MASK[None], MASK[..., None] * np.int64(7)])
def test_in_an_array_the_higher_value_is_the_foreground(array):
    np.testing.assert_array_equal(labels.read_array(array).any, np.squeeze(array) > 0)


@pytest.mark.parametrize("white", [np.uint8(1), np.uint8(255), np.float32(1)])
@pytest.mark.parametrize("present", [(1, 2, 3), (1,), (3,)])
def test_the_last_of_four_one_hot_channels_is_not_transparency(tmp_path, white, present):
    numbers = np.zeros((40, 56), int)
    for number in present:
        numbers[9 * number : 9 * number + 3] = number
    np.save(tmp_path / "label.npy", np.moveaxis(np.eye(4)[numbers], 2, 0).astype(white.dtype) * white)
    np.testing.assert_array_equal(rsnet.read_mask(tmp_path / "label.npy", str(present[0])), numbers == present[0])


@pytest.mark.parametrize("count", [2, 4])
def test_masks_of_several_classes_are_not_read_as_the_last_one(tmp_path, count):
    np.save(tmp_path / "label.npy", np.dstack([label(seed) for seed in range(count)]) * np.uint8(255))
    with pytest.raises(rsnet.RsnetError, match="several classes"):
        rsnet.read_mask(tmp_path / "label.npy")
    np.testing.assert_array_equal(rsnet.read_mask(tmp_path / "label.npy", "0"), label(0))


@pytest.mark.parametrize(("ink", "ground"), [((255, 0, 0), 0), ((255, 0, 0), 255), ((0, 0, 0), 255), ((255,) * 3, 0)])
def test_erased_strokes_under_transparency_are_background(tmp_path, ink, ground):
    colours = np.where((label(0) | label(1))[..., None], ink, ground)
    path = save(tmp_path / "label.png", np.dstack([colours, 255 * label(0)]).astype(np.uint8))
    np.testing.assert_array_equal(rsnet.read_mask(path), label(0))
