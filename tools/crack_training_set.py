"""Gathers the images that the shipped `cracks` model learns from.

    python tools/crack_training_set.py DATA OUT

DATA holds DeepCrack, CFD and Roads. OUT gets DeepCrack's training split, CFD, and crack-free parts of Roads/train.
The roads' own cracks are left out, because their labels are rough and incomplete.
"""

import argparse
import itertools
import pathlib
from collections.abc import Iterator

import numpy as np
import pandas as pd
import scipy.io
from PIL import Image
from scipy import ndimage

import rsnet

Pair = tuple[str, str, np.ndarray, np.ndarray]  # A name, its group, the photo and the label.
_MISLABELLED = "042"  # CFD's label of this name belongs to another photo.
_TILE, _ROAD_TILES = (320, 256), 240
_VALIDATION_SHARE = 0.12


def deepcrack(folder: pathlib.Path) -> Iterator[Pair]:
    for path in sorted((folder / "train_img").iterdir()):
        label = rsnet.read_mask(folder / "train_lab" / f"{path.stem}.png")
        yield path.stem, path.stem.split("-")[0], rsnet.read_photo(path), label


def cfd(folder: pathlib.Path) -> Iterator[Pair]:
    for path in sorted((folder / "groundTruth").glob("*.mat")):
        if path.stem != _MISLABELLED:
            label = scipy.io.loadmat(path, simplify_cells=True)["groundTruth"]["Segmentation"] == 2
            yield path.stem, path.stem, rsnet.read_photo(folder / "image" / f"{path.stem}.jpg"), label


def roads(folder: pathlib.Path) -> Iterator[Pair]:
    """The tiles with the most dark detail, among those that show no crack. Plain asphalt would teach little."""
    tiles = []
    for path in sorted(folder.glob("train/*/*_RAW.jpg")):
        name, photo = path.parent.name, rsnet.read_photo(path)
        cracks, lane = (rsnet.read_mask(path.with_name(f"{name}_{kind}.png"), "nonzero") for kind in ("CRACK", "LANE"))
        green = photo[..., 1] + 15.0
        is_dark = green < 0.8 * ndimage.uniform_filter(green, 31)
        for top, left in itertools.product(range(0, len(photo), _TILE[0]), range(0, photo.shape[1], _TILE[1])):
            tile = np.s_[top : top + _TILE[0], left : left + _TILE[1]]
            # A cracked lane has more cracks than its label shows, so only the verges of such a photo are used.
            if not cracks[tile].any() and (not cracks.any() or lane[tile].mean() < 0.3):
                tiles.append((is_dark[tile].mean(), f"{name}_{top}_{left}", name, photo[tile]))
    for _, name, group, pixels in sorted(tiles, key=lambda tile: -tile[0])[:_ROAD_TILES]:
        yield name, group, pixels, np.zeros(pixels.shape[:2], bool)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=pathlib.Path)
    parser.add_argument("out", type=pathlib.Path)
    args = parser.parse_args()
    rows = []
    for column in ("image", "mask"):
        (args.out / column).mkdir(parents=True)
    for source, read in {"DeepCrack": deepcrack, "CFD": cfd, "Roads": roads}.items():
        rng, split_of = np.random.default_rng(0), {}
        for name, group, *pictures in read(args.data / source):
            paths = {column: f"{column}/{source}_{name}.png" for column in ("image", "mask")}
            for path, pixels in zip(paths.values(), pictures, strict=True):
                Image.fromarray(pixels).save(args.out / path, compress_level=1)
            split = split_of.setdefault(group, "val" if rng.random() < _VALIDATION_SHARE else "train")
            rows.append(paths | {"group": f"{source}/{group}", "split": split})
    pd.DataFrame(rows).to_csv(args.out / "list.csv", index=False)


if __name__ == "__main__":
    main()
