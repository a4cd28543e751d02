"""Grows cracks from files, into files."""

import itertools
import math
from typing import Any

import numpy as np
from tqdm import tqdm

from cracks.grower import Grower, check_request, check_seed, in_pixels, load_grower
from cracks.history import Grown
from cracks.render import sheets
from cracks.severity import open_cracks, select
from rsnet import parallel
from rsnet.data import images, naming, provenance
from rsnet.data.dataset import DataSource
from rsnet.data.examples import Example, read_example
from rsnet.data.options import DataOptions
from rsnet.data.samples import Sample
from rsnet.errors import RsnetError
from rsnet.runtime import files, outputs
from rsnet.runtime.tables import to_csv

GrowerSource = files.PathLike | Grower | None
_IGNORED_VALUE = 128


def _describe(grower: Grower, grown: Grown) -> dict[str, Any]:
    severities = {"source": grown.source, "target": grown.target, "achieved": grown.achieved}
    return {"status": grown.status} | {
        f"{role}_{name}": value
        for role, found in severities.items()
        for name, value in (
            ("stage", grower.stages.for_photo(grown.mask.shape).stage(found)),
            ("saturation", found.saturation),
            ("half_thickness", found.half_thickness),
        )
    }


def _label_pixels(grown: Grown, example: Example) -> np.ndarray:
    """The grown label as it is written. Pixels that were ignored must not turn into background."""
    pixels = grown.mask * np.uint8(255)
    return pixels if example.ignored is None else np.where(example.ignored, np.uint8(_IGNORED_VALUE), pixels)


def grow_file(
    image: files.PathLike,
    mask: files.PathLike,
    stage: float,
    out: files.PathLike,
    *,
    model: GrowerSource = None,
    seed: int = 0,
    foreground: str = "",
    ignore: str = "",
    surface: files.PathLike | None = None,
    width: str | float | None = None,
    length: str | float | None = None,
    pixel_size: str | None = None,
    animate: bool = False,
) -> list[dict[str, Any]]:
    """Grows one crack from files, and writes each stage's photo and mask and a strip of them all.

    Args:
        image: The photo's file.
        mask: Its label's file.
        stage: The last stage, above 1 and at most 3.
        out: The folder to write to.
        model: A grower, its run directory or its file. The default is the shipped one.
        seed: Decides the crack, as in `Grower.grow`.
        foreground: Which label values are cracks, where that is ambiguous.
        ignore: Label values whose pixels the crack must avoid. They are written as 128.
        surface: The file of a mask that is bright where the crack may grow.
        width: A mean width to grow to in place of a stage, as in `Grower.history`.
        length: The same for the total length.
        pixel_size: A pixel's side, such as `"0.2mm"`.
        animate: Whether to write the growth as a GIF too.

    Returns:
        A row per stage, with its file, status and severities.
    """
    check_request(stage)
    check_seed(seed)
    paths, folder = [files.to_path(path) for path in (image, mask, surface) if path is not None], files.to_path(out)
    stem, stages = naming.stem(paths[0].name), {f"stage {at:g}": at for at in (*range(2, math.ceil(stage)), stage)}
    if any(in_pixels(width, length, pixel_size)):
        stages = {"grown": stage}
    wanted = [[folder / f"{stem}_{title.replace(' ', '')}{kind}.png" for kind in ("", "_mask")] for title in stages]
    strip, film = folder / f"{stem}_stages.jpg", folder / f"{stem}_growth.gif"
    # The source is the photo together with its mask, so that growing another crack in one photo replaces nothing.
    source = (outputs.digest(files.read_bytes(paths[0]) + files.read_bytes(paths[1])),)
    as_data, as_picture = outputs.Origin("synthetic", source), outputs.Origin("picture", source)
    pictures = [(path, as_picture) for path in ([strip, film] if animate else [strip])]
    outputs.check([*pictures, *((path, as_data) for pair in wanted for path in pair)])

    # The surface is read as a field of view is, which aligns it with the photo.
    example = read_example(Sample(stem, *paths), DataOptions(foreground=foreground, ignore=ignore))
    grower = load_grower(model)
    regions: dict[str, Any] = {"surface": example.region, "ignored": example.ignored}
    history = grower.history(
        example.photo, example.label, stage, seed, width=width, length=length, pixel_size=pixel_size, **regions
    )
    moments = {title: history.at(at) for title, at in stages.items()}
    for pair, grown in zip(wanted, moments.values(), strict=True):
        for path, pixels in zip(pair, (grown.photo, _label_pixels(grown, example)), strict=True):
            outputs.write(path, images.encode(pixels), as_data)
    outputs.write(strip, images.encode(sheets.stage_strip(history, moments), strip.suffix), as_picture)
    if animate:
        outputs.write(film, sheets.animation(history, stage), as_picture)
    results = zip(wanted, moments.values(), strict=True)
    return [{"image": str(pair[0])} | _describe(grower, grown) for pair, grown in results]


def synthesize(
    data: DataSource,
    stage: float,
    out: files.PathLike,
    *,
    model: GrowerSource = None,
    split: str = "train",
    copies: int = 1,
    seed: int = 0,
    **reading: Any,
) -> list[dict[str, Any]]:
    """Grows every crack of a data set into a new data set. Several hosts share the work.

    Every source is written: one that cannot grow is copied once, and its row says why. Each row keeps its source's
    split and subject, so training on the result cannot leak across them.

    Args:
        data: The data set.
        stage: The stage to grow to, above 1 and at most 3.
        out: An empty folder, which gets `images/`, `masks/` and `manifest.csv`.
        model: A grower, its run directory or its file. The default is the shipped one.
        split: The images to grow: `train`, `val`, `test` or `all`.
        copies: How many different cracks to grow from each source.
        seed: Decides the cracks.
        **reading: `foreground`, `ignore`, `line_width` and `skip_unlabelled`, as in a config's `data` section. Cracks
            avoid ignored pixels, which are written as 128.

    Returns:
        The manifest's rows.
    """
    check_request(stage)
    check_seed(seed)
    folder = files.to_path(out)
    if parallel.on_lead(lambda: files.names_in(folder)):
        raise RsnetError(f"{folder} is not empty; choose another --out")
    dataset, grower = open_cracks(data, **reading), load_grower(model)
    indices = select(dataset, split)
    if copies < 1:
        raise RsnetError(f"copies must be at least 1, not {copies}")
    stems = naming.output_stems([dataset.samples[index].name for index in indices])

    def grow_source(job: tuple[int, tuple[int, str]]) -> list[dict[str, Any]]:
        (number, (index, stem)), rows = job, []
        sample, example = dataset.samples[index], dataset[index]
        for copy in range(copies):
            # By content, so that a source gives the same crack whatever else is in the set.
            own_seed = (seed, copy, int(dataset.facts[index].digest[:8], 16))
            try:
                with parallel.on_device(number):
                    grown = grower.grow(example.photo, example.label, stage, own_seed, ignored=example.ignored)
            except RsnetError as error:
                raise RsnetError(f"{sample.image}: {error}") from error
            paths = {role: f"{role}s/{stem}_s{stage:g}c{copy}.png" for role in ("image", "mask")}
            images.write_image(folder / paths["image"], grown.photo)
            images.write_image(folder / paths["mask"], _label_pixels(grown, example))
            origin = {
                "split": sample.split,
                "group": provenance.group_for_copies(dataset, index),
                "source": sample.name,
                "seed": " ".join(map(str, own_seed)),
            }
            rows.append(paths | origin | _describe(grower, grown) | {"version": files.VERSIONS["manifest"]})
            if grown.status != "grown":
                break
        return rows

    jobs = parallel.process_share(list(zip(indices, stems, strict=True)))
    progress = tqdm(jobs, unit="source", disable=None, leave=False)
    own = zip(jobs, files.map_all(grow_source, enumerate(progress)), strict=True)
    manifest = [row for _, rows in sorted(itertools.chain(*parallel.gather(list(own)))) for row in rows]
    parallel.on_lead(lambda: files.write_bytes(folder / "manifest.csv", to_csv(manifest)))
    return manifest
