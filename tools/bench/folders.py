"""Commands on a folder of crack photos and on ten times as many: as commands, from Python, and as a peer's script."""

import functools
import itertools
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import cracks
import rsnet
from bench import turns
from bench.timing import Rows, once
from rsnet.data import images


class Command(NamedTuple):
    words: str  # With {set} and {out} for the folders.
    call: Callable[[Path, Path], Any]
    peer: str  # What its script in peer_commands.py is built on, if it has one.
    count: int = 23


COMMANDS = {
    "predict": Command(
        "rsnet predict {set}/images --model cracks --out {out}",
        lambda folder, out: rsnet.predict_files([folder / "images"], "cracks", out),
        "segmentation_models.pytorch's UNet",
    ),
    "score": Command(
        "rsnet score {set}/predictions {set}/masks",
        lambda folder, _: rsnet.score_files(folder / "predictions", folder / "masks"),
        "SciPy, scikit-image",
    ),
    "measure": Command(
        "rsnet measure {set}/masks --out {out}",
        lambda folder, out: rsnet.measure_files([folder / "masks"], out=out),
        "scikit-image, skan",
    ),
    "check": Command(
        "rsnet check --images {set}/images --labels {set}/masks",
        lambda folder, _: rsnet.check(rsnet.Patterns(str(folder / "images"), str(folder / "masks"))),
        "SciPy, scikit-image",
    ),
    "synthesize": Command(
        "cracks synthesize {set} --stage 3 --out {out}", lambda folder, out: cracks.synthesize(folder, 3, out), "", 4
    ),
}


def _copy_set(data: Path, folder: Path, count: int, with_predictions: bool) -> None:
    photos = sorted((data / "DeepCrack/test_img").iterdir())
    for kind in ("images", "masks", "predictions")[: 2 + with_predictions]:
        (folder / kind).mkdir(parents=True)
    for number, photo in enumerate(photos[:: len(photos) // count][:count]):
        label = data / "DeepCrack/test_lab" / f"{photo.stem}.png"
        shutil.copy(photo, folder / f"images/{number}.jpg")
        shutil.copy(label, folder / f"masks/{number}.png")
        if with_predictions:
            (folder / f"predictions/{number}.png").write_bytes(images.encode(np.roll(rsnet.read_mask(label), 2, 0)))


def compare(data: Path, name: str) -> Rows:
    """Programs are compiled by a first call. What rsnet remembers of files is cleared each time."""
    command = COMMANDS[name]
    with tempfile.TemporaryDirectory() as scratch:

        def shell(words: list[str], folder: Path, out: Path) -> None:
            filled = [word.format(set=folder, out=out) for word in words]
            subprocess.run([sys.executable, *filled], check=True, capture_output=True)

        def seconds(work: Callable[[Path, Path], Any], folder: Path) -> float:
            shutil.rmtree(Path(os.environ["XDG_CACHE_HOME"], "rsnet/facts"), ignore_errors=True)
            return once(lambda: work(folder, Path(tempfile.mkdtemp(dir=scratch), "out")))[1]

        contenders = {
            "rsnet": functools.partial(shell, ["-m", *command.words.split()]),
            "rsnet, from Python": command.call,
        }
        if command.peer:
            script = str(Path(__file__).with_name("peer_commands.py"))
            contenders[command.peer] = functools.partial(shell, [script, name, "{set}", "{out}"])
            if name in ("measure", "check"):
                contenders[f"{command.peer}, in full"] = functools.partial(
                    shell, [script, name, "{set}", "{out}", "full"]
                )
        folders = {count: Path(scratch, str(count)) for count in (command.count, 10 * command.count)}
        for count, folder in folders.items():
            _copy_set(data, folder, count, with_predictions=name == "score")
        firsts = {who: seconds(work, folders[command.count]) for who, work in contenders.items()}
        seconds(command.call, folders[10 * command.count])  # The larger folder may need further programs.
        turns.take()
        for (count, folder), (who, work) in itertools.product(folders.items(), contenders.items()):
            row = {"work": f"Command: {name} {count} photos", "who": who, "ms": 1000 * seconds(work, folder)}
            yield row | ({"first_s": firsts[who]} if count == command.count else {})
