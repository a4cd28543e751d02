"""Reports on a data set before training."""

import collections
from typing import Any

import numpy as np
from etils import epath
from PIL import Image, ImageDraw

from rsnet.data import images, splits
from rsnet.data.dataset import Dataset
from rsnet.data.options import DataOptions
from rsnet.errors import RsnetError
from rsnet.inference.predict import overlay
from rsnet.morphometry.centreline import trace
from rsnet.runtime import compile_cache, files
from rsnet.study import ceiling

_SAMPLED_PIXELS = 50_000_000  # Enough for steady widths, and few enough to take seconds.
_SAMPLED_IMAGES = 32
_WIDTH_EDGES = (0, 2, 4, 6, 10, 14, 24, np.inf)
_CELL, _COLUMNS, _SHOWN = 256, 6, 48


def check(
    data: files.PathLike,
    *,
    sheet: files.PathLike | None = None,
    fundus: str = "auto",
    foreground: str = "",
    skip_unlabelled: bool = False,
) -> dict[str, Any]:
    """Reads every file. `problems` would stop training; `notes` would not. `sheet` gets a contact sheet."""
    compile_cache.enable()
    dataset = Dataset(data, DataOptions(fundus, foreground, skip_unlabelled=skip_unlabelled), strict=False)
    found: dict[str, Any] = {"images": len(dataset), "problems": dataset.problems, "notes": dataset.notes}
    if not len(dataset):
        return files.stamp("check", found)
    try:
        split = splits.make_split(dataset)._asdict()
    except RsnetError as error:
        split = {"test": list(range(len(dataset)))}
        dataset.notes.append(str(error))
    split_of = {index: name for name, indices in split.items() for index in indices}
    names = [sample.name for sample in dataset.samples]
    twins = [{"images": [names[a], names[b]], "splits": [split_of[a], split_of[b]]} for a, b in dataset.near_duplicates]
    dataset.notes += [
        "{} ({}) and {} ({}) are near-duplicates in different splits".format(
            *np.ravel([twin["images"], twin["splits"]], "F")
        )
        for twin in twins
        if len(set(twin["splits"])) > 1
    ]
    # The suggested scale is a choice of recipe, so it leaves the test images alone.
    sampled = _spread_out(sorted(split.get("train") or split["test"]), _SAMPLED_IMAGES)
    sampled = _spread_out(
        sampled, max(int(_SAMPLED_PIXELS / np.mean([np.prod(dataset.facts[i][:2]) for i in sampled])), 1)
    )
    lines = [trace(dataset[index].label) for index in sampled]
    lengths = np.sum([np.histogram(line.widths, _WIDTH_EDGES, weights=line.lengths)[0] for line in lines], axis=0)
    rows = ceiling.ceiling(dataset, sampled)
    if sheet is not None:
        shown = [*dict.fromkeys([*np.ravel(dataset.near_duplicates), *_spread_out(list(range(len(dataset))), _SHOWN)])][
            :_SHOWN
        ]
        inputs = [epath.Path(str(path)) for sample in dataset.samples for path in (sample.image, sample.label)]
        images.refuse_to_replace([epath.Path(sheet)], inputs)
        images.write_image(
            epath.Path(sheet), _contact_sheet(dataset, {int(i): f"{split_of[i]}: {names[i]}" for i in shown})
        )
    sizes = collections.Counter(f"{facts.width}×{facts.height}" for facts in dataset.facts)
    return files.stamp(
        "check",
        found
        | {
            "sets": sorted({sample.source for sample in dataset.samples} - {""}),
            "splits": {name: len(indices) for name, indices in split.items()},
            "sizes": dict(sizes.most_common()),
            "fundus": dataset.is_fundus,
            "given_fovs": sum(sample.fov is not None for sample in dataset.samples),
            "empty_labels": sum(not facts.label_pixels for facts in dataset.facts),
            "foreground_share": float(
                np.mean([facts.label_pixels / facts.height / facts.width for facts in dataset.facts])
            ),
            "near_duplicates": twins,
            "sampled_images": len(sampled),
            "width_histogram": [
                {"from_px": low, "length_share": float(length / max(lengths.sum(), 1))}
                for low, length in zip(_WIDTH_EDGES, lengths, strict=False)
            ],
            "ceiling": rows,
            "suggested_scale": ceiling.suggest_scale(rows),
        },
    )


def _spread_out(indices: list[int], most: int) -> list[int]:
    return indices[:: -(-len(indices) // most)]


def _contact_sheet(dataset: Dataset, captions: dict[int, str]) -> Image.Image:
    """Each photo as it will be read, with its label in green and what lies outside its FOV in blue."""

    def cell(index: int) -> Image.Image:
        example = dataset[index]
        photo, label, region = example.photo, example.label, example.region
        marked = overlay(photo, label)
        picture = Image.fromarray(
            marked if region is None else np.where(region[..., None], marked, np.array([30, 40, 90], np.uint8))
        )
        picture.thumbnail((_CELL - 4, _CELL - 18))
        return picture

    sheet = Image.new("RGB", (_CELL * min(_COLUMNS, len(captions)), _CELL * -(-len(captions) // _COLUMNS)), "white")
    for place, (picture, caption) in enumerate(zip(files.map_all(cell, captions), captions.values(), strict=True)):
        left, top = place % _COLUMNS * _CELL + 2, place // _COLUMNS * _CELL
        sheet.paste(picture, (left, top + 16))
        ImageDraw.Draw(sheet).text((left, top + 3), caption[:44], fill="black")
    return sheet
