"""Prints how far `rsnet measure`'s figures can be trusted on real data, as the tables of docs/measuring.md.

    python tools/stability.py --data DATA [--only stability|agreement] [--images 14]

DATA holds CHASE_DB1, STARE, HRF and DeepCrack. `stability` turns and enlarges the labels. `agreement` compares the
figures from the shipped models' masks, on images that they have not learnt from, and those from the second observer's,
with the figures from the labels.
"""

import argparse
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

import rsnet
from rsnet.data import dataset, provenance
from rsnet.runtime import tables

FIGURES = (
    *("length_mm", "area_mm2", "mean_width_mm", "p95_width_mm", "max_width_mm", "branch_points", "tortuosity"),
    *("fractal_dimension", "branching_angle_deg", "squared_curvature_per_mm2", "tortuosity_density_per_mm"),
)
LABELS = {"CHASE_DB1": "*_1stHO.png", "HRF": "manual1/*", "DeepCrack": "test_lab/*"}
MODELS = {"CHASE_DB1": "vessels", "STARE": "vessels", "DeepCrack": "cracks"}
SECOND_OBSERVER = {"CHASE_DB1": ("1stHO", "2ndHO"), "STARE": ("ah", "vk")}


def figures(mask: np.ndarray, pixel: float = 1) -> dict[str, float]:
    found = rsnet.measure(mask, f"{pixel}mm")
    # A figure that a mask lacks becomes NaN, which pandas skips.
    found = {name: np.nan if value is None else value for name, value in found.items()}
    return {name.partition("_mm")[0].removesuffix("_per"): found[name] for name in FIGURES}


def redrawn(mask: np.ndarray, change: Callable[[Image.Image], Image.Image]) -> np.ndarray:
    """The mask on another pixel grid, interpolated and cut at one half."""
    return np.asarray(change(Image.fromarray(mask * np.uint8(255)))) > 127


def turn(image: Image.Image) -> Image.Image:
    return image.rotate(30, Image.Resampling.BICUBIC, expand=True)


def enlarge(image: Image.Image) -> Image.Image:
    return image.resize((2 * image.width, 2 * image.height), Image.Resampling.BICUBIC)


def spread_out(items: list, count: int) -> list:
    return [items[index] for index in np.unique(np.linspace(0, len(items) - 1, count).astype(int))]


def stability(data: Path, count: int) -> Iterator[tuple[str, pd.Series]]:
    """The median over images of each figure's relative change."""
    for name, pattern in LABELS.items():
        paths = spread_out(sorted((data / name).glob(pattern)), max(count // 7, 1) if name == "HRF" else count)
        masks = [rsnet.read_mask(path) for path in paths]
        before = pd.DataFrame(map(figures, masks))
        for title, change, pixel in (("30°", turn, 1), ("×2", enlarge, 0.5)):
            after = pd.DataFrame(figures(redrawn(mask, change), pixel) for mask in masks)
            yield f"{name} ({len(masks)}), {title}", (after / before - 1).abs().median().map("{:.1%}".format)


def agreement(data: Path, count: int) -> Iterator[tuple[str, pd.Series]]:
    """The median relative error against the labels' figures, and the rank correlation with them."""
    for name, shipped in MODELS.items():
        model, opened = rsnet.load_model(shipped), dataset.open_dataset(data / name)
        candidates = [i for i, sample in enumerate(opened.samples) if name != "DeepCrack" or sample.split == "test"]
        unseen = list(provenance.hold_out(opened, candidates, model.seen).scored)
        rows: dict[str, list] = {"label": [], "model": [], "second observer": []}
        for index in spread_out(unseen, count * (3 if name == "DeepCrack" else 1)) if unseen else ():
            example = opened[index]
            rows["label"].append(figures(example.label))
            rows["model"].append(figures(model.predict(example.photo)))
            if name in SECOND_OBSERVER:
                label = Path(str(opened.samples[index].label)).relative_to(data / name)
                second = data / name / str(label).replace(*SECOND_OBSERVER[name])
                rows["second observer"].append(figures(rsnet.read_mask(second)))
        truth = pd.DataFrame(rows.pop("label"))
        for who, found in rows.items():
            if found:
                errors = (pd.DataFrame(found) / truth - 1).abs().median().map("{:.1%}".format)
                ranks = pd.DataFrame(found).corrwith(truth, method="spearman").map(" ({:.2f})".format)
                yield f"{name} ({len(found)}), {who}", errors + ranks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--only", choices=("stability", "agreement"))
    parser.add_argument("--images", type=int, default=14, help="per set; fewer of HRF, and more cracks for agreement")
    args = parser.parse_args()
    for study in (stability, agreement):
        if args.only in (None, study.__name__):
            table = pd.DataFrame(dict(study(args.data, args.images))).rename_axis(study.__name__).reset_index()
            print(tables.render(table.to_dict("records"), "markdown"), end="\n\n")


if __name__ == "__main__":
    main()
