"""Brings a photo to the network's working size, on the device, for training and prediction alike.

A prepared pixel is one 32-bit word, so that cropping and warping fetch photo and label with a single gather:
red, green and blue in bytes 0 to 2, then 5 bits of soft label and the flags below.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, UInt8, UInt32

from rsnet import ops
from rsnet.data import fov
from rsnet.data.images import Photo, check_size
from rsnet.data.masks import Mask
from rsnet.ops import resizing, tiles

LABEL_SHIFT, LABEL_LEVELS = 24, 31
SKELETON_BIT, THIN_BIT, REGION_BIT = 29, 30, 31
INSIDE_FROM = 0.501  # A resized pixel's share of the region. At exactly a half, rounding would decide.
BRIGHTNESS_UNIT, DARKEST = 0.18, 10.0  # In brightness contrast, a unit is this share of the mean plus that floor.
Size = tuple[int, int]
BothTaps = tuple[resizing.Taps, resizing.Taps]


@dataclasses.dataclass(frozen=True)
class Preprocessing:
    scale: float = 1.0
    size: tuple[int, ...] = ()
    diameter: int = 0
    blur: bool = False  # Grows the shrunken photo back to its own size.
    fundus: bool = False  # Estimates a field of view where none is given.
    contrast: str = "spread"  # What pixels are divided by: the photo's "spread", or its "brightness".
    channels: int = 3
    bits: int = 8

    def scaled_size(self, native: Size, diameter: int) -> Size:
        scale = self.diameter / diameter if self.diameter else self.scale
        height, width = self.size or (max(round(side * scale), 1) for side in native)
        return height, width

    def working_size(self, native: Size, diameter: int) -> Size:
        return native if self.blur else self.scaled_size(native, diameter)


class Prepared(NamedTuple):
    words: UInt32[Array, "h w"]  # Padded to a bucket with zeros.
    moments: Float[Array, "2 3"]  # Each channel's mean and unit of contrast inside the region.
    size: Size  # Without the padding.
    native_region: Bool[Array, "native_h native_w"]


def taps_between(
    source: Size, target: Size, make: Callable[..., resizing.Taps] = resizing.linear_taps
) -> BothTaps | None:
    """Taps from one bucket-padded size to another, or None if the sizes are equal."""
    rows, columns = (make(a, b, tiles.bucket(b)) for a, b in zip(source, target, strict=True))
    return None if source == target else (rows, columns)


def upload_region(region: Mask | None, size: Size) -> Bool[Array, "h w"]:
    """The region padded to its bucket. None is the whole image."""
    if region is None:
        return _rectangle(size, (tiles.bucket(size[0]), tiles.bucket(size[1])))
    return jnp.asarray(tiles.pad_to_bucket(region))


@functools.partial(jax.jit, static_argnames="shape")
def _rectangle(size: Size, shape: Size) -> Bool[Array, "h w"]:
    return (jnp.arange(shape[0]) < size[0])[:, None] & (jnp.arange(shape[1]) < size[1])


def prepare(
    preprocessing: Preprocessing, photo: Photo, region: Mask | None, label: Mask | None = None, mark_thin: bool = False
) -> Prepared:
    """`mark_thin` also sets the thin and skeleton flags, from the label at its native size."""
    native = photo.shape[0], photo.shape[1]
    diameter = fov.diameter(region) if preprocessing.diameter and region is not None else max(native)
    scaled, size = preprocessing.scaled_size(native, diameter), preprocessing.working_size(native, diameter)
    check_size(*size, "the resized image")
    pixels = jax.device_put(tiles.pad_to_bucket(photo))
    for taps in filter(None, (taps_between(native, scaled), taps_between(scaled, size))):
        pixels = _resample_photo(pixels, taps)
    padded_label = None if label is None else jnp.asarray(tiles.pad_to_bucket(label))
    marks = (ops.width_bins(padded_label) == 1, ops.skeletonize(padded_label)) if mark_thin else None
    if marks and (covering := taps_between(native, size, resizing.covering_taps)):
        marks = tuple(resizing.resample(mark, *covering) > 0 for mark in marks)
    inside = upload_region(region, native)
    words, moments = _pack(pixels, inside, padded_label, marks, taps_between(native, size), preprocessing.contrast)
    return Prepared(words, moments, size, inside)


@jax.jit
def _resample_photo(pixels: UInt8[Array, "h w 3"], taps: BothTaps) -> UInt8[Array, "h_out w_out 3"]:
    return (resizing.resample(pixels, *taps) + 0.5).astype(jnp.uint8)


@functools.partial(jax.jit, static_argnames="contrast")
def _pack(
    pixels: UInt8[Array, "h w 3"],
    region: Array,
    label: Array | None,
    marks: tuple[Array, Array] | None,
    taps: BothTaps | None,
    contrast: str,
) -> tuple[UInt32[Array, "h w"], Float[Array, "2 3"]]:
    def share(mask: Array) -> Array:
        return mask if taps is None else resizing.resample(mask, *taps)

    inside = share(region) > INSIDE_FROM
    fields = {8 * channel: pixels[..., channel] for channel in range(3)} | {REGION_BIT: inside}
    if label is not None:
        fields[LABEL_SHIFT] = jnp.round(share(label) * float(LABEL_LEVELS))
    if marks is not None:
        fields[THIN_BIT], fields[SKELETON_BIT] = marks
    words = functools.reduce(jnp.bitwise_or, (field.astype(jnp.uint32) << shift for shift, field in fields.items()))
    words = jax.lax.optimization_barrier(words)
    # Row sums are exact in integers, which keeps the variance of a flat photo from cancelling to noise.
    weight = words >> REGION_BIT
    count = jnp.maximum(weight.sum(), 1)
    channels = [((words >> shift) & 255) * weight for shift in (0, 8, 16)]
    mean, square = (jnp.stack([(c**p).sum(axis=1).astype(jnp.float32).sum() for c in channels]) / count for p in (1, 2))
    if contrast != "spread":
        return words, jnp.stack([mean, BRIGHTNESS_UNIT * (mean + DARKEST)])
    return words, jnp.stack([mean, jnp.sqrt(jnp.maximum(square - mean**2, 1.0))])


def flag(words: UInt32[Array, "*shape"], bit: int) -> Float[Array, "*shape"]:
    return ((words >> bit) & 1).astype(jnp.float32)


def soft_label(words: UInt32[Array, "*shape"]) -> Float[Array, "*shape"]:
    return ((words >> LABEL_SHIFT) & LABEL_LEVELS).astype(jnp.float32) / LABEL_LEVELS


def colour(words: UInt32[Array, "*shape"]) -> Float[Array, "*shape 3"]:
    return ((words[..., None] >> np.array([0, 8, 16], np.uint32)) & 255).astype(jnp.float32)


def standardise(words: UInt32[Array, "*shape"], moments: Float[Array, "2 3"]) -> Float[Array, "*shape 3"]:
    """The network's input: standardised inside the region and zero outside, whatever the surround or padding."""
    return (colour(words) - moments[0]) / moments[1] * flag(words, REGION_BIT)[..., None]
