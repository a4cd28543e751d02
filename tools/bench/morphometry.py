"""`rsnet measure` beside scikit-image with skan on an HRF label, and its memory on a mask of 100 megapixels."""

import functools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

LABEL = "HRF/manual1/01_h.tif"
PEER = "scikit-image, skan"


def widths_on_skeleton(mask: np.ndarray) -> np.ndarray:
    from scipy import ndimage
    from skimage import morphology

    return 2 * ndimage.distance_transform_edt(mask) * morphology.skeletonize(mask)


def with_skan(mask: np.ndarray) -> Any:
    """A table of segments with their lengths and mean widths, which is less than rsnet gives."""
    import skan

    return skan.summarize(skan.Skeleton(widths_on_skeleton(mask)), separator="_")


def best_ms(work: Callable[[], Any], rounds: int = 3) -> float:
    """The quickest of some calls, after one that compiles."""
    times = []
    for _ in range(rounds + 1):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return 1000 * min(times[1:])


def run(*words: object) -> float:
    """Runs Python, and gives its peak memory in MB."""
    process = subprocess.Popen([sys.executable, *map(str, words)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"failed: {words}")
    return usage.ru_maxrss / 1000


def compare(data: Path) -> Iterator[dict[str, Any]]:
    """A worker for tools/benchmark.py."""
    import rsnet
    from bench import turns

    turns.take()
    mask = rsnet.read_mask(data / LABEL)
    with tempfile.TemporaryDirectory() as folder:
        large = Path(folder, "large.png")
        Image.fromarray(np.tile(mask, (5, 3))[:10_000, :10_000]).save(large)
        started = time.perf_counter()
        peak = run("-m", "rsnet", "measure", large, "--out", Path(folder, "large"))
        milliseconds = 1000 * (time.perf_counter() - started)
        yield {"work": "Command: measure 100 megapixels", "who": "rsnet", "ms": milliseconds, "peak_mb": peak}

        for who, function in (("rsnet", rsnet.measure), (PEER, with_skan)):
            yield {"work": "Measure an HRF label", "who": who, "ms": best_ms(functools.partial(function, mask))}
        commands = {
            "rsnet": ["-m", "rsnet", "measure", data / LABEL],
            "rsnet, with --out": ["-m", "rsnet", "measure", data / LABEL, "--out", Path(folder, "out")],
            PEER: [__file__, data, Path(folder, "skan.csv")],
        }
        for who, words in commands.items():
            yield {
                "work": "Command: measure an HRF label",
                "who": who,
                "ms": best_ms(functools.partial(run, *words), 1),
            }


if __name__ == "__main__":  # The script that a user of skan would write.
    with_skan(np.asarray(Image.open(Path(sys.argv[1], LABEL))) > 0).to_csv(sys.argv[2])
