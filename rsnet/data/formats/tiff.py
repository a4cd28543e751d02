"""TIFF, with the tags that say what its numbers mean: photometry, extra bands, orientation and map coordinates."""

import io
import logging
import math
from typing import Any

import numpy as np
from PIL import Image

from rsnet.data.formats import pictures
from rsnet.data.formats.decoded import Decoded, check_array, check_size, known_orientation, orient, several_pages
from rsnet.errors import RsnetError

SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_MAX_PAGES = 4096
_MIN_IS_WHITE, _MIN_IS_BLACK, _RGB, _PALETTE, _YCBCR = 0, 1, 2, 3, 6
_MOSAIC = 32803
_JPEG = 7
_LOSSY_COMPRESSIONS = (6, _JPEG, 34892)
_MILLIMETRES = {9001: 1000.0, 9002: 304.8, 9003: 1200_000 / 3937}  # By EPSG code: metre, foot, US survey foot.
_USER_DEFINED = 32767

# tifffile logs each odd tag. What matters of them reaches the user as an error that names the file.
logging.getLogger("tifffile").addHandler(logging.NullHandler())


def decode(content: bytes, name: object, is_label: bool) -> Decoded:
    """Decodes the file's largest image, since the others are thumbnails or overviews."""
    import tifffile

    with tifffile.TiffFile(io.BytesIO(content)) as file:
        if len(file.pages) > _MAX_PAGES:
            raise several_pages(name)
        if _is_raw(file.pages.first):
            raise RsnetError(f"{name}: is a camera's raw file; develop it, and save it as TIFF or JPEG")
        series, *others = sorted(file.series, key=_area, reverse=True)
        # A transparency mask or a preview may be as large as the image, but it is marked as such.
        if any(_area(other) == _area(series) and not other.keyframe.subfiletype for other in others):
            raise several_pages(name)
        page = series.keyframe
        check_size(page.imagelength, page.imagewidth, name)
        orientation = known_orientation(page.tags.valueof("Orientation"))
        is_plain = page.photometric in (_MIN_IS_WHITE, _MIN_IS_BLACK, _RGB, _PALETTE)
        if is_plain or (page.photometric == _YCBCR and page.compression == _JPEG):
            decoded = _interpret(_read_series(series, len(content), name), page, is_label)
            decoded = decoded._replace(pixels=orient(decoded.pixels, orientation))
        else:  # Pillow converts CMYK, Lab and YCbCr to RGB, and turns the image upright.
            with Image.open(io.BytesIO(content), formats=["TIFF"]) as image:
                image.seek(page.index)
                decoded = pictures.from_pillow(image)
        decoded = decoded._replace(is_lossy=page.compression in _LOSSY_COMPRESSIONS, orientation=orientation)
        return _with_geometry(decoded, page.geotiff_tags or {}) if orientation == 1 else decoded


def _is_raw(page: Any) -> bool:
    """DNG, NEF and ARW files are TIFFs too, but their only picture in colour is a preview."""
    return page.is_dng or any(own.photometric == _MOSAIC for own in (page, *(page.pages or ())))


def _area(series: Any) -> int:
    return series.keyframe.imagelength * series.keyframe.imagewidth


def _read_series(series: Any, file_size: int, name: object) -> np.ndarray:
    """The series as (h, w) or (h, w, channels). Depth, time and unnamed pages are not channels."""
    kept = [place for place, axis in enumerate(series.axes) if series.shape[place] > 1 or axis in "YX"]
    axes, shape = "".join(series.axes[place] for place in kept), [series.shape[place] for place in kept]
    if axes == "QYX" and shape[2] < min(shape[:2]) and shape[2] <= 16:
        axes = "YXC"  # tifffile writes an array (h, w, 5) as h narrow pages, unless it is told otherwise.
    if len(axes) > 3 or not set(axes) <= set("YXCSE"):
        advice = "save each as its own file or, if they are channels, as an OME or ImageJ TIFF with the axes CYX"
        raise RsnetError(f"{name}: has several pages; {advice}")
    order = np.argsort([{"Y": 0, "X": 1}.get(axis, 2) for axis in axes])
    check_array([shape[i] for i in order], series.dtype, name)
    page = series.keyframe
    if max(map(sum, zip(page.dataoffsets, page.databytecounts, strict=True))) > file_size:
        raise EOFError("the file is cut short")
    check_array((*page.chunks[:1], math.prod(page.chunks[1:2])), series.dtype, name)  # Each tile is allocated whole.
    return series.asarray(maxworkers=1).reshape(shape).transpose(order)


def _interpret(pixels: np.ndarray, page: Any, is_label: bool) -> Decoded:
    if page.photometric == _PALETTE:
        # Entries have 16 bits, though some writers store 8-bit colours in them as they are.
        colours = page.colormap.T >> (8 if page.colormap.max() > 255 else 0)
        palette = np.pad(colours.astype(np.uint8), ((0, 0), (0, 1)), constant_values=255)
        return Decoded(np.atleast_3d(pixels)[..., 0].clip(max=len(palette) - 1), palette)
    # Maps mark their gaps with NaN, or a number like -9999 or 65535. A label's own values stay for the user to explain.
    if "GDAL_NODATA" in page.tags and not 0 <= page.nodata <= (math.inf if is_label else 255):
        is_missing = np.isnan(pixels) | (pixels == page.nodata)
        if page.nodata > 0 and pixels.ndim == 3:  # One band alone reaches that value in a highlight.
            is_missing = is_missing.all(axis=2, keepdims=True)
        pixels = np.where(is_missing, pixels.min(where=~is_missing, initial=0), pixels)
    has_alpha = bool(page.extrasamples) and page.extrasamples[-1] != 0
    if page.photometric == _MIN_IS_WHITE:
        shades = pixels[..., :-1] if has_alpha else pixels
        white = max(shades.max(), 1) if pixels.dtype.kind in "if" else 2**page.bitspersample - 1
        shades[...] = ~shades if pixels.dtype == bool else white - shades
    return Decoded(pixels, has_bands=not has_alpha)


def _with_geometry(decoded: Decoded, keys: dict[str, Any]) -> Decoded:
    """Adds a GeoTIFF's transform and reference system, and the spacing if its unit is a length."""
    if "ModelTransformation" in keys:
        (a, b, _, c), (d, e, _, f) = keys["ModelTransformation"][:2]
    elif "ModelPixelScale" in keys and np.size(keys.get("ModelTiepoint", ())) == 6:
        column, row, _, x, y, _ = np.ravel(keys["ModelTiepoint"])
        a, b, d, e = keys["ModelPixelScale"][0], 0, 0, -keys["ModelPixelScale"][1]
        c, f = x - a * column, y - e * row
    else:
        return decoded
    if keys.get("GTRasterTypeGeoKey") == 2:  # The coordinates are those of the pixels' centres.
        c, f = c - (a + b) / 2, f - (d + e) / 2
    epsg = int(keys.get("ProjectedCSTypeGeoKey") or keys.get("GeographicTypeGeoKey") or _USER_DEFINED)
    is_utm = epsg // 100 in (326, 327)
    unit = _MILLIMETRES.get(keys.get("ProjLinearUnitsGeoKey", 9001 if is_utm else 0))
    # Web Mercator's metres are true only on the equator.
    spacing = (math.hypot(b, e) * unit, math.hypot(a, d) * unit) if unit and epsg != 3857 else None
    transform = tuple(map(float, (a, b, c, d, e, f)))
    return decoded._replace(transform=transform, spacing=spacing, epsg=None if epsg == _USER_DEFINED else epsg)
