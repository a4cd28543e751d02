"""A data set whose every file has been read once and found sound."""

import collections
import functools
import logging
import os
import threading
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any, Protocol, TypeVar

import numpy as np

from rsnet.data import duplicates, fov, images, in_memory, labels, layouts, masks, public_sets
from rsnet.data.examples import Example, Scene, fit_labels, read_scene
from rsnet.data.facts import Facts, Survey, complete, digest, survey
from rsnet.data.options import DEFAULT_OPTIONS, DataOptions, Patterns
from rsnet.data.samples import Listing, Sample
from rsnet.errors import RsnetError, raise_all
from rsnet.runtime import files

log = logging.getLogger(__name__)
_CACHE_BYTES = 1_000_000_000
T = TypeVar("T", bound=tuple[Any, ...])
R = TypeVar("R")
Remembered = tuple[labels.Meaning, Collection[str]]  # A run's decision on its labels, and its photos' digests.


class Indexable(Protocol):
    """A source of (photo, label) pairs or of dicts, such as a list or grain's `MapDataset`, or (photos, labels)."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: Any, /) -> Any: ...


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
    """Samples and their facts. `dataset[i]` is an `Example`.

    Args:
        data: Whatever `open_dataset` takes, or a listing of samples.
        options: How the files are read.
        strict: Whether bad files raise one error that names them all. Otherwise they are left out.
        remembered: An earlier decision on the labels, with the digests of the photos that it was made for. It is
            used if this is the same set, and `options` give no foreground or classes.

    Attributes:
        name: What to call the set in a message.
        meaning: What its label values mean. It is None only if the set has no samples.
        classes: The classes' names. A set without named classes has none.
        channels: The number of channels of every photo. Grey photos among colour ones become RGB.
        bits: 16 if any photo needs them, or else 8.
        is_fundus: Whether photos without a given field of view have an estimated one.
        rule: How the files were paired, in words.
    """

    def __init__(
        self,
        data: files.PathLike | Patterns | Listing | Indexable,
        options: DataOptions = DEFAULT_OPTIONS,
        strict: bool = True,
        remembered: Remembered | None = None,
    ) -> None:
        if isinstance(data, str | os.PathLike | Patterns):
            self.name, listing = str(data), layouts.find_samples(data, options)
        else:
            self.name, listing = "data", data if isinstance(data, Listing) else in_memory.list_examples(data, options)
        self.options, self.rule = options, listing.rule
        self.notes = listing.notes + (listing.unlabelled if options.skip_unlabelled else [])
        self.problems = listing.problems + ([] if options.skip_unlabelled else listing.unlabelled)
        self._decoded = Cache()

        surveys = self._keep_sound(lambda sample: survey(sample, self._scene), listing.samples)
        is_told = options.foreground or options.classes
        self.meaning, surveys = self._decide(surveys, listing.options or options, None if is_told else remembered)
        found = self._keep_sound(lambda sample: self._facts(sample, surveys[sample]), surveys)
        self.channels, found = self._agree_on_channels(found)
        self.samples, self.facts = list(found), list(found.values())
        self.classes = self.meaning.names if self.meaning else ()
        self.bits = max((facts.bits for facts in self.facts), default=8)
        self.is_fundus = self._looks_like_fundus() if options.fundus == "auto" else options.fundus == "yes"
        if self.is_fundus:
            blank = [sample for sample, facts in found.items() if facts.outline and not facts.outline.polygons]
            self.notes += [f"{sample.image}: is blank, so none of it counts" for sample in blank if sample.fov is None]
        if strict:
            raise_all(self.problems)
            for note in self.notes:
                log.warning("%s", note)

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> Example:
        sample = self.samples[index]
        photo, region, orientation = self._scene(sample)
        found = self._labels(sample, photo.shape, orientation, photo)
        if region is None and self.is_fundus:
            region = fov.fill(self.facts[index].outline, photo.shape)
        return Example(images.conform(photo, self.channels, self.bits), found.masks, region, found.ignored)

    def __repr__(self) -> str:
        return f"Dataset({self.name!r}, {len(self)} images)"

    @functools.cached_property
    def near_duplicates(self) -> list[tuple[int, int]]:
        """The index pairs of photos that are nearly the same."""
        return duplicates.near_duplicates([facts.signature for facts in self.facts]) if self.facts else []

    def forget_pixels(self) -> None:
        """Frees the decoded images, and keeps no more."""
        self._decoded = Cache(0)

    def diameter(self, index: int) -> int:
        """The size of an image's field of view in pixels, or its longer side if it has none."""
        facts = self.facts[index]
        has_region = self.is_fundus or self.samples[index].fov is not None
        return facts.diameter if has_region else max(facts.height, facts.width)

    def fingerprint(self, index: int) -> str:
        """A digest that changes whenever anything in `dataset[index]` would. Nothing is decoded for it."""
        return digest(repr((self.facts[index].files_digest, self.is_fundus, self.channels, self.bits)).encode())

    def _keep_sound(self, work: Callable[[Sample], R], samples: Collection[Sample]) -> dict[Sample, R]:
        """The result for each sample that has one. The others' errors join the problems."""
        outcomes = dict(zip(samples, files.map_ahead(work, samples), strict=True))
        self.problems += [str(outcome) for outcome in outcomes.values() if isinstance(outcome, RsnetError)]
        return {sample: outcome for sample, outcome in outcomes.items() if not isinstance(outcome, RsnetError)}

    def _scene(self, sample: Sample) -> Scene:
        return self._decoded.get(("scene", sample.name), lambda: read_scene(sample))

    def _labels(
        self, sample: Sample, shape: tuple[int, ...], orientation: int, photo: images.Photo | None
    ) -> labels.Labels:
        def read() -> labels.Labels:
            assert self.meaning is not None
            found = self.meaning.read(images.decode(sample.label, is_label=True), sample.label)
            return fit_labels(found, sample, shape, orientation, photo)

        return self._decoded.get(("labels", sample.name), read)

    def _decide(
        self, surveys: Mapping[Sample, Survey], options: DataOptions, remembered: Remembered | None
    ) -> tuple[labels.Meaning | None, dict[Sample, Survey]]:
        """The labels' meaning, and the samples that can be read by it."""
        earlier, digests = remembered or (None, ())
        is_same_set = not {found.photo_facts["digest"] for found in surveys.values()}.isdisjoint(digests)
        contents = {sample.label: found.contents for sample, found in surveys.items()}
        try:
            meaning, problems, notes = labels.decide(contents, options, remembered=earlier if is_same_set else None)
        except RsnetError as error:
            self.problems.append(str(error))
            return None, {}
        self.problems += dict.fromkeys(problems.values())
        self.notes += notes
        return meaning, {sample: found for sample, found in surveys.items() if sample.label not in problems}

    def _facts(self, sample: Sample, surveyed: Survey) -> Facts:
        def read() -> tuple[labels.Labels, masks.Mask | None]:
            # A large set's photos are no longer in memory, and most labels can be aligned without them.
            needs_scene = surveyed.orientation != 1 or sample.fov is not None
            photo, region, _ = self._scene(sample) if needs_scene else (None, None, None)
            shape = surveyed.photo_facts["height"], surveyed.photo_facts["width"]
            return self._labels(sample, shape, surveyed.orientation, photo), region

        assert self.meaning is not None
        return complete(surveyed, self.meaning, read)

    def _agree_on_channels(self, found: dict[Sample, Facts]) -> tuple[int, dict[Sample, Facts]]:
        """The set's number of channels, and the samples that have it. Grey photos count as RGB beside RGB ones."""
        has_rgb = any(facts.channels == 3 for facts in found.values())
        counts = {sample: 3 if has_rgb and facts.channels == 1 else facts.channels for sample, facts in found.items()}
        channels = collections.Counter(counts.values()).most_common(1)[0][0] if counts else 3
        self.problems += [
            f"{sample.image}: has {found[sample].channels} channels, but most photos of the set have {channels}"
            for sample, count in counts.items()
            if count != channels
        ]
        return channels, {sample: facts for sample, facts in found.items() if counts[sample] == channels}

    def _looks_like_fundus(self) -> bool:
        votes = [
            sample.source in public_sets.FUNDUS_SETS or (facts.outline is not None and facts.outline.is_round)
            for sample, facts in zip(self.samples, self.facts, strict=True)
            if facts.outline is None or facts.outline.polygons  # A blank frame has no say.
        ]
        return 2 * sum(votes) > len(votes)


DataSource = files.PathLike | Patterns | Dataset | Indexable


def open_dataset(
    data: DataSource, options: DataOptions = DEFAULT_OPTIONS, remembered: Remembered | None = None
) -> Dataset:
    """Opens whatever `train` and `evaluate` take as their data.

    Args:
        data: A folder, a CSV list, "tfds:NAME" or `Patterns`; a pair (photos, labels) of stacked arrays or of lists;
            an indexable source of (photo, label) pairs or of dicts; or an open `Dataset`, which is used as it is.
        options: How the files are read.
        remembered: A run's decision on its labels, with its photos' digests. See `Dataset`.

    Raises:
        RsnetError: One error that names every bad file.
    """
    return data if isinstance(data, Dataset) else Dataset(data, options, remembered=remembered)
