"""The scripts that a user would write in place of rsnet's commands. Each does less than the command that it stands for.

python tools/bench/peer_commands.py predict|score|measure|check FOLDER OUT

FOLDER holds `images`, `masks` and `predictions`.
"""

import concurrent.futures
import hashlib
import os
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image


def _in_threads(work: Callable[[Path], Any], paths: Iterable[Path]) -> list[Any]:
    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(work, sorted(paths)))


def _mask(path: Path) -> np.ndarray:
    return np.asarray(Image.open(path).convert("L")) > 127


def predict(folder: Path, out: Path) -> None:
    """segmentation_models.pytorch's default UNet, untrained, in PyTorch's fastest mode on this device."""
    import segmentation_models_pytorch as smp
    import torch

    device = "cuda" if torch.cuda.is_available() else "cpu"
    # A CPU without instructions for bfloat16 is many times slower in it.
    dtype = torch.bfloat16 if device == "cuda" or torch.cpu._is_avx512_bf16_supported() else torch.float32
    net = smp.Unet(encoder_weights=None).eval().to(device, dtype, memory_format=torch.channels_last)

    def one(path: Path) -> None:
        photo = np.array(Image.open(path).convert("RGB"))
        height, width, _ = photo.shape
        x = torch.from_numpy(np.pad(photo, ((0, -height % 32), (0, -width % 32), (0, 0))))[None].permute(0, 3, 1, 2)
        with torch.inference_mode():
            mask = net(x.to(device, dtype) / 255)[0, 0, :height, :width] > 0
        Image.fromarray(mask.cpu().numpy()).save(out / f"{path.stem}_mask.png", compress_level=1)

    _in_threads(one, (folder / "images").iterdir())


def score(folder: Path, out: Path) -> None:
    """Dice, sensitivity by width, clDice and the tolerant F1."""
    from scipy.ndimage import distance_transform_edt as distance
    from skimage.morphology import skeletonize

    def one(path: Path) -> list[int]:
        label, mask = _mask(path), _mask(folder / "predictions" / path.name)
        depth = distance(label)
        bins = label * np.where(distance(depth <= 7) <= 7, 3, 1 + (distance(depth < 3) < 3))
        counts = np.bincount(2 * bins.ravel() + mask.ravel(), minlength=8).tolist()
        for own, other in ((label, mask), (mask, label)):
            line = skeletonize(own)
            counts += [line.sum(), other[line].sum(), (distance(~other) <= 2)[own].sum()]
        return counts

    np.savetxt(out / "scores.csv", _in_threads(one, (folder / "masks").iterdir()), delimiter=",")


def measure(folder: Path, out: Path) -> None:
    """Each segment's length and mean width."""
    import pandas as pd
    from morphometry import with_skan

    pd.concat(_in_threads(lambda path: with_skan(_mask(path)), (folder / "masks").iterdir())).to_csv(out / "rows.csv")


def check(folder: Path, out: Path) -> None:
    """Sizes, exact copies and a histogram of widths."""
    from scipy.ndimage import distance_transform_edt as distance
    from skimage.morphology import skeletonize

    def one(path: Path) -> str:
        photo, label = np.asarray(Image.open(path)), _mask(folder / "masks" / f"{path.stem}.png")
        widths = np.histogram(2 * distance(label)[skeletonize(label)], (0, 2, 4, 6, 10, 14, 24, np.inf))[0]
        return f"{path.name} {photo.shape[:2] == label.shape} {hashlib.sha256(photo).hexdigest()} {widths}\n"

    (out / "check.txt").write_text("".join(_in_threads(one, (folder / "images").iterdir())))


if __name__ == "__main__":
    name, source, target = sys.argv[1:]
    Path(target).mkdir(parents=True)
    {"predict": predict, "score": score, "measure": measure, "check": check}[name](Path(source), Path(target))
