"""Scores crack models on each source of a list's validation images, and draws the last model's worst predictions.

    python tools/crack_validation.py crack-set MODEL [MODEL ...] [--threshold 0.5] [--sheet worst.png]

The list is what `crack_sets.py general` writes. On the sheet, missed pixels are red and false ones blue.
"""

import argparse
import collections
import pathlib

import numpy as np
from PIL import Image

from rsnet.data.dataset import Dataset
from rsnet.data.examples import Example
from rsnet.data.options import DataOptions
from rsnet.evaluation import metrics
from rsnet.evaluation.counting import count_model
from rsnet.inference.model import Model
from rsnet.inference.predict import configure
from rsnet.runtime import compile_cache, tables

_ROWS, _COLUMNS, _CELL = 4, 5, 384


def _errors_picture(example: Example, mask: np.ndarray) -> Image.Image:
    picture = example.photo.copy()
    picture[example.label & ~mask], picture[mask & ~example.label] = (255, 40, 40), (40, 140, 255)
    return Image.fromarray(picture).resize((_CELL, _CELL))


def validate(model: Model, dataset: Dataset, sheet_path: str | None) -> list[tables.Row]:
    """A row of pooled scores for each source. The sheet gets the photos with the most wrong pixels."""
    indices = [index for index, sample in enumerate(dataset.samples) if sample.split == "val"]
    pictures = {}

    def draw(index: int, example: Example, masks: np.ndarray) -> None:
        pictures[np.count_nonzero(masks[0] != example.label), index] = _errors_picture(example, masks[0])

    by_source = collections.defaultdict(list)
    for name, image in count_model(model, dataset, indices, inspect=draw if sheet_path else None).images.items():
        by_source[pathlib.Path(name).name.split("_")[0]].append(image.counts)
    rows = []
    for source, images in by_source.items():
        scores = metrics.scores(metrics.total(counts for (counts,) in images))
        shown = {name: scores[name] for name in ("dice", "precision", "sensitivity", "cl_iou")}
        rows.append({"source": source, "images": len(images), **shown, "alarms": metrics.false_alarm_rate(images)})
    if sheet_path:
        sheet = Image.new("RGB", (_COLUMNS * _CELL, _ROWS * _CELL))
        for (row, column), key in zip(np.ndindex(_ROWS, _COLUMNS), sorted(pictures, reverse=True), strict=False):
            sheet.paste(pictures[key], (column * _CELL, row * _CELL))
        sheet.save(sheet_path)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("models", nargs="+")
    parser.add_argument("--threshold", type=float, help="in place of each model's own")
    parser.add_argument("--sheet", help="where to save the picture")
    args = parser.parse_args()
    compile_cache.enable()
    dataset = Dataset(args.data, DataOptions.from_config({}, fundus="no", ignore="128"))
    for source in args.models:
        rows = validate(configure(source, args.threshold), dataset, args.sheet if source == args.models[-1] else None)
        print(source, tables.render(rows), sep="\n", flush=True)


if __name__ == "__main__":
    main()
