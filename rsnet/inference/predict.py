"""Runs a model over files and folders."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from etils import epath
from jaxtyping import Array
from tqdm import tqdm

from rsnet.data import images, masks, naming
from rsnet.data.dataset import align
from rsnet.errors import RsnetError, raise_all
from rsnet.inference.bundle import ModelSource, load_model
from rsnet.inference.model import Model
from rsnet.runtime import files

_OVERLAY_COLOUR = np.array([0, 255, 200], np.uint8)


class _Job(NamedTuple):
    image: epath.Path
    fov: epath.Path | None
    mask: epath.Path
    overlay: epath.Path
    probability: epath.Path


def configure(source: ModelSource, threshold: float | None = None, flips: bool | None = None) -> Model:
    """The model, with its own threshold and flip averaging replaced where given."""
    if threshold is not None:
        check_threshold(threshold)
    changes = {name: value for name, value in {"threshold": threshold, "flips": flips}.items() if value is not None}
    return dataclasses.replace(load_model(source), **changes)  # type: ignore[arg-type]


def check_threshold(threshold: float) -> None:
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
    threshold: float | None = None,
    flips: bool | None = None,
) -> list[epath.Path]:
    """Writes `<stem>_mask.png` and `<stem>_overlay.jpg`, and 16-bit `<stem>_prob.png` if asked. Returns the masks.

    A bad file does not stop the rest: an error names all of them at the end.
    """
    segmenter = configure(model, threshold, flips)
    jobs, problems = _plan(inputs, epath.Path(out), fov)

    def read(job: _Job) -> tuple[_Job, images.Photo, masks.Mask | None]:
        decoded = images.decode(job.image)
        photo = images.to_photo(decoded, job.image)
        if job.fov is None:
            return job, photo, segmenter.default_region(photo)
        return job, photo, align(masks.read_region(job.fov), photo.shape, job.fov, job.image, decoded.orientation)

    def write(result: tuple[_Job, images.Photo, Array]) -> epath.Path:
        job, photo, padded = result
        probability = np.asarray(padded)[0, : photo.shape[0], : photo.shape[1]]
        mask = probability >= segmenter.threshold
        images.write_image(job.mask, mask)
        if overlays:
            images.write_image(job.overlay, overlay(photo, mask))
        if probabilities:
            images.write_image(job.probability, (probability * 65535 + 0.5).astype(np.uint16))
        return job.mask

    def sound(outcomes: Iterable) -> Iterator:
        for outcome in outcomes:
            if isinstance(outcome, RsnetError):
                problems.append(str(outcome))
            else:
                yield outcome

    # Reading, the network and writing overlap.
    loaded = sound(tqdm(files.map_ahead(read, jobs), total=len(jobs), unit="image", disable=None, leave=False))
    results = ((job, photo, segmenter.padded_probabilities(photo, region)) for job, photo, region in loaded)
    written = list(sound(files.map_ahead(write, results)))
    raise_all(problems)
    return written


def overlay(photo: images.Photo, mask: masks.Mask) -> images.Photo:
    picture = photo.copy()
    marked = np.flatnonzero(mask)
    pixels = picture.reshape(-1, 3)
    pixels[marked] = pixels[marked] // 4 + _OVERLAY_COLOUR // 4 * 3
    return picture


def _plan(
    inputs: Sequence[files.PathLike], out: epath.Path, fov: files.PathLike | None
) -> tuple[list[_Job], list[str]]:
    found, problems = naming.expand_all(inputs)
    given_directly = {epath.Path(given) for given in inputs}
    # In a folder, labels and earlier outputs are not photos.
    stems = {(path.parent, naming.keys(path)[0]) for path in found}
    paths = [
        path
        for path in found
        if path in given_directly
        or naming.suffix_role(path) in (None, "image")
        or not (out.resolve() == path.parent.resolve() or (path.parent, naming.keys(path)[1]) in stems)
    ]
    fov_of = {}
    if fov is not None:
        fov_of = naming.partners(paths, fov, "field of view")
    jobs = [
        _Job(path, fov_of.get(path), out / f"{stem}_mask.png", out / f"{stem}_overlay.jpg", out / f"{stem}_prob.png")
        for path, stem in zip(paths, naming.output_stems([str(path) for path in paths]), strict=True)
    ]
    images.refuse_to_replace([path for job in jobs for path in job[2:]], [*paths, *fov_of.values()])
    return jobs, problems
