"""Prints a model's Dice when its test photos are changed, and how often `predict` then flags them.

    python tools/robustness.py MODEL DATA [--images 20]

Each prediction is brought back to the original pixels and scored against the original label.
"""

import argparse
from collections.abc import Callable

import numpy as np
from PIL import Image, ImageFilter
from scipy import ndimage

import rsnet
from rsnet.data import dataset, provenance
from rsnet.inference import quality
from rsnet.pipeline import frames
from rsnet.runtime import tables

Box = tuple[int, int, int, int]  # Left, top, right, bottom.
# A change gives the new photo, a box in it, and the box in the original that shows the same.
Change = Callable[[Image.Image], tuple[Image.Image, Box, Box]]


def whole(picture: Image.Image) -> Box:
    return 0, 0, *picture.size


def in_place(edit: Callable[[Image.Image], Image.Image]) -> Change:
    return lambda photo: ((edited := edit(photo)), whole(edited), whole(photo))


def resized(factor: float) -> Change:
    return in_place(lambda photo: photo.resize([round(factor * side) for side in photo.size], Image.Resampling.BICUBIC))


def multiplied(*gains: float) -> Change:
    return in_place(lambda photo: Image.fromarray((np.array(photo) * gains).clip(0, 255).round().astype(np.uint8)))


def blurred(sigma: float) -> Change:
    return in_place(lambda photo: photo.filter(ImageFilter.GaussianBlur(sigma)))


def cropped(photo: Image.Image) -> tuple[Image.Image, Box, Box]:
    box = photo.width // 5, photo.height // 5, 4 * photo.width // 5, 4 * photo.height // 5
    return photo.crop(box), whole(photo.crop(box)), box


def under(make: Callable[[int, int], np.ndarray]) -> Change:
    def change(photo: Image.Image) -> tuple[Image.Image, Box, Box]:
        above = make(photo.height // 2, photo.width).clip(0, 255).astype(np.uint8)
        joined = Image.fromarray(np.concatenate([above, np.array(photo)]))
        return joined, (0, len(above), *joined.size), whole(photo)

    return change


def sky(height: int, width: int) -> np.ndarray:
    clouds = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(height, width)), 12)
    return [150, 190, 240] + 20 * clouds[..., None] / clouds.std()


CHANGES: dict[str, Change] = {
    "none": resized(1),
    "½×": resized(0.5),
    "2×": resized(2),
    "4×": resized(4),
    "middle 60%": cropped,
    "black bar": under(lambda height, width: np.zeros((height, width, 3))),
    "sky": under(sky),
    "grey": in_place(lambda photo: photo.convert("L").convert("RGB")),
    "colour cast": multiplied(0.8, 1.0, 1.3),
    **{f"{share:.0%} of the light": multiplied(share) for share in (0.4, 0.2, 0.07)},
    **{f"blur of {sigma} px": blurred(sigma) for sigma in (1, 2, 4)},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data")
    parser.add_argument("--images", type=int, default=20, help="how many, evenly spread")
    args = parser.parse_args()
    model, opened = rsnet.load_model(args.model), dataset.open_dataset(args.data)
    tests = [index for index, sample in enumerate(opened.samples) if sample.split in ("test", None)]
    unseen, is_fundus = provenance.hold_out(opened, tests, model.seen).scored, model.spec.preprocessing.fundus
    examples = [opened[unseen[place]] for place in np.unique(np.linspace(0, len(unseen) - 1, args.images).astype(int))]
    rows = []
    for name, change in CHANGES.items():
        if name == "sky" and is_fundus:
            continue
        overlap = area = flagged = 0
        for example in examples:
            changed, box, (left, top, right, bottom) = change(Image.fromarray(example.photo))
            photo, size = np.array(changed), (right - left, bottom - top)
            found = Image.fromarray(model.probabilities(photo)).crop(box).resize(size, Image.Resampling.BILINEAR)
            valid = np.broadcast_to(True if example.valid is None else example.valid, example.label.shape)
            mask, label = np.array(found) >= model.threshold, example.label[top:bottom, left:right]
            overlap += (mask & label)[valid[top:bottom, left:right]].sum()
            area += (1 * mask + label)[valid[top:bottom, left:right]].sum()
            flagged += bool(
                quality.assess(
                    photo, frames.find_picture(photo), model.default_region(photo), is_fundus, model.levels(photo)[0]
                ).flags
            )
        rows.append({"change": name, "Dice": f"{2 * overlap / area:.3f}", "flagged": f"{flagged} of {len(examples)}"})
    print(tables.render(rows, "markdown"))


if __name__ == "__main__":
    main()
