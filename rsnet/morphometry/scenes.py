"""What there is to measure in each file: masks that are read, or that a model predicts, with their photos."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np
from etils import epath
from jaxtyping import Bool

from rsnet.data import images, inputs, labels, masks
from rsnet.data.alignment import align
from rsnet.data.options import DataOptions
from rsnet.errors import RsnetError, raise_all
from rsnet.inference.details import details_of
from rsnet.runtime import files

if TYPE_CHECKING:
    from rsnet.inference.model import Model

T = TypeVar("T")
_log = logging.getLogger(__name__)


class Scene(NamedTuple):
    path: epath.Path
    classes: Sequence[str]  # The one class of a plain mask is called "".
    masks: Bool[np.ndarray, "classes h w"]
    region: masks.Mask | None
    photo: images.Decoded | None
    header: images.Decoded  # The file whose spacing and place on the map apply.


def find(
    given: Sequence[files.PathLike], kind: inputs.Kind, problems: list[str], channels: int = 1
) -> list[epath.Path]:
    """The files to measure. Those that are passed over are logged, and missing ones are added to `problems`."""
    found = inputs.expand(given, kind, channels)
    for line in found.passed_over:
        _log.warning(line)
    if not found.paths:
        raise_all(found.problems or [f"{', '.join(map(str, given))}: holds no {kind}"])
    problems += found.problems
    return found.paths


def sound(outcomes: Iterable[T | RsnetError], problems: list[str]) -> Iterator[T]:
    """The results among the outcomes. The errors are added to `problems`."""
    for outcome in outcomes:
        if isinstance(outcome, RsnetError):
            problems.append(str(outcome))
        else:
            yield outcome


class Names:
    """Finds the files that go with each input. The masks that `predict` wrote for a photo's classes share theirs."""

    def __init__(self, paths: Sequence[epath.Path]) -> None:
        def name(path: epath.Path) -> epath.Path:
            details = details_of(path)
            return path.parent / f"{details.stem}_mask.png" if details and details.class_name else path

        self.of = dict(zip(paths, files.map_all(name, paths), strict=True))
        self.distinct = list(dict.fromkeys(self.of.values()))

    def partners(
        self, given: files.PathLike | None, what: str, kind: inputs.Kind = "masks"
    ) -> dict[epath.Path, epath.Path]:
        if given is None:
            return {}
        found = inputs.partners(self.distinct, given, what, kind)
        return {path: found[name] for path, name in self.of.items()}


def from_masks(
    names: Names, options: DataOptions, fov: files.PathLike | None, photos: files.PathLike | None, problems: list[str]
) -> tuple[Sequence[str], Iterator[Scene]]:
    """The names of the masks' classes, and a scene for each mask that can be read."""
    fov_of, photo_of = names.partners(fov, "field of view"), names.partners(photos, "photo", "photos")
    label_set = labels.LabelSet(names.of, options)
    for note in label_set.notes:
        _log.warning(note)

    def read(path: epath.Path) -> Scene:
        decoded, details = images.decode(path, is_label=True), details_of(path)
        found, ignored = label_set.read(path, decoded)
        region = None if details is None else details.region
        if fov_of:
            region = align(masks.read_region(fov_of[path]), found.shape[1:], fov_of[path], path)
        elif region is not None:
            region = align(region, found.shape[1:], "the photo that it was predicted from", path)
        if ignored is not None:
            region = ~ignored if region is None else region & ~ignored
        photo = images.decode(photo_of[path]) if photo_of else None
        if photo is not None:
            drawn, pixels = np.moveaxis(found, 0, 2), images.to_photo(photo, photo_of[path], None, None)
            upright = align(drawn, pixels.shape, path, photo_of[path], photo.orientation, pixels)
            if upright is not drawn:  # The mask was drawn on the photo's stored pixels.
                found = np.ascontiguousarray(np.moveaxis(upright, 2, 0))
                region = None if region is None else images.orient(region, photo.orientation)
        header = photo if photo is not None and (photo.spacing or photo.transform) else decoded
        classes = label_set.meaning.names or [details.class_name if details else ""]
        return Scene(path, classes, found, region, photo, header)

    return label_set.meaning.names, sound(files.map_ahead(read, names.of, threads=2), problems)


def from_photos(
    names: Names, model: "Model", fov: files.PathLike | None, problems: list[str]
) -> tuple[Sequence[str], Iterator[Scene]]:
    """The names of the model's classes, and a scene for each photo that can be read."""
    from rsnet.inference import predict

    fov_of, classes = names.partners(fov, "field of view"), model.spec.classes or [""]

    def read(path: epath.Path) -> tuple[Scene, images.Photo, masks.Mask | None]:
        decoded, photo, region, picture = predict.read_for(model, path, fov_of.get(path))
        # As in `predict`, flat bars around the picture are outside the field of view.
        used = picture.place(picture.limit(region), photo.shape)
        return Scene(path, classes, np.zeros((0, *photo.shape[:2]), bool), used, decoded, decoded), photo, region

    predicted = model.stream(sound(files.map_ahead(read, names.of, threads=2), problems))
    scenes = (scene._replace(masks=model.to_masks(padded, scene.masks.shape[1:])) for scene, padded in predicted)
    return model.spec.classes, scenes
