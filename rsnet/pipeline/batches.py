"""Training batches, as a pure function of the seed and the step.

Prepared images lie end to end in a pool on each device, whatever their sizes, and crops are cut from it there.
A set that fits is one pool, loaded once. A larger one streams: grain shuffles it into windows, each process decodes
the images for its own devices, and the next window loads while this one trains.
"""

import concurrent.futures
import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import grain
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, UInt32
from ml_collections import ConfigDict

from rsnet import parallel
from rsnet.data.dataset import Cache, Dataset
from rsnet.errors import RsnetError
from rsnet.ops.tiles import round_up
from rsnet.pipeline import augment
from rsnet.pipeline.preprocessing import Preprocessing, prepare
from rsnet.runtime import files

_WORD_BYTES = 4


class Pool(NamedTuple):
    """One device's images. Each batch slot draws from `choices` images, starting at its `first`."""

    words: UInt32[Array, " pixels"]
    starts: Int[Array, " images"]
    sizes: Int[Array, "images 2"]
    moments: Float[Array, "images 2 3"]
    slots: Int[Array, " slots"]  # Positions in the global batch.
    first: Int[Array, " slots"]
    choices: Int[Array, ""]


class CropSpec(NamedTuple):
    side: int  # 0 is whole images, padded to a multiple of `stride`.
    stride: int
    augmentation: augment.Augmentation
    dtype: str
    steps_per_call: int
    deviation: float = 0  # If given, divides pixels in place of each image's own standard deviation.
    is_local: bool = False
    is_marked: bool = False


@functools.partial(parallel.pmap, in_axes=(0, 0, None, None), static_broadcasted_argnums=(4, 5))
def _sample(
    pool: Pool, editor: augment.Editor | None, seed: int, step: int, spec: CropSpec, shape: tuple[int, int]
) -> augment.Crop:
    def crop(step: Array, slot: Array, first: Array, is_edited: Array | None) -> augment.Crop:
        # Keyed by the global slot, so a batch is the same on any number of devices.
        pick_key, key = jax.random.split(jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), step), slot))
        image = first + jax.random.randint(pick_key, (), 0, pool.choices)
        size = pool.sizes[image]

        def fetch(rows: Array, columns: Array) -> Array:
            inside = (rows >= 0) & (rows < size[0]) & (columns >= 0) & (columns < size[1])
            index = jnp.where(inside, pool.starts[image] + rows * size[1] + columns, 0)
            return jnp.where(inside, pool.words.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False), 0)

        def edit(key: Array, plain: augment.Crop, *details: Array) -> augment.Crop:
            assert editor is not None and is_edited is not None
            return jax.tree.map(functools.partial(jnp.where, is_edited), editor(key, plain, *details), plain)

        moments = pool.moments[image].at[1].set(spec.deviation) if spec.deviation else pool.moments[image]
        maybe_edit = None if is_edited is None else edit
        cut = augment.cut(
            key,
            fetch,
            size,
            moments,
            shape,
            not spec.side,
            spec.augmentation,
            maybe_edit,
            spec.is_local,
            spec.is_marked,
        )
        return jax.tree.map(lambda part: part.astype(spec.dtype), cut)

    def crops(slots: Array, first: Array, is_edited: Array | None = None) -> augment.Crop:
        batch = jax.vmap(crop, (None, 0, 0, 0))
        return jax.vmap(batch, (0, None, None, None))(step + jnp.arange(spec.steps_per_call), slots, first, is_edited)

    if editor is None:
        return crops(pool.slots, pool.first)
    # Edited slots are spread evenly over the global batch, and the editor runs on no more than a device can hold.
    batch = len(pool.slots) * parallel.device_count()
    count = max(round(editor.share * batch), 1)
    is_edited = (pool.slots + 1) * count // batch > pool.slots * count // batch
    edited, plain = jnp.split(jnp.argsort(~is_edited), [math.ceil(count * len(is_edited) / batch)])
    parts = [crops(pool.slots[edited], pool.first[edited], is_edited[edited])]
    parts += [crops(pool.slots[plain], pool.first[plain])] if len(plain) else []
    return jax.tree.map(lambda *halves: jnp.concatenate(halves, axis=1), *parts)


class Pipeline:
    """Batches of `augment.Crop` with the axes (local device, step in the call, slot, ...)."""

    def __init__(
        self,
        dataset: Dataset,
        indices: Sequence[int],
        preprocessing: Preprocessing,
        config: ConfigDict,
        spec: CropSpec,
        mark_thin: bool = False,
        cache: Cache | None = None,
    ) -> None:
        self._dataset, self._indices, self._preprocessing = dataset, list(indices), preprocessing
        spec = spec._replace(is_local=preprocessing.contrast == "local", is_marked=mark_thin)
        self._config, self._spec, self._mark_thin, self._cache = config, spec, mark_thin, cache or Cache(0)
        self._slots = parallel.batch_slots(config.train.batch)
        sizes = np.array([preprocessing.working_size(dataset.facts[i][:2], dataset.diameter(i)) for i in indices])
        self._areas = sizes.prod(axis=1)
        self._shape = tuple(spec.side or round_up(int(side), spec.stride) for side in sizes.max(axis=0))
        self._budget = config.data.resident_mb * 10**6 // _WORD_BYTES
        self.is_resident = bool(self._areas.sum() <= self._budget)

    def batches(self, start: int = 0, editor: augment.Editor | None = None) -> Iterator[augment.Crop]:
        editor = parallel.replicate(editor)
        for pool, steps in self._resident(start) if self.is_resident else self._stream(start):
            step, call = steps.start, self._spec.steps_per_call
            while step < steps.stop:
                count = min(call - step % call, steps.stop - step)  # Short after a stop on another backend.
                spec = self._spec._replace(steps_per_call=count)
                yield _sample(pool, editor, self._config.seed, step, spec, self._shape)
                step += count

    def _resident(self, start: int) -> Iterator[tuple[Pool, range]]:
        images = self._load(grain.MapDataset.source(self._indices), int(self._areas.sum()))
        images = jax.tree.map(lambda part: np.broadcast_to(part, (len(self._slots), *part.shape)), images)
        pool = self._place(images, np.zeros_like(self._slots), len(self._indices))
        del images
        yield pool, range(start, self._config.train.steps)

    def _stream(self, start: int) -> Iterator[tuple[Pool, range]]:
        batch, last, call = self._config.train.batch, self._config.train.steps, self._spec.steps_per_call
        self._dataset.forget_pixels()  # The windows need the memory.
        self._cache = Cache(0)
        largest = int(self._areas.max())
        # Three windows can be alive at once: one in use, and the next on the host and on the device.
        choices = max(min(self._budget // (3 * batch * largest), len(self._indices) // batch), 1)
        crops_per_image = self._config.data.reuse * self._areas.mean() / math.prod(self._shape)
        length = round_up(max(round(choices * crops_per_image), 1), call)
        order = grain.MapDataset.source(self._indices).shuffle(self._config.seed).repeat()
        share = self._slots.shape[1] * choices
        if share * largest >= 2**31:
            raise RsnetError("the images of one device's batch exceed 2³¹ pixels; lower train.batch or input.scale")

        def load_window(window: int) -> Pool:
            firsts = (window * batch + self._slots[:, 0]) * choices
            devices = [self._load(order[int(first) : int(first) + share], share * largest) for first in firsts]
            images = jax.tree.map(lambda *parts: np.stack(parts) if len(parts) > 1 else parts[0][None], *devices)
            return self._place(images, (self._slots - self._slots[:, :1]) * choices, choices)

        with concurrent.futures.ThreadPoolExecutor(1) as loader:
            upcoming = loader.submit(load_window, start // length)
            for window in range(start // length, math.ceil(last / length)):
                pool, end = upcoming.result(), min((window + 1) * length, last)
                if end < last:
                    upcoming = loader.submit(load_window, window + 1)
                yield pool, range(max(start, window * length), end)

    def _prepare(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        def make() -> tuple[np.ndarray, np.ndarray]:
            photo, (label,), region, _ = self._dataset[index]
            words, moments, (height, width), _ = prepare(self._preprocessing, photo, region, label, self._mark_thin)
            return np.asarray(words)[:height, :width], np.asarray(moments)

        return self._cache.get((index, self._preprocessing, self._mark_thin), make)

    def _load(self, indices: grain.MapDataset[int], capacity: int) -> tuple[np.ndarray, ...]:
        """The first four fields of a pool, on the host."""
        reading = grain.ReadOptions(num_threads=files.THREADS, prefetch_buffer_size=files.THREADS)
        words, starts, sizes, moments = np.zeros(capacity, np.uint32), [0], [], []
        for image, image_moments in indices.map(self._prepare).to_iter_dataset(reading):
            words[starts[-1] : starts[-1] + image.size].reshape(image.shape)[:] = image
            starts.append(starts[-1] + image.size)
            sizes.append(image.shape)
            moments.append(image_moments)
        return words, np.array(starts[:-1], np.int32), np.array(sizes, np.int32), np.stack(moments)

    def _place(self, images: tuple[np.ndarray, ...], first: np.ndarray, choices: int) -> Pool:
        draws = (part.astype(np.int32) for part in (self._slots, first, np.full(len(first), choices)))
        return Pool(*parallel.shard((*images, *draws)))
