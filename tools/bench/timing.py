"""What every contender shares: the clock, and the inputs."""

import functools
import os
import pickle
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from bench import turns

Rows = Iterator[dict[str, Any]]
WIDTHS = (16, 32, 64, 128, 256)
FORWARD, PREDICT = "Forward pass, 1280×1280", "Predict an HRF photo, array to mask"
_SECONDS = 0.7
_SLOW_SECONDS = 3  # Slower work is timed once. An early call can lose a second to faulting in new memory.


def once(work: Callable[[], Any]) -> tuple[Any, float]:
    started = time.perf_counter()
    return work(), time.perf_counter() - started


def median_ms(work: Callable[[], Any], wait: Callable[[Any], Any] = lambda result: result) -> float:
    """The median over rounds of calls. `wait` blocks until a round's last result is there."""
    turns.take()
    estimate = once(lambda: wait(work()))[1]
    if estimate > _SLOW_SECONDS:
        return 1000 * estimate
    calls = max(int(_SECONDS / 7 / estimate), 1)

    def one_round() -> None:
        for _ in range(calls):
            result = work()
        wait(result)

    return 1000 * statistics.median(once(one_round)[1] / calls for _ in range(7 if estimate < 0.1 else 5))


def host_peak_mb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000


def random_batch(shape: list[int]) -> tuple[np.ndarray, np.ndarray]:
    """Images (b, h, w, 3), and labels that can be learnt from them."""
    images = np.random.default_rng(0).standard_normal((*shape, 3), np.float32)
    return images, (images[..., 0] > 1).astype(np.float32)


@functools.cache
def first_weights() -> dict[str, Any]:
    """The paper's UNet, the same for every contender. Another process makes it, to keep JAX out of a peer's memory."""
    script = (
        "import pickle, sys; from rsnet.models import Architecture; "
        f"pickle.dump(Architecture('unet', {WIDTHS}).initialise(0), sys.stdout.buffer)"
    )
    return pickle.loads(
        subprocess.check_output([sys.executable, "-c", script], env=os.environ | {"JAX_PLATFORMS": "cpu"})
    )


def train_name(shape: list[int]) -> str:
    return f"Training step, {shape[0]} × {shape[2]}×{shape[1]}"


def hrf_photo(data: Path) -> np.ndarray:
    from PIL import Image

    return np.array(Image.open(data / "HRF/images/01_h.jpg"))
