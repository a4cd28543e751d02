"""Tells photos from masks by their pixels, and decodes only a few files of each kind to do so."""

import collections
import re
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from rsnet.data import fact_cache, formats, images, label_values, naming
from rsnet.data.pairing.entries import Entry
from rsnet.errors import RsnetError
from rsnet.runtime import files, outputs

JPEG = (".jpg", ".jpeg", ".jfif")
_SIDE = 384  # Pixels are sampled on a grid of about this size.
_MASK_VALUES = 16
_SECOND_LOOKS = 8  # If the first files of a kind are all blank or damaged.
T = TypeVar("T")


class Look(NamedTuple):
    """A first impression of one file."""

    is_mask: bool | None  # None for a blank frame, which may be either.
    share: float  # Of the bright pixels.
    is_disc: bool
    sides: tuple[int, ...]  # Sorted, since a mask may lack its photo's EXIF rotation.


class Inspector:
    """Looks at files, and at each only once."""

    def __init__(self) -> None:
        self._seen: dict[Entry, Look | None] = {}

    def look(self, entries: Sequence[Entry]) -> list[Look]:
        """The looks of those entries that can be read. Opening the set names the others."""
        new = [entry for entry in dict.fromkeys(entries) if entry not in self._seen]
        for entry, outcome in zip(new, files.map_ahead(_look, new), strict=True):
            self._seen[entry] = None if isinstance(outcome, RsnetError) else outcome
        return [look for entry in entries if (look := self._seen[entry])]

    def masks_among(self, entries: Sequence[Entry]) -> set[Entry]:
        """The entries that hold masks. Files with the same kind of name are alike if a few of them are."""
        kinds = _by_kind_of_name(entries)
        self.look([entry for kind in kinds for entry in few(kind)])
        found: set[Entry] = set()
        for kind in kinds:
            verdicts = self._verdicts(few(kind)) or self._verdicts(kind[:: len(kind) // _SECOND_LOOKS + 1])
            if len(verdicts) == 2:
                self.look(kind)
                found.update(filter(self._is_mask, kind))
            elif verdicts == {True} or (not verdicts and self._is_mask(kind[0])):
                found.update(kind)
        return found

    def _verdicts(self, entries: Sequence[Entry]) -> set[bool]:
        return {look.is_mask for look in self.look(entries) if look.is_mask is not None}

    def _is_mask(self, entry: Entry) -> bool:
        """By its pixels or, if it is blank or damaged, by its name."""
        if verdicts := self._verdicts([entry]):
            return verdicts.pop()
        if (named := is_named_mask(entry)) is not None:
            return named
        return bool(self.look([entry])) and entry.extension not in JPEG


def is_named_mask(entry: Entry) -> bool | None:
    """Whether the file's name, or else its nearest telling folder, calls it a mask (True) or a photo (False)."""
    if naming.has_word(entry.stem, naming.LABEL_WORDS | naming.FOV_WORDS):
        return True
    for folder in map(" ".join, map(naming.folder_words, reversed(entry.folders))):
        if naming.has_word(folder, naming.LABEL_WORDS | naming.FOV_WORDS):
            return True
        if naming.has_word(folder, naming.PHOTO_WORDS):
            return False
    return None


def few(items: Sequence[T]) -> list[T]:
    """The first two, which differ where kinds alternate, and the last. A short sequence is taken whole."""
    return list(items) if len(items) <= 4 else [items[0], items[1], items[-1]]


def _by_kind_of_name(entries: Sequence[Entry]) -> list[list[Entry]]:
    """Groups the files whose paths differ only in their numbers and in rare words."""
    words = [re.findall(r"[^\W_]+|/", entry.relative.lower()) for entry in entries]
    counts = collections.Counter(word for path in words for word in set(path))
    # A folder of many files, such as `0/` beside `1/`, is a kind of its own even if its name is a number.
    sizes = collections.Counter(entry.folders for entry in entries)
    kinds = collections.defaultdict(list)
    for entry, path in zip(entries, words, strict=True):
        shape = tuple(word if counts[word] > max(2, len(entries) / 20) and not word.isdigit() else "*" for word in path)
        kinds[shape, entry.extension, sizes[entry.folders] > 8 and entry.folders].append(entry)
    return list(kinds.values())


def _look(entry: Entry) -> Look:
    if hasattr(entry.source, "decode"):  # Only the size of these is ever in question.
        return Look(None, 0, False, tuple(sorted(entry.source.decode().pixels.shape[:2])))
    content, is_label = files.read_bytes(entry.source), bool(is_named_mask(entry))
    key = f"look {is_label} {outputs.digest(content)}"
    is_mask, share, is_disc, sides = fact_cache.remember(
        key, lambda: _look_at(formats.decode_bytes(content, entry, is_label))
    )
    return Look(is_mask, share, is_disc, tuple(sides))


def _look_at(decoded: images.Decoded) -> Look:
    sides = decoded.pixels.shape[:2]
    pixels = decoded.pixels[:: -(-sides[0] // _SIDE), :: -(-sides[1] // _SIDE)]
    colours = np.atleast_3d(pixels if decoded.palette is None else decoded.palette[pixels]).astype(np.float32)
    colours = np.nan_to_num(colours, posinf=0, neginf=0)
    brightness = colours[..., :3].mean(axis=2)
    if colours.shape[2] in (2, 4) and np.ptp(colours[..., -1]):  # What is transparent is background.
        brightness = (brightness + 1) * colours[..., -1] / colours[..., -1].max()
    low, high = float(brightness.min()), float(brightness.max())
    if not np.ptp(colours, axis=(0, 1)).any():
        return Look(None, float(high >= 16 or high == 1), False, tuple(sorted(sides)))
    bright = brightness > (low + high) / 2
    is_mask = _is_flat(colours.sum(axis=2), decoded.is_lossy) or _has_two_levels(brightness, low, high)
    return Look(is_mask, float(bright.mean()), is_mask and _is_disc(bright), tuple(sorted(sides)))


def _is_flat(values: np.ndarray, is_lossy: bool) -> bool:
    """Whether there are few values, or areas of one value as instance ids make them. A photo has noise everywhere."""
    distinct, counts = np.unique(values, return_counts=True)
    if is_lossy or len(distinct) <= _MASK_VALUES:
        return not is_lossy
    is_drawn = values[:, 1:] != distinct[counts.argmax()]
    is_repeat = (values[:, 1:] == values[:, :-1])[is_drawn]
    return bool(is_repeat.size) and bool(is_repeat.mean() > 0.8 or (is_drawn.mean() < 0.2 and is_repeat.mean() > 0.3))


def _has_two_levels(brightness: np.ndarray, low: float, high: float) -> bool:
    """Whether nearly all pixels lie at the two ends of the range, as with soft edges, JPEG or probabilities."""
    level = (brightness - low) / max(high - low, 1e-9)
    has_plain_ground = max(np.mean(level < 0.02), np.mean(level > 0.98)) > 0.4
    return bool(has_plain_ground and np.mean((level > 0.15) & (level < 0.85)) < min(0.12, np.mean(level > 0.15) * 0.75))


def _is_disc(bright: np.ndarray) -> bool:
    """A field of view leaves all corners dark, unlike a road or a wall that fills most of the frame."""
    has_bright_corner = bright[[0, 0, -1, -1], [0, -1, 0, -1]].any()
    return bool(bright.mean() > 0.3 and not has_bright_corner and label_values.is_large_disc(bright))
