"""Gathers crack photos from several public sets into one list.

    python tools/crack_sets.py general DATA OUT --textures TEXTURES [--parent MODEL]
    python tools/crack_sets.py cross-set DATA OUT

`general` is what the shipped `cracks` model learns from. `cross-set` has DeepCrack to train, CFD to validate, and two
other sets to test. DATA holds DeepCrack, CFD, Roads and Masonry. TEXTURES holds the Debian packages
redeclipse-data and supertuxkart-data, unpacked; crack_textures.csv credits those that are used. The parent outlines
the roads' cracks. Labels are 255 for cracks and 128 for pixels to ignore.
"""

import argparse
import functools
import itertools
import pathlib
from collections.abc import Iterator

import crack_edits as edits
import numpy as np
import pandas as pd
import scipy.io
import skimage.data
from crack_edits import CRACK, Pair
from PIL import Image

import rsnet
from rsnet.runtime import files

_MISLABELLED = "042"  # CFD's label of this name belongs to another photo.
_VALIDATE_EVERY, _LARGEST_VALIDATION_GROUP = 6, 8
_TRANSPLANTS = 250  # Pictures of each kind to train on.
# These photos in scikit-image are in the public domain or under CC0.
_OTHER_THINGS = ("brick", "grass", "gravel", "coffee", "rocket", "astronaut", "text", "coins", "camera")


def deepcrack(data: pathlib.Path) -> Iterator[Pair]:
    for path in sorted((data / "DeepCrack/train_img").iterdir()):
        label = rsnet.read_mask(data / "DeepCrack/train_lab" / f"{path.stem}.png")
        yield Pair(path.stem, path.stem.split("-")[0], rsnet.read_photo(path), label * CRACK)


def cfd(data: pathlib.Path) -> Iterator[Pair]:
    for path in sorted((data / "CFD/groundTruth").glob("*.mat")):
        if path.stem != _MISLABELLED:
            label = scipy.io.loadmat(path, simplify_cells=True)["groundTruth"]["Segmentation"] == 2
            yield Pair(path.stem, path.stem, rsnet.read_photo(data / "CFD/image" / f"{path.stem}.jpg"), label * CRACK)


def masonry(data: pathlib.Path) -> Iterator[Pair]:
    for path in sorted((data / "Masonry/crack_detection_224_images").iterdir()):
        label = rsnet.read_mask(data / "Masonry/crack_detection_224_masks" / path.name)
        yield Pair(path.stem, path.stem.rsplit("_", 1)[0], rsnet.read_photo(path), label * CRACK)


def roads(data: pathlib.Path, split: str) -> Iterator[Pair]:
    for path in sorted(data.glob(f"Roads/{split}/*/*_RAW.jpg")):
        name = path.parent.name
        label = rsnet.read_mask(path.with_name(f"{name}_CRACK.png"), "nonzero")
        yield Pair(name, name, rsnet.read_photo(path), label * CRACK)


def _sound(name: str, picture: Image.Image) -> Pair:
    return Pair(name, name, np.array(picture.convert("RGB")), np.zeros(picture.size[::-1], np.uint8))


def surfaces(textures: pathlib.Path, kind: str, split: str) -> list[Pair]:
    table = pd.read_csv(pathlib.Path(__file__).with_name("crack_textures.csv"))
    paths = table.path[(table.kind == kind) & (table.split == split)]
    return [_sound(path, Image.open(textures / "usr/share/games" / path)) for path in paths]


def split_up(pairs: list[Pair]) -> dict[str, list[Pair]]:
    """Groups are held out at even steps in the order of their cracks' area, so that validation has every width."""
    areas = pd.Series([(pair.label == CRACK).mean() for pair in pairs]).groupby([pair.group for pair in pairs])
    small = areas.mean()[areas.size() <= _LARGEST_VALIDATION_GROUP]
    held_out = small.sort_values(ascending=False, kind="stable").index[1::_VALIDATE_EVERY]
    return {name: [p for p in pairs if (p.group in held_out) == (name == "val")] for name in ("train", "val")}


def general(data: pathlib.Path, textures: pathlib.Path, parent: rsnet.Model) -> Iterator[tuple[str, str, Pair]]:
    """Each pair, after its set's name and its split."""
    deep, forest, all_roads = (split_up(list(pairs)) for pairs in (deepcrack(data), cfd(data), roads(data, "train")))
    seeds = itertools.count()
    for split, share in (("train", 1.0), ("val", 0.12)):
        cracked = deep[split] + list(edits.close_ups(deep[split], round(80 * share)))
        concrete, walls, things = (surfaces(textures, kind, split) for kind in ("concrete", "wall", "other"))
        sound = [pair for pair in all_roads[split] if not pair.label.any()]
        made = {"DeepCrack": cracked, "CFD": forest[split], "Roads": sound}
        if split == "train":
            things += [_sound(name, Image.fromarray(getattr(skimage.data, name)())) for name in _OTHER_THINGS]
            made["Roads"] = list(edits.sound_roads(parent, sound))
            made["CrackedRoads"] = list(edits.cracked_roads(parent, (p for p in all_roads[split] if p.label.any())))
        for source, transplants in {
            "Transplanted": edits.Transplants(cracked, 3 * walls + concrete + things, edits.whole_crack),
            "Joints": edits.Transplants(deep[split], walls, edits.along_joints, 2.0),
            "Hairlines": edits.Transplants(deep[split] + forest[split], 5 * concrete + walls, edits.hairline, 1.3),
            "Sound": edits.Transplants([], 2 * (walls + concrete) + things, None),
        }.items():
            picture = functools.partial(transplants.picture, next(seeds))
            made[source] = files.map_all(picture, range(round(_TRANSPLANTS * share)))
        yield from ((source, split, pair) for source, pairs in made.items() for pair in pairs)


def cross_set(data: pathlib.Path) -> Iterator[tuple[str, str, Pair]]:
    yield from (("DeepCrack", "train", pair) for pair in deepcrack(data))
    yield from (("CFD", "val", pair) for pair in cfd(data))
    yield from (("Masonry", "test", pair) for pair in masonry(data))
    yield from (("Roads", "test", pair) for pair in roads(data, "test") if not pair.label.any())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("list", choices=("general", "cross-set"))
    parser.add_argument("data", type=pathlib.Path)
    parser.add_argument("out", type=pathlib.Path)
    parser.add_argument("--textures", type=pathlib.Path)
    parser.add_argument("--parent", default="cracks")
    args = parser.parse_args()
    if args.list == "general" and not args.textures:
        parser.error("general needs --textures")
    pairs = (
        general(args.data, args.textures, rsnet.load_model(args.parent))
        if args.list == "general"
        else cross_set(args.data)
    )
    # All of the general list is saved as JPEG, so that made-up pictures look like real ones. Test photos stay exact.
    rows, suffix = [], "jpg" if args.list == "general" else "png"
    for column in ("image", "mask"):
        (args.out / column).mkdir(parents=True)
    for source, split, pair in pairs:
        paths = {"image": f"image/{source}_{pair.name}.{suffix}", "mask": f"mask/{source}_{pair.name}.png"}
        Image.fromarray(pair.photo).save(args.out / paths["image"], quality=93, compress_level=1)
        Image.fromarray(pair.label).save(args.out / paths["mask"])
        rows.append(paths | {"group": f"{source}/{pair.group}", "split": split})
    pd.DataFrame(rows).to_csv(args.out / "list.csv", index=False)


if __name__ == "__main__":
    main()
