"""A trained CrackForward model: grows a photo and its mask to a later stage."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import ArrayLike, Float, PyTree

from cracks.gan.step import Networks
from cracks.growth.thicken import METHODS
from cracks.history import Grown, History
from cracks.severity import STAGES, Severity, Stages, measure_severity
from rsnet.data import images, masks
from rsnet.data.alignment import align
from rsnet.errors import RsnetError, unknown
from rsnet.inference import bundle, weight_files
from rsnet.inference.model import compute_dtype
from rsnet.morphometry import units
from rsnet.runtime import compile_cache, files
from rsnet.runtime.workdir import Workdir

MAX_PIXELS = 50_000_000
_PIXELS_PER_LENGTH = 0.9  # A diagonal line has fewer pixels than its length. This is the mean over all directions.


@dataclasses.dataclass(frozen=True)
class Grower:
    """A trained CrackForward model. Get one from `cracks.load_grower`.

    Attributes:
        config: The config that it was trained with.
        variables: The generator's and the renderer's weights.
        stages: The training cracks' severities, and their stages.
        styles: For each training crack, its half-thickness, darkness, light and debris.
    """

    config: Mapping[str, Any]
    variables: PyTree
    stages: Stages
    styles: Float[np.ndarray, "cracks 4"] = dataclasses.field(default_factory=lambda: np.zeros((0, 4)))

    def grow(
        self,
        photo: ArrayLike,
        mask: ArrayLike,
        stage: float = 3,
        seed: int | Sequence[int] = 0,
        method: str = "full",
        quantile: float | Sequence[float] | None = None,
        **options: Any,
    ) -> Grown:
        """Grows a crack to a later stage, in its mask and in its photo. The arguments are those of `history`.

        Returns:
            The grown photo and mask, with the severities of the source, the target and the result.
        """
        return self.history(photo, mask, stage, seed, method, quantile, **options).at(stage)

    def history(
        self,
        photo: ArrayLike,
        mask: ArrayLike,
        stage: float = 3,
        seed: int | Sequence[int] = 0,
        method: str = "full",
        quantile: float | Sequence[float] | None = None,
        *,
        surface: ArrayLike | None = None,
        ignored: ArrayLike | None = None,
        width: str | float | None = None,
        length: str | float | None = None,
        pixel_size: str | None = None,
    ) -> History:
        """Grows a crack stage by stage. Its `at(stage)` gives the photo and the mask of any moment.

        Args:
            photo: The photo, (h, w) or (h, w, channels).
            mask: Its label, (h, w).
            stage: The stage to grow to, above 1 and at most 3. It may be fractional.
            seed: The same seed gives the same crack, also from `cracks grow`.
            method: `full`, or `uncalibrated` which is the same, uses the generator. For comparisons, `walk` thickens
                the walk by dilation, and `dilate` does not lengthen.
            quantile: Picks the targets, from each stage's smallest crack at 0 to its largest at 1. A pair has one for
                stage 2 and one for stage 3. By default the seed draws them.
            surface: A mask (h, w) of where the crack may grow. The default is the material that it lies on.
            ignored: A mask (h, w) of pixels that it must avoid.
            width: The mean width to reach at `stage`, such as `12` pixels or `"3mm"`, in place of that stage's.
            length: The same for the total length. If only one of the two is given, the other stays as it is.
            pixel_size: A pixel's side, such as `"0.2mm"`, which a width or a length in such a unit needs.
        """
        check_request(stage, method)
        check_seed(seed)
        if quantile is not None and not (np.size(quantile) in (1, 2) and all(0 <= q <= 1 for q in np.ravel(quantile))):
            raise RsnetError(f"the quantile must be from 0 to 1, not {quantile}")
        sizes = in_pixels(width, length, pixel_size)
        pixels = images.to_photo(images.from_array(photo, "photo"))
        if pixels.shape[0] * pixels.shape[1] > MAX_PIXELS:
            raise RsnetError(
                f"cracks grow in photos of at most {MAX_PIXELS // 10**6} megapixels; shrink or cut this one"
            )

        def read(given: Any, name: str) -> Any:
            return None if given is None else align(masks.from_array(given, name), pixels.shape, name, "the photo")

        label, random = read(mask, "mask"), np.random.default_rng(seed)
        source, stages = measure_severity(label), self.stages.for_photo(label.shape)
        # The stages' draws are independent. Otherwise the largest cracks of stage 2 would always grow the most.
        second, key, third = random.uniform(), jax.random.key(random.integers(2**31)), random.uniform()
        quantiles = np.broadcast_to((second, third) if quantile is None else quantile, 2)
        start = stage - 1 if any(sizes) else stages.stage(source)
        regions = read(surface, "surface"), read(ignored, "ignored")
        history = History(self.networks, self._on_device, self.styles, pixels, label, source, start, key, *regions)
        if source.saturation and any(sizes):
            _grow_to_size(history, method, *sizes)
        elif source.saturation:
            for later in range(int(start) + 1, math.ceil(stage) + 1):
                before = history.mask_at(history.end)
                found = measure_severity(before) if history.steps else source
                target = stages.draw_target(found, later, float(quantiles[later - 2]))
                history.add_step(before, found, target, method)
        return history

    def grow_batch(
        self, photos: Sequence[ArrayLike], labels: Sequence[ArrayLike], stage: float, seed: int = 0
    ) -> list[Grown]:
        """Grows several cracks, whose photos may differ in size. Item i is `grow(..., seed=(seed, i))`."""
        pairs = enumerate(zip(photos, labels, strict=True))
        return files.map_all(lambda item: self.grow(*item[1], stage, (seed, item[0])), pairs)

    @property
    def networks(self) -> Networks:
        return Networks.from_config(self.config["model"], compute_dtype(self.config["train"]["precision"]))

    @functools.cached_property
    def _on_device(self) -> PyTree:
        return jax.device_put(self.variables)

    def save(self, path: files.PathLike, half: bool = False) -> None:
        """Writes one file that `load_grower` reads. `half` stores its kernels as float16."""
        weight_files.write_weights(
            files.to_path(path), "grower", {"config": self.config} | self.fitted(), self.variables, 16 if half else 32
        )

    def fitted(self) -> dict[str, Any]:
        """What was measured of the training cracks, as JSON."""
        return {"stages": self.stages.cracks.tolist(), "pixels": self.stages.pixels, "styles": self.styles.tolist()}


def in_pixels(width: str | float | None, length: str | float | None, pixel_size: str | None) -> list[float]:
    """A target's width and length in pixels. One that is not given is 0."""
    scale = units.parse_pixel_size(pixel_size) if pixel_size else units.Scale()
    given = {"the width": width, "the length": length}
    sizes = {name: units.parse_length(size, name) for name, size in given.items() if size is not None}
    if not all(size.value for size in sizes.values()):
        raise RsnetError("a target's width and length must be above 0")
    return [scale.convert(sizes[name]) / scale.pixel if name in sizes else 0.0 for name in given]


def _grow_to_size(history: History, method: str, width: float, length: float) -> None:
    """The generator can miss a width by a quarter, so a first try is measured and the crack is grown again."""
    from rsnet.morphometry.centreline import trace  # It is slow to import, and growing to a stage does not need it.

    label, source = history.source_mask, history.source
    target = _sized_target(source, label.shape, width, length)
    if target == source:
        return
    history.add_step(label, source, target, method)
    if target.half_thickness > source.half_thickness:
        line = trace(history.mask_at(history.end))
        corrected = width**2 / np.average(line.widths, weights=line.lengths)
        history.steps.clear()
        history.add_step(label, source, _sized_target(source, label.shape, corrected, length), method)
        history.steps[0] = history.steps[0]._replace(target=target)


def _sized_target(source: Severity, shape: tuple[int, ...], width: float, length: float) -> Severity:
    """The severity of a crack of this mean width and total length. Neither can fall below the source's."""
    # The skeleton's distance to the background reaches the middle of the first pixel outside the crack.
    half_thickness = max(width / 2 + 0.25, source.half_thickness)
    share = max(length * _PIXELS_PER_LENGTH / math.prod(shape), source.length)
    if (half_thickness, share) == source[1:]:
        return source
    saturation = share / _PIXELS_PER_LENGTH * (2 * half_thickness - 0.5)
    if saturation > 0.5:
        raise RsnetError("a crack of that width and length would cover more than half of the photo; check their units")
    return Severity(saturation, half_thickness, share)


def check_seed(seed: int | Sequence[int]) -> None:
    parts = seed if isinstance(seed, list | tuple | np.ndarray) else [seed]
    if not all(isinstance(part, int | np.integer) and part >= 0 for part in parts):
        raise RsnetError(f"the seed must be a whole number of at least 0, not {seed}")


def check_request(stage: float, method: str = "full") -> None:
    if not STAGES[0] < stage <= STAGES[-1]:
        raise RsnetError(f"the target stage must be above {STAGES[0]} and at most {STAGES[-1]}, not {stage}")
    if method not in METHODS:
        raise unknown("method", method, METHODS)


def load_grower(source: files.PathLike | Grower | None = None) -> Grower:
    """Loads a run directory or a saved file. The default is the shipped model, trained on DeepCrack."""
    if isinstance(source, Grower):
        return source
    compile_cache.enable()
    workdir = Workdir(bundle.shipped_in("cracks")["deepcrack"] if source is None else source)
    if workdir.root.is_dir():
        header, checkpoint = bundle.restore_run(workdir, "crack generator")
        variables = checkpoint.best
    else:
        header, variables = weight_files.read_weights(workdir.root, "grower")
    # Version 1 stored neither the size of its photos nor their cracks' styles.
    stages = Stages(np.array(header["stages"]), header.get("pixels", Stages.pixels))
    return Grower(header["config"], variables, stages, np.reshape(header.get("styles", []), (-1, 4)))


def load_from_config(model: str) -> Grower:
    """Loads the grower that a config's field names: `shipped`, a run directory or a saved file."""
    return load_grower(None if model == "shipped" else model)
