"""What users wait for at the command line, start-up included."""

import functools
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from bench import turns
from bench.timing import Rows, once

_RESULT = Path(__file__).parents[2] / "tests/fixtures/v1/study/data/only/fold0-seed0/result.json"


def _study(folder: Path, arms: int) -> Path:
    """Copies of one stored result, as arms of three seeds each."""
    result = json.loads(_RESULT.read_text())
    for arm, seed in np.ndindex(arms, 3):
        own = result | {"arm": f"arm{arm}", "baseline": "arm0", "config": result["config"] | {"seed": seed}}
        (run := folder / f"data/arm{arm}/fold0-seed{seed}").mkdir(parents=True)
        (run / "result.json").write_text(json.dumps(own))
    return folder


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
            "predict those again": predict(mixed, "cracks", "sizes again"),
            "predict 300 DeepCrack photos": predict(cracks[0].parent, "cracks", "many"),
            "check HRF": ["check", data / "HRF"],
            "train 10 steps on CHASE_DB1": ["train", *chase, "--workdir", folder / "run", "--config.train.steps=10"],
            "evaluate that run": ["evaluate", folder / "run", *chase],
            **{f"report a study of {arms} arms": ["report", _study(folder / str(arms), arms)] for arms in (4, 40)},
            "measure one HRF label": ["measure", data / "HRF/manual1/01_h.tif"],
        }
        crack = data / "DeepCrack/train_img/11111.jpg", data / "DeepCrack/train_lab/11111.png"
        growing = {
            f"grow a crack, {when} time": ["grow", *crack, "--stage=3", "--out", folder / when]
            for when in ("first", "second")
        }
        environment = os.environ | {"XDG_CACHE_HOME": name, "JAX_COMPILATION_CACHE_DIR": str(folder / "jax")}
        environment["JAX_LOG_COMPILES"] = "1"
        turns.take()  # Compiling is part of what is timed.
        for case, words in (cases | growing).items():
            command = [sys.executable, "-m", "cracks" if case in growing else "rsnet", *map(str, words)]
            run = functools.partial(subprocess.run, command, env=environment, check=True, capture_output=True)
            finished, seconds = once(run)
            note = f"{finished.stderr.count(b'Finished XLA compilation')} programs"
            yield {"work": f"Command: {case}", "who": "rsnet", "ms": 1000 * seconds, "note": note}
