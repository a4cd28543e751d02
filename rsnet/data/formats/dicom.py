"""DICOM, which fundus cameras export."""

import io
import math
from typing import Any

import numpy as np

from rsnet.data.formats.decoded import Decoded, check_array, import_extra, several_pages
from rsnet.errors import RsnetError

_DEFLATED = b"1.2.840.10008.1.2.1.99"
_JPEG_BASELINE = "1.2.840.10008.1.2.4.50"


def decode(content: bytes, name: object) -> Decoded:
    """Decodes a file of one frame. Its values are kept as stored, without a display window."""
    pydicom = import_extra("pydicom", "dicom", name)
    if _DEFLATED in content[:1024]:  # pydicom would inflate the whole file before its size could be checked.
        raise RsnetError(f"{name}: is deflated DICOM; export it uncompressed, or as JPEG")
    record = pydicom.dcmread(io.BytesIO(content))
    if "Rows" not in record:
        raise RsnetError(f"{name}: is DICOM, but holds no image")
    if int(record.get("NumberOfFrames") or 1) > 1:
        raise several_pages(name)
    stored_type = np.dtype(f"u{max(record.BitsAllocated // 8, 1)}")
    check_array((record.Rows, record.Columns, record.SamplesPerPixel), stored_type, name)
    syntax = record.file_meta.TransferSyntaxUID
    if not pydicom.pixels.get_decoder(syntax).is_available:
        raise RsnetError(f"{name}: its compression, {syntax.name}, needs a decoder: pip install python-gdcm")
    pixels = record.pixel_array  # Colour comes as RGB, however it is stored.
    if record.PhotometricInterpretation == "PALETTE COLOR":
        pixels = pydicom.pixels.apply_color_lut(pixels, record)
    elif record.PhotometricInterpretation == "MONOCHROME1":  # The lowest value is white.
        pixels = 2**record.BitsStored - 1 - pixels if pixels.dtype.kind == "u" else -1 - pixels
    is_lossy = syntax == _JPEG_BASELINE or record.get("LossyImageCompression") == "01"
    return Decoded(pixels, is_lossy=is_lossy, spacing=_spacing(record))


def _spacing(record: Any) -> tuple[float, float] | None:
    """Row and column spacing in millimetres. Newer kinds of DICOM keep it in a functional group."""
    groups = record.get("SharedFunctionalGroupsSequence") or []
    measures = [measure for group in groups for measure in group.get("PixelMeasuresSequence") or []]
    for holder in (record, *measures):
        given = holder.get("PixelSpacing")
        if np.size(given) == 2 and all(0 < float(step) < math.inf for step in given):
            return float(given[0]), float(given[1])
    return None
