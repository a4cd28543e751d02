"""The one image reader. A file's first bytes choose its format, and only the formats listed here are opened."""

import gzip
import io
from typing import Protocol

from rsnet.data.formats import arrays, dicom, pictures, tiff
from rsnet.data.formats.decoded import MAX_BYTES, Decoded, check_array, check_bytes
from rsnet.errors import RsnetError
from rsnet.runtime import files

EXTENSIONS = (
    *(".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".tif", ".tiff", ".gif", ".bmp", ".webp", ".avif", ".heic", ".heif"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".j2k", ".jpf", ".jpx", ".dcm", ".dicom"),
    *(".npy", ".npz", ".mat"),
)


class Decodable(Protocol):
    """Pixels that are not one file: an annotation, a stack of channel files or an array. `str()` names them."""

    def decode(self) -> Decoded: ...


Source = files.Source | Decodable


def decode(source: Source, is_label: bool = False) -> Decoded:
    """Reads a photo or a label.

    Args:
        source: A path, a record with `read_bytes()`, or an object with its own `decode()`.
        is_label: Which array to prefer in a `.npz` or `.mat` file that holds both a photo and its label.

    Returns:
        The upright pixels, with what the file says about them.

    Raises:
        RsnetError: The file is missing, damaged, too large or in no supported format.
    """
    return source.decode() if hasattr(source, "decode") else decode_bytes(files.read_bytes(source), source, is_label)


def decode_bytes(content: bytes, name: object, is_label: bool = False) -> Decoded:
    """Like `decode`, for a file that has already been read."""
    try:
        decoded = _decode_by_signature(_unzip(content, name), name, is_label)
    except RsnetError:
        raise
    except Exception as error:  # On a damaged file, the decoding libraries raise errors of every type.
        raise RsnetError(f"{name}: damaged image ({str(error) or type(error).__name__})") from error
    check_array(decoded.pixels.shape, decoded.pixels.dtype, name)
    return decoded


def _unzip(content: bytes, name: object) -> bytes:
    if not content.startswith(b"\x1f\x8b"):
        return content
    most = min(MAX_BYTES, 1100 * len(content))  # Deflate shrinks data by a factor of 1032 at most.
    unzipped = gzip.GzipFile(fileobj=io.BytesIO(content)).read(most + 1)
    check_bytes(len(unzipped), name)
    return unzipped


def _decode_by_signature(content: bytes, name: object, is_label: bool) -> Decoded:
    if not content:
        raise RsnetError(f"{name}: the file is empty")
    if content.startswith(b"version https://git-lfs"):
        raise RsnetError(f"{name}: a Git LFS pointer, not an image; run `git lfs pull`")
    if content[128:132] == b"DICM":  # Before TIFF, since a DICOM file may begin with a TIFF header.
        return dicom.decode(content, name)
    if content.startswith(tiff.SIGNATURES):
        return tiff.decode(content, name, is_label)
    if content.startswith(arrays.SIGNATURES):
        return arrays.decode(content, name, is_label)
    return pictures.decode(content, name)
