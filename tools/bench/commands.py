"""What users wait for at the command line, start-up included."""

import functools
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from bench import turns
from bench.timing import Rows, once


def everyday(data: Path) -> Rows:
    with tempfile.TemporaryDirectory() as name:
        folder, photo = Path(name), data / "CHASE_DB1/Image_01L.jpg"
        cracks, mixed = sorted((data / "DeepCrack/train_img").iterdir()), folder / "mixed"
        mixed.mkdir()
        for index, (width, height) in enumerate(np.random.default_rng(0).integers(300, 640, (30, 2))):
            Image.open(cracks[index]).resize((width, height)).save(mixed / f"{index}.jpg")

        def predict(images: Path, model: str, out: str) -> list[object]:
            return ["predict", images, "--model", model, "--out", folder / out]

        chase = "--data", data / "CHASE_DB1"
        cases = {
            "--help": ["--help"],
            "predict one CHASE_DB1 photo, first time": predict(photo, "vessels", "first"),
            "predict it again": predict(photo, "vessels", "again"),
            "predict 30 photos of mixed sizes, first time": predict(mixed, "cracks", "sizes"),
            "predict 300 DeepCrack photos": predict(cracks[0].parent, "cracks", "many"),
            "check HRF": ["check", data / "HRF"],
            "train 10 steps on CHASE_DB1": ["train", *chase, "--workdir", folder / "run", "--config.train.steps=10"],
            "evaluate that run": ["evaluate", folder / "run", *chase],
            "report a study": [
                "report",
                Path(__file__).parents[2] / "tests/fixtures/v1/study",
                "--out",
                folder / "page",
            ],
            "measure one HRF label": ["measure", data / "HRF/manual1/01_h.tif"],
        }
        environment = os.environ | {"XDG_CACHE_HOME": name, "JAX_COMPILATION_CACHE_DIR": str(folder / "jax")}
        environment["JAX_LOG_COMPILES"] = "1"
        turns.take()  # Compiling is part of what is timed.
        for case, words in cases.items():
            command = [sys.executable, "-m", "rsnet", *map(str, words)]
            run = functools.partial(subprocess.run, command, env=environment, check=True, capture_output=True)
            finished, seconds = once(run)
            note = f"{finished.stderr.count(b'Finished XLA compilation')} programs"
            yield {"work": f"Command: {case}", "who": "rsnet", "ms": 1000 * seconds, "note": note}
