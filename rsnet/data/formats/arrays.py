"""Arrays, in memory or saved by NumPy or MATLAB. Nothing is ever unpickled."""

import io
import os
import re
import zipfile
from collections.abc import Mapping, Sequence
from typing import IO

import numpy as np
from jaxtyping import ArrayLike
from PIL import Image

from rsnet.data.formats import matlab, pictures
from rsnet.data.formats.decoded import MAX_CHANNELS, Decoded, check_array
from rsnet.errors import RsnetError
from rsnet.runtime import files

SIGNATURES = (b"\x93NUMPY", b"PK\x03\x04", b"MATLAB")
_LABEL_NAME = re.compile(r"(segmentation|seg|label|mask|gt|ground_?truth)s?$", re.IGNORECASE)
_PHOTO_NAME = re.compile(r"(image|img|photo)s?$", re.IGNORECASE)


def from_array(array: ArrayLike | Image.Image, name: object) -> Decoded:
    """An array or a Pillow image as if it had been decoded. Channels may come last or, as in PyTorch, first."""
    if isinstance(array, str | os.PathLike):
        raise RsnetError(f"{name}: need pixels, not a path; read the file with rsnet.read_photo or rsnet.read_mask")
    if isinstance(array, Image.Image):
        check_array((array.height, array.width), np.dtype(np.uint8), name)
        return pictures.from_pillow(array)
    pixels = np.asarray(array)
    if pixels.dtype == bool:  # Pillow's arrays hold 255 for true, and both XLA and a view as bytes need 1.
        pixels = pixels.view(np.uint8) != 0
    if pixels.dtype.name == "bfloat16":
        pixels = pixels.astype(np.float32)
    pixels = pixels.transpose(_channels_last(pixels.shape))
    check_array(pixels.shape, pixels.dtype, name)
    return Decoded(pixels.astype(pixels.dtype.newbyteorder("="), copy=False))


def decode(content: bytes, name: object, is_label: bool) -> Decoded:
    """Decodes a `.npy`, `.npz` or `.mat` file."""
    if content.startswith(b"\x93NUMPY"):
        return from_array(_read_npy(io.BytesIO(content), name), name)
    if content.startswith(b"MATLAB"):
        found = matlab.read_arrays(content, name)
        return from_array(found[_choose({key: array.shape for key, array in found.items()}, name, is_label)], name)
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        members = {member.removesuffix(".npy"): member for member in archive.namelist() if member.endswith(".npy")}
        shapes = {key: files.read_npy_header(archive.open(member))[0] for key, member in members.items()}
        return from_array(_read_npy(archive.open(members[_choose(shapes, name, is_label)]), name), name)


def _channels_last(shape: Sequence[int]) -> list[int]:
    """The order of the axes that puts the channels last."""
    is_first = len(shape) == 3 and shape[2] > 4 and shape[0] <= MAX_CHANNELS and shape[0] < min(shape[1:])
    return [1, 2, 0] if is_first else list(range(len(shape)))


def _read_npy(file: IO[bytes], name: object) -> np.ndarray:
    shape, is_fortran, dtype = files.read_npy_header(file)
    if dtype.hasobject:
        raise RsnetError(f"{name}: holds pickled objects, which could run code; save a plain array of numbers")
    check_array([shape[axis] for axis in _channels_last(shape)], dtype, name)
    return files.read_npy_values(file, shape, is_fortran, dtype)


def _choose(shapes: Mapping[str, tuple[int, ...]], name: object, is_label: bool) -> str:
    """The key of the only array that can be an image or, among several, of the one whose name says what it is."""
    keys = [key for key, shape in shapes.items() if len(shape) in (2, 3) and sorted(shape)[-2] > 1]
    if not keys:
        raise RsnetError(f"{name}: holds no array of two or three dimensions")
    labels, photos = ([key for key in keys if pattern.search(key)] for pattern in (_LABEL_NAME, _PHOTO_NAME))
    chosen = labels or keys if is_label else photos or labels or keys
    if len(chosen) > 1:
        listed = ", ".join(keys[:8])
        raise RsnetError(f"{name}: holds several arrays ({listed}); keep one, or call them `image` and `label`")
    return chosen[0]
