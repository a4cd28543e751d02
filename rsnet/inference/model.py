"""A trained segmenter: the one prediction path for validation, test, the command line and Python."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike, Bool, PyTree

from rsnet import parallel
from rsnet.data import fov as field_of_view
from rsnet.data import images
from rsnet.data.alignment import align
from rsnet.data.masks import Mask, region_from_array
from rsnet.errors import RsnetError
from rsnet.inference import pyramid, tiled
from rsnet.inference.spec import ModelSpec
from rsnet.inference.tiled import Padded
from rsnet.ops import tiles
from rsnet.pipeline import frames, preprocessing
from rsnet.pipeline.preprocessing import Size
from rsnet.runtime import files

T = TypeVar("T")
Images = ArrayLike | Sequence[ArrayLike]
_WAITING_BATCHES = 4  # Photos of rare sizes wait for company only until this many batches' worth have gathered.
_AHEAD_PHOTOS, _AHEAD_PIXELS = 32, 2**24  # How far ahead the sizes of photos are known when a canvas is chosen.


def compute_dtype(precision: str) -> str:
    """The type that a config's `train.precision` stands for on this machine."""
    return precision if precision != "auto" else "bfloat16" if parallel.has_bfloat16() else "float32"


@dataclasses.dataclass
class _Picture:
    """The part of a frame that goes through the network, at one scale."""

    upload: preprocessing.Upload
    corner: Size  # Of its first pixel in the frame.
    working: Size
    is_coarse: bool  # Whether only its wide findings count.
    grid: tiled.Grid
    results: list[tiled.TileResult] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class _Job(Generic[T]):
    """A photo whose tiles are on their way through the network."""

    tag: T
    frame: Size  # The photo's padded shape.
    pictures: list[_Picture]  # One for each scale, or none if there is nothing to see.


class _Batch(NamedTuple, Generic[T]):
    """Tiles that go through the network together, or photos that need not."""

    tiles: list[tuple[_Job[T], _Picture, tiled.Tile]]
    blank: Sequence[_Job[T]] = ()


@dataclasses.dataclass(frozen=True, repr=False)
class Model:
    """A trained segmenter, from `rsnet.load_model`. Use `dataclasses.replace` to change its settings.

    Attributes:
        spec: The network, its preprocessing and its classes.
        members: Each one's parameters and BatchNorm statistics. Several make an ensemble.
        config: The config that it was trained with.
        threshold: The probability from which a pixel belongs to a class.
        flips: Whether predictions are averaged over four flips.
        seen: What identifies the images of each of its splits.
        meaning: What the values of its training labels meant, as JSON, if that is known.
        pyramid: Whether a large photo's scales are chosen from its content, to find structures of any width.
    """

    spec: ModelSpec
    members: list[PyTree]
    config: Mapping[str, Any]
    threshold: float = 0.5
    flips: bool = False
    seen: Mapping[str, list[str]] = dataclasses.field(default_factory=dict)
    meaning: Mapping[str, Any] | None = None
    pyramid: bool = False

    def __post_init__(self) -> None:
        if not 0 <= self.threshold <= 1:
            raise RsnetError(f"the threshold must lie between 0 and 1, not {self.threshold}")

    def __repr__(self) -> str:
        parts = [self.spec.architecture.name, f"threshold={self.threshold:.3g}", f"flips={self.flips}"]
        parts += ["pyramid=True"] if self.pyramid else []
        parts += [f"classes={self.spec.classes}"] if self.spec.classes else []
        parts += [f"members={len(self.members)}"] if len(self.members) > 1 else []
        return f"Model({', '.join(parts)})"

    def predict(self, image: Images, fov: Images | None = None) -> Any:
        """Segments a photo of any size, or a batch of them.

        Args:
            image: A photo, (h, w) or (h, w, channels). A batch is a list of photos, whose sizes may differ, or an
                array (b, h, w, channels).
            fov: The field of view, (h, w), outside which nothing is marked. A batch takes one for all of its photos,
                or one for each. A fundus model estimates it if it is not given.

        Returns:
            A boolean mask (h, w), or (h, w, classes) for a model of several classes. A list gives a list, and an array
            of photos gives an array of masks.
        """
        return self._for_each(image, fov, self.to_masks)

    def probabilities(self, image: Images, fov: Images | None = None) -> Any:
        """Like `predict`, but gives float32 probabilities, before the threshold."""
        return self._for_each(image, fov, lambda padded, shape: np.array(np.asarray(padded)[:, : shape[0], : shape[1]]))

    def _for_each(self, image: Any, fov: Any, download: Callable[[Padded, tuple[int, ...]], np.ndarray]) -> Any:
        # Nested lists of numbers are one array, not a batch.
        is_list = isinstance(image, list | tuple) and not any(isinstance(item, list | tuple) for item in image)
        if not is_list and np.ndim(image) != 4:
            return self._for_each([np.asarray(image) if isinstance(image, list | tuple) else image], [fov], download)[0]
        is_shared = fov is None or (not isinstance(fov, list | tuple) and np.ndim(fov) == 2)
        fovs = [fov] * len(image) if is_shared else fov
        if len(fovs) != len(image):
            raise RsnetError(f"fov: need one for all photos, or one for each of the {len(image)}, not {len(fovs)}")

        def read(index: int) -> tuple[tuple[int, tuple[int, ...]], images.Photo, Mask | None]:
            name, given = "image" if len(image) == 1 else f"image {index}", fovs[index]
            photo = self.to_photo(images.from_array(image[index], name), name)
            if given is None:
                return (index, photo.shape), photo, self.default_region(photo)
            region = align(region_from_array(given), photo.shape, "fov", name)
            return (index, photo.shape), photo, region

        results: list[Any] = [None] * len(image)
        for (index, shape), padded in self.stream(map(read, range(len(image)))):
            planes = download(padded, shape)
            results[index] = planes[0] if len(planes) == 1 else np.moveaxis(planes, 0, 2)
        return results if is_list else np.array(results)

    def to_photo(self, decoded: images.Decoded, name: object = "image") -> images.Photo:
        """Decoded pixels with the channels and the depth that this model takes."""
        return images.to_photo(decoded, name, self.spec.preprocessing.channels, self.spec.preprocessing.bits)

    def default_region(self, photo: images.Photo, picture: frames.Picture | None = None) -> Mask | None:
        """The field of view, (h, w), as a fundus model estimates it. For other models it is None, the whole photo."""
        if not self.spec.preprocessing.fundus:
            return None
        picture = picture or frames.find_picture(photo)
        return picture.place(field_of_view.estimate_fov(photo[picture.box]), photo.shape)

    def to_masks(self, padded: Padded, shape: tuple[int, ...]) -> Bool[np.ndarray, "classes h w"]:
        """Thresholds what `stream` gave for a photo of this shape, and brings it to the host."""
        packed = np.asarray(tiled.packed_masks(padded, self.threshold))
        return np.unpackbits(packed[:, : shape[0]], axis=2, count=shape[1]).view(bool)

    def stream(
        self,
        inputs: Iterable[tuple[T, images.Photo, Mask | None]],
        picture_of: Callable[[T], frames.Picture | None] = lambda _: None,
    ) -> Iterator[tuple[T, Padded]]:
        """Predicts many photos, in batches of equal tiles that are spread over this host's devices.

        Args:
            inputs: A tag of any kind, a photo (h, w, channels), and its region (h, w) or None for all of it.
            picture_of: Gives the part of a tag's photo that is not padding, if the caller has found it already.

        Yields:
            Each tag with the photo's probabilities at native size, (classes, H, W), on the first device and padded to a
            bucket. They are zero outside the region, on flat padding and in a blank frame. The order may differ from
            the input's.
        """
        # Threads do the host's part and the upload, while others keep the device busy.
        threads = 4 if parallel.on_accelerator() else 1
        jobs = files.map_ahead(lambda item: self._upload(*item, picture_of(item[0])), inputs, threads)
        batches, runner = self._batches(files.or_raise(jobs)), self._runner

        def run(batch: _Batch[T]) -> tuple[_Batch[T], list[tiled.TileResult]]:
            return batch, runner([tile for *_, tile in batch.tiles]) if batch.tiles else []

        for batch, results in files.or_raise(files.map_ahead(run, batches, tiled.concurrent_batches())):
            for job in batch.blank:
                yield job.tag, jnp.zeros((self.spec.architecture.num_classes, *job.frame), jnp.float32)
            yield from self._collect(batch, results)

    def _batches(self, jobs: Iterable[_Job[T]]) -> Iterator[_Batch[T]]:
        """Cuts photos into tiles, and gathers those of equal shape."""
        waiting: dict[tuple[Size, bool], list[tuple[_Job[T], _Picture, tiled.Tile]]] = {}
        contrast = self.spec.preprocessing.contrast
        for job, coming in _looking_ahead(jobs):
            if not job.pictures:
                yield _Batch([], [job])
            for own in job.pictures:
                own.grid = self._runner.with_canvas(own.grid, coming)
            cuts = ((own, tiled.cut(own.upload, contrast, own.grid)) for own in job.pictures)
            for picture, tile in ((own, tile) for own, parts in cuts for tile in parts):
                shape, size = (tile.inside.shape, tile.size is None), tiled.batch_size(tile)
                waiting.setdefault(shape, []).append((job, picture, tile))
                if len(waiting[shape]) == size:
                    yield _Batch(waiting.pop(shape))
                elif sum(map(len, waiting.values())) > _WAITING_BATCHES * size:
                    yield _Batch(waiting.pop(next(iter(waiting))))
        yield from map(_Batch, waiting.values())

    def _upload(self, tag: T, photo: images.Photo, region: Mask | None, picture: frames.Picture | None) -> _Job[T]:
        settings = self.spec.preprocessing
        photo = images.conform(photo, settings.channels, settings.bits)
        frame = tiles.bucket(photo.shape[0]), tiles.bucket(photo.shape[1])
        picture = picture or frames.find_picture(photo)
        pixels, inside = photo[picture.box], picture.limit(region)
        if picture.is_blank or (inside is not None and not inside.any()):
            return _Job(tag, frame, [])
        # The scale comes from the whole frame, as it does in training.
        scaled = preprocessing.scale_size(pixels.shape, self.scales(photo.shape, region))
        upload = preprocessing.upload(pixels, inside, scaled, settings.blur)
        corner, working = (picture.box[0].start, picture.box[1].start), upload.size if settings.blur else scaled
        pictures = []
        for number, factor in enumerate(self.levels(pixels)):
            size = preprocessing.scale_size(working, (factor, factor))
            taps = preprocessing.taps_between(upload.size, size)
            level = upload if factor == 1 else upload._replace(resizes=[taps] if taps else [], to_working=taps)
            pictures.append(_Picture(level, corner, size, number > 0, tiled.grid_for(size)))
        return _Job(tag, frame, pictures)

    def levels(self, photo: images.Photo) -> list[float]:
        """The factors on its working size at which a photo is looked at, from the finest. Without a pyramid, just 1."""
        return pyramid.levels(photo) if self.pyramid else [1.0]

    def scales(self, shape: tuple[int, ...], region: Mask | None) -> tuple[float, float]:
        """The factors by which the height and the width of a photo are resized, given its shape and its region."""
        settings = self.spec.preprocessing
        diameter = field_of_view.diameter(region) if settings.diameter and region is not None else max(shape[:2])
        return settings.scales((shape[0], shape[1]), diameter)

    @functools.cached_property
    def _runner(self) -> tiled.Runner:
        dtype = compute_dtype(self.config["train"]["precision"])
        network = tiled.Network(self.spec.architecture, self.spec.preprocessing.contrast, dtype)
        return tiled.Runner(network, self.members, self.flips)

    def _collect(self, batch: _Batch[T], results: list[tiled.TileResult]) -> Iterator[tuple[T, Padded]]:
        """Gives the photos that a batch's results complete."""
        for (job, picture, _), result in zip(batch.tiles, results, strict=True):
            picture.results.append(result)
            if all(len(own.results) == len(own.grid.windows) for own in job.pictures):
                padded = functools.reduce(jnp.maximum, map(self._join, job.pictures))
                for own in job.pictures:
                    own.results.clear()  # This frees the device's copies now.
                is_placed = (picture.corner, padded.shape[1:]) == ((0, 0), job.frame)
                yield job.tag, padded if is_placed else tiled.place(padded, picture.corner, job.frame)

    def _join(self, picture: _Picture) -> Padded:
        pixels, size, region, *_ = picture.upload
        make_taps = preprocessing.GROW_BACK_TAPS[self.spec.preprocessing.grow_back]
        to_native, shape = preprocessing.taps_between(picture.working, size, make_taps), np.shape(pixels)[:2]
        passes = self._runner.passes
        return tiled.join(picture.results, passes, picture.grid, to_native, region, size, shape, picture.is_coarse)


def _looking_ahead(jobs: Iterable[_Job[T]]) -> Iterator[tuple[_Job[T], list[Size]]]:
    """Each job, with the shapes of its own tiles and of those of the next few jobs."""
    ahead: collections.deque[tuple[_Job[T], list[Size]]] = collections.deque()

    def take() -> tuple[_Job[T], list[Size]]:
        coming = [shape for _, shapes in ahead for shape in shapes]
        return ahead.popleft()[0], coming

    for job in jobs:
        ahead.append((job, [own.grid.tile_shape for own in job.pictures for _ in own.grid.windows]))
        while len(ahead) > _AHEAD_PHOTOS or sum(math.prod(own.frame) for own, _ in ahead) > _AHEAD_PIXELS:
            yield take()
    while ahead:
        yield take()
