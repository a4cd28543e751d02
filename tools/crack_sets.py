"""Gathers crack photos from several public sets into one list.

    python tools/crack_sets.py general DATA OUT      # what the shipped `cracks` model learns from
    python tools/crack_sets.py cross-set DATA OUT    # DeepCrack to train, CFD to validate, two other sets to test

DATA holds DeepCrack, CFD, Roads and Masonry. Labels are written as 255 for cracks and 128 for pixels to ignore.
"""

import argparse
import itertools
import pathlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
import scipy.io
import skimage.data
from PIL import Image, ImageOps
from scipy import ndimage

import rsnet

_CRACK, _IGNORED = np.uint8(255), np.uint8(128)
_MISLABELLED = "042"  # CFD's label of this name belongs to another photo.
_TILE, _ROAD_TILES = (320, 384), 180
_CLOSE_UPS, _TRANSPLANTS = 40, 110
_VALIDATE_EVERY, _LARGEST_VALIDATION_GROUP = 6, 8
# These photos in scikit-image are in the public domain or under CC0.
_OTHER_THINGS = ("brick", "grass", "gravel", "coffee", "rocket", "astronaut", "text", "coins", "camera")


class Pair(NamedTuple):
    name: str
    group: str  # Photos of one group stay in one split.
    photo: np.ndarray
    label: np.ndarray


def deepcrack(data: pathlib.Path) -> Iterator[Pair]:
    for path in sorted((data / "DeepCrack/train_img").iterdir()):
        label = rsnet.read_mask(data / "DeepCrack/train_lab" / f"{path.stem}.png")
        yield Pair(path.stem, path.stem.split("-")[0], rsnet.read_photo(path), label * _CRACK)


def cfd(data: pathlib.Path) -> Iterator[Pair]:
    for path in sorted((data / "CFD/groundTruth").glob("*.mat")):
        if path.stem != _MISLABELLED:
            label = scipy.io.loadmat(path, simplify_cells=True)["groundTruth"]["Segmentation"] == 2
            yield Pair(path.stem, path.stem, rsnet.read_photo(data / "CFD/image" / f"{path.stem}.jpg"), label * _CRACK)


def masonry(data: pathlib.Path) -> Iterator[Pair]:
    for path in sorted((data / "Masonry/crack_detection_224_images").iterdir()):
        label = rsnet.read_mask(data / "Masonry/crack_detection_224_masks" / path.name)
        yield Pair(path.stem, path.stem.rsplit("_", 1)[0], rsnet.read_photo(path), label * _CRACK)


def roads(data: pathlib.Path, split: str) -> Iterator[Pair]:
    """A cracked lane has more cracks than its label shows, so all of it is ignored."""
    for path in sorted(data.glob(f"Roads/{split}/*/*_RAW.jpg")):
        name = path.parent.name
        cracks, lane = (rsnet.read_mask(path.with_name(f"{name}_{kind}.png"), "nonzero") for kind in ("CRACK", "LANE"))
        yield Pair(name, name, rsnet.read_photo(path), ((cracks | lane) & cracks.any()) * _IGNORED)


def road_tiles(data: pathlib.Path) -> list[Pair]:
    """The parts of the training roads with the most dark detail. Plain asphalt would teach little."""
    scored = []
    for name, group, photo, label in roads(data, "train"):
        green = ndimage.uniform_filter(photo[..., 1] + 15.0, 3)
        is_dark = (green < 0.8 * ndimage.uniform_filter(green, 41)) & (label == 0)
        for top, left in itertools.product((0, 320), (0, 320, 640)):
            tile = np.s_[top : top + _TILE[0], left : left + _TILE[1]]
            # The other lane of a cracked road is often cracked too, and near the camera those cracks show.
            if not label.any() or (top == 0 and (label[tile] > 0).mean() < 0.5):
                weight = 1 if top == 0 else 10  # Dark detail on the road itself is rarer than on the verge.
                scored.append(
                    (weight * is_dark[tile].mean(), Pair(f"{name}_{top}_{left}", group, photo[tile], label[tile]))
                )
    return [pair for _, pair in sorted(scored, key=lambda entry: -entry[0])[:_ROAD_TILES]]


def close_ups(pairs: list[Pair]) -> Iterator[Pair]:
    """The photos with the widest cracks at twice their size, since few real ones show a crack from near by."""
    for pair in sorted(pairs, key=lambda pair: -ndimage.distance_transform_edt(pair.label).max())[:_CLOSE_UPS]:
        size = 2 * pair.label.shape[1], 2 * pair.label.shape[0]
        photo, label = (np.array(Image.fromarray(part).resize(size, Image.Resampling.BICUBIC)) for part in pair[2:])
        yield Pair(f"{pair.name}_x2", pair.group, photo, (label > 127) * _CRACK)


def other_things() -> Iterator[Pair]:
    for name in _OTHER_THINGS:
        photo = np.array(Image.fromarray(getattr(skimage.data, name)()).convert("RGB"))
        yield Pair(name, name, photo, np.zeros(photo.shape[:2], np.uint8))


def transplants(cracked: list[Pair], sound: list[Pair]) -> Iterator[Pair]:
    """Real cracks, darkened into busy photos. Otherwise clutter would only ever be seen without a real crack."""
    rng = np.random.default_rng(0)
    for number in range(_TRANSPLANTS):
        crack, host = cracked[rng.integers(len(cracked))], sound[number % len(sound)]
        is_crack, grey = crack.label > 0, crack.photo.mean(axis=2) + 5
        is_surface = ~ndimage.binary_dilation(is_crack, iterations=4)
        total, weight = (ndimage.gaussian_filter(part * is_surface, 16) + 1e-6 for part in (grey, 1.0))
        near = ndimage.gaussian_filter(1.0 * ndimage.binary_dilation(is_crack), 0.8)
        light = 1 + near * (np.minimum(grey * weight / total, 1.1) - 1)
        photo = np.array(ImageOps.fit(Image.fromarray(host.photo), is_crack.shape[::-1])) * light[..., None]
        yield Pair(f"{number}_{crack.name}", host.group, photo.clip(0, 255).astype(np.uint8), crack.label)


def split_up(pairs: list[Pair]) -> dict[str, list[Pair]]:
    """Groups are held out at even steps in the order of their cracks' area, so that validation has every width."""
    areas = pd.Series([(pair.label == _CRACK).mean() for pair in pairs]).groupby([pair.group for pair in pairs])
    small = areas.mean()[areas.size() <= _LARGEST_VALIDATION_GROUP]
    held_out = small.sort_values(ascending=False, kind="stable").index[1::_VALIDATE_EVERY]
    return {name: [p for p in pairs if (p.group in held_out) == (name == "val")] for name in ("train", "val")}


def general(data: pathlib.Path) -> Iterator[tuple[str, str, Pair]]:
    """Each pair, after its set's name and its split."""
    readers = {"DeepCrack": deepcrack, "CFD": cfd, "Roads": road_tiles}
    sets = {source: split_up(list(read(data))) for source, read in readers.items()}
    cracked, others = sets["DeepCrack"]["train"], list(other_things())
    cracked += list(close_ups(cracked))
    verges = [pair for pair in sets["Roads"]["train"] if not pair.label.any()]
    sets["Other"] = {"train": others + list(transplants(cracked, others * 7 + verges[::2]))}
    yield from ((source, split, pair) for source in sets for split, pairs in sets[source].items() for pair in pairs)


def cross_set(data: pathlib.Path) -> Iterator[tuple[str, str, Pair]]:
    yield from (("DeepCrack", "train", pair) for pair in deepcrack(data))
    yield from (("CFD", "val", pair) for pair in cfd(data))
    yield from (("Masonry", "test", pair) for pair in masonry(data))
    yield from (("Roads", "test", pair) for pair in roads(data, "test") if not pair.label.any())


def main() -> None:
    lists = {"general": general, "cross-set": cross_set}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("list", choices=lists)
    parser.add_argument("data", type=pathlib.Path)
    parser.add_argument("out", type=pathlib.Path)
    args = parser.parse_args()
    rows = []
    for column in ("image", "mask"):
        (args.out / column).mkdir(parents=True)
    for source, split, pair in lists[args.list](args.data):
        paths = {column: f"{column}/{source}_{pair.name}.png" for column in ("image", "mask")}
        for path, pixels in zip(paths.values(), (pair.photo, pair.label), strict=True):
            Image.fromarray(pixels).save(args.out / path, compress_level=1)
        rows.append(paths | {"group": f"{source}/{pair.group}", "split": split})
    pd.DataFrame(rows).to_csv(args.out / "list.csv", index=False)


if __name__ == "__main__":
    main()
