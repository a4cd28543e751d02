"""One crack's growth through time, from which any moment can be read."""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float, PRNGKeyArray, PyTree
from PIL import Image

from cracks import tiling
from cracks.gan.step import Networks
from cracks.growth import thicken
from cracks.growth.surface import find_surface
from cracks.render.whole_photo import paint_photo
from cracks.severity import Severity, measure_severity
from rsnet import ops
from rsnet.data.images import Photo
from rsnet.data.masks import Mask
from rsnet.errors import RsnetError
from rsnet.ops.tiles import pad_to_bucket

_SURFACE_PIXELS = 400_000  # Materials are told apart in a copy of the photo with about this many pixels.


class Grown(NamedTuple):
    photo: Photo
    mask: Mask
    status: str  # "grown"; or "empty" or "already at stage", with the source unchanged.
    source: Severity
    target: Severity
    achieved: Severity


class Step(NamedTuple):
    """The growth from one whole stage to the next."""

    before: Mask
    ages: Float[np.ndarray, "h w"]  # When each pixel breaks, as a share of the step.
    source: Severity
    target: Severity


@dataclasses.dataclass
class History:
    """A crack from its own stage to a later one, from `Grower.history`. Each moment's mask holds all earlier ones.

    Attributes:
        start: The stage at which the growth starts.
    """

    networks: Networks
    variables: PyTree
    styles: Float[np.ndarray, "cracks 4"]
    photo: Photo
    source_mask: Mask
    source: Severity
    start: float
    key: PRNGKeyArray
    surface: Mask | None  # Where the crack may grow. None is the material that it lies on.
    ignored: Mask | None
    steps: list[Step] = dataclasses.field(default_factory=list)

    @property
    def end(self) -> float:
        """The last stage. It equals `start` for a crack that cannot grow."""
        return self.start + len(self.steps)

    def mask_at(self, stage: float) -> Mask:
        """The mask at a stage, which may be fractional."""
        if stage <= self.start or not self.steps:
            return self.source_mask
        step, share = self._locate(stage)
        # Only what touches the crack is kept, so the number of pieces cannot rise.
        grown = step.before | ((step.ages <= share) & self._allowed)
        return np.array(ops.connected_to(*map(pad_to_bucket, (step.before, grown))))[: len(grown), : grown.shape[1]]

    def at(self, stage: float) -> Grown:
        """The photo and the mask at a stage, which may be fractional."""
        if stage <= self.start or not self.steps:
            status = "already at stage" if self.source.saturation else "empty"
            return Grown(self.photo, self.source_mask, status, self.source, self.source, self.source)
        (step, share), mask = self._locate(stage), self.mask_at(stage)
        target = Severity(*(a + share * (b - a) for a, b in zip(step.source, step.target, strict=True)))
        achieved, masks = measure_severity(mask), (self.source_mask, mask, self._allowed)
        model, halves = (
            (self.networks, self.variables, self.styles),
            (self.source.half_thickness, achieved.half_thickness),
        )
        photo = paint_photo(*model, self.key, self.photo, *masks, halves)
        return Grown(photo, mask, "grown", self.source, target, achieved)

    def _locate(self, stage: float) -> tuple[Step, float]:
        """The step in which a stage lies, and the share of it that has passed."""
        if stage > self.end:
            raise RsnetError(f"this history ends at stage {self.end:g}, before {stage:g}")
        number = math.ceil(stage - self.start - 1e-9) - 1
        return self.steps[number], min(stage - self.start - number, 1)

    @functools.cached_property
    def _allowed(self) -> Mask:
        surface = self.surface
        if surface is None:
            factor = max(math.isqrt(self.source_mask.size // _SURFACE_PIXELS), 1)
            small, crack = np.asarray(Image.fromarray(self.photo).reduce(factor)), self.source_mask
            crack = tiling.shrink_mask(crack, factor)
            found = find_surface(*map(pad_to_bucket, (small.astype(np.float32), crack, np.ones_like(crack))))
            surface = _enlarge(np.asarray(found, np.float32), factor, self.source_mask.shape) > 0.5
        return surface if self.ignored is None else surface & ~self.ignored

    def add_step(self, before: Mask, source: Severity, target: Severity, method: str) -> None:
        """Grows the latest mask, `before`, whose severity is `source`, to `target`."""
        walk_key, noise_key = jax.random.split(jax.random.fold_in(self.key, math.floor(self.end)))
        factor = tiling.shrinkage(target.half_thickness)
        mask, allowed = tiling.shrink_mask(before, factor), tiling.shrink_mask(self._allowed, factor, np.all)
        small_source, small_target = measure_severity(mask) if factor > 1 else source, target.scaled(1 / factor)
        size, mask, allowed = np.array(mask.shape), pad_to_bucket(mask), pad_to_bucket(allowed)
        crack = jax.device_get(thicken.lengthen(method, walk_key, mask, allowed, size, small_source, small_target))
        if method in ("walk", "dilate"):  # The baselines make up in width for the length that they lack.
            small_target = small_target._replace(length=crack.skeleton.sum() / size.prod())

        def grow_tile(key: PRNGKeyArray, window: tiling.Window) -> jax.Array:
            part, severities = thicken.Lengthened(*(plane[window] for plane in crack)), (small_source, small_target)
            margin = thicken.thicken(self.networks, self.variables, method, key, part, allowed[window], *severities)
            return thicken.ages(part, margin)

        ages = tiling.blend_tiles(grow_tile, noise_key, crack.skeleton, np.broadcast_to(np.float32(2), mask.shape))
        self.steps.append(Step(before, _enlarge(ages, factor, before.shape), source, target))


def _enlarge(plane: Float[np.ndarray, "rows columns"], factor: int, shape: tuple[int, ...]) -> Float[np.ndarray, "h w"]:
    """Undoes the shrinking by `factor`, and the padding, of a plane that had this `shape`."""
    picture = Image.fromarray(plane[: -(-shape[0] // factor), : -(-shape[1] // factor)])
    box = 0, 0, shape[1] / factor, shape[0] / factor
    return np.asarray(picture.resize((shape[1], shape[0]), Image.Resampling.BILINEAR, box))
