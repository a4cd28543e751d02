import gzip
import struct
import zlib

import imagecodecs
import numpy as np
import pytest
import tifffile
from etils import epath
from helpers import label, photo, save
from PIL import Image, ImageOps
from scipy import ndimage

from rsnet import RsnetError, read_mask, read_photo
from rsnet.data.dataset import read_example
from rsnet.data.samples import Sample

MASK, PHOTO = label(0), photo(0)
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
    "ringing.jpg": GREY,
    "red_ringing.jpg": coloured((255, 0, 0), (0, 0, 0)),
}


@pytest.mark.parametrize("name", MASK_FILES)
def test_every_form_gives_the_same_mask(tmp_path, name):
    path = save(tmp_path / name, MASK_FILES[name], **({"quality": 90} if name.endswith("jpg") else {}))
    np.testing.assert_array_equal(read_mask(path), MASK)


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


@pytest.mark.parametrize("factor", [257, 4095 / 255], ids=["16 bits", "12 in 16"])
def test_deep_photos(tmp_path, factor):
    deep = np.rint(PHOTO * float(factor)).astype(np.uint16)
    (tmp_path / "rgb.png").write_bytes(imagecodecs.png_encode(deep))
    tifffile.imwrite(tmp_path / "rgb.tif", deep, compression="lzw")
    for name in ("rgb.png", "rgb.tif"):
        np.testing.assert_array_equal(read_photo(tmp_path / name), PHOTO)
    np.testing.assert_array_equal(read_photo(save(tmp_path / "grey.png", deep[..., 0])), PHOTO[..., [0, 0, 0]])


def test_grey_alpha_and_cmyk_photos(tmp_path):
    image = Image.fromarray(PHOTO)
    np.testing.assert_array_equal(read_photo(save(tmp_path / "grey.png", PHOTO[..., 1])), PHOTO[..., [1, 1, 1]])
    for mode, name in (("RGBA", "alpha.png"), ("CMYK", "ink.tif")):
        np.testing.assert_array_equal(read_photo(save(tmp_path / name, image.convert(mode))), PHOTO)


def turned(path, pixels, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return epath.Path(save(path, pixels, exif=exif))


@pytest.mark.parametrize("extension", ["png", "jpg", "tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_matches_pillow(tmp_path, extension, orientation):
    path = turned(tmp_path / f"a.{extension}", PHOTO, orientation)
    with path.open("rb") as file:
        np.testing.assert_array_equal(read_photo(path), ImageOps.exif_transpose(Image.open(file)))


@pytest.mark.parametrize("drawn_upright", [True, False])
def test_a_turned_photo_stays_aligned_with_its_mask(tmp_path, drawn_upright):
    mask = epath.Path(save(tmp_path / "mask.png", np.rot90(GREY, -1) if drawn_upright else GREY))
    example = read_example(Sample("a", turned(tmp_path / "a.png", GREY, 6), mask))
    np.testing.assert_array_equal(example.photo[..., 0] > 0, example.label)


def huge_header():
    header = b"IHDR" + struct.pack(">IIBBBBB", 12_000, 12_000, 8, 0, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n\0\0\0\x0d" + header + struct.pack(">I", zlib.crc32(header)) + b"\0\0\0\0IDAT"


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda content: content[: len(content) // 2], "damaged"),
        (lambda _: b"", "empty"),
        (lambda _: b"some text", "not a readable image"),
        (lambda _: b"version https://git-lfs.github.com/spec/v1\noid sha256:0", "Git LFS"),
        (lambda _: huge_header(), "128 megapixels"),
    ],
)
def test_bad_files_are_named(tmp_path, spoil, cause):
    path = save(tmp_path / "bad.png", PHOTO)
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(RsnetError, match=f"bad.png: .*{cause}"):
        read_photo(path)
