"""Packs a training pixel's channels, labels and marks into as few 32-bit words as hold them.

Cutting a crop is then one gather for each word. An 8-bit RGB pixel with one class fills exactly one word.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, UInt32

from rsnet import ops
from rsnet.data.examples import Example
from rsnet.data.images import conform
from rsnet.ops import resizing, tiles
from rsnet.pipeline import frames, preprocessing
from rsnet.pipeline.preprocessing import BothTaps, Preprocessing, Size, Statistics, Upload
from rsnet.runtime import executables

# A class has five bits for its label and one for each mark. The label's codes run from 0 to `_FULL`, since a resized
# pixel can be partly covered, and the one code that is left over marks an ignored pixel.
_LABEL_BITS, _FULL, _IGNORED = 5, 30, 31
_THIN_SHIFT, _SKELETON_SHIFT, _CLASS_BITS = 5, 6, 7
_WORD = 32
Words = UInt32[Any, "*shape words"]  # A NumPy or a JAX array.


@dataclasses.dataclass(frozen=True)
class Layout:
    """Where each field lies in a pixel's words: the channels, then the region's bit, then the classes."""

    channels: int = 3
    bits: int = 8
    classes: int = 1

    @functools.cached_property
    def _starts(self) -> np.ndarray:
        starts, end = [], 0
        for width in [self.bits] * self.channels + [1] + [_CLASS_BITS] * self.classes:
            starts.append(end if end % _WORD + width <= _WORD else tiles.round_up(end, _WORD))  # No field is split.
            end = starts[-1] + width
        return np.array(starts)

    @property
    def words(self) -> int:
        """How many words a pixel takes."""
        return int(self._starts[-1]) // _WORD + 1

    def pack(self, fields: list[Array]) -> Words:
        """The words for planes of whole numbers, one plane for each field."""
        words = [jnp.uint32(0)] * self.words
        for start, field in zip(self._starts.tolist(), fields, strict=True):
            words[start // _WORD] |= field.astype(jnp.uint32) << start % _WORD
        return jnp.stack(words, axis=-1)

    def _read(self, words: Words, fields: slice, width: int, shift: int = 0) -> Words:
        starts = self._starts[fields] + shift
        holders = words if self.words == 1 else words[..., starts // _WORD]
        return (holders >> (starts % _WORD).astype(np.uint32)) & (2**width - 1)

    def levels(self, words: Words) -> Float[Array, "*shape channels"]:
        """The photo, from 0 to 255."""
        return preprocessing.to_levels(self._read(words, np.s_[: self.channels], self.bits), self.bits)

    def region(self, words: Words) -> Bool[Any, "*shape 1"]:
        """The pixels that the network sees."""
        return self._read(words, np.s_[self.channels : self.channels + 1], 1) > 0

    def valid(self, words: Words) -> Bool[Any, "*shape 1"]:
        """The pixels of the region that are not ignored."""
        return self.region(words) & (self._of_classes(words, _LABEL_BITS)[..., :1] != _IGNORED)

    def label(self, words: Words) -> Float[Any, "*shape classes"]:
        """The share of each pixel that each class covers."""
        codes = self._of_classes(words, _LABEL_BITS)
        return (codes * (codes != _IGNORED)).astype(np.float32) / _FULL

    def thin(self, words: Words) -> Bool[Any, "*shape classes"]:
        return self._of_classes(words, 1, _THIN_SHIFT) > 0

    def skeleton(self, words: Words) -> Bool[Any, "*shape classes"]:
        return self._of_classes(words, 1, _SKELETON_SHIFT) > 0

    def _of_classes(self, words: Words, width: int, shift: int = 0) -> Words:
        return self._read(words, np.s_[self.channels + 1 :], width, shift)


@executables.jit()
def find_marks(labels: Bool[Array, "h w classes"]) -> tuple[Bool[Array, "h w classes"], Bool[Array, "h w classes"]]:
    """The thin pixels and the skeleton of each class."""
    return jax.vmap(lambda mask: (ops.width_bins(mask) == 1, ops.skeletonize(mask)), 2, 2)(labels)


def pack_example(
    example: Example, settings: Preprocessing, scaled: Size, with_marks: bool
) -> tuple[UInt32[Array, "h w words"], Statistics]:
    """Prepares a training example on the device. Flat padding is left out of its region, as it is in prediction.

    Args:
        example: The photo and its labels, at their native size.
        settings: The model's preprocessing.
        scaled: The size to which `settings` resizes this photo.
        with_marks: Whether to mark thin pixels and skeletons, which are found at the native size.

    Returns:
        The words at the working size, padded to a bucket with zeros, and the photo's statistics.
    """
    photo = conform(example.photo, settings.channels, settings.bits)
    picture = frames.find_picture(photo)
    upload = preprocessing.upload(
        photo, picture.place(picture.limit(example.region), photo.shape), scaled, settings.blur
    )
    labels = jnp.asarray(tiles.pad_to_bucket(np.moveaxis(example.labels, 0, 2)))
    ignored = None if example.ignored is None else tiles.pad_to_bucket(example.ignored)
    working = upload.size if settings.blur else scaled
    label_taps = preprocessing.taps_between(upload.size, working, preprocessing.LABEL_TAPS[settings.labels])
    marks = covering = None
    if with_marks:
        marks, covering = find_marks(labels), preprocessing.taps_between(upload.size, working, resizing.covering_taps)
    return _pack(upload, labels, label_taps, ignored, marks, covering, settings.contrast)


@executables.jit("contrast")
def _pack(
    photo: Upload,
    labels: Bool[Array, "h w classes"],
    label_taps: BothTaps | None,
    ignored: Bool[Array, "h w"] | None,
    marks: tuple[Array, Array] | None,
    covering: BothTaps | None,
    contrast: str,
) -> tuple[Words, Statistics]:
    pixels, inside, statistics = preprocessing.prepare(photo, contrast)
    codes = jnp.round(jnp.minimum(preprocessing.share(labels, label_taps), 1) * float(_FULL)).astype(jnp.uint8)
    if ignored is not None:
        is_ignored = preprocessing.share(ignored, photo.to_working) > 1 - preprocessing.INSIDE_FROM
        codes = jnp.where(is_ignored[..., None], jnp.uint8(_IGNORED), codes)
    for mark, shift in zip(marks or (), (_THIN_SHIFT, _SKELETON_SHIFT), strict=False):
        codes |= (preprocessing.share(mark, covering) > 0).astype(jnp.uint8) << shift
    layout = Layout(pixels.shape[2], 8 * pixels.itemsize, labels.shape[2])
    return layout.pack([*jnp.unstack(pixels, axis=2), inside, *jnp.unstack(codes, axis=2)]), statistics
