"""rsnet's training step, prediction and input pipeline, and the hardware's ceilings."""

import functools
import itertools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bench import turns
from bench.timing import (
    FORWARD,
    PREDICT,
    WIDTHS,
    Rows,
    first_weights,
    host_peak_mb,
    hrf_photo,
    median_ms,
    once,
    random_batch,
    train_name,
)
from rsnet import parallel
from rsnet.data.dataset import Dataset
from rsnet.inference.model import Model, compute_dtype
from rsnet.inference.spec import ModelSpec
from rsnet.models import Architecture
from rsnet.pipeline.augment import Augmentation, Crop
from rsnet.pipeline.batches import CropSpec, Pipeline
from rsnet.pipeline.preprocessing import Preprocessing
from rsnet.runtime import settings
from rsnet.training import loop
from rsnet.training.step import SegmentationStep

PAPER = Architecture("unet", WIDTHS)


def _peak_mb() -> float:
    statistics = jax.devices()[0].memory_stats()
    return statistics["peak_bytes_in_use"] / 1e6 if statistics else host_peak_mb()


class _Trainer:
    def __init__(self) -> None:
        self.config = settings.load("vessels/paper")
        self.call = loop.steps_per_call(self.config.train)
        step = SegmentationStep.from_config(PAPER, self.config)
        self._run = loop.compile_steps(step)
        self._state = parallel.replicate(step.first_state(first_weights(), self.config))

    def __call__(self, batch: Crop) -> Any:
        if not parallel.on_accelerator():
            jax.block_until_ready(self._state)  # As the training loop does.
        self._state, averages = self._run(self._state, batch)
        return averages


def _least_work(pixels: int, element_bytes: int) -> tuple[float, float]:
    """A training step's FLOPs, and its bytes if each activation moves twice forward and four times backward."""
    products, channels = 0.0, 0.0
    for level, (before, width) in enumerate(itertools.pairwise((3, *WIDTHS))):
        has_decoder = level < len(WIDTHS) - 1
        products += (9 * width * (before + width) + has_decoder * (27 + 2) * width * width) / 4**level
        channels += (2 + 3 * has_decoder) * width / 4**level
    return 6 * products * pixels, 6 * channels * pixels * element_bytes


def train(_data: Path, shape: list[int]) -> Rows:
    trainer, dtype = _Trainer(), jnp.dtype(compute_dtype("auto"))
    images, labels = (part.astype(dtype)[None, None] for part in random_batch(shape))
    batch = parallel.shard(
        Crop(images, *(plane[..., None] for plane in (labels, np.ones_like(labels), labels, labels)))
    )
    loss, first = once(lambda: float(parallel.unreplicate(trainer(batch))["loss"].compute()))
    ms = median_ms(lambda: trainer(batch), jax.block_until_ready)
    operations, moved = _least_work(math.prod(shape), dtype.itemsize)
    note = f"{operations / ms / 1e9:.3g} TFLOP/s, at least {moved / ms / 1e6:.0f} GB/s"
    yield {
        "work": train_name(shape),
        "who": "rsnet",
        "ms": ms,
        "first_s": first,
        "peak_mb": _peak_mb(),
        "check": loss,
        "note": note,
    }


def predict(data: Path) -> Rows:
    photo, weights = hrf_photo(data), first_weights()
    model = Model(ModelSpec(PAPER, Preprocessing()), [weights], settings.read("vessels/paper"))
    probability, first = once(lambda: model.probabilities(photo))
    model.predict(photo)
    tile, on_device = (
        jnp.asarray(random_batch([1, 1280, 1280])[0].astype(compute_dtype("auto"))),
        jax.device_put(weights),
    )
    forward = jax.jit(PAPER.logits)
    logits = forward(on_device, tile)
    ms = median_ms(lambda: forward(on_device, tile), jax.block_until_ready)
    yield {"work": FORWARD, "who": "rsnet", "ms": ms, "check": float(logits.mean())}
    row = {
        "ms": median_ms(lambda: model.predict(photo)),
        "first_s": first,
        "peak_mb": _peak_mb(),
        "check": float(probability.mean()),
    }
    yield {"work": PREDICT, "who": "rsnet", **row}


def pipeline(data: Path, shape: list[int]) -> Rows:
    """The training step alone, and behind the input pipeline with resident and with streamed images."""
    trainer, dataset, calls = _Trainer(), Dataset(data / "HRF"), 30

    def batches(resident_mb: int) -> Iterator[Crop]:
        changes = {"train.batch": shape[0], "train.steps": 10**6, "data.resident_mb": resident_mb}
        config = settings.load("vessels/paper", changes)
        spec = CropSpec(shape[1], PAPER.stride, Augmentation(**config.augment), compute_dtype("auto"), trainer.call)
        return Pipeline(dataset, range(15), Preprocessing(), config, spec).batches()

    def train_on(source: Iterator[Crop], count: int) -> None:
        jax.block_until_ready([trainer(batch) for batch in itertools.islice(source, count)])

    resident = batches(1500)
    sources = {"rsnet, bare step": itertools.repeat(next(resident)), "resident": resident, "streaming": batches(300)}
    for source in sources.values():
        train_on(source, 5)
    turns.take()
    for who, source in sources.items():
        train_on(source, 20)  # This uses up what was read ahead during the wait.
        seconds = once(functools.partial(train_on, source, calls))[1]
        yield {
            "work": f"Input pipeline, {shape[0]} crops of HRF",
            "who": who,
            "ms": 1000 * seconds / calls / trainer.call,
        }


def ceilings(_data: Path) -> Rows:
    side, length = (8192, 2**29) if parallel.on_accelerator() else (2048, 2**26)
    random = np.random.default_rng(0)
    matrix = jnp.asarray(random.standard_normal((side, side), np.float32), compute_dtype("auto"))
    vector = jnp.tile(matrix.ravel(), length // side**2)
    product, copy = jax.jit(jnp.matmul), jax.jit(jnp.negative, donate_argnums=0)

    def rewrite() -> jax.Array:
        nonlocal vector
        vector = copy(vector)
        return vector

    jax.block_until_ready((product(matrix, matrix), rewrite()))
    ms = median_ms(lambda: product(matrix, matrix), jax.block_until_ready)
    yield {"work": "Ceiling: matrix product", "who": "JAX", "ms": ms, "note": f"{2 * side**3 / ms / 1e9:.3g} TFLOP/s"}
    ms = median_ms(rewrite, jax.block_until_ready)
    yield {
        "work": "Ceiling: read and write",
        "who": "JAX",
        "ms": ms,
        "note": f"{2 * vector.nbytes / ms / 1e6:.0f} GB/s",
    }
