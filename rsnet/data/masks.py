"""Single masks: a label whose set is unknown, a field of view, or another tool's prediction."""

import numpy as np
from jaxtyping import ArrayLike, Bool, Float

from rsnet.data import formats, images, labels
from rsnet.data.images import Decoded
from rsnet.data.options import DataOptions
from rsnet.errors import RsnetError
from rsnet.runtime import files

Mask = Bool[np.ndarray, "h w"]
_MAX_CLASSES = 16


def read_mask(path: files.PathLike, foreground: str = "") -> Mask:
    """Reads one label file.

    Args:
        path: The file.
        foreground: For an ambiguous file: "dark", "bright", "nonzero", or values such as "1,2" or "#ff0000".

    Returns:
        A boolean array (height, width).
    """
    return to_mask(images.decode(files.to_path(path), is_label=True), path, foreground)


def from_array(array: ArrayLike, name: str) -> Mask:
    """A caller's array, in which the higher of two values is the foreground."""
    pixels = images.from_array(array, name).pixels
    return pixels if pixels.dtype == bool and pixels.ndim == 2 else labels.read_array(array, name=name).any


def region_from_array(array: ArrayLike, name: str = "fov") -> Mask:
    """A caller's field of view, which is nonzero inside or, in a picture with colours, bright."""
    decoded = images.from_array(array, name)
    is_plain = decoded.palette is None and decoded.pixels.ndim == 2
    return decoded.pixels != 0 if is_plain else to_mask(decoded, name, "bright", option="")


def to_mask(decoded: Decoded, name: object, foreground: str = "", option: str = "--foreground") -> Mask:
    """Takes decoded pixels as a mask of one class. `option` is what an error tells the user to set."""
    return labels.read_one(decoded, name, DataOptions(foreground=foreground), option).any


def is_probability(decoded: Decoded) -> bool:
    """Whether a prediction is a map of probabilities: a grey picture of fractions, or of many shades."""
    pixels = _grey(decoded)
    if pixels is None or pixels.dtype == bool:
        return False
    if pixels.dtype.kind == "f" and (pixels % 1 != 0).any():
        return True
    between = pixels[(pixels != pixels.min()) & (pixels != pixels.max())]
    if len(np.unique(between[:: len(between) // 65536 + 1])) <= _MAX_CLASSES:
        return False
    # Numbered instances have many values too, but hardly any of them touch another.
    left, right = pixels[:, :-1], pixels[:, 1:]
    is_inside = np.minimum(left, right) > pixels.min()
    return bool(np.count_nonzero(is_inside & (left != right)) > 0.02 * np.count_nonzero(is_inside))


def to_probability(decoded: Decoded, name: object) -> Float[np.ndarray, "h w"]:
    """A grey picture as probabilities. White is 1 for floats, 65535 for 16 bits, and otherwise 255."""
    pixels = _grey(decoded)
    if pixels is None:
        raise RsnetError(f"{name}: is not a grey picture, so it cannot be a map of probabilities")
    white = 1 if pixels.dtype.kind in "bf" else 65535 if pixels.dtype == np.uint16 else 255
    low, high = pixels.min(), pixels.max()
    if not 0 <= low <= high <= white:
        raise RsnetError(f"{name}: probabilities must lie from 0 to {white}, not {low:g} to {high:g}")
    return pixels.astype(np.float32) / np.float32(white)


def _grey(decoded: Decoded) -> np.ndarray | None:
    """The grey levels (h, w) of an opaque picture without colour, however it is stored. Any other gives None."""
    pixels = np.atleast_3d(decoded.pixels if decoded.palette is None else decoded.palette[decoded.pixels])
    if decoded.class_names is not None or pixels.ndim != 3 or pixels.shape[2] not in (1, 3, 4) or not pixels.size:
        return None
    is_grey = (pixels[..., 1:3] == pixels[..., :1]).all() and (pixels[..., 3:] == pixels[:1, :1, 3:]).all()
    return pixels[..., 0] if is_grey else None


def read_region(source: formats.Source) -> Mask:
    """Reads a field-of-view mask, which is bright inside."""
    region = to_mask(images.decode(source, is_label=True), source, "bright", option="")
    if not region.any():
        raise RsnetError(f"{source}: the field of view is empty")
    return region


def outline_length(mask: Mask) -> float:
    """In pixels. Steps along rows and columns overstate a randomly oriented outline by 4/π."""
    return float(np.count_nonzero(mask[1:] != mask[:-1]) + np.count_nonzero(mask[:, 1:] != mask[:, :-1])) * np.pi / 4
