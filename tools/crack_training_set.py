"""Gathers the images that the shipped `cracks` model learns from.

    python tools/crack_training_set.py DATA OUT

DATA holds DeepCrack, CFD and Roads. OUT gets DeepCrack's training split, CFD, and the crack-free photos of Roads/train.
The other road photos are left out, because their labels miss many of their cracks.
"""

import argparse
import pathlib
from collections.abc import Iterator

import numpy as np
import pandas as pd
import scipy.io
from PIL import Image

import rsnet

Pair = tuple[str, str, np.ndarray, np.ndarray]  # A name, its group, the photo and the label.
_MISLABELLED = "042"  # CFD's label of this name belongs to another photo.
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
    """Each photo is cut in two, since crops are drawn evenly from the images and these are the largest."""
    for path in sorted(folder.glob("train/*/*_RAW.jpg")):
        name = path.parent.name
        if not rsnet.read_mask(path.with_name(f"{name}_CRACK.png")).any():
            for side, half in zip(("left", "right"), np.split(rsnet.read_photo(path), 2, axis=1), strict=True):
                yield f"{name}_{side}", name, half, np.zeros(half.shape[:2], bool)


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
