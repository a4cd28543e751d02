"""Lengths, widths and counts of the structures in a mask."""

import re
from collections.abc import Callable, Sequence

import numpy as np
from etils import epath
from jaxtyping import ArrayLike
from PIL import Image
from scipy import ndimage, spatial

from rsnet.data import images, masks, naming
from rsnet.data.dataset import align
from rsnet.errors import RsnetError, raise_all
from rsnet.evaluation import pictures
from rsnet.evaluation.counts import Widths
from rsnet.evaluation.evaluate import DEFAULT_WIDTHS
from rsnet.morphometry.centreline import Centreline, trace
from rsnet.ops import BIN_NAMES
from rsnet.runtime import compile_cache, files
from rsnet.runtime.tables import to_csv

Measures = dict[str, float | str | None]
_SHADES = ("#5b8cff", "#27c4e8", "#3ee08f", "#c6ef34", "#ffc226", "#ff7326", "#ff2e63")


def parse_pixel_size(text: str | None) -> tuple[float, str]:
    if text is None:
        return 1.0, "px"
    match = re.fullmatch(r"\s*(\d*\.?\d+(?:e-?\d+)?)\s*(nm|um|[µμ]m|mm|cm|m|in)\s*", str(text))
    if not match or not float(match[1]):
        raise RsnetError(
            f"the pixel size must be a positive number and nm, um, mm, cm, m or in, such as 0.1mm, not {text!r}"
        )
    return float(match[1]), re.sub("[µμ]", "u", match[2])


def measure(
    mask: ArrayLike, pixel_size: str | None = None, fov: ArrayLike | None = None, widths: Widths = DEFAULT_WIDTHS
) -> Measures:
    """Measures one mask, in pixels or in the unit of `pixel_size` ("0.1mm"). Density is the share of `fov`."""
    compile_cache.enable()
    structure = masks.from_array(mask, "mask")
    region = None if fov is None else align(np.asarray(fov) != 0, structure.shape, "fov", "mask")
    structure = structure if region is None else structure & region
    return _summarise(structure, region, trace(structure), parse_pixel_size(pixel_size), widths)


def _summarise(
    mask: masks.Mask, region: masks.Mask | None, line: Centreline, pixel: tuple[float, str], widths: Widths
) -> Measures:
    size, unit = pixel
    area, bins = np.count_nonzero(mask), pictures.bins_of(mask, widths)[*line.points.T]
    statistics: dict[str, Callable[[], float]] = {
        "mean": lambda: np.average(line.widths, weights=line.lengths),
        "p95": lambda: np.percentile(line.widths, 95, weights=line.lengths, method="inverted_cdf"),
        "max": line.widths.max,
    }
    return {
        f"length_{unit}": float(line.lengths.sum() * size),
        f"area_{unit}2": float(area * size**2),
        "density": float(area / max(mask.size if region is None else np.count_nonzero(region), 1)),
        **{f"{name}_width_{unit}": float(compute() * size) if area else None for name, compute in statistics.items()},
        **{f"{name}_length_{unit}": float(line.lengths[bins == i].sum() * size) for i, name in enumerate(BIN_NAMES, 1)},
        "branch_points": line.branches,
        "end_points": line.ends,
        "pieces": int(ndimage.label(mask, np.ones((3, 3)))[1]),
    }


def measure_files(
    inputs: Sequence[files.PathLike],
    *,
    pixel_size: str | None = None,
    out: files.PathLike | None = None,
    fov: files.PathLike | None = None,
    foreground: str = "",
    widths: Widths = DEFAULT_WIDTHS,
) -> list[Measures]:
    """A row per mask. `out` gets `measures.csv` and a picture of each mask coloured by width."""
    pixel = parse_pixel_size(pixel_size)
    compile_cache.enable()
    found, problems = naming.expand_all(inputs)
    given = {epath.Path(path) for path in inputs}
    paths = [path for path in found if path in given or naming.suffix_role(path) not in ("picture", "probability")]
    raise_all(problems or ([] if paths else ["the folders hold no masks"]))
    fov_of = {} if fov is None else naming.partners(paths, fov, "field of view")
    stems = naming.output_stems([str(path) for path in paths])
    picture_of = (
        {} if out is None else {p: epath.Path(out) / f"{s}_widths.png" for p, s in zip(paths, stems, strict=True)}
    )
    images.refuse_to_replace(picture_of.values(), paths)

    def measure_one(path: epath.Path) -> Measures:
        mask = masks.read_mask(path, foreground)
        region = align(masks.read_region(fov_of[path]), mask.shape, fov_of[path], path) if fov_of else None
        mask = mask if region is None else mask & region
        line = trace(mask)
        if picture_of:
            images.write_image(picture_of[path], _colour_by_width(mask, line, pixel))
        return {"image": str(path)} | _summarise(mask, region, line, pixel, widths)

    rows = files.map_all(measure_one, paths)
    if out is not None:
        files.write_bytes(epath.Path(out) / "measures.csv", to_csv(rows))
    return rows


def _colour_by_width(mask: masks.Mask, line: Centreline, pixel: tuple[float, str]) -> Image.Image:
    edges = np.array([0, 2, 3, 5, 8, 13, 21]) * max(round(line.widths.max(initial=0) / 40), 1)
    classes = np.zeros(mask.shape, np.uint8)
    if len(line.points):
        nearest = spatial.KDTree(line.points).query(np.argwhere(mask))[1]
        classes[mask] = np.digitize(line.widths, edges)[nearest]
    names = [f"{edge * pixel[0]:.3g}+ {pixel[1]}" for edge in edges]
    return pictures.paint(classes, dict(zip(names, _SHADES, strict=True)))
