"""Brings a photo to the network's working size and standardises it, on the device, for training and prediction alike.

Photos are padded to a few bucket sizes, and all that depends on the exact size is data, so few programs are compiled.
Whatever a photo's depth, its values and statistics are counted in levels from 0 to 255.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Shaped, UInt, UInt8

from rsnet.data.images import Photo, check_size
from rsnet.data.masks import Mask
from rsnet.ops import resizing, tiles
from rsnet.ops.fusion import stored
from rsnet.pipeline import contrast as local_contrast
from rsnet.runtime import executables

INSIDE_FROM = 0.501  # A resized pixel's share of the region. At exactly a half, rounding would decide.
BRIGHTNESS_UNIT, DARKEST = 0.18, 10.0  # In brightness contrast, a unit is this share of the mean plus that floor.
WHITE = 255
FIXED_MEAN, FIXED_UNIT = 0.45 * WHITE, 0.225 * WHITE  # ImageNet's mean and spread, which pretrained encoders expect.
# Pixels are compared with their local mean, with the photo's spread or brightness, or with fixed levels.
CONTRASTS = ("local", "spread", "brightness", "fixed")
# A shrunken label's pixel is the share of it that is covered, the value at its centre, or set if any part of it is.
LABEL_TAPS = {"area": resizing.linear_taps, "nearest": resizing.nearest_taps, "any": resizing.covering_taps}
# Repeating a probability's pixels gives the mask that repeating the mask's would, at every threshold.
GROW_BACK_TAPS = {"probability": resizing.linear_taps, "mask": resizing.nearest_taps}
_BANDS = 16
Size = tuple[int, int]
BothTaps = tuple[resizing.Taps, resizing.Taps]
Statistics = Float[Array, "2 channels"]  # Each channel's mean and unit of contrast, inside the region.


@dataclasses.dataclass(frozen=True)
class Preprocessing:
    """How a model's photos become its input. The fields are those of a config's `input` section."""

    scale: float = 1.0
    size: tuple[int, ...] = ()
    diameter: int = 0
    blur: bool = False  # Grows the shrunken photo back to its own size.
    fundus: bool = False  # Estimates a field of view where none is given.
    contrast: str = "spread"  # One of `CONTRASTS`.
    channels: int = 3
    bits: int = 8
    max_diameter: int = 0  # A field of view from `diameter` up to this wide keeps its size.
    labels: str = "area"  # A key of `LABEL_TAPS`.
    grow_back: str = "probability"  # A key of `GROW_BACK_TAPS`.

    def scales(self, native: Size, diameter: int) -> tuple[float, float]:
        """The factors for the height and the width of a photo, given its size and its field of view's diameter."""
        if self.size:
            return self.size[0] / native[0], self.size[1] / native[1]
        scale = self.scale
        if self.diameter:
            scale = min(max(diameter, self.diameter), self.max_diameter or self.diameter) / diameter
        return scale, scale

    def scaled_size(self, native: Size, diameter: int) -> Size:
        """The (height, width) to which such a photo is resized."""
        return scale_size(native, self.scales(native, diameter))


def scale_size(size: tuple[int, ...], scales: tuple[float, float]) -> Size:
    """A (height, width) after resizing, in whole pixels."""
    return max(round(size[0] * scales[0]), 1), max(round(size[1] * scales[1]), 1)


class Upload(NamedTuple):
    """All that the device needs of one photo. `prepare` does the rest there."""

    pixels: UInt[ArrayLike, "h w channels"]  # Padded to a bucket with zeros.
    size: Size  # Without the padding.
    region: UInt8[ArrayLike, "h w/8"] | None  # A bit for each pixel. None is the whole photo.
    resizes: list[BothTaps]  # Applied to the pixels in turn.
    to_working: BothTaps | None  # Takes a mask straight to the working size.


class Prepared(NamedTuple):
    """A photo at the working size, padded to a bucket."""

    pixels: UInt[Array, "h w channels"]
    inside: Bool[Array, "h w"]
    statistics: Statistics


def upload(photo: Photo, region: Mask | None, scaled: Size | None = None, blur: bool = False) -> Upload:
    """Sends a photo and its region to the device, which costs the host at most one copy of it.

    Args:
        photo: (h, w, channels), uint8 or uint16.
        region: (h, w), or None for the whole photo.
        scaled: The size to resize it to. The default is its own.
        blur: Whether to grow it back to its own size after that.
    """
    native = photo.shape[0], photo.shape[1]
    scaled = scaled or native
    check_size(*scaled, "the resized image")
    working = native if blur else scaled
    bits = None
    if region is not None:
        bits = np.zeros((tiles.bucket(native[0]), tiles.bucket(native[1]) // 8), np.uint8)
        bits[: native[0], : -(-native[1] // 8)] = np.packbits(region, axis=1)
    pixels, bits = jax.device_put((tiles.pad_to_bucket(photo), bits))
    resizes = [taps for taps in (taps_between(native, scaled), taps_between(scaled, working)) if taps]
    return Upload(pixels, native, bits, resizes, taps_between(native, working))


@executables.jit("contrast")
def prepare(photo: Upload, contrast: str = "spread") -> Prepared:
    """Resizes a photo and its region, and finds the statistics that `standardise` needs for this kind of contrast."""
    pixels = jnp.asarray(photo.pixels)
    for taps in photo.resizes:
        pixels = stored(lambda x, taps: (resizing.resample(x, *taps) + 0.5).astype(x.dtype), pixels, taps)
    region = unpack_region(photo.region, photo.size, np.shape(photo.pixels))
    inside = stored(lambda mask, taps: share(mask, taps) > INSIDE_FROM, region, photo.to_working)
    return Prepared(pixels, inside, _statistics(pixels, inside, contrast))


def _statistics(pixels: UInt[Array, "h w channels"], inside: Bool[Array, "h w"], contrast: str) -> Statistics:
    def total(term: Callable[[Array], Array]) -> Array:
        # A CPU is slow to reduce an array with a short last axis, so bands of the photo are first added to each other.
        def add_bands(pixels: Array, inside: Array) -> Array:
            bands = zip(jnp.split(pixels, _BANDS), jnp.split(inside[..., None], _BANDS), strict=True)
            return functools.reduce(jnp.add, (term(band.astype(jnp.float32)) * weight for band, weight in bands))

        return stored(add_bands, pixels, inside).sum(axis=(0, 1))

    if contrast == "fixed":
        return jnp.broadcast_to(jnp.array([[FIXED_MEAN], [FIXED_UNIT]]), (2, pixels.shape[2]))
    count, level = jnp.maximum(total(lambda _: jnp.float32(1)), 1), WHITE / jnp.iinfo(pixels.dtype).max
    mean = total(lambda values: values) / count
    if contrast != "spread":
        return jnp.stack([mean * level, BRIGHTNESS_UNIT * (mean * level + DARKEST)])
    # The variance takes a pass of its own, since the mean square would cancel to noise in a photo of narrow range.
    variance = total(lambda values: (values - mean) ** 2) / count
    return jnp.stack([mean, jnp.sqrt(jnp.maximum(variance, 1.0))]) * level


def to_levels(pixels: UInt[Array, "*shape"], bits: int) -> Float[Array, "*shape"]:
    """Stored values of the given depth as levels from 0 to 255, with their fractions."""
    return pixels.astype(jnp.float32) * (WHITE / (2**bits - 1))


def standardise(
    levels: Float[Array, "h w channels"], region: Float[Array, "h w 1"], statistics: Statistics, contrast: str
) -> Float[Array, "h w channels"]:
    """The network's input for a photo, a tile or a crop. It is zero outside the region, whatever lies there."""
    if contrast == "local":
        return local_contrast.standardise(levels / WHITE, region)
    return (levels - statistics[0]) / statistics[1] * region


def share(mask: Shaped[Array, "h w *c"], taps: BothTaps | None) -> Shaped[Array, "h_out w_out *c"]:
    """The share of each resized pixel that a mask covers."""
    return mask if taps is None else resizing.resample(mask, *taps)


@functools.lru_cache(maxsize=32)
def taps_between(
    source: Size, target: Size, make: Callable[..., resizing.Taps] = resizing.linear_taps
) -> BothTaps | None:
    """Taps from one bucket-padded size to another, or None if the sizes are equal."""
    if source == target:
        return None
    rows, columns = (make(a, b, tiles.bucket(b)) for a, b in zip(source, target, strict=True))
    return rows, columns


def unpack_region(bits: UInt8[ArrayLike, "h w/8"] | None, size: Size, shape: tuple[int, ...]) -> Bool[Array, "h w"]:
    """An upload's region, as a mask of the padded shape."""
    if bits is None:
        return _rectangle(size, shape[:2])
    return stored(lambda packed: jnp.unpackbits(packed, axis=1).astype(bool), bits)


def upload_region(region: Mask | None, size: Size) -> Bool[Array, "h w"]:
    """The region on the device, padded to its bucket. None is the whole image."""
    if region is None:
        return _rectangle(size, (tiles.bucket(size[0]), tiles.bucket(size[1])))
    return jnp.asarray(tiles.pad_to_bucket(region))


@executables.jit("shape")
def _rectangle(size: Size, shape: Size) -> Bool[Array, "h w"]:
    return (jnp.arange(shape[0]) < size[0])[:, None] & (jnp.arange(shape[1]) < size[1])
