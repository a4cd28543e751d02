"""Everyday picture formats. Pillow reads them, except where it would drop the low byte of 16-bit colour."""

import io
import warnings
from typing import Any

import imagecodecs
import numpy as np
from PIL import ExifTags, Image, PngImagePlugin

from rsnet.data.formats.decoded import (
    MAX_PIXELS,
    Decoded,
    check_size,
    import_extra,
    known_orientation,
    orient,
    several_pages,
)
from rsnet.errors import RsnetError

# Pillow knows many more, among them EPS, which it hands to Ghostscript.
_FORMATS = ("PNG", "JPEG", "GIF", "BMP", "PPM", "WEBP", "JPEG2000", "AVIF")
_HEIC_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx")

# Pillow warns from 89 megapixels, and refuses a colour profile of more than 1 MB. Sound photos have both.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, 32 << 20)


def decode(content: bytes, name: object) -> Decoded:
    """Decodes PNG, JPEG, GIF, BMP, PPM, WebP, JPEG 2000, AVIF or HEIC."""
    if content[4:8] == b"ftyp" and any(brand in content[8:40] for brand in _HEIC_BRANDS):
        return _decode_heic(content, name)
    try:
        image = Image.open(io.BytesIO(content), formats=_FORMATS)
    except Image.DecompressionBombError as error:
        raise RsnetError(f"{name}: larger than the limit of {MAX_PIXELS // 10**6} megapixels") from error
    except Image.UnidentifiedImageError as error:
        raise RsnetError(f"{name}: not a readable image; save it as PNG, JPEG or TIFF") from error
    with image:
        check_size(image.height, image.width, name)
        # A phone's JPEG, which Pillow calls MPO, has a preview or a depth map as its second frame.
        if image.format != "MPO" and getattr(image, "is_animated", False):
            raise several_pages(name)
        deep = _deep_pixels(image, content)
        decoded = from_pillow(image) if deep is None else Decoded(deep)
        is_lossy = image.format in ("JPEG", "MPO", "AVIF") or (image.format == "WEBP" and _is_lossy_webp(content))
        orientation = known_orientation(image.getexif().get(ExifTags.Base.Orientation))
    return decoded._replace(pixels=orient(decoded.pixels, orientation), is_lossy=is_lossy, orientation=orientation)


def from_pillow(image: Image.Image) -> Decoded:
    """An image's pixels as booleans, grey levels, RGB or palette indices, with alpha if it has any."""
    if image.mode == "P":
        entries = image.crop((0, 0, 256, 1))
        entries.frombytes(bytes(range(256)))
        return Decoded(np.asarray(image), np.asarray(entries.convert("RGBA"))[0])
    if image.mode == "1":
        return Decoded(np.asarray(image.convert("L")) > 0)
    if image.mode in ("CMYK", "YCbCr", "LAB", "HSV", "PA"):
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    return Decoded(np.asarray(image))


def _deep_pixels(image: Any, content: bytes) -> np.ndarray | None:
    """The pixels of a file with more than 8 bits a channel that Pillow would reduce or rescale, or else None."""
    if image.format == "PPM" and image.tile[0].codec_name == "ppm" and image.tile[0].args[-1] > 255:
        shape = image.height, image.width, len(image.getbands())
        return np.frombuffer(content, ">u2", np.prod(shape), image.tile[0].offset).reshape(shape).astype(np.uint16)
    is_deep_png = image.format == "PNG" and content[24] == 16 and image.mode in ("RGB", "RGBA")
    if is_deep_png or (image.format == "JPEG2000" and image.mode in ("RGB", "RGBA", "LA")):
        return (imagecodecs.png_decode if is_deep_png else imagecodecs.jpeg2k_decode)(content)
    return None


def _is_lossy_webp(content: bytes) -> bool:
    """Walks the file's chunks to the one that holds the picture. Metadata and transparency may come before it."""
    start = 12
    while start < len(content) and content[start : start + 3] != b"VP8":
        size = int.from_bytes(content[start + 4 : start + 8], "little")
        start += 8 + size + size % 2
    return content[start : start + 4] == b"VP8 "


def _decode_heic(content: bytes, name: object) -> Decoded:
    pillow_heif = import_extra("pillow_heif", "heic", name)
    file = pillow_heif.open_heif(io.BytesIO(content), convert_hdr_to_8bit=False)
    width, height = file.size
    check_size(height, width, name)
    # The library has already turned the pixels upright. The tag only says how they were stored.
    orientation = known_orientation(pillow_heif.set_orientation(file.info))
    return Decoded(np.array(file)[:, :width], is_lossy=True, orientation=orientation)
