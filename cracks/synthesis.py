"""Grows cracks from files, into files."""

import itertools
from typing import Any

from etils import epath
from tqdm import tqdm

from cracks.grower import Grower, Grown, check_request, load_grower
from cracks.render import sheets
from cracks.severity import open_cracks, select
from rsnet import parallel
from rsnet.data import images, naming, provenance
from rsnet.data.dataset import DataSource
from rsnet.data.examples import read_example
from rsnet.data.options import DataOptions
from rsnet.data.samples import Sample
from rsnet.errors import RsnetError
from rsnet.runtime import files, outputs
from rsnet.runtime.tables import to_csv

GrowerSource = files.PathLike | Grower | None


def _describe(grower: Grower, grown: Grown) -> dict[str, Any]:
    severities = {"source": grown.source, "target": grown.target, "achieved": grown.achieved}
    return {"status": grown.status} | {
        f"{role}_{name}": value
        for role, found in severities.items()
        for name, value in (
            ("stage", grower.stages.stage(found)),
            ("saturation", found.saturation),
            ("half_thickness", found.half_thickness),
        )
    }


def _check_seed(seed: int) -> None:
    if seed < 0:
        raise RsnetError(f"the seed must be at least 0, not {seed}")


def grow_file(
    image: files.PathLike,
    mask: files.PathLike,
    stage: int,
    out: files.PathLike,
    *,
    model: GrowerSource = None,
    seed: int = 0,
    foreground: str = "",
) -> list[dict[str, Any]]:
    """Grows one crack from files, and writes each stage's photo and mask and a strip of them all.

    Args:
        image: The photo's file.
        mask: Its label's file.
        stage: The last stage, 2 or 3.
        out: The folder to write to.
        model: A grower, its run directory or its file. The default is the shipped one.
        seed: Decides the crack, as in `Grower.grow`.
        foreground: Which label values are cracks, where that is ambiguous.

    Returns:
        A row per stage, with its file, status and severities.
    """
    check_request(stage)
    _check_seed(seed)
    photo_path, mask_path, folder = epath.Path(image), epath.Path(mask), epath.Path(out)
    stem = naming.stem(photo_path.name)
    wanted = [[folder / f"{stem}_stage{n}{kind}.png" for kind in ("", "_mask")] for n in range(2, stage + 1)]
    strip = folder / f"{stem}_stages.jpg"
    # The source is the photo together with its mask, so that growing another crack in one photo replaces nothing.
    source = (outputs.digest(files.read_bytes(photo_path) + files.read_bytes(mask_path)),)
    as_data, as_picture = outputs.Origin("synthetic", source), outputs.Origin("picture", source)
    outputs.check([(strip, as_picture), *((path, as_data) for pair in wanted for path in pair)])

    example = read_example(Sample(stem, photo_path, mask_path), DataOptions(foreground=foreground))
    grower = load_grower(model)
    steps = sheets.through_stages(grower, example, stage, seed)
    for pair, step in zip(wanted, steps, strict=True):
        for path, pixels in zip(pair, (step.photo, step.mask), strict=True):
            outputs.write(path, images.encode(pixels), as_data)
    outputs.write(strip, images.encode(sheets.stage_strip(grower, example, steps), strip.suffix), as_picture)
    return [{"image": str(pair[0])} | _describe(grower, step) for pair, step in zip(wanted, steps, strict=True)]


def synthesize(
    data: DataSource,
    stage: int,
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
        stage: The stage to grow to, 2 or 3.
        out: An empty folder, which gets `images/`, `masks/` and `manifest.csv`.
        model: A grower, its run directory or its file. The default is the shipped one.
        split: The images to grow: `train`, `val`, `test` or `all`.
        copies: How many different cracks to grow from each source.
        seed: Decides the cracks.
        **reading: `foreground`, `line_width` and `skip_unlabelled`, as in a config's `data` section.

    Returns:
        The manifest's rows.
    """
    check_request(stage)
    _check_seed(seed)
    folder = epath.Path(out)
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
                    grown = grower.grow(example.photo, example.label, stage, own_seed)
            except RsnetError as error:
                raise RsnetError(f"{sample.image}: {error}") from error
            paths = {role: f"{role}s/{stem}_s{stage}c{copy}.png" for role in ("image", "mask")}
            images.write_image(folder / paths["image"], grown.photo)
            images.write_image(folder / paths["mask"], grown.mask)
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
