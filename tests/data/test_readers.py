import gc
import gzip
import io
import struct
import sys
import threading
import zlib

import imagecodecs
import numpy as np
import pillow_heif
import pydicom
import pytest
import scipy.io
import tifffile
from etils import epath
from helpers import label, photo, save
from PIL import Image, ImageOps
from scipy import ndimage

from rsnet import RsnetError, read_mask, read_photo
from rsnet.data import formats, images
from rsnet.data.examples import read_example
from rsnet.data.samples import Sample

MASK, PHOTO = label(0), photo(0)
SHADES = PHOTO[..., 1]
DEEP = np.random.default_rng(0).integers(0, 65536, (40, 56, 5), np.uint16)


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
@pytest.mark.parametrize("orientation", range(2, 9))
@pytest.mark.parametrize("shape", [(96, 96), (80, 112)])
def test_a_turned_photo_stays_aligned_with_its_mask(tmp_path, shape, orientation, drawn_upright):
    lines = label(1, shape)
    stored = (photo(1, shape) // 4 + 150 - 40 * lines[..., None]).astype(np.uint8)
    upright = images.orient(lines, orientation)
    mask = epath.Path(save(tmp_path / "mask.png", upright if drawn_upright else lines))
    example = read_example(Sample("a", turned(tmp_path / "a.png", stored, orientation), mask))
    np.testing.assert_array_equal(example.label, upright)


def test_a_mask_that_fits_neither_way_is_refused(tmp_path):
    mask = epath.Path(save(tmp_path / "mask.png", MASK))
    with pytest.raises(RsnetError, match="without that tag"):
        read_example(Sample("a", turned(tmp_path / "a.png", PHOTO, 3), mask))


def written(write, *args, **options):
    write(file := io.BytesIO(), *args, **options)
    return file.getvalue()


def tiff(pixels, **options):
    return written(tifffile.imwrite, pixels, **options)


def picture(pixels, kind, mode=None, **options):
    return written(Image.fromarray(pixels).convert(mode).save, kind, **options)


def pages(*arrays, first_type=0):
    with tifffile.TiffWriter(file := io.BytesIO()) as writer:
        for number, array in enumerate(arrays):
            writer.write(array, subfiletype=0 if number else first_type)
    return file.getvalue()


def dicom(pixels, photometry, **fields):
    record = pydicom.Dataset()
    record.SOPClassUID = pydicom.uid.OphthalmicPhotography8BitImageStorage
    record.set_pixel_data(pixels, photometry, 8 * pixels.itemsize, generate_instance_uid=False)
    record.update({"SOPInstanceUID": "1.2.3", **fields})
    return written(record.save_as, enforce_file_format=True)


def dicom_of_jpeg(pixels):
    record = pydicom.dcmread(io.BytesIO(dicom(pixels, "RGB")))
    record.file_meta.TransferSyntaxUID, record.PhotometricInterpretation = pydicom.uid.JPEGBaseline8Bit, "YBR_FULL_422"
    record.PixelData = pydicom.encaps.encapsulate([picture(pixels, "JPEG", quality=95)])
    return written(record.save_as)


def heic(pixels):
    return written(pillow_heif.from_pillow(Image.fromarray(pixels)).save, quality=-1, chroma=444)


OPAQUE = np.full((40, 56, 1), 65535, np.uint16)
# Each file, and the pixels that it must give with its own channels and depth.
FILES = {
    "min-is-white": (tiff(65535 - DEEP[..., 0], photometric="miniswhite"), DEEP[..., :1]),
    "min-is-white, 8 bits": (tiff(255 - SHADES, photometric="miniswhite"), SHADES[..., None]),
    "thumbnail first": (pages(PHOTO[::8, ::8], PHOTO, first_type=1), PHOTO),
    "unmarked thumbnail": (pages(PHOTO[::8, ::8], PHOTO), PHOTO),
    "float": (tiff(PHOTO / 255.0, photometric="rgb"), PHOTO),
    "no data": (
        tiff(np.where(MASK, np.nan, SHADES).astype(np.float32), extratags=[(42113, "s", 0, "nan")]),
        (SHADES * ~MASK)[..., None],
    ),
    "half float, to 255": (tiff(PHOTO.astype(np.float16), photometric="rgb"), PHOTO),
    "tiled, big-endian": (tiff(DEEP[..., :3], tile=(16, 16), byteorder=">", compression="zlib"), DEEP[..., :3]),
    "planar": (tiff(np.moveaxis(PHOTO, 2, 0), photometric="rgb", planarconfig="separate"), PHOTO),
    "palette TIFF": (picture(SHADES, "TIFF", "P"), PHOTO[..., [1, 1, 1]]),
    "CMYK TIFF": (picture(PHOTO, "TIFF", "CMYK"), PHOTO),
    "fourth band": (tiff(DEEP[..., :4], photometric="rgb", extrasamples=["unspecified"]), DEEP[..., :4]),
    "fourth band called alpha": (tiff(DEEP[..., :4], photometric="rgb"), DEEP[..., :4]),
    "true alpha": (tiff(np.dstack([DEEP[..., :3], OPAQUE]), photometric="rgb"), DEEP[..., :3]),
    "five bands": (tiff(DEEP, photometric="minisblack", planarconfig="contig"), DEEP),
    "five bands, untagged": (tiff(DEEP), DEEP),
    "ImageJ channels": (tiff(np.moveaxis(DEEP, 2, 0), imagej=True, metadata={"axes": "CYX"}), DEEP),
    "OME channels": (tiff(np.moveaxis(DEEP[..., :2], 2, 0), ome=True, metadata={"axes": "CYX"}), DEEP[..., :2]),
    "12 bits in a PPM": (b"P6 56 40 65535\n" + (DEEP[..., :3] >> 4).astype(">u2").tobytes(), DEEP[..., :3] >> 4),
    "grey with alpha": (imagecodecs.png_encode(np.dstack([DEEP[..., :1], OPAQUE])), DEEP[..., :1]),
    "large profile": (picture(PHOTO, "PNG", icc_profile=bytes(1_500_000)), PHOTO),
    "JPEG 2000": (picture(PHOTO, "JPEG2000"), PHOTO),
    "deep JPEG 2000": (imagecodecs.jpeg2k_encode(DEEP[..., :3].copy(), level=0), DEEP[..., :3]),
    "BMP, gzipped": (gzip.compress(picture(PHOTO, "BMP"), mtime=0), PHOTO),
    "WebP": (picture(PHOTO, "WEBP", lossless=True), PHOTO),
    "GIF": (picture(SHADES // 2 * 2, "GIF"), PHOTO[..., [1, 1, 1]] // 2 * 2),
    "DICOM": (dicom(PHOTO, "RGB"), PHOTO),
    "inverted DICOM": (dicom(65535 - DEEP[..., 0], "MONOCHROME1"), DEEP[..., :1]),
    "npy, channels first": (written(np.save, np.moveaxis(DEEP, 2, 0)), DEEP),
    "npz": (written(np.savez_compressed, image=PHOTO, label=MASK, scale=[1, 2]), PHOTO),
    "MATLAB": (written(scipy.io.savemat, {"img": PHOTO, "note": "text", "n": 3}), PHOTO),
}
SMOOTH = ndimage.gaussian_filter(PHOTO, (2, 2, 0))
LOSSY = {
    "JPEG": picture(SMOOTH, "JPEG", quality=95),
    "AVIF": picture(SMOOTH, "AVIF", quality=95),
    "HEIC": heic(SMOOTH),
    "JPEG in DICOM": dicom_of_jpeg(SMOOTH),
    "JPEG in TIFF": tiff(SMOOTH, compression="jpeg"),
}


def stored(tmp_path, content):
    """The name says nothing about the format, as is the case with many real files."""
    (tmp_path / "file.png").write_bytes(content)
    return epath.Path(tmp_path / "file.png")


@pytest.mark.parametrize("name", FILES)
def test_formats_give_their_own_pixels(tmp_path, name):
    content, expected = FILES[name]
    path = stored(tmp_path, content)
    np.testing.assert_array_equal(read_photo(path, channels=None, bits=None), expected, strict=True)
    assert read_photo(path).shape == (40, 56, 3) and read_photo(path).dtype == np.uint8


@pytest.mark.parametrize("name", LOSSY)
def test_lossy_formats(tmp_path, name):
    decoded = images.decode(stored(tmp_path, LOSSY[name]))
    assert decoded.is_lossy and np.abs(images.to_photo(decoded) - SMOOTH.astype(int)).mean() < 3


@pytest.mark.parametrize("name", ["AVIF", "HEIC"])
def test_phone_formats_are_turned_once(tmp_path, name):
    (exif := Image.Exif())[0x0112] = 6
    image = Image.fromarray(SMOOTH)
    if name == "HEIC":
        content = written(pillow_heif.from_pillow(image).save, quality=-1, exif=exif.tobytes())
    else:
        content = written(image.save, "AVIF", quality=95, exif=exif)
    assert np.abs(read_photo(stored(tmp_path, content)) - np.rot90(SMOOTH, -1).astype(int)).mean() < 3


def test_deep_data_keeps_its_contrast():
    hot = SHADES * np.uint16(16)
    hot[3, 3] = hot[:, 20] = 65535
    assert np.abs(images.conform(hot[..., None]) - SHADES[..., None].astype(int))[hot < 65535].max() <= 1
    for narrow in (20000 + 4 * SHADES.astype(np.uint16), 1000 + SHADES.astype(np.uint16), SHADES - 1000.0):
        assert np.abs(images.to_photo(images.Decoded(narrow)) - SHADES[..., None].astype(int)).mean() < 12
    dull = 100 + SHADES[..., None] // 16
    np.testing.assert_array_equal(images.conform(dull * np.uint16(257), channels=1), dull)


def test_conform():
    assert images.conform(PHOTO) is PHOTO and images.conform(DEEP, 5, 16) is DEEP
    np.testing.assert_array_equal(images.conform(images.conform(PHOTO, bits=16)), PHOTO)
    assert np.abs(images.conform(PHOTO, 1)[..., 0] - np.int16(Image.fromarray(PHOTO).convert("L"))).max() <= 1
    with pytest.raises(RsnetError, match="has 3 channels, but 5 are needed"):
        images.conform(PHOTO, 5)


@pytest.mark.parametrize("compressed", [False, True])
def test_matlab_labels(tmp_path, compressed):
    cell = np.empty(1, object)
    cell[0] = {"Segmentation": 1 + MASK.astype(np.uint8), "Boundaries": label(1)}
    for content in ({"groundTruth": cell[0]}, {"groundTruth": cell}, {"bw": MASK}, {"image": PHOTO, "gt": 1.0 * MASK}):
        path = stored(tmp_path, written(scipy.io.savemat, content, do_compression=compressed))
        np.testing.assert_array_equal(read_mask(path), MASK)


def test_cfd_agrees_with_scipy(real_data):
    for path in sorted((real_data / "CFD/groundTruth").iterdir())[::10]:
        expected = scipy.io.loadmat(path, simplify_cells=True)["groundTruth"]["Segmentation"] == 2
        np.testing.assert_array_equal(read_mask(path, "2"), expected)


def test_spacing_and_map_coordinates(tmp_path):
    assert images.decode(stored(tmp_path, dicom(PHOTO, "RGB", PixelSpacing=[0.01, 0.02]))).spacing == (0.01, 0.02)
    keys = (1, 1, 0, 3, 1024, 0, 1, 1, 1025, 0, 1, 1, 3072, 0, 1, 32633)
    tags = [(33550, "d", 3, (0.5, 0.25, 0)), (33922, "d", 6, (2, 4, 0, 500, 900, 0)), (34735, "H", 16, keys)]
    decoded = images.decode(stored(tmp_path, tiff(PHOTO, extratags=tags)))
    assert (decoded.transform, decoded.spacing, decoded.epsg) == ((0.5, 0, 499, 0, -0.25, 901), (250, 500), 32633)


@pytest.mark.parametrize(
    ("module", "content", "extra"),
    [("pydicom", FILES["DICOM"][0], "dicom"), ("pillow_heif", LOSSY["HEIC"], "heic")],
    ids=["DICOM", "HEIC"],
)
def test_a_missing_reader_names_its_extra(tmp_path, monkeypatch, module, content, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(RsnetError, match=rf"rsnet\[{extra}\]"):
        read_photo(stored(tmp_path, content))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", [name for name in (*FILES, *LOSSY) if name != "large profile"])
def test_damaged_files_give_a_photo_or_a_message(name):
    content, random = LOSSY.get(name) or FILES[name][0], np.random.default_rng(0)
    for _ in range(12):
        spoilt = np.frombuffer(content, np.uint8)[
            : len(content) - random.choice([0, 0, 0, 9, len(content) // 2])
        ].copy()
        spoilt[random.integers(0, min(len(spoilt), 400), 3)] = random.integers(0, 256, 3)
        try:
            assert images.to_photo(formats.decode_bytes(spoilt.tobytes(), "spoilt"), "spoilt").shape[2] == 3
        except RsnetError as error:
            assert str(error).startswith("spoilt: ")


def huge_array():
    header = {"descr": "|u1", "fortran_order": False, "shape": (20_000, 20_000)}
    return written(np.lib.format.write_array_header_1_0, header)


def huge_matlab():
    packed = zlib.compress(struct.pack("<II", 14, 2**32 - 8))
    return FILES["MATLAB"][0][:128] + struct.pack("<II", 15, len(packed)) + packed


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
        (lambda _: huge_array(), "128 megapixels"),
        (lambda _: huge_matlab(), "1.6 GB"),
        (lambda _: b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n%%EndComments\n", "not a readable image"),
        (lambda _: picture(PHOTO, "TGA"), "not a readable image"),
        (lambda _: pages(PHOTO, PHOTO), "several pages"),
        (lambda _: tiff(PHOTO)[:3000], "damaged"),
        (lambda _: written(np.save, np.array([[print]])), "pickled"),
        (lambda _: written(np.savez, a=PHOTO, b=PHOTO), "several arrays"),
    ],
)
def test_bad_files_are_named(tmp_path, spoil, cause):
    path = save(tmp_path / "bad.png", PHOTO)
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(RsnetError, match=f"bad.png: .*{cause}"):
        read_photo(path)


@pytest.mark.parametrize(("dtype", "channels"), [(bool, ()), (np.uint8, ()), (np.uint8, (3,)), (np.uint16, ())])
def test_pillow_reads_back_the_png_of_a_turned_array(dtype, channels):
    top = 2 if dtype is bool else np.iinfo(dtype).max + 1
    pixels = np.random.default_rng(0).integers(top, size=(9, 14, *channels)).astype(dtype).swapaxes(0, 1)[::-1]
    stored = np.asarray(Image.open(io.BytesIO(images.encode(pixels))))
    np.testing.assert_array_equal(stored, pixels * 255 if dtype is bool else pixels)


def test_an_array_is_read_while_another_thread_reads_one():
    """The garbage collector can hand over to another thread in the middle of parsing a header."""
    pixels = np.arange(128, dtype=np.uint16).reshape(8, 8, 2)
    content, others, thresholds = written(np.save, pixels), [], gc.get_threshold()

    def read():
        return formats.decode_bytes(content, "photo.npy").pixels

    def hand_over(phase, _):
        if phase == "start" and threading.current_thread() is threading.main_thread():
            others.append(threading.Thread(target=read))
            others[-1].start()
            others[-1].join(0.005)

    gc.callbacks.append(hand_over)
    try:
        for allocations in range(1, 12):
            gc.set_threshold(allocations, 10**6, 10**6)
            found = read()
            gc.set_threshold(*thresholds)
            np.testing.assert_array_equal(found, pixels)
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.remove(hand_over)
        for other in others:
            other.join()


def test_gaps_that_are_marked_with_the_largest_value_do_not_darken_a_map(tmp_path):
    photo = np.random.default_rng(0).integers(256, size=(40, 50, 3), dtype=np.uint8)
    deep = photo * np.uint16(16)
    deep[:8], photo[:8] = 65535, 0
    tifffile.imwrite(tmp_path / "map.tif", deep, photometric="rgb", extratags=[(42113, "s", 0, "65535", True)])
    np.testing.assert_allclose(read_photo(tmp_path / "map.tif"), photo.astype(int), atol=1)


@pytest.mark.parametrize("tags", [[(50706, "B", 4, (1, 4, 0, 0), True)], []], ids=["DNG", "NEF"])
def test_a_raw_file_is_not_read_as_its_preview(tmp_path, tags):
    pattern = [(33421, "H", 2, (2, 2), True), (33422, "B", 4, (0, 1, 1, 2), True)]
    with tifffile.TiffWriter(tmp_path / "photo.raw") as file:
        file.write(np.zeros((10, 12, 3), np.uint8), subfiletype=1, subifds=1, extratags=tags, metadata=None)
        file.write(np.zeros((40, 48), np.uint16), photometric="cfa", extratags=pattern, metadata=None)
    with pytest.raises(RsnetError, match="raw file"):
        read_photo(tmp_path / "photo.raw")
