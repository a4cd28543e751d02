"""Measures the lines in a mask, in files of masks, or in photos that a model segments."""

import collections
import contextlib
import functools
import itertools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from etils import epath
from jaxtyping import ArrayLike
from tqdm import tqdm

from rsnet.data import images, masks
from rsnet.data.alignment import align
from rsnet.data.options import DataOptions
from rsnet.errors import RsnetError, raise_all, unknown
from rsnet.evaluation.counts import Widths
from rsnet.morphometry import figures, per_image, profiles, scenes, units, zones
from rsnet.morphometry.analysis import Rules, analyse
from rsnet.morphometry.figures import Measured
from rsnet.morphometry.results import IncompleteError, Measurements, Measures, join
from rsnet.morphometry.scenes import Scene
from rsnet.runtime import compile_cache, files

if TYPE_CHECKING:
    from rsnet.inference.bundle import ModelSource
    from rsnet.morphometry.writing import Drawn

WIDTH_SOURCES = ("photo", "linear-photo", "mask")
_Tables = tuple[list[figures.Row], figures.Columns, figures.Columns]  # One class's rows, pieces and segments.
_DEFAULT_WIDTHS = Widths()
_THREADS, _PROCESSES = min(files.THREADS, 4), min(files.THREADS, 8)  # Each holds a whole image and its graph.
_PROCESSES_FROM = 100  # Starting them takes as long as measuring about half as many small masks.
_SMALL_PIXELS = 5_000_000


class _Job(NamedTuple):
    scene: Scene
    scale: units.Scale
    parts: zones.Zones | None


class _Result(NamedTuple):
    """What is left of an image when its pixels are let go."""

    path: epath.Path
    tables: list[_Tables]
    drawn: "Drawn | None"


def measure(
    mask: ArrayLike,
    pixel_size: str | None = None,
    fov: ArrayLike | None = None,
    widths: Widths = _DEFAULT_WIDTHS,
    *,
    photo: ArrayLike | None = None,
    widths_from: str = "photo",
    bins: str = "",
    min_length: str | float = 0,
    bridge: str | float = 0,
) -> Measures:
    """Measures the lines in one mask.

    Args:
        mask: The structure (h, w), of one class.
        pixel_size: Such as "0.1mm". Without it, the results are in pixels.
        fov: The pixels that count (h, w). Density is the share of them.
        widths: The half-widths, in pixels, between thin, medium and thick.
        photo: The photo (h, w) or (h, w, channels), to take widths from.
        widths_from: "photo" takes the photo as sRGB, "linear-photo" as linear, and "mask" leaves it unused.
        bins: Limits on the measured width, such as "0.1mm,0.3mm", in place of `widths`.
        min_length: Pieces that are shorter, such as "5mm" or "20px", are left out.
        bridge: Gaps up to this long, ahead of a line's tip, are closed.

    Returns:
        A dict of the mask's figures, with the unit in each name. Its `pieces` and `segments` are data frames.
    """
    compile_cache.enable()
    rules, structure = Rules.parse(widths, bins, min_length, bridge), masks.from_array(mask, "mask")
    region = None if fov is None else align(masks.region_from_array(fov), structure.shape, "fov", "mask")
    light = _light(None if photo is None else images.from_array(photo, "photo"), _checked(widths_from), "photo")
    if light is not None:
        align(structure, light.shape, "mask", "photo")
    scale = units.Scale() if pixel_size is None else units.parse_pixel_size(pixel_size)
    _, rows, pieces, segments = figures.tabulate(analyse(structure, region, scale, rules, light))
    return Measures(rows[0], pieces, segments)


def measure_files(
    inputs: Sequence[files.PathLike],
    *,
    out: files.PathLike | None = None,
    pixel_size: files.PathLike | None = None,
    fov: files.PathLike | None = None,
    photos: files.PathLike | None = None,
    widths_from: str = "photo",
    regions: files.PathLike | None = None,
    rings: str = "",
    centre: files.PathLike | None = None,
    widths: Widths = _DEFAULT_WIDTHS,
    bins: str = "",
    min_length: str | float = 0,
    bridge: str | float = 0,
    foreground: str = "",
    ignore: str = "",
    classes: Mapping[str, str] | Sequence[tuple[str, str]] = (),
    model: "ModelSource | None" = None,
    threshold: float | None = None,
    flips: bool | None = None,
    trust_code: bool = False,
) -> Measurements:
    """Measures files of masks or, with a model, of photos. See `measure` for the arguments that it shares.

    Args:
        inputs: Files, folders or patterns.
        out: A folder for the tables, the GeoJSON, the pictures and `index.html`.
        pixel_size: A length, or a CSV with the columns `image` and `pixel_size`. By default, a DICOM or GeoTIFF file
            gives its own, and other files are measured in pixels.
        fov: Field-of-view masks: a folder, or one file for all. By default, the one that `predict` found.
        photos: The masks' photos, to take widths from.
        regions: Label images, each value of which is a zone that gets its own row.
        rings: Or the radii of rings that do, such as "1mm,2mm".
        centre: The rings' centre in pixels, as "X,Y", or a CSV with the columns `image`, `x` and `y`.
        foreground: For ambiguous masks: dark, bright, nonzero, or values.
        ignore: Values of the masks whose pixels are not counted.
        classes: Each class's name and its values in the masks.
        model: A model that finds the lines in the inputs, which are then photos.
        threshold: In place of the model's own.
        flips: Whether the model averages four flips.
        trust_code: Whether to import outside code that the model names.

    Returns:
        A list with a row for each image, class and zone. Its attributes `pieces` and `segments` are data frames.

    Raises:
        IncompleteError: Some files could not be measured. The rest are written, and are in its `results`.
    """
    rules, radii = Rules.parse(widths, bins, min_length, bridge), units.parse_limits(rings, "the rings' radii")
    _checked(widths_from)
    if bool(radii) != (centre is not None) or (radii and regions is not None):
        raise RsnetError("give either --regions, or both --rings and --centre")
    if model is not None and (photos is not None or foreground or ignore or classes):
        raise RsnetError(
            "with --model the inputs are photos, so --photos, --foreground, --ignore and --class do not apply"
        )
    compile_cache.enable()
    problems: list[str] = []
    inputs = [inputs] if isinstance(inputs, str | os.PathLike) else inputs
    if model is None:
        segmenter, paths = None, scenes.find(inputs, "masks", problems)
    else:
        from rsnet.inference.predict import configure

        segmenter = configure(model, threshold, flips, trust_code)
        paths = scenes.find(inputs, "photos", problems, segmenter.spec.preprocessing.channels)
    names = scenes.Names(paths)
    scale_of = None if pixel_size is None else per_image.pixel_sizes(str(pixel_size))
    centre_of = None if centre is None else per_image.centres(str(centre))
    regions_of = names.partners(regions, "image of regions")
    if segmenter is None:
        options = DataOptions.from_config({}, foreground=foreground, ignore=ignore, classes=classes)
        class_names, found = scenes.from_masks(names, options, fov, photos, problems)
    else:
        class_names, found = scenes.from_photos(names, segmenter, fov, problems)
    writer, draw = None, None
    if out is not None:
        from rsnet.morphometry import writing  # Its libraries are slow to import.

        writer, draw = writing.Writer(out, inputs, paths, class_names), writing.draw

    def plan(scene: Scene) -> _Job:
        name, shape = names.of[scene.path], scene.masks.shape[1:]
        with _naming(scene.path):
            scale = _own_scale(scene.header) if scale_of is None else scale_of(name)
            parts = None if centre_of is None else zones.rings(shape, centre_of(name), radii, scale)
            return _Job(scene, scale, _read_zones(regions_of[scene.path], shape) if regions_of else parts)

    def save(result: _Result) -> tuple[epath.Path, list[_Tables]]:
        if writer and result.drawn:
            writer.add(result.path, result.drawn)
        return result.path, result.tables

    jobs = scenes.sound((files.attempt(plan, scene) for scene in found), problems)
    results = _spread(functools.partial(_run, rules, widths_from, draw), jobs, len(paths))
    outcomes = files.map_ahead(save, scenes.sound(results, problems))
    done = dict(scenes.sound(tqdm(outcomes, total=len(paths), unit="image", disable=None, leave=False), problems))
    problems = _grouped(problems)
    if not done:
        raise_all(problems)
    rows, pieces, segments = zip(*(one for path in paths for one in done.get(path, ())), strict=True)
    tables = Measurements([row for some in rows for row in some], pieces, segments)
    if writer is not None:
        writer.finish([tables, join(pieces), join(segments)], problems)
    try:
        raise_all(problems)
    except RsnetError as error:
        raise IncompleteError(str(error), tables) from None
    return tables


def _spread(work: Callable[[_Job], _Result], jobs: Iterator[_Job], count: int) -> Iterator[_Result | RsnetError]:
    """Small masks keep Python itself busy, so only processes can use several cores for them."""
    first = list(itertools.islice(jobs, 1))
    is_small = all(job.scene.masks[0].size <= _SMALL_PIXELS for job in first)
    jobs = itertools.chain(first, jobs)
    if count < _PROCESSES_FROM or _PROCESSES < 2 or not is_small:
        return files.map_ahead(work, jobs, _THREADS)
    from rsnet.runtime import processes

    return processes.map_ahead(work, jobs, _PROCESSES)


def _run(rules: Rules, widths_from: str, draw: Callable[..., "Drawn"] | None, job: _Job) -> _Result:
    with _naming(job.scene.path):
        measured = _measure_scene(job.scene, job.scale, rules, job.parts, widths_from)
    tables = [(one.rows, one.pieces, one.segments) for one in measured]
    return _Result(job.scene.path, tables, draw(job.scene, measured) if draw else None)


@contextlib.contextmanager
def _naming(path: epath.Path) -> Iterator[None]:
    try:
        yield
    except RsnetError as error:
        raise RsnetError(f"{path}: {error}") from error


def _grouped(problems: Sequence[str]) -> list[str]:
    """Gives each cause once, after all the files that have it."""
    files_with = collections.defaultdict(list)
    for problem in problems:
        name, _, cause = problem.partition(": ")
        files_with[cause].append(name)
    return [f"{', '.join(names)}: {cause}" for cause, names in files_with.items()]


def _checked(widths_from: str) -> str:
    if widths_from not in WIDTH_SOURCES:
        raise unknown("source of widths", widths_from, WIDTH_SOURCES)
    return widths_from


def _light(photo: images.Decoded | None, widths_from: str, name: object) -> profiles.Light | None:
    if photo is None or widths_from == "mask":
        return None
    # A grey picture of more than 8 bits comes from an instrument, and holds its raw counts.
    pixels = np.atleast_3d(photo.pixels)
    is_raw = pixels.shape[2] == 1 and pixels.dtype.kind in "iu" and pixels.itemsize > 1
    if is_raw or widths_from == "linear-photo":
        return profiles.luminance(images.to_photo(photo, name, None, None), is_srgb=False)
    return profiles.luminance(images.to_photo(photo, name, None, 8), is_srgb=True)


def _own_scale(header: images.Decoded) -> units.Scale:
    """The pixel size that a file records: in metres for a map, and else in millimetres."""
    if header.spacing is None:
        return units.Scale()
    unit = "m" if header.transform else "mm"
    height, width = (side / units.MILLIMETRES[unit] for side in header.spacing)
    return units.Scale((height, width), unit)


def _read_zones(path: epath.Path, shape: tuple[int, ...]) -> zones.Zones:
    found = zones.from_labels(images.decode(path, is_label=True), path)
    return found._replace(numbers=align(found.numbers, shape, path, "the image"))


def _measure_scene(
    scene: Scene, scale: units.Scale, rules: Rules, parts: zones.Zones | None, widths_from: str
) -> list[Measured]:
    """Measures each class. Ids run on from class to class, so they are unique in an image."""
    light, measured = _light(scene.photo, widths_from, "its photo"), []
    image = os.fsencode(scene.path).decode(errors="backslashreplace")  # A name in another encoding stays readable.
    any_class = None if light is None else np.logical_or.reduce(scene.masks)
    last_ids = {"piece": 0, "segment": 0}
    for name, mask in zip(scene.classes, scene.masks, strict=True):
        network = analyse(mask, scene.region, scale, rules, light, any_class)
        _, rows, pieces, segments = figures.tabulate(network, parts)
        for table, column in ((pieces, "piece"), (segments, "piece"), (segments, "segment")):
            table[column] += last_ids[column]
        last_ids = {column: segments[column].max(initial=last) for column, last in last_ids.items()}
        heading = {"image": image, "class": name}
        rows = [heading | row for row in rows]
        pieces, segments = (
            {key: np.full(len(table["piece"]), text, object) for key, text in heading.items()} | table
            for table in (pieces, segments)
        )
        measured.append(Measured(network, rows, pieces, segments))
    return measured
