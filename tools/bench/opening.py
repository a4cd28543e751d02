"""Times opening a data set twice, in fresh processes: first with an empty cache of facts, and then with a full one.

python tools/bench/opening.py [--data FOLDER] [--python OTHER]
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from rsnet.data import synthetic

_OPEN = """
import sys, time
from rsnet.data.dataset import Dataset
wall, cpu = time.perf_counter(), time.process_time()
count = len(Dataset(sys.argv[1]))
print(f"{count} images in {time.perf_counter() - wall:.2f} s ({time.process_time() - cpu:.2f} s of CPU)")
"""


def write_set(folder: Path, count: int) -> None:
    """Drawn fundus photos as JPEG, each with its own noise, and their labels as PNG."""
    drawn = [synthetic.draw_vessels(seed, 512) for seed in range(8)]
    random = np.random.default_rng(0)
    for kind in ("images", "masks"):
        (folder / kind).mkdir(parents=True)
    for number in range(count):
        photo, label = drawn[number % len(drawn)]
        Image.fromarray(photo ^ random.integers(0, 4, photo.shape, np.uint8)).save(folder / f"images/{number}.jpg")
        Image.fromarray(label).save(folder / f"masks/{number}.png")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a data set, in place of drawn photos of 512×512")
    parser.add_argument("--count", type=int, default=1000, help="the number of drawn photos")
    parser.add_argument("--python", default=sys.executable, help="another installation's interpreter, to compare")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        data = args.data.resolve() if args.data else Path(scratch) / "set"
        if not args.data:
            write_set(data, args.count)
        for start in ("first", "second"):
            print(f"{start} start: ", end="", flush=True)
            environment = os.environ | {"XDG_CACHE_HOME": str(Path(scratch, "cache"))}
            subprocess.run([args.python, "-c", _OPEN, data], env=environment, cwd=scratch, check=True)


if __name__ == "__main__":
    main()
