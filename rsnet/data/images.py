"""Photos: from decoded pixels to what a data set holds and a model takes, and back to picture files."""

import io

import imagecodecs
import numpy as np
from etils import epath
from jaxtyping import Shaped, UInt, UInt8, UInt16
from PIL import Image

from rsnet.data.formats import EXTENSIONS as EXTENSIONS
from rsnet.data.formats import decode
from rsnet.data.formats.arrays import from_array
from rsnet.data.formats.decoded import Decoded
from rsnet.data.formats.decoded import check_size as check_size
from rsnet.data.formats.decoded import orient as orient
from rsnet.errors import RsnetError
from rsnet.runtime import files

Photo = UInt[np.ndarray, "h w channels"]  # uint8 or uint16.
LUMA = np.array([0.299, 0.587, 0.114], np.float32)
_SAMPLED_PIXELS = 250_000


def read_photo(path: files.PathLike, channels: int | None = 3, bits: int | None = 8) -> Photo:
    """Reads a photo in any supported format, upright.

    Args:
        path: The file.
        channels: How many channels to give. None keeps the file's own.
        bits: 8 or 16. None keeps the file's own depth.

    Returns:
        An array (height, width, channels). By default, it is 8-bit RGB.
    """
    return to_photo(decode(files.to_path(path)), path, channels, bits)


def to_photo(decoded: Decoded, name: object = "image", channels: int | None = 3, bits: int | None = 8) -> Photo:
    """Takes decoded pixels, or a caller's array of any type, as a photo. Transparent pixels become black.

    Args:
        decoded: The pixels.
        name: What to call them in an error.
        channels: How many channels to give. None keeps those of the pixels, without alpha.
        bits: 8 or 16. None gives 8 if that loses nothing.

    Returns:
        An array (height, width, channels) of uint8 or uint16.
    """
    pixels = decoded.pixels if decoded.palette is None else decoded.palette[decoded.pixels]
    pixels = np.atleast_3d(pixels if decoded.has_bands else from_array(pixels, name).pixels)
    may_have_alpha = pixels.shape[2] in (2, 4) and pixels.shape[2] != channels and not decoded.has_bands
    if decoded.palette is not None or (may_have_alpha and _looks_like_alpha(pixels[..., -1])):
        photo, alpha = _to_unsigned(pixels[..., :-1], name), pixels[..., -1:]
        if alpha.any():  # Some writers leave an unused alpha channel at zero.
            photo = photo * (alpha > alpha.max() / 2)
    else:
        photo = _to_unsigned(pixels, name)
    return conform(photo, channels or photo.shape[2], bits or 8 * photo.itemsize, name)


def conform(photo: Photo, channels: int = 3, bits: int = 8, name: object = "image") -> Photo:
    """Gives a photo the channels and the depth that a model takes. The defaults give 8-bit RGB.

    Any photo can become grey or RGB: of more than three bands, the first three are taken as the colours.

    Args:
        photo: An array (height, width, channels) of uint8 or uint16, as a data set holds it.
        channels: The channels to give.
        bits: 8 or 16.
        name: What to call the photo in an error.

    Returns:
        The photo itself if it already fits, or else a converted copy.
    """
    own = photo.shape[2]
    if own != channels and channels not in (1, 3):
        raise RsnetError(f"{name}: has {own} channel{'s' * (own > 1)}, but {channels} are needed")
    if own > 3 and own != channels:
        photo = np.ascontiguousarray(photo[..., :3])
    if photo.shape[2] not in (1, channels):
        weights = LUMA if photo.shape[2] == 3 else np.full(2, 0.5, np.float32)
        photo = np.rint(photo @ weights[:, None]).astype(photo.dtype)
    if 8 * photo.itemsize != bits:
        photo = _to_8_bits(photo) if bits == 8 else photo * np.uint16(257)
    return photo if photo.shape[2] == channels else np.repeat(photo, channels, axis=2)


def _looks_like_alpha(channel: Shaped[np.ndarray, "h w"]) -> bool:
    """Transparency is nearly all or nothing. Writers also call a fourth band, such as near infrared, alpha."""
    opaque, clear = np.mean(channel == channel.max()), np.mean(channel == 0)
    return bool(opaque + clear > 0.95 or (opaque > 0.1 and opaque + clear > 0.5))


def _to_unsigned(pixels: np.ndarray, name: object) -> Photo:
    """Numbers of any type as uint8 where that loses nothing, or else as uint16."""
    if pixels.dtype in (np.uint8, np.uint16):
        return pixels
    low, high = float(pixels.min()), float(pixels.max())
    if not np.isfinite([low, high]).all():
        raise RsnetError(f"{name}: holds NaN or infinite values")
    values: np.ndarray = pixels.astype(np.float64 if pixels.itemsize > 4 else np.float32)
    # Resampling overshoots a little, so a range holds values that are slightly outside it.
    white = next((white for white in (1, 255, 65535) if -0.1 * high <= low and high < white + 0.5), None)
    if white is None:  # Signed or physical units have no black and white of their own.
        values, white = (values - low) / (high - low or 1), 1
    if white < 65535:
        values = values.clip(0, white) * (255 / white)
        if np.abs(values - np.rint(values)).max() < 1e-3:
            return np.rint(values).astype(np.uint8)
        values *= 257
    return np.rint(values.clip(0, 65535)).astype(np.uint16)


def _to_8_bits(photo: UInt16[np.ndarray, "h w channels"]) -> UInt8[np.ndarray, "h w channels"]:
    """Scales by the depth that the data has, or stretches data that fills only a narrow part of that."""
    sample = photo[:: max(photo.shape[0] * photo.shape[1] // _SAMPLED_PIXELS, 1)]
    # A hot pixel stands alone, so the darker of two neighbours is a sound value. Zero may be padding.
    sound = np.minimum(sample[:, 1:], sample[:, :-1]) if photo.shape[1] > 1 else sample
    if not sound.any():
        sound = np.maximum(photo, 1)
    low, high = np.quantile(sound[sound > 0], [1e-4, 1 - 1e-4], method="nearest").tolist()
    # Cameras store 10, 12 or 14 bits in 16. The smallest depth that holds the data keeps the most detail.
    brightest = int(photo.max()) if photo.max() <= 2 * high else high
    white = next(2**bits - 1 for bits in (8, 10, 12, 14, 16) if brightest < 2**bits)
    # Data that was multiplied up from fewer bits has gaps between its values, and stretching would only widen them.
    gap = max(int(np.gcd.reduce(np.diff(np.unique(sound[(sound > 0) & (sound <= high)])), initial=0)), 1)
    step, black = max(white / 255, gap if gap in (256, 257) else 1), 0.0
    if high - low < white / 8 and max(gap, (high - low) / 255) < step / 2:
        step = max(gap, (high - low) / 255)
        black = max((low + high) / 2 - 128 * step, 0)
    scaled = (photo - np.float32(black)) * np.float32(1 / step)
    return np.clip(np.rint(scaled, out=scaled), 0, 255, out=scaled).astype(np.uint8)


def encode(pixels: Shaped[np.ndarray, "h w *channels"] | Image.Image, suffix: str = ".png") -> bytes:
    """The picture as PNG, or as JPEG for the suffix `.jpg`. A boolean mask becomes 0 and 255."""
    if isinstance(pixels, Image.Image) and suffix != ".jpg":  # It may have a palette.
        encoded = io.BytesIO()
        pixels.save(encoded, "PNG", compress_level=1)
        return encoded.getvalue()
    pixels = np.asarray(pixels)
    is_mask = pixels.dtype == bool
    pixels = np.ascontiguousarray(pixels * np.uint8(255) if is_mask else pixels)
    if suffix == ".jpg":  # Pillow would copy the pixels first, and keep other threads waiting while it encodes.
        return bytes(imagecodecs.jpeg8_encode(pixels, level=92, subsampling="444"))
    # Trying every filter on each row and searching for repeats, as Pillow does, takes three times as long.
    row_filter, strategy = imagecodecs.PNG.FILTER["NONE" if is_mask else "UP"], imagecodecs.PNG.STRATEGY.RLE
    return bytes(imagecodecs.png_encode(pixels, level=1, filter=row_filter, strategy=strategy))


def write_image(path: epath.Path, pixels: Shaped[np.ndarray, "h w *channels"] | Image.Image) -> None:
    """Writes into a folder of rsnet's own. Results in a user's folder go through `runtime.outputs`."""
    files.write_bytes(path, encode(pixels, path.suffix))
