"""Measures peak memory on large data.

    python tools/memory.py hrf --data HRF     trains and evaluates the paper's UNet at 3504×2336
    python tools/memory.py stream             trains on 8,000 images of 2048×2048
    python tools/memory.py predict            predicts on a 100-megapixel photo

The 8,000 images are links to 8 drawn files. The caches know them by content, so this measures memory, not time.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

from rsnet.data import synthetic


def report(*words: object) -> None:
    started = time.monotonic()
    process = subprocess.Popen([sys.executable, "-m", "rsnet", *map(str, words)])
    _, status, usage = os.wait4(process.pid, 0)
    gigabytes, seconds = usage.ru_maxrss * 1024 / 1e9, time.monotonic() - started
    print(f"rsnet {words[0]}: peak {gigabytes:.2f} GB, {seconds:.0f} s, status {status}", flush=True)


def enlarged(seed: int, side: int) -> list[Image.Image]:
    photo, label = synthetic.draw_vessels(seed)
    return [
        Image.fromarray(pixels).resize((side, side), Image.Resampling.NEAREST)
        for pixels in (photo, label * np.uint8(255))
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("case", choices=("hrf", "stream", "predict"))
    parser.add_argument("--data")
    parser.add_argument("--images", type=int, default=8000)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        training = ["--workdir", folder / "run", "--config.train.validations=1"]
        if args.case == "hrf":
            report("train", "--config", "vessels/paper", "--data", args.data, *training, "--config.train.steps=20")
            report("evaluate", folder / "run", "--data", args.data)
        elif args.case == "predict":
            enlarged(0, 10_000)[0].save(folder / "large.jpg")
            for model in ("vessels", "cracks"):
                report("predict", folder / "large.jpg", "--model", model, "--out", folder / model, "--no-flips")
        else:
            for seed in range(8):
                for image, suffix in zip(enlarged(seed, 2048), ("jpg", "png"), strict=True):
                    image.save(folder / f"{seed}.{suffix}")
            for index in range(args.images):
                for kind, suffix in (("images", "jpg"), ("masks", "png")):
                    link = folder / "data" / ("train" if index else "val") / kind / f"{index}.{suffix}"
                    link.parent.mkdir(parents=True, exist_ok=True)
                    link.symlink_to(folder / f"{index % 8}.{suffix}")
            report("train", "--data", folder / "data", *training, "--config.train.steps=200")


if __name__ == "__main__":
    main()
