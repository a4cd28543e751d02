"""What every format's reader returns, and the limits that each checks before it allocates."""

import importlib
import math
from collections.abc import Sequence
from types import ModuleType
from typing import NamedTuple

import numpy as np
from jaxtyping import Shaped, UInt8

from rsnet.errors import RsnetError

MAX_PIXELS = 128_000_000
MAX_SIDE = 32_000
MAX_CHANNELS = 256
MAX_BYTES = 1_600_000_000  # The largest photo, as RGB in float32.


class Decoded(NamedTuple):
    """A file's pixels, upright, before they are taken as a photo or as a label.

    Attributes:
        pixels: Grey levels, colours, bands or palette indices, in the file's own type.
        palette: The RGBA colours that `pixels` index, if the file has a palette.
        is_lossy: Whether compression may have changed the values.
        orientation: The EXIF orientation that was applied.
        class_names: For an annotation, the class that each channel of boolean `pixels` marks. No names is an
            empty label.
        has_bands: Whether every channel is known to be data, so that none is transparency.
        spacing: The distance between rows and between columns, in millimetres.
        transform: Map coordinates (a, b, c, d, e, f) of pixel corners: x = a column + b row + c, and
            y = d column + e row + f.
        epsg: The code of those coordinates' reference system.
    """

    pixels: Shaped[np.ndarray, "h w *channels"]
    palette: UInt8[np.ndarray, "entries 4"] | None = None
    is_lossy: bool = False
    orientation: int = 1
    class_names: tuple[str, ...] | None = None
    has_bands: bool = False
    spacing: tuple[float, float] | None = None
    transform: tuple[float, ...] | None = None
    epsg: int | None = None


def check_size(height: int, width: int, name: object) -> None:
    """Refuses an image that is empty, or larger than rsnet's limits."""
    if min(height, width) < 1 or height * width > MAX_PIXELS or max(height, width) > MAX_SIDE:
        limit = f"1 pixel to {MAX_PIXELS // 10**6} megapixels, and {MAX_SIDE} pixels a side"
        raise RsnetError(f"{name}: {width}×{height} is outside the limits of {limit}")


def check_array(shape: Sequence[int], dtype: np.dtype, name: object) -> None:
    """Refuses an array that cannot be an image within the limits. Its channels come last."""
    if dtype.kind not in "biuf":
        raise RsnetError(f"{name}: need real numbers or booleans, not {dtype}")
    if len(shape) not in (2, 3) or not 0 < math.prod(shape[2:]) <= MAX_CHANNELS:
        valid = f"(height, width) or (height, width, 1 to {MAX_CHANNELS} channels)"
        raise RsnetError(f"{name}: need the shape {valid}, not {tuple(shape)}")
    check_size(shape[0], shape[1], name)
    check_bytes(math.prod(shape) * dtype.itemsize, name)


def check_bytes(count: int, name: object) -> None:
    """Refuses content that would take too much memory."""
    if count > MAX_BYTES:
        raise RsnetError(f"{name}: unpacks to more than the limit of {MAX_BYTES / 1e9:g} GB")


def orient(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Turns stored pixels upright, by EXIF orientation."""
    turned = pixels.swapaxes(0, 1) if orientation in (5, 6, 7, 8) else pixels
    return turned[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]


def known_orientation(tag: object) -> int:
    """An orientation tag's value. Viewers take a missing or invalid one as upright."""
    return int(tag) if isinstance(tag, int) and 1 <= tag <= 8 else 1


def several_pages(name: object) -> RsnetError:
    """The error for a file that holds more than one image."""
    return RsnetError(f"{name}: has several pages or frames; save each as its own file")


def import_extra(module: str, extra: str, name: object) -> ModuleType:
    """Imports the library that an optional format needs, or says how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise RsnetError(f"{name}: reading {extra.upper()} needs an extra: pip install 'rsnet[{extra}]'") from error
