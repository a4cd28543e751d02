"""Turns decoded pixels into masks and probabilities. What is ambiguous is refused, never guessed."""

import numpy as np
from etils import epath
from jaxtyping import ArrayLike, Bool, Float

from rsnet.data.images import Decoded, decode
from rsnet.errors import RsnetError
from rsnet.runtime import files

Mask = Bool[np.ndarray, "h w"]
_MAX_CLASSES = 16  # More distinct values than this are soft edges or JPEG ringing, not classes.
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)


def read_mask(path: files.PathLike, foreground: str = "") -> Mask:
    """Reads a label. `foreground` settles ambiguous files: dark, bright, nonzero, or values such as "1,2"."""
    return to_mask(decode(epath.Path(path)), path, foreground)


def from_array(array: ArrayLike, name: str) -> Mask:
    """A caller's array, in which the higher of two values is the foreground."""
    return to_mask(Decoded(np.asarray(array)), name, "bright", option="")


def to_mask(decoded: Decoded, name: object, foreground: str = "", option: str = "--foreground") -> Mask:
    """`option` is what a message tells the user to set."""
    if decoded.pixels.dtype == bool and decoded.pixels.ndim == 2 and not foreground:
        mask, found = decoded.pixels, "black and white"
    else:
        codes, brightness = _codes(decoded, name)
        values = _few_values(codes)
        if foreground not in ("", "dark", "bright", "nonzero"):
            return _select(codes, decoded, foreground, name, option)
        if foreground == "nonzero" and not decoded.is_lossy:
            return codes != 0
        if values is not None and len(values) <= 2:
            mask, found = _split_two(codes, brightness, values), _list_values(values, decoded)
        elif values is not None and not decoded.is_lossy:
            advice = f"pick the foreground, as in {option} {_spell(values[-1], decoded)} or {option} nonzero"
            listed = _list_values(values, decoded)
            raise RsnetError(f"{name}: has several classes ({listed}); {advice if option else 'pass a boolean array'}")
        else:
            mask, found = _split_soft(brightness, decoded.is_lossy, name), "dark and bright shades"
    if not foreground and 2 * np.count_nonzero(mask) > mask.size:
        raise RsnetError(
            f"{name}: is mostly bright ({found}), so it may be dark on white; say which is the foreground"
            f" with {option} dark or {option} bright"
        )
    return ~mask if foreground == "dark" else mask


def _codes(decoded: Decoded, name: object) -> tuple[np.ndarray, np.ndarray]:
    """A number per pixel that tells classes apart, and the pixel's brightness."""
    pixels = decoded.pixels
    if decoded.palette is not None:
        pixels = decoded.palette[pixels]
        if (pixels == pixels[:1, :1]).all() and np.ptp(decoded.pixels):  # The palette hides the indices.
            pixels = decoded.pixels
    if pixels.ndim not in (2, 3) or pixels.shape[2:] not in ((), (1,), (3,), (4,)) or not pixels.size:
        raise RsnetError(f"{name}: need the shape (height, width) or (height, width, 1, 3 or 4), not {pixels.shape}")
    if pixels.dtype.kind == "f" and not np.isfinite(pixels).all():
        raise RsnetError(f"{name}: holds NaN or infinite values")
    if pixels.shape[2:] == (4,):
        pixels, alpha = pixels[..., :3], pixels[..., 3]
        if alpha.min() != alpha.max():
            visible = pixels[alpha > alpha.max() / 2]
            pixels = alpha if (visible == visible[0]).all() else pixels * (alpha > alpha.max() / 2)[..., None]
    if pixels.ndim == 3 and all(np.array_equal(pixels[..., 0], pixels[..., i]) for i in range(1, pixels.shape[2])):
        pixels = np.ascontiguousarray(pixels[..., 0])
    if pixels.ndim == 2:
        grey = pixels.astype(np.uint8) if pixels.dtype == bool else pixels
        return grey, grey
    colour = pixels if pixels.dtype == np.uint8 else np.rint(pixels * (255 / pixels.max())).astype(np.uint8)
    return colour @ np.array([1 << 16, 1 << 8, 1], np.int32), colour @ _LUMA


def _few_values(codes: np.ndarray) -> list[float] | None:
    """The distinct values, if they are few enough to be classes."""
    low, high = codes.min(), codes.max()
    between = codes[(codes != low) & (codes != high)]
    if len(np.unique(between[:: len(between) // 4096 + 1])) > _MAX_CLASSES:
        return None
    values = sorted({low.item(), high.item(), *np.unique(between).tolist()})
    return values if len(values) <= _MAX_CLASSES else None


def _split_two(codes: np.ndarray, brightness: np.ndarray, values: list[float]) -> Mask:
    if len(values) == 2:
        return brightness > brightness.min()
    # A blank mask may be only nearly black, as in some of DRIVE's palettes, but all ones is full.
    return np.full(codes.shape, values[0] == 1 or brightness.flat[0] >= 16)


def _split_soft(brightness: np.ndarray, is_lossy: bool, name: object) -> Mask:
    """Cuts halfway between the two levels of a mask with soft edges or ringing."""
    from scipy import ndimage
    from skimage.filters import threshold_otsu

    if is_lossy and np.ptp(brightness) < 16:
        raise RsnetError(f"{name}: JPEG compression has destroyed its faint values; save masks as PNG")
    is_high = brightness > threshold_otsu(brightness)
    low, high = np.percentile(brightness[~is_high], 25), np.percentile(brightness[is_high], 75)
    is_between = np.abs(brightness - (low + high) / 2) < 0.3 * (high - low)
    structure = min(np.count_nonzero(is_high), np.count_nonzero(~is_high))
    if np.count_nonzero(ndimage.binary_erosion(is_between, np.ones((3, 3)))) > 0.02 * structure:
        raise RsnetError(
            f"{name}: has whole areas between {low:g} and {high:g}, so it is a photo or has several classes;"
            " save masks as PNG with one value per class"
        )
    return brightness > (low + high) / 2


def _is_colour(decoded: Decoded) -> bool:
    pixels = decoded.pixels
    return pixels.ndim == 3 and pixels.shape[2] >= 3 and bool((pixels[..., :3] != pixels[..., :1]).any())


def _spell(value: float, decoded: Decoded) -> str:
    if decoded.palette is not None:
        return str(decoded.pixels.max())
    return f"'#{int(value):06x}'" if _is_colour(decoded) else f"{value:g}"


def _list_values(values: list[float], decoded: Decoded) -> str:
    if decoded.palette is not None:
        entries = (f"{index} = #{decoded.palette[index, :3].tobytes().hex()}" for index in np.unique(decoded.pixels))
        return "palette entries " + ", ".join(entries)
    is_colour = _is_colour(decoded)
    return "values " + ", ".join(f"#{int(value):06x}" if is_colour else f"{value:g}" for value in values)


def _select(codes: np.ndarray, decoded: Decoded, foreground: str, name: object, option: str) -> Mask:
    """The pixels with any of the listed values: grey levels, palette indices or colours."""
    if decoded.is_lossy:
        raise RsnetError(f"{name}: JPEG compression changes values, so {option} must be dark or bright; or use PNG")
    mask = np.zeros(codes.shape, bool)
    for value in foreground.replace(" ", "").split(","):
        try:
            if value.startswith("#"):
                pixels = decoded.pixels if decoded.palette is None else decoded.palette[decoded.pixels]
                colour = np.frombuffer(bytes.fromhex(value[1:]), np.uint8).reshape(3)
                mask |= (np.atleast_3d(pixels)[..., :3] == colour).all(axis=2)
            elif _is_colour(decoded):
                raise RsnetError(f"{name}: is in colour, so {option} must be a colour such as '#ff0000', not {value}")
            else:
                mask |= (codes if decoded.palette is None else decoded.pixels) == float(value)
        except ValueError as error:
            valid = "dark, bright, nonzero, or values such as 2, 1,2 or '#ff0000'"
            raise RsnetError(f"{option} must be {valid}, not {foreground!r}") from error
    return mask


def to_prediction(decoded: Decoded, name: object, foreground: str = "") -> Mask | Float[np.ndarray, "h w"]:
    """Another tool's output: a mask, or probabilities if it is a grey image of many shades or holds fractions."""
    codes, brightness = _codes(decoded, name)
    values = _few_values(codes)
    has_fractions = codes.dtype.kind == "f" and (values is None or any(value % 1 for value in values))
    if foreground or codes is not brightness or not (has_fractions or values is None):
        return to_mask(decoded, name, foreground, "--predicted-foreground")
    white = 1 if has_fractions else 65535 if codes.dtype == np.uint16 else 255
    if codes.min() < 0 or codes.max() > white:
        raise RsnetError(f"{name}: probabilities must lie from 0 to {white}, not {codes.min():g} to {codes.max():g}")
    return codes.astype(np.float32) / np.float32(white)


def read_region(source: files.Source) -> Mask:
    """Reads a field-of-view mask, which is bright inside."""
    region = to_mask(decode(source), source, "bright")
    if not region.any():
        raise RsnetError(f"{source}: the field of view is empty")
    return region


def outline_length(mask: Mask) -> float:
    """In pixels. Steps along rows and columns overstate a randomly oriented outline by 4/π."""
    return float(np.count_nonzero(mask[1:] != mask[:-1]) + np.count_nonzero(mask[:, 1:] != mask[:, :-1])) * np.pi / 4
