"""A data set whose every file has been read once and found sound."""

import functools
import hashlib
import logging
import threading
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

import numpy as np
from jaxtyping import Bool

from rsnet.data import duplicates, fov, images, layouts, masks, public_sets
from rsnet.data.options import DEFAULT_OPTIONS, DataOptions, Patterns
from rsnet.data.samples import Listing, Sample
from rsnet.errors import RsnetError, raise_all
from rsnet.runtime import files

log = logging.getLogger(__name__)
_CACHE_BYTES = 1_000_000_000
T = TypeVar("T", bound=tuple[Any, ...])


class Example(NamedTuple):
    photo: images.Photo
    labels: Bool[np.ndarray, "classes h w"]  # One mask per class. Classes may overlap.
    region: masks.Mask | None = None  # The field of view; None is the whole image.
    ignored: masks.Mask | None = None  # Pixels that the network sees, but that no loss or score counts.

    @property
    def label(self) -> masks.Mask:
        """The pixels that belong to any class."""
        return self.labels[0] if len(self.labels) == 1 else np.logical_or.reduce(self.labels)

    @property
    def valid(self) -> masks.Mask | None:
        """The pixels that losses and scores count; None is the whole image."""
        if self.ignored is None:
            return self.region
        return ~self.ignored if self.region is None else self.region & ~self.ignored


class Facts(NamedTuple):
    """What is kept of every image, however large the set."""

    height: int
    width: int
    diameter: int
    digest: str  # Of the photo's pixels.
    label_digest: str
    label_pixels: int
    label_edge: float  # The length of the label's outline.
    outline: fov.Outline | None
    signature: duplicates.Signature


class Cache:
    """Keeps tuples of arrays until it is full. Sets are read in cycles, where evicting would only churn."""

    def __init__(self, limit: int = _CACHE_BYTES) -> None:
        self._free, self._entries, self._lock = limit, dict[Hashable, Any](), threading.Lock()

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        if key in self._entries:
            return self._entries[key]
        value = make()
        size = sum(part.nbytes for part in value if isinstance(part, np.ndarray))
        with self._lock:
            if size <= self._free:
                self._free, self._entries[key] = self._free - size, value
        return value


class Dataset:
    """Samples and their facts. Opening one names every bad file in a single error, unless `strict` is off."""

    def __init__(
        self,
        data: files.PathLike | Patterns | Listing,
        options: DataOptions = DEFAULT_OPTIONS,
        strict: bool = True,
    ) -> None:
        listing = data if isinstance(data, Listing) else layouts.find_samples(data, options)
        self.options = options
        self.classes = tuple(name for name, _ in options.classes)  # Empty for a set of one class.
        self.channels, self.bits = 3, 8
        self.notes = listing.notes + (listing.unlabelled if options.skip_unlabelled else [])
        self.problems = listing.problems + ([] if options.skip_unlabelled else listing.unlabelled)
        self.samples: list[Sample] = []
        self.facts: list[Facts] = []
        self._decoded = Cache()
        for sample, outcome in zip(listing.samples, files.map_ahead(self._survey, listing.samples), strict=True):
            if isinstance(outcome, RsnetError):
                self.problems.append(str(outcome))
            else:
                self.samples.append(sample)
                self.facts.append(outcome)
        if strict:
            raise_all(self.problems)
            for note in self.notes:
                log.warning("%s", note)
        self.is_fundus = self._looks_like_fundus() if options.fundus == "auto" else options.fundus == "yes"

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> Example:
        example = self._read(self.samples[index])
        if example.region is None and self.is_fundus:
            return example._replace(region=fov.fill(self.facts[index].outline, example.label.shape))
        return example

    @functools.cached_property
    def near_duplicates(self) -> list[tuple[int, int]]:
        return duplicates.near_duplicates([facts.signature for facts in self.facts]) if self.facts else []

    def forget_pixels(self) -> None:
        """Frees the decoded images, and keeps no more."""
        self._decoded = Cache(0)

    def diameter(self, index: int) -> int:
        facts = self.facts[index]
        has_region = self.is_fundus or self.samples[index].fov is not None
        return facts.diameter if has_region else max(facts.height, facts.width)

    def _looks_like_fundus(self) -> bool:
        votes = [
            sample.source in public_sets.FUNDUS_SETS or (facts.outline is not None and facts.outline.is_round)
            for sample, facts in zip(self.samples, self.facts, strict=True)
        ]
        return 2 * sum(votes) > len(votes)

    def _read(self, sample: Sample) -> Example:
        return self._decoded.get(sample.name, lambda: read_example(sample, self.options))

    def _survey(self, sample: Sample) -> Facts:
        example = self._read(sample)
        photo, label, region = example.photo, example.label, example.region
        outline = fov.find_outline(photo)
        region = fov.fill(outline, label.shape) if region is None else region
        return Facts(
            height=label.shape[0],
            width=label.shape[1],
            diameter=fov.diameter(region),
            digest=_digest(photo),
            label_digest=_digest(np.packbits([label] if sample.fov is None else [label, region])),
            label_pixels=int(np.count_nonzero(label)),
            label_edge=masks.outline_length(label),
            outline=outline,
            signature=duplicates.signature(photo, region),
        )


DataSource = files.PathLike | Patterns | Dataset


def open_dataset(data: DataSource, options: DataOptions = DEFAULT_OPTIONS) -> Dataset:
    """Opens whatever a command takes as its data. A data set that is already open is used as it is."""
    return data if isinstance(data, Dataset) else Dataset(data, options)


def _digest(array: np.ndarray) -> str:
    return hashlib.sha256(np.ascontiguousarray(array).data).hexdigest()[:16]


def read_example(sample: Sample, options: DataOptions = DEFAULT_OPTIONS) -> Example:
    decoded = images.decode(sample.image)
    photo = images.to_photo(decoded, sample.image)
    option = "--foreground (in a config, data.foreground)"
    label = masks.to_mask(images.decode(sample.label), sample.label, options.foreground, option)
    region = None if sample.fov is None else masks.read_region(sample.fov)
    return Example(
        photo,
        align(label, photo.shape, sample.label, sample.image, decoded.orientation)[None],
        None if region is None else align(region, photo.shape, sample.fov, sample.image, decoded.orientation),
    )


def align(mask: np.ndarray, shape: tuple[int, ...], name: object, other: object, orientation: int = 1) -> np.ndarray:
    """The mask, if it fits `shape`. One that fits only the photo's stored pixels is turned as the photo was."""
    for candidate in (mask, images.orient(mask, orientation)):
        if candidate.shape == shape[:2]:
            return candidate
    raise RsnetError(f"{name}: is {mask.shape[1]}×{mask.shape[0]} but {other} is {shape[1]}×{shape[0]}")
