"""The scripts that a user would write in place of rsnet's commands.

python tools/bench/peer_commands.py predict|score|measure|check FOLDER OUT [full]

Each gives only the main figures of the command that it stands for. With `full`, `measure` and `check` give most of the
others too. FOLDER holds `images`, `masks` and `predictions`.
"""

import concurrent.futures
import hashlib
import json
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


def _width_bins(label: np.ndarray) -> np.ndarray:
    from scipy.ndimage import distance_transform_edt as distance

    depth = distance(label)
    return label * np.where(distance(depth <= 7) <= 7, 3, 1 + (distance(depth < 3) < 3))


def score(folder: Path, out: Path) -> None:
    """Dice, sensitivity by width, clDice and the tolerant F1."""
    from scipy.ndimage import distance_transform_edt as distance
    from skimage.morphology import skeletonize

    def one(path: Path) -> list[int]:
        label, mask = _mask(path), _mask(folder / "predictions" / path.name)
        counts = np.bincount(2 * _width_bins(label).ravel() + mask.ravel(), minlength=8).tolist()
        for own, other in ((label, mask), (mask, label)):
            line = skeletonize(own)
            counts += [line.sum(), other[line].sum(), (distance(~other) <= 2)[own].sum()]
        return counts

    np.savetxt(out / "scores.csv", _in_threads(one, (folder / "masks").iterdir()), delimiter=",")


def measure(folder: Path, out: Path, full: bool = False) -> None:
    """Each segment's length and mean width. In full, also its line as GeoJSON, and a picture of each mask's widths."""
    import pandas as pd
    import skan
    from morphometry import widths_on_skeleton
    from scipy import spatial

    def one(path: Path) -> pd.DataFrame:
        mask = _mask(path)
        widths = widths_on_skeleton(mask)
        skeleton = skan.Skeleton(widths)
        if full:
            lines = [skeleton.path_coordinates(number)[:, ::-1].tolist() for number in range(skeleton.n_paths)]
            features = [{"type": "Feature", "geometry": {"type": "LineString", "coordinates": own}} for own in lines]
            (out / f"{path.stem}.geojson").write_text(json.dumps({"type": "FeatureCollection", "features": features}))
            picture, centres = np.zeros(mask.shape, np.uint8), np.argwhere(widths)
            picture[mask] = widths[*centres[spatial.KDTree(centres).query(np.argwhere(mask))[1]].T].clip(max=255)
            Image.fromarray(picture).save(out / f"{path.stem}.png", compress_level=1)
        return skan.summarize(skeleton, separator="_")

    pd.concat(_in_threads(one, (folder / "masks").iterdir())).to_csv(out / "rows.csv")


def check(folder: Path, out: Path, full: bool = False) -> None:
    """Sizes, exact copies and a histogram of widths.

    In full, also each label's fit to its photo, near-duplicates by a difference hash, and what survives resizing. As in
    rsnet, widths and resizing then come from a sample of at most 32 labels.
    """
    from scipy import ndimage
    from skimage.morphology import skeletonize

    paths = sorted((folder / "images").iterdir())
    sampled, hashes = set(paths[:: -(-len(paths) // 32)] if full else paths), []

    def detail(plane: np.ndarray) -> np.ndarray:
        small = np.asarray(Image.fromarray(plane.astype(np.float32)).reduce(-(-max(plane.shape) // 512)))
        return ndimage.gaussian_filter(small, 1) - ndimage.gaussian_filter(small, 4)

    def regrown(label: np.ndarray, scale: float) -> np.ndarray:
        picture = Image.fromarray(label.astype(np.float32))
        small = picture.resize([round(scale * side) for side in picture.size], Image.Resampling.BILINEAR)
        return np.asarray(small.resize(picture.size, Image.Resampling.BILINEAR)) >= 0.5

    def one(path: Path) -> str:
        photo, label = np.asarray(Image.open(path)), _mask(folder / "masks" / f"{path.stem}.png")
        found = [path.name, photo.shape[:2] == label.shape, hashlib.sha256(photo).hexdigest()]
        if path in sampled:
            widths = 2 * ndimage.distance_transform_edt(label)[skeletonize(label)]
            found.append(np.histogram(widths, (0, 2, 4, 6, 10, 14, 24, np.inf))[0])
        if full and path in sampled:
            bins = _width_bins(label)
            found += [np.bincount(bins[regrown(label, scale)]) for scale in (1, 3 / 4, 1 / 2, 1 / 3, 1 / 4, 1 / 8)]
        if full:
            found.append(np.vdot(detail(photo[..., 1]), detail(label)))
            hashes.append(np.diff(np.float32(Image.fromarray(photo[..., 1]).resize((17, 16)))).ravel() > 0)
        return f"{found}\n"

    lines = _in_threads(one, paths)
    if full:
        signs = 2 * np.float32(hashes) - 1
        lines.append(f"{np.argwhere(np.triu(signs @ signs.T, 1) > 200)}\n")
    (out / "check.txt").write_text("".join(lines))


if __name__ == "__main__":
    name, source, target, *options = sys.argv[1:]
    Path(target).mkdir(parents=True)
    script = {"predict": predict, "score": score, "measure": measure, "check": check}[name]
    script(Path(source), Path(target), **dict.fromkeys(options, True))
