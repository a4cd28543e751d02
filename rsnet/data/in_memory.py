"""Arrays, and any indexable source of examples such as grain's, as the samples of a data set."""

import dataclasses
import os
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rsnet.data import images, labels
from rsnet.data.options import DataOptions
from rsnet.data.samples import SPLIT_WORDS, Listing, Sample
from rsnet.errors import RsnetError, unknown
from rsnet.runtime import files

# The keys under which an example may hold each picture, the preferred first.
KEYS = {
    "image": ("image", "photo", "img"),
    "label": ("mask", "segmentation_mask", "segmentation", "annotation", "label"),
    "fov": ("fov",),
}
_TEXT_KEYS = ("name", "split", "group")
_FORMS = (
    "a pair (photos, labels) of stacked arrays or of lists, or an indexable source of (photo, label) pairs or dicts"
)


class _Examples:
    """A caller's source, which gives each example as a dict with the keys of `KEYS` and `_TEXT_KEYS`."""

    def __init__(self, data: Any) -> None:
        if not (hasattr(data, "__getitem__") and hasattr(data, "__len__")) or isinstance(data, np.ndarray):
            raise RsnetError(f"data must be a path, {_FORMS}, not {type(data).__name__}")
        data = _by_position(data)
        self._data, self._lock = data, threading.Lock()
        self._columns = None
        if isinstance(data, Mapping) or _is_columns(data):
            self._columns = {key: _by_position(column) for key, column in _standard(data, "data").items()}
        lengths = {len(data)} if self._columns is None else set(map(len, self._columns.values()))
        if len(lengths) > 1:
            raise RsnetError(
                f"data: its parts differ in length ({', '.join(map(str, sorted(lengths)))}); need {_FORMS}"
            )
        self.length = lengths.pop()

    def __getitem__(self, index: int) -> dict[str, Any]:
        with self._lock:  # A source that keeps a file open may not be safe to read from several threads.
            if self._columns is None:
                return _standard(self._data[index], f"data[{index}]")
            return {key: column[index] for key, column in self._columns.items()}


@dataclasses.dataclass(frozen=True)
class _Picture:
    """One picture of one example. It is fetched when it is needed, so a large source is never held in memory."""

    examples: _Examples
    index: int
    key: str

    def decode(self) -> images.Decoded:
        value = self.examples[self.index][self.key]
        if isinstance(value, str | os.PathLike):
            return images.decode(files.to_path(value), is_label=self.key != "image")
        return images.from_array(value, self)

    def __str__(self) -> str:
        return f"data[{self.index}]'s {self.key}"


def list_examples(data: Any, options: DataOptions) -> Listing:
    """The samples of arrays in memory, or of a source with `len()` and integer indices."""
    examples = _Examples(data)
    if not 0 < examples.length < 2**31:
        raise RsnetError(
            "data: has no examples" if not examples.length else "data: is endless; pass it without repeat()"
        )
    first = examples[0]
    if np.ndim(first["label"]) == 1:
        raise RsnetError(f"data: looks like one photo and its label; need {_FORMS}")
    for index in range(min(examples.length, 8)):
        picture = _Picture(examples, index, "image")
        if picture.decode().pixels.tobytes() != picture.decode().pixels.tobytes():
            raise RsnetError(f"data[{index}] changes each time it is read; leave out its random augmentation")
    samples = []
    for index in range(examples.length):
        example = examples[index] if first.keys() & {*_TEXT_KEYS, "fov"} else {}
        name, split, group = (_text(example.get(key)) for key in _TEXT_KEYS)
        if split and split.lower() not in SPLIT_WORDS:
            raise unknown(f"split in data[{index}]", split, SPLIT_WORDS)
        image, label, fov = (_Picture(examples, index, key) for key in KEYS)
        region = None if example.get("fov") is None else fov
        samples.append(
            Sample(name or f"{index:06}", image, label, region, SPLIT_WORDS.get(split.lower()), group or None)
        )
    if len({sample.name for sample in samples}) < len(samples):
        raise RsnetError("data: several examples have the same name; give each its own, or none")
    if not isinstance(first["label"], str | os.PathLike):
        options = labels.for_arrays(images.from_array(first["label"], samples[0].label), options)
    return Listing(samples, options=options)


def _by_position(data: Any) -> Any:
    """pandas looks rows up by their labels, which stay as they were when a table is shuffled or cut."""
    if not hasattr(data, "iloc"):
        return data
    cells = data.astype(object).where(data.notna(), None)
    return cells.to_dict("list") if cells.ndim == 2 else cells.tolist()


def _is_columns(data: Any) -> bool:
    """Whether this is (photos, labels), rather than a sequence of two or three examples."""
    if not (isinstance(data, tuple | list) and len(data) in (2, 3) and all(hasattr(part, "__len__") for part in data)):
        return False
    if isinstance(data[0], Mapping):
        return False
    could_be_example = isinstance(data[0], tuple | list) and len(data[0]) in (2, 3)
    # Two lists of two are ambiguous. They are taken as they are usually written: ([photos], [labels]) or [(pair), …].
    return not could_be_example or (isinstance(data, tuple) and isinstance(data[0], list))


def _standard(example: Any, name: str) -> dict[str, Any]:
    if isinstance(example, Sequence) and not isinstance(example, str) and len(example) in (2, 3):
        return dict(zip(KEYS, example, strict=False))
    if not isinstance(example, Mapping):
        raise RsnetError(f"{name}: need a (photo, label) pair or a dict, not {type(example).__name__}")
    chosen = {part: next((key for key in keys if key in example), None) for part, keys in KEYS.items()}
    if not (chosen["image"] and chosen["label"]):
        raise RsnetError(f"{name}: needs the keys image and mask (or label), but has {', '.join(map(str, example))}")
    texts = {key: example[key] for key in _TEXT_KEYS if key in example}
    return {part: example[key] for part, key in chosen.items() if key} | texts


def _text(value: Any) -> str:
    return "" if value is None else value.decode() if isinstance(value, bytes) else str(value)
