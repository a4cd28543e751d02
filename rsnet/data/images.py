"""The one image reader and writer."""

import gzip
import io
import warnings
import zlib
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from etils import epath
from jaxtyping import Shaped, UInt8
from PIL import ExifTags, Image, PngImagePlugin

from rsnet.errors import RsnetError, raise_all
from rsnet.runtime import files

EXTENSIONS = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".gif", ".bmp", ".ppm", ".pgm", ".pbm", ".webp")
MAX_PIXELS = 128_000_000
MAX_SIDE = 32_000
_MARK = "written by rsnet"
Photo = UInt8[np.ndarray, "h w 3"]

# Pillow warns from 89 megapixels; MAX_PIXELS is the limit here.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


class Decoded(NamedTuple):
    """A file's pixels, upright, before they are taken as a photo or a mask."""

    pixels: Shaped[np.ndarray, "h w *channels"]
    palette: UInt8[np.ndarray, "entries 4"] | None = None  # If given, `pixels` index it.
    is_lossy: bool = False
    orientation: int = 1  # The EXIF orientation that was applied.


def decode(source: files.Source) -> Decoded:
    content = files.read_bytes(source)
    if content.startswith(b"version https://git-lfs"):
        raise RsnetError(f"{source}: a Git LFS pointer, not an image; run `git lfs pull`")
    try:
        stream = io.BytesIO(content)
        with Image.open(gzip.open(stream) if str(source).lower().endswith(".gz") else stream) as image:  # type: ignore[arg-type]
            check_size(image.height, image.width, source)
            return _load(image, content, source)
    except Image.DecompressionBombError as error:
        raise RsnetError(f"{source}: larger than the limit of {MAX_PIXELS // 10**6} megapixels") from error
    except Image.UnidentifiedImageError as error:
        raise RsnetError(f"{source}: not a readable image" if content else f"{source}: the file is empty") from error
    except (OSError, EOFError, SyntaxError, ValueError, RuntimeError, zlib.error) as error:
        raise RsnetError(f"{source}: damaged image ({error})") from error


def _load(image: Image.Image, content: bytes, source: files.Source) -> Decoded:
    if image.format in ("TIFF", "GIF") and getattr(image, "n_frames", 1) > 1:
        sizes = [image.seek(page) or image.size for page in (1, 0)]  # type: ignore[func-returns-value]
        if sizes[0] == sizes[1]:  # A smaller second page is only a thumbnail.
            raise RsnetError(f"{source}: has several pages; save each as its own file")
    is_lossy = image.format in ("JPEG", "MPO") or image.info.get("compression") == "jpeg" or content[12:16] == b"VP8 "
    is_deep_colour = image.mode in ("RGB", "RGBA") and ";16" in str(getattr(image, "tile", ""))
    stored_orientation = image.getexif().get(ExifTags.Base.Orientation, 1) if image.format == "TIFF" else 1
    if is_deep_colour and image.format in ("PNG", "TIFF"):
        import imagecodecs  # Pillow keeps only the high byte, which leaves 4 bits of 12-bit data.

        pixels = (imagecodecs.png_decode if image.format == "PNG" else imagecodecs.tiff_decode)(content)
        pixels = np.moveaxis(pixels, 0, 2) if pixels.shape[0] in (3, 4) and pixels.shape[2] > 4 else pixels
        orientation = (
            stored_orientation if image.format == "TIFF" else image.getexif().get(ExifTags.Base.Orientation, 1)
        )
        return Decoded(orient(pixels, orientation), None, is_lossy, orientation)
    image.load()  # Pillow turns a TIFF upright here and drops its tag.
    orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    palette = None
    if image.mode == "P":
        entries = image.crop((0, 0, 256, 1))
        entries.frombytes(bytes(range(256)))
        palette = np.asarray(entries.convert("RGBA"))[0]
    elif image.mode in ("CMYK", "YCbCr", "LAB", "HSV", "LA", "PA"):
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    pixels = np.asarray(image.convert("L")) > 0 if image.mode == "1" else np.asarray(image)
    return Decoded(orient(pixels, orientation), palette, is_lossy, max(orientation, stored_orientation))


def check_size(height: int, width: int, name: object) -> None:
    if not 0 < height * width <= MAX_PIXELS or max(height, width) > MAX_SIDE:
        limit = f"1 pixel to {MAX_PIXELS // 10**6} megapixels, and {MAX_SIDE} pixels a side"
        raise RsnetError(f"{name}: {width}×{height} is outside the limits of {limit}")


def orient(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Turns stored pixels upright, by EXIF orientation."""
    turned = pixels.swapaxes(0, 1) if orientation in (5, 6, 7, 8) else pixels
    return turned[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]


def to_photo(decoded: Decoded, name: object = "image") -> Photo:
    """8-bit RGB. Transparent pixels become black."""
    pixels = decoded.pixels if decoded.palette is None else decoded.palette[decoded.pixels]
    pixels = pixels[..., None] if pixels.ndim == 2 else pixels
    if pixels.ndim != 3 or pixels.shape[2] not in (1, 3, 4):
        raise RsnetError(f"{name}: need the shape (height, width) or (height, width, 1, 3 or 4), not {pixels.shape}")
    check_size(pixels.shape[0], pixels.shape[1], name)
    photo = _to_8_bits(pixels[..., :3], name)
    if pixels.shape[2] == 4 and pixels[..., 3].any():  # Some writers leave an unused alpha channel at zero.
        photo = photo * (pixels[..., 3:] > pixels[..., 3].max() / 2)
    return np.repeat(photo, 3, axis=2) if photo.shape[2] == 1 else photo


def conform(photo: np.ndarray, channels: int = 3, bits: int = 8, name: object = "image") -> np.ndarray:
    """The photo with the channels and the depth that a model takes. The defaults give 8-bit RGB."""
    return to_photo(Decoded(photo), name)


def _to_8_bits(pixels: np.ndarray, name: object) -> np.ndarray:
    if pixels.dtype == np.uint8:
        return pixels
    low, high = float(pixels.min()), float(pixels.max())
    if not -0.5 < low <= high < 2**16:
        raise RsnetError(f"{name}: values must lie from 0 to 65535, not from {low:g} to {high:g}")
    # Cameras store 10, 12 or 14 bits in 16; the smallest range that holds the data keeps the most detail.
    white = 1 if high < 1.5 else next(2**bits - 1 for bits in (8, 10, 12, 14, 16) if high < 2**bits)
    scaled = pixels * np.float32(255 / white)
    return np.clip(np.rint(scaled, out=scaled), 0, 255, out=scaled).astype(np.uint8)


def read_photo(path: files.PathLike) -> Photo:
    """Reads any supported file as upright 8-bit RGB."""
    return to_photo(decode(epath.Path(path)), path)


def encode(pixels: Shaped[np.ndarray, "h w *channels"] | Image.Image, suffix: str = ".png") -> bytes:
    """The picture as PNG, or as JPEG for the suffix `.jpg`. A boolean mask becomes 0 and 255."""
    if not isinstance(pixels, Image.Image):
        pixels = Image.fromarray(pixels * np.uint8(255) if pixels.dtype == bool else pixels)
    encoded = io.BytesIO()
    if suffix == ".jpg":
        pixels.save(encoded, "JPEG", quality=92, subsampling=0, comment=_MARK)
    else:
        text = PngImagePlugin.PngInfo()
        text.add_text("Software", _MARK)
        pixels.save(encoded, "PNG", compress_level=1, pnginfo=text)
    return encoded.getvalue()


def write_image(path: epath.Path, pixels: Shaped[np.ndarray, "h w *channels"] | Image.Image) -> None:
    """Writes into a folder of rsnet's own. Results in a user's folder go through `runtime.outputs`."""
    files.write_bytes(path, encode(pixels, path.suffix))


def refuse_to_replace(outputs: Iterable[epath.Path], inputs: Iterable[epath.Path]) -> None:
    """Outputs may replace only earlier outputs. `x_mask.png` could as well be someone's label."""

    def is_earlier_output(path: epath.Path) -> bool:
        with path.open("rb") as file:
            return _MARK.encode() in file.read(128)  # type: ignore[operator]

    protected = {path.resolve() for path in inputs}
    taken = [path for path in outputs if path.exists() and (path.resolve() in protected or not is_earlier_output(path))]
    raise_all(
        [f"{path}: is an input or was not written by rsnet, so it is kept; choose another --out" for path in taken]
    )
