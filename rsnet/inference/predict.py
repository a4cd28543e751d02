"""Runs a model over files and folders."""

import dataclasses
import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from etils import epath
from jaxtyping import Bool
from tqdm import tqdm

from rsnet import parallel
from rsnet.data import fov as field_of_view
from rsnet.data import images, masks
from rsnet.data import inputs as given_files
from rsnet.data.alignment import align
from rsnet.data.pairing.sources import Channels
from rsnet.errors import RsnetError, raise_all, unknown
from rsnet.inference import details, jobs, quality, summaries
from rsnet.inference.bundle import ModelSource, load_model
from rsnet.inference.model import Model
from rsnet.inference.tiled import Padded
from rsnet.pipeline import frames, preprocessing
from rsnet.runtime import files, outputs

log = logging.getLogger(__name__)
T = TypeVar("T")
FORMATS = ("png", "labelme", "coco")
_OVERLAY_COLOURS = np.array(
    [[0, 255, 200], [255, 230, 0], [255, 0, 255], [60, 120, 255], [255, 120, 0], [255] * 3], np.uint8
)


def configure(
    source: ModelSource,
    threshold: float | None = None,
    flips: bool | None = None,
    trust_code: bool | str = False,
    pyramid: bool | None = None,
) -> Model:
    """Loads a model, with its own threshold, flips and pyramid replaced where they are given."""
    if threshold is not None:
        check_threshold(threshold)
    given = {"threshold": threshold, "flips": flips, "pyramid": pyramid}
    changes = {name: value for name, value in given.items() if value is not None}
    return dataclasses.replace(load_model(source, trust_code), **changes)  # type: ignore[arg-type]


def check_threshold(threshold: float) -> None:
    """Refuses a threshold that would mark everything or nothing."""
    if not 0 < threshold < 1:
        raise RsnetError(f"the threshold must lie between 0 and 1, not {threshold}")


def predict_files(
    inputs: Sequence[files.PathLike],
    model: ModelSource,
    out: files.PathLike,
    *,
    fov: files.PathLike | None = None,
    probabilities: bool = False,
    overlays: bool = True,
    format: str = "png",
    threshold: float | None = None,
    flips: bool | None = None,
    pyramid: bool | None = None,
    trust_code: bool = False,
) -> list[epath.Path]:
    """Writes `<stem>_mask.png` for each photo, or `<stem>_<class>_mask.png` for each class, and predictions.csv.

    A bad file does not stop the rest: an error names all of them at the end. Several hosts share the photos.

    Args:
        inputs: Photos, folders and patterns.
        model: A model, or whatever `load_model` takes.
        out: The folder to write to. Only what an earlier run wrote there for the same photo is replaced.
        fov: Field-of-view masks: a folder, or one file for all photos. Without them, a fundus model estimates each.
        probabilities: Whether to write 16-bit `<stem>_prob.png` too.
        overlays: Whether to write `<stem>_overlay.jpg` too.
        format: "labelme" adds `<stem>.json`, and "coco" adds annotations.json.
        threshold: In place of the model's own.
        flips: Whether to average four flips, in place of the model's own setting.
        pyramid: Whether to choose a large photo's scales from its content, in place of the model's own setting.
        trust_code: Whether to import the outside code that the model names.

    Returns:
        The masks' paths, in the order of the photos.
    """
    if format not in FORMATS:
        raise unknown("format", format, FORMATS)
    inputs = [inputs] if isinstance(inputs, str | os.PathLike) else inputs
    run = _Run(
        configure(model, threshold, flips, trust_code, pyramid), files.to_path(out), probabilities, overlays, format
    )
    planned, problems = parallel.on_lead(lambda: run.plan(inputs, fov))
    share, failures = parallel.process_share(planned), list[str]()

    def sound(outcomes: Iterable[T | RsnetError]) -> Iterator[T]:
        for outcome in outcomes:
            if isinstance(outcome, RsnetError):
                failures.append(str(outcome))
            else:
                yield outcome

    # Reading, the network and writing overlap.
    read = tqdm(files.map_ahead(run.read, share), total=len(share), unit="image", disable=None, leave=False)
    predicted = run.model.stream(
        ((photo, photo.pixels, photo.region) for photo in sound(read)), lambda photo: photo.picture
    )
    own = dict(sound(files.map_ahead(lambda result: run.write(*result), predicted)))

    gathered = parallel.gather((own, failures))
    by_stem = {stem: result for results, _ in gathered for stem, result in results.items()}
    done = {job.stem: by_stem[job.stem] for job in planned if job.stem in by_stem}
    if done:
        parallel.on_lead(lambda: run.summarise(done))
    raise_all(problems + sorted(failure for _, some in gathered for failure in some))
    return [run.out / (stem + output.ending) for stem in done for output in run.mask_files]


def read_for(
    model: Model, source: files.Source, fov: epath.Path | None = None
) -> tuple[images.Decoded, images.Photo, masks.Mask | None, frames.Picture]:
    """Reads a photo as the model takes it.

    Returns:
        The decoded file, the photo, its given or estimated region, and its part that is not padding.
    """
    paths = given_files.channel_files(files.to_path(str(source)), model.spec.preprocessing.channels)
    decoded = images.decode(Channels(paths) if len(paths) > 1 else source)
    photo = model.to_photo(decoded, source)
    picture = frames.find_picture(photo)
    if fov is None:
        return decoded, photo, model.default_region(photo, picture), picture
    return decoded, photo, align(masks.read_region(fov), photo.shape, fov, source, decoded.orientation, photo), picture


def overlay(photo: images.Photo, mask: Bool[np.ndarray, "*classes h w"]) -> images.Photo:
    """The photo as 8-bit RGB, with the mask, or each class's mask, tinted in a colour of its own."""
    picture = images.conform(photo).copy()
    pixels = picture.reshape(-1, 3)
    for number, plane in enumerate(mask.reshape(-1, len(pixels))):
        marked = np.flatnonzero(plane)
        tinted = pixels.take(marked, axis=0) // 4 + _OVERLAY_COLOURS[number % len(_OVERLAY_COLOURS)] // 4 * 3
        pixels.view("V3").put(marked, tinted.view("V3"))  # Whole pixels move several times as fast as their bytes.
    return picture


@dataclasses.dataclass(frozen=True)
class _Loaded:
    """A file that has been read, so that it need not be fetched again in order to be decoded."""

    path: epath.Path
    content: bytes

    def read_bytes(self) -> bytes:
        return self.content

    def __str__(self) -> str:
        return str(self.path)


class _Photo(NamedTuple):
    job: jobs.Job
    source: tuple[str, ...]
    pixels: images.Photo
    region: masks.Mask | None
    picture: frames.Picture


class _Done(NamedTuple):
    row: dict[str, Any]
    coco: Any  # Its record for annotations.json, if that was asked for.


@dataclasses.dataclass(frozen=True)
class _Run:
    """The steps of one call of `predict_files`."""

    model: Model
    out: epath.Path
    probabilities: bool
    overlays: bool
    format: str

    @property
    def mask_files(self) -> list[jobs.Output]:
        return jobs.for_classes(self.model.spec.classes, "mask", "prediction")

    @property
    def map_files(self) -> list[jobs.Output]:
        return jobs.for_classes(self.model.spec.classes, "prob", "probability") * self.probabilities

    @property
    def wanted(self) -> list[jobs.Output]:
        return (
            self.mask_files
            + self.map_files
            + [jobs.OVERLAY] * self.overlays
            + [jobs.LABELME] * (self.format == "labelme")
        )

    def plan(self, inputs: Sequence[files.PathLike], fov: files.PathLike | None) -> tuple[list[jobs.Job], list[str]]:
        photos, passed_over, problems = given_files.expand(inputs, "photos", self.model.spec.preprocessing.channels)
        for line in passed_over:
            log.warning("%s", line)
        fovs = {} if fov is None else given_files.partners(photos, fov, "field of view")
        shared = [summaries.TABLE] + [summaries.COCO] * (self.format == "coco")
        outputs.check((self.out / name, summaries.ORIGINS[name]) for name in shared)
        planned, more_problems = jobs.plan(photos, fovs, self.out, self.wanted)
        return planned, problems + more_problems

    def read(self, job: jobs.Job) -> _Photo:
        content = files.read_bytes(job.photo)
        source = jobs.source_of(job.photo, content)
        outputs.check((self.out / (job.stem + ending), outputs.Origin(role, source)) for ending, role in self.wanted)
        _, pixels, region, picture = read_for(self.model, _Loaded(job.photo, content), job.fov)
        # Checked here, a photo that would grow too large is named and does not stop the others.
        scaled = preprocessing.scale_size(pixels.shape, self.model.scales(pixels.shape, region))
        images.check_size(*scaled, f"{job.photo}, resized for the model")
        return _Photo(job, source, pixels, region, picture)

    def write(self, photo: _Photo, padded: Padded) -> tuple[str, _Done]:
        job, source, pixels, region, picture = photo
        found = self.model.to_masks(padded, pixels.shape)
        used = picture.place(picture.limit(region), pixels.shape)
        names = self.model.spec.classes or ("foreground",)

        def save(output: jobs.Output, content: bytes, **notes: Any) -> None:
            origin = outputs.Origin(output.role, source)
            outputs.write(self.out / (job.stem + output.ending), content, origin, {"stem": job.stem, **notes})

        # Earlier outputs go first, so that not even an interruption leaves one of them beside a new mask.
        for name in job.earlier.keys() - {job.stem + output.ending for output in self.mask_files}:
            outputs.remove(self.out / name, outputs.Origin(job.earlier[name], source))
        stored_region = details.encode_region(used)
        for output, name, mask in zip(self.mask_files, names, found, strict=True):
            save(output, images.encode(mask), region=stored_region, class_name=name if len(names) > 1 else "")
        for number, output in enumerate(self.map_files):
            probability = np.asarray(padded)[number, : pixels.shape[0], : pixels.shape[1]]
            save(output, images.encode((probability * 65535 + 0.5).astype(np.uint16)))
        if self.overlays:
            save(jobs.OVERLAY, images.encode(overlay(pixels, found), ".jpg"))
        record = None
        if self.format != "png":
            from rsnet.data.annotations import coco, labelme  # These import SciPy, which is slow to start.

            by_name, path = dict(zip(names, found, strict=True)), self._relative(job.photo)
            if self.format == "labelme":
                save(jobs.LABELME, labelme.encode(by_name, path))
            else:
                record = coco.describe(by_name, job.photo.name if job.photo.name.startswith(job.stem) else path)
        return job.stem, _Done(self._row(photo, used), record)

    def _relative(self, photo: epath.Path) -> str:
        """The photo's path as seen from the output folder, if both are on one disk or in one bucket."""
        target, start = files.absolute(photo), files.absolute(self.out)
        is_apart = files.is_remote(target) != files.is_remote(start)
        return str(target) if is_apart else os.path.relpath(target, start)

    def _row(self, photo: _Photo, used: masks.Mask | None) -> dict[str, Any]:
        job, _, pixels, region, picture = photo
        (height, width), is_fundus = pixels.shape[:2], self.model.spec.preprocessing.fundus
        finest = self.model.levels(pixels[picture.box])[0]
        judged = quality.assess(pixels, picture, region, is_fundus, finest)
        share = 1 if used is None else np.count_nonzero(used) / used.size
        row = {
            "name": job.stem,
            "photo": str(job.photo),
            "mask": ";".join(job.stem + output.ending for output in self.mask_files),
            "flag": ";".join(judged.flags),
            "width": width,
            "height": height,
            "fov": "given" if job.fov else "whole" if share == 1 else "estimated" if is_fundus else "without padding",
            "fov_diameter": max(height, width) if used is None else field_of_view.diameter(used) * bool(share),
            "fov_share": share,
            "scale": self.model.scales(pixels.shape, region)[1] * finest,
            "threshold": self.model.threshold,
            "brightness": judged.brightness,
            "sharpness": judged.sharpness,
        }
        return {name: round(value, 4) if isinstance(value, float) else value for name, value in row.items()}

    def summarise(self, done: dict[str, _Done]) -> None:
        summaries.update_table(self.out, [result.row for result in done.values()])
        summaries.update_coco(self.out, {stem: result.coco for stem, result in done.items()})
        if flagged := [f"{stem} ({result.row['flag']})" for stem, result in done.items() if result.row["flag"]]:
            shown = ", ".join(flagged[:5]) + ", ..." * (len(flagged) > 5)
            log.warning("%s flags %d of the %d photos: %s", summaries.TABLE, len(flagged), len(done), shown)
