"""Training batches, as a pure function of the seed and the step.

A set that fits lies on each device, and crops are cut from it there. A larger one streams: for each crop, the host
reads the part of the image that it needs from the cache on disk, and the device cuts the very same crop from that.
Only a set that is larger than the cache gives other batches: each step then draws from a window that slides over it.
"""

import contextlib
import itertools
import math
from collections.abc import Generator, Iterator, Sequence
from typing import NamedTuple

import grain
import jax
import numpy as np
from jaxtyping import Float
from ml_collections import ConfigDict

from rsnet import parallel
from rsnet.data.dataset import Dataset
from rsnet.errors import RsnetError
from rsnet.ops.tiles import aligned_empty, round_up
from rsnet.pipeline import augment, sampling
from rsnet.pipeline.cache import KEPT_SHARE, STRIP, WORD_BYTES, PreparedImages, Stored
from rsnet.pipeline.preprocessing import Preprocessing
from rsnet.pipeline.sampling import Pool
from rsnet.runtime import files

_PLANNED_STEPS = 64  # The crops of this many steps are chosen in one call.
# A crop's candidates for its centre are read in these parts. It is usually among the first, which spares the others.
_CANDIDATE_PARTS = (0, 4, 16, 64, augment.CANDIDATE_CENTRES)
_OPEN_IMAGES = 8  # For each thread. The system limits the number of open files.


class CropSpec(NamedTuple):
    """What the training loop asks of its batches."""

    side: int  # 0 is whole images, padded to a multiple of `stride`.
    stride: int
    augmentation: augment.Augmentation
    dtype: str
    steps_per_call: int
    deviation: float = 0  # If given, divides pixels in place of each image's own standard deviation.


class Pipeline:
    """Batches of `augment.Crop` with the axes (local device, step in the call, slot, ...).

    Attributes:
        is_resident: Whether the images stay on the devices.
    """

    def __init__(
        self,
        dataset: Dataset,
        indices: Sequence[int],
        preprocessing: Preprocessing,
        config: ConfigDict,
        spec: CropSpec,
        mark_thin: bool = False,
    ) -> None:
        """Reads nothing yet.

        Args:
            dataset: The data set.
            indices: Its images to train on.
            preprocessing: The model's.
            config: A config with `seed`, `train` and `data`.
            spec: The crops to cut.
            mark_thin: Whether crops carry their thin pixels and skeletons. If not, those planes are zero.
        """
        self._dataset, self._config, self._spec = dataset, config, spec
        self._slots = parallel.batch_slots(config.train.batch).astype(np.int32)
        self._cache_bytes = config.data.cache_gb * 10**9
        self._images = PreparedImages(dataset, indices, preprocessing, mark_thin, self._cache_bytes)
        height, width = (spec.side or round_up(int(side), spec.stride) for side in self._images.sizes.max(axis=0))
        self._recipe = augment.Recipe(
            (height, width), not spec.side, spec.augmentation, self._images.layout, preprocessing.contrast, mark_thin
        )
        self._budget = config.data.resident_mb * 10**6 // WORD_BYTES
        self.is_resident = bool(self._images.lengths.sum() <= self._budget)

    def batches(self, start: int = 0, editor: augment.Editor | None = None) -> Generator[augment.Crop]:
        """The batches from step `start` to the end of the run."""
        slots, editor = parallel.shard(self._slots), parallel.replicate(editor)
        step, last, call = start, self._config.train.steps, self._spec.steps_per_call
        resident = [self._load_all()] if self.is_resident else None
        streamed = self._stream(start)
        while step < last:
            count = min(call - step % call, last - step)  # A call is short after a stop on another backend.
            pools = resident or list(itertools.islice(streamed, count))
            yield sampling.sample(pools, slots, editor, self._config.seed, step, count, self._recipe, self._spec.dtype)
            step += count

    def _statistics(self, stored: list[np.ndarray]) -> Float[np.ndarray, "images 2 channels"]:
        statistics = np.stack(stored)
        if self._spec.deviation:
            statistics[:, 1] = self._spec.deviation
        return statistics

    def _load_all(self) -> Pool:
        images = self._images
        ends = images.lengths.cumsum()
        words = aligned_empty((int(ends[-1]),), np.uint32)

        def load(number: int) -> np.ndarray:
            with images.open(number) as image:
                image.read_into(words[ends[number] - images.lengths[number] : ends[number]])
                return image.statistics

        statistics = self._statistics(files.map_all(load, range(len(images))))
        starts, sizes = ((ends - images.lengths) // images.layout.words).astype(np.int32), images.sizes.astype(np.int32)
        return parallel.replicate(Pool(words, starts, sizes[:, 0], sizes, statistics))  # type: ignore[arg-type]

    def _stream(self, start: int) -> Iterator[Pool]:
        """A pool for each step, with the part of an image that each of its crops can read."""
        self._dataset.forget_pixels()  # Each image is decoded once, so keeping it would only take memory.
        (down, across), (height, width) = self._recipe.reach, self._images.sizes.max(axis=0).tolist()
        strips = min(math.ceil(2 * across / STRIP) + 1, math.ceil(width / STRIP))
        patch = strips, min(2 * down, height), STRIP, self._images.layout.words
        device_words = self._slots.shape[1] * math.prod(patch)
        if device_words * self._spec.steps_per_call >= 2**31:
            raise RsnetError(
                "the crops of one device's batch are too large; lower train.batch, train.crop or input.scale"
            )
        # The steps that are being read count against the same memory as a resident set would.
        threads = int(np.clip(self._budget // (2 * len(self._slots) * device_words), 1, files.THREADS))
        yield from files.or_raise(
            files.map_ahead(lambda crops: self._load_step(patch, *crops), self._plans(start), threads)
        )

    def _plans(self, start: int) -> Iterator[tuple[np.ndarray, ...]]:
        """For each step from `start`, what `sampling.plan` gives for this host's slots."""
        last, (order, choices, pace) = self._config.train.steps, self._window()
        sizes = self._images.sizes.astype(np.int32)
        for first in range(start, last, _PLANNED_STEPS):
            steps = first + np.arange(_PLANNED_STEPS, dtype=np.int32)
            firsts = (steps * pace % len(order)).astype(np.int32)
            planned = sampling.plan(
                self._config.seed, steps, self._slots.ravel(), order, firsts, choices, sizes, self._recipe
            )
            yield from itertools.islice(zip(*jax.device_get(planned), strict=True), last - first)

    def _window(self) -> tuple[np.ndarray, int, float]:
        """An order of the images, how many of them a step draws from, and how far that window moves in a step."""
        images, train = self._images, self._config.train
        room = KEPT_SHARE * self._cache_bytes / WORD_BYTES
        if images.lengths.sum() <= room:
            return np.arange(len(images), dtype=np.int32), len(images), 0.0
        order = np.array(list(grain.MapDataset.range(len(images)).shuffle(self._config.seed)), np.int32)
        # The oldest files are deleted first, and those are not quite the ones that leave the window, hence the margin.
        choices = max(int(0.8 * room / images.lengths.mean()), 1)
        crops_per_load = self._config.data.reuse * images.sizes.prod(axis=1).mean() / math.prod(self._recipe.shape)
        # However few crops a run takes, the window passes over the whole set.
        return order, choices, max(train.batch / max(crops_per_load, 1), len(images) / train.steps)

    def _load_step(self, patch: tuple[int, ...], numbers: np.ndarray, points: np.ndarray, draws: np.ndarray) -> Pool:
        """Python's time for each crop limits the rate, so all but the reading is done for several crops at once."""
        words, sizes = aligned_empty((len(numbers), *patch), np.uint32), self._images.sizes[numbers].astype(np.int32)
        centres, corners, statistics = np.empty_like(points[:, 0]), np.empty_like(sizes), []
        at_once = 1 if self._images.lacks_room else _OPEN_IMAGES
        for first in range(0, len(numbers), at_once):
            some = slice(first, first + at_once)
            with contextlib.ExitStack() as cleanup:
                images = [cleanup.enter_context(self._images.open(number)) for number in numbers[some].tolist()]
                centres[some] = self._choose_centres(images, sizes[some], points[some], draws[some])
                corners[some] = np.maximum(centres[some].astype(int) - self._recipe.reach, 0) // (1, STRIP)
                for image, target, (top, strip) in zip(images, words[some], corners[some].tolist(), strict=True):
                    image.read_patch(target, strip, top)
                    statistics.append(image.statistics)
        first_strips = np.arange(len(numbers), dtype=np.int32) % self._slots.shape[1] * patch[0] - corners[:, 1]
        starts = (first_strips * patch[1] - corners[:, 0]) * STRIP
        columns = starts, np.full_like(starts, patch[1]), sizes, self._statistics(statistics), centres
        by_device = (column.reshape(*self._slots.shape, *column.shape[1:]) for column in columns)
        return parallel.shard(Pool(words.reshape(len(self._slots), -1), *by_device))  # type: ignore[arg-type]

    def _choose_centres(
        self, images: list[Stored], sizes: np.ndarray, points: np.ndarray, draws: np.ndarray
    ) -> Float[np.ndarray, "crops 2"]:
        """For each crop, the first of its best candidates, as the device would choose."""
        merits, undecided = np.full(points.shape[:2], -1), np.arange(len(images))
        for start, stop in itertools.pairwise(_CANDIDATE_PARTS):
            pixels = np.minimum(points[undecided, start:stop].astype(int), sizes[undecided, None] - 1)
            if not pixels.size:
                break
            words = np.stack([images[crop].read_pixels(own) for crop, own in zip(undecided, pixels, strict=True)])
            met, wishes = augment.merit(words, draws[undecided, None], self._recipe)
            merits[undecided, start:stop], undecided = met, undecided[(met < wishes).all(axis=1)]
        return points[np.arange(len(images)), merits.argmax(axis=1)]
