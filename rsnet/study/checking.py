"""Reports on a data set before training."""

import collections
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from etils import epath

from rsnet.data import images, provenance, splits
from rsnet.data.dataset import Dataset, DataSource
from rsnet.data.options import DataOptions
from rsnet.errors import RsnetError
from rsnet.morphometry.centreline import trace
from rsnet.pipeline.cache import WORD_BYTES
from rsnet.pipeline.packing import Layout
from rsnet.runtime import compile_cache, files, outputs, tables
from rsnet.study import ceiling, contact_sheet, label_fit
from rsnet.training.specs import suggest_scale_and_fold

_SAMPLED_PIXELS = 50_000_000  # Enough for steady widths, and few enough to take seconds.
_SAMPLED_IMAGES = 32
_WIDTH_EDGES = (0, 2, 4, 6, 10, 14, 24, np.inf)
_SHOWN = 48
_LEAST_RANKED = 5
_CAPTION_LENGTH = 40


def check(
    data: DataSource, *, sheet: files.PathLike | None = None, fundus: str = "auto", **reading: Any
) -> dict[str, Any]:
    """Reads every file of a data set, and reports how it is read and what is wrong with it.

    Args:
        data: Whatever `train` takes as its data.
        sheet: Where to write a contact sheet of the images as they are read, the doubtful ones first.
        fundus: Whether the photos have a field of view: "auto", "yes" or "no".
        **reading: The other fields of a config's `data` section that say how files are read: `foreground`, `classes`,
            `ignore`, `line_width`, `negatives` and `skip_unlabelled`.

    Returns:
        What `rsnet check --json` prints. Its `problems` would stop training, and its `notes` would not.
    """
    compile_cache.enable()
    dataset = data if isinstance(data, Dataset) else Dataset(data, DataOptions(fundus=fundus, **reading), strict=False)
    notes = list(dataset.notes)
    found = {"images": len(dataset), "problems": dataset.problems, "notes": notes, "rule": dataset.rule}
    if len(dataset):
        try:
            split = splits.make_split(dataset)._asdict()
        except RsnetError as error:
            split = {"test": list(range(len(dataset)))}
            notes.append(str(error))
        split_of = {index: name for name, indices in split.items() for index in indices}
        fits = label_fit.rank(dataset)
        suspects = [index for index, fit in fits.items() if fit < label_fit.SUSPECT_BELOW]
        found |= _describe(dataset) | {"splits": {name: len(indices) for name, indices in split.items()}}
        found |= _leaks(dataset, split_of, notes) | _worst_fits(dataset, fits, suspects, notes)
        # The suggested scale is a choice of recipe, so it leaves the test images alone.
        found |= _widths(dataset, sorted(split.get("train") or split["test"]))
        if sheet is not None:
            _write_sheet(files.to_path(sheet), dataset, split_of, suspects)
    headline = {"images": len(dataset), "problems": len(dataset.problems), "notes": len(notes)}
    return tables.Result(files.stamp("check", found), found.get("ceiling", []), headline)


def _describe(dataset: Dataset) -> dict[str, Any]:
    areas = np.array([facts.height * facts.width for facts in dataset.facts])
    class_pixels = np.array([facts.class_pixels for facts in dataset.facts])
    sizes = collections.Counter(f"{facts.width}×{facts.height}" for facts in dataset.facts)
    assert dataset.meaning is not None
    return {
        "sets": sorted({sample.source for sample in dataset.samples} - {""}),
        "sizes": dict(sizes.most_common()),
        "channels": dataset.channels,
        "bits": dataset.bits,
        "fundus": dataset.is_fundus,
        "given_fovs": sum(sample.fov is not None for sample in dataset.samples),
        "meaning": dataset.meaning.describe(),
        "empty_labels": sum(not facts.label_pixels for facts in dataset.facts),
        "foreground_share": float(np.mean([facts.label_pixels for facts in dataset.facts] / areas)),
        "ignored_share": float(np.mean([facts.ignored_pixels for facts in dataset.facts] / areas)),
        "classes": {
            name: {"share": float(np.mean(pixels / areas)), "images": int(np.count_nonzero(pixels))}
            for name, pixels in zip(dataset.classes, class_pixels.T, strict=False)
        },
    }


def _leaks(dataset: Dataset, split_of: dict[int, str], notes: list[str]) -> dict[str, Any]:
    """Only a set's own split can leak. One that rsnet makes keeps each subject together."""
    names = [sample.name for sample in dataset.samples]
    notes += [
        f"{names[a]} ({split_of[a]}) and {names[b]} ({split_of[b]}) are near-duplicates in different splits"
        for a, b in dataset.near_duplicates
        if split_of[a] != split_of[b]
    ]
    subjects = provenance.subjects(dataset)
    learnt = {subjects[index] for index, name in split_of.items() if name != "test"}
    overlaps = [names[index] for index, name in split_of.items() if name == "test" and subjects[index] in learnt]
    if overlaps:
        notes.append(f"test images that share a subject with training or validation: {len(overlaps)}, as {overlaps[0]}")
    twins = [{"images": [names[a], names[b]], "splits": [split_of[a], split_of[b]]} for a, b in dataset.near_duplicates]
    return {"subjects": len(set(subjects)), "near_duplicates": twins, "overlaps": len(overlaps)}


def _worst_fits(dataset: Dataset, fits: dict[int, float], suspects: list[int], notes: list[str]) -> dict[str, Any]:
    if 2 * len(suspects) > len(fits) > 1:
        notes.append("most labels do not lie on their photos' structures; look at the rule, and at --sheet")
    else:
        notes += [
            f"{dataset.samples[index].label}: does not lie on the structures of {dataset.samples[index].name}"
            f" (fit {fits[index]:.2f}, where 1 is typical); it may be another photo's label"
            for index in suspects
        ]
    worst = itertools.islice(fits.items(), max(len(suspects), _LEAST_RANKED))
    return {"worst_fits": [{"image": dataset.samples[index].name, "fit": fit} for index, fit in worst]}


def _widths(dataset: Dataset, training: list[int]) -> dict[str, Any]:
    """The widths of a sample of the labels, and what follows from them for the input's scale."""
    sampled = _spread_out([i for i in training if dataset.facts[i].label_pixels] or training, _SAMPLED_IMAGES)
    mean_area = np.mean([dataset.facts[index].height * dataset.facts[index].width for index in sampled])
    sampled = _spread_out(sampled, max(int(_SAMPLED_PIXELS / mean_area), 1))
    lines = files.map_all(lambda index: trace(dataset[index].label), sampled)
    lengths = np.sum([np.histogram(line.widths, _WIDTH_EDGES, weights=line.lengths)[0] for line in lines], axis=0)
    rows = ceiling.ceiling(dataset, sampled)
    scale, fold = suggest_scale_and_fold(dataset, training)
    pixels = sum(dataset.facts[index].height * dataset.facts[index].width for index in training) * scale**2
    return {
        "sampled_images": len(sampled),
        "width_histogram": [
            {"from_px": low, "length_share": float(length / max(lengths.sum(), 1))}
            for low, length in zip(_WIDTH_EDGES, lengths, strict=False)
        ],
        "ceiling": rows,
        "suggested_scale": ceiling.suggest_scale(rows),
        "suggested_input": {"scale": scale, "fold": int(fold)},
        "resident_mb": math.ceil(
            pixels * Layout(dataset.channels, dataset.bits, len(dataset.classes) or 1).words * WORD_BYTES / 1e6
        ),
    }


def _spread_out(indices: Sequence[int], most: int) -> Sequence[int]:
    return indices[:: -(-len(indices) // most)]


def _write_sheet(path: epath.Path, dataset: Dataset, split_of: dict[int, str], suspects: list[int]) -> None:
    doubtful = [*suspects, *itertools.chain.from_iterable(dataset.near_duplicates)][: _SHOWN // 2]
    captions = {}
    for index in list(dict.fromkeys([*doubtful, *_spread_out(range(len(dataset)), _SHOWN)]))[:_SHOWN]:
        head = f"{split_of[index]}{', poor fit' if index in suspects else ''}: "
        captions[index] = head + dataset.samples[index].name[len(head) - _CAPTION_LENGTH :]
    picture = images.encode(contact_sheet.draw(dataset, captions), ".jpg" if ".jp" in path.suffix.lower() else ".png")
    # A sheet is only for looking at, so that of one set may replace that of another.
    outputs.write(path, picture, outputs.Origin("picture", ("contact sheet",)))
