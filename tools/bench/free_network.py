"""Prediction and streaming with a network that costs nothing. What remains is the ceiling for any accelerator."""

import itertools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from etils import epath

import rsnet
from bench import turns
from bench.timing import Rows, host_peak_mb, median_ms, once
from rsnet.data import images
from rsnet.data.dataset import Dataset
from rsnet.inference.model import Model, compute_dtype
from rsnet.inference.spec import ModelSpec
from rsnet.models import Architecture
from rsnet.pipeline.augment import Augmentation
from rsnet.pipeline.batches import CropSpec, Pipeline
from rsnet.pipeline.preprocessing import Preprocessing
from rsnet.runtime import files, settings
from rsnet.training import loop


class Free(nn.Module):
    """One 1×1 convolution."""

    num_classes: int

    @nn.compact
    def __call__(self, images: jax.Array, train: bool = False) -> jax.Array:
        return nn.Conv(self.num_classes, (1, 1), name="head")(images)


def _free_model() -> Model:
    """It marks pixels whose green is dark, so that its masks take about as long to encode as real ones."""
    head = {"kernel": np.float32([0, -1, 0]).reshape(1, 1, 3, 1), "bias": np.float32([-1.8])}
    spec = ModelSpec(Architecture("bench.free_network:Free"), Preprocessing())
    return Model(spec, [{"params": {"head": head}}], settings.read("base"))


def _timed(work: Callable[[], Any], count: int) -> dict[str, Any]:
    """The time for each of `count` items. The processor time is noted too, since a busy machine changes it less."""
    turns.take()
    started = time.process_time()
    seconds = once(work)[1]
    return {"ms": 1000 * seconds / count, "note": f"{1000 * (time.process_time() - started) / count:.3g} ms of CPU"}


def predict_folder(data: Path) -> Rows:
    """Against only reading, decoding, encoding and writing the same files, in as many threads."""
    model = _free_model()
    sets = {"HRF": sorted(data.glob("HRF/images/*"))[:12], "DeepCrack": sorted(data.glob("DeepCrack/train_img/*"))}
    with tempfile.TemporaryDirectory() as name:
        out = epath.Path(name)
        masks = {path: model.predict(rsnet.read_photo(path)) for paths in sets.values() for path in paths}

        def recode(path: Path) -> None:
            images.write_image(out / "bare" / f"{path.stem}_overlay.jpg", rsnet.read_photo(path))
            images.write_image(out / "bare" / f"{path.stem}_mask.png", masks[path])

        for title, paths in sets.items():  # This compiles the programs for whole batches.
            rsnet.predict_files(paths[:16], model, out / "first" / title)
        for title, paths in sets.items():
            contenders = {
                "rsnet": lambda paths=paths, title=title: rsnet.predict_files(paths, model, out / title),
                "decoding and encoding alone": lambda paths=paths: files.map_all(recode, paths),
            }
            for who, work in contenders.items():
                yield {
                    "work": f"Free network: a folder of {title} photos, each",
                    "who": who,
                    **_timed(work, len(paths)),
                }
    photo = rsnet.read_photo(sets["HRF"][0])
    yield {
        "work": "Free network: an HRF photo, array to mask",
        "who": "rsnet",
        "ms": median_ms(lambda: model.predict(photo)),
    }


def predict_start(data: Path) -> Rows:
    """The whole command for one small photo, with its programs already in the compile cache."""
    with tempfile.TemporaryDirectory() as name:
        photo, environment = min(data.glob("DeepCrack/test_img/*")), os.environ | {"XDG_CACHE_HOME": name}
        commands = {
            "rsnet": ["-m", "rsnet", "predict", photo, "--model", "cracks", "--out", Path(name) / "out"],
            "importing JAX and running one op": ["-c", "import jax.numpy as jnp; print(jnp.ones(3).sum())"],
        }

        def run(who: str) -> float:
            command = [sys.executable, *commands[who]]
            return once(lambda: subprocess.run(command, env=environment, check=True, capture_output=True))[1]

        for who in commands:
            run(who)
        turns.take()
        for who in commands:
            yield {"work": "Predict one small photo, second time", "who": who, "ms": 1000 * min(map(run, [who] * 3))}


def streaming(data: Path) -> Rows:
    """Batches alone, from 15 HRF photos, once each has been prepared."""
    dataset, call = Dataset(data / "HRF"), loop.steps_per_call(settings.load("base").train)
    with tempfile.TemporaryDirectory() as name:
        os.environ["XDG_CACHE_HOME"] = name
        sources = {}
        for (batch, side), (who, resident_mb) in itertools.product(
            [(8, 128), (4, 512)], {"rsnet, streamed": 300, "resident": 1500}.items()
        ):
            config = settings.load(
                "base", {"train.batch": batch, "train.steps": 10**6, "data.resident_mb": resident_mb}
            )
            spec = CropSpec(side, 16, Augmentation(**config.augment), compute_dtype("auto"), call)
            source = Pipeline(dataset, range(15), Preprocessing(), config, spec).batches()
            jax.block_until_ready([crops.valid.sum() for crops in itertools.islice(source, 30)])
            sources[f"Free network: a batch of {batch} × {side}×{side} from HRF", who] = source
        for (work, who), source in sources.items():

            def drain(source: Any = source) -> None:
                for crops in itertools.islice(source, 250):
                    jax.block_until_ready(crops)

            yield {"work": work, "who": who, **_timed(drain, 250 * call), "peak_mb": host_peak_mb()}
