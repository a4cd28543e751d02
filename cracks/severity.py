"""How severe a crack is, and the three stages."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from rsnet import ops
from rsnet.data.dataset import Dataset, DataSource, open_dataset
from rsnet.data.masks import Mask
from rsnet.data.options import DataOptions
from rsnet.errors import RsnetError
from rsnet.ops import tiles
from rsnet.runtime import compile_cache, executables, files

STAGES = (1, 2, 3)
_SLACK = 0.08  # A target this much shorter or thinner than the source is e times less likely.
_LENGTH_SPREAD = 0.15  # So is one whose length differs by this share.
_SCALINGS = 100
_UNKNOWN_PIXELS = 4_000_000


class Severity(NamedTuple):
    saturation: Any  # The share of crack pixels.
    half_thickness: Any  # The mean distance from the skeleton to the background, in pixels.
    length: Any  # The share of skeleton pixels.

    def scaled(self, factor: float) -> "Severity":
        """The same crack's severity in a photo that is enlarged by `factor`."""
        return Severity(self.saturation, self.half_thickness * factor, self.length / factor)


@executables.jit()
def severity_of(mask: Bool[Array, "h w"], inside: Bool[Array, "h w"]) -> Severity:
    """`inside` marks the real pixels of a padded mask. An empty mask is all zeros."""
    skeleton, area = ops.skeletonize(mask), jnp.maximum(inside.sum(), 1)
    depth = jnp.minimum(ops.distance_transform(mask | ~inside), min(mask.shape))
    return Severity(mask.sum() / area, (depth * skeleton).sum() / jnp.maximum(skeleton.sum(), 1), skeleton.sum() / area)


def measure_severity(mask: Mask) -> Severity:
    inside = tiles.pad_to_bucket(np.ones_like(mask))
    return Severity(*map(float, jax.device_get(severity_of(tiles.pad_to_bucket(mask), inside))))


@dataclasses.dataclass(frozen=True)
class Stages:
    """Thirds of the severity score, fitted on a set of cracks and stored with a model."""

    cracks: Float[np.ndarray, "n 3"]  # Each one's severity.
    pixels: int = _UNKNOWN_PIXELS  # In a typical one of their photos.

    @classmethod
    def fit(cls, severities: Sequence[Severity], pixels: int = _UNKNOWN_PIXELS) -> "Stages":
        stages = cls(np.array([severity for severity in severities if severity.saturation]).reshape(-1, 3), pixels)
        if len(stages.cracks) < 3 or not all(len(stages.members(stage)) for stage in STAGES):
            raise RsnetError("three stages need at least three training masks with cracks of different severity")
        return stages

    def for_photo(self, shape: tuple[int, ...]) -> "Stages":
        """The stages for a photo of this shape. One with at least twice the usual sides counts as an enlargement."""
        factor = max(math.isqrt(shape[0] * shape[1] // self.pixels), 1)
        return Stages(np.stack(Severity(*self.cracks.T).scaled(factor), axis=1), self.pixels * factor**2)

    def score(self, severity: Severity | np.ndarray) -> Any:
        """The mean of saturation and half-thickness, each scaled to the fitted range."""
        fitted = self.cracks[:, :2]
        return ((np.asarray(severity)[..., :2] - fitted.min(axis=0)) / np.maximum(np.ptp(fitted, axis=0), 1e-9)).mean(
            axis=-1
        )

    @functools.cached_property
    def cuts(self) -> Float[np.ndarray, " 2"]:
        return np.percentile(self.score(self.cracks), [33, 66])

    def stage(self, severity: Severity) -> int:
        """1 to 3, or 0 without a crack."""
        return 1 + int((self.score(severity) > self.cuts).sum()) if severity.saturation else 0

    def members(self, stage: int) -> Float[np.ndarray, "m 3"]:
        return self.cracks[1 + (self.score(self.cracks)[:, None] > self.cuts).sum(axis=1) == stage]

    def draw_target(self, source: Severity, stage: int, quantile: float) -> Severity:
        """A real crack of `stage`. A uniform `quantile` gives results that stage's spread as well as its mean.

        A crack cannot get shorter or thinner, so such targets are unlikely. Nor should a short one take a long
        target: it would sprout branches, and leave the short targets to long cracks. Sinkhorn's scaling then keeps
        every target equally likely over the fitted cracks of the stage before.
        """
        later = self.members(stage)
        later = later[later[:, 0].argsort()]
        sizes = np.vstack([self.members(stage - 1), source])[:, None, 1:]
        gaps = np.log(sizes / later[:, 1:])
        cost = np.maximum(gaps, 0).sum(axis=2) / _SLACK + (gaps[..., 1] / _LENGTH_SPREAD) ** 2
        odds, scale = np.exp(-np.minimum(cost - cost.min(axis=1, keepdims=True), 80)), np.ones(len(later))
        for _ in range(_SCALINGS):
            scale = 1 / (odds[:-1].T @ (1 / (odds[:-1] @ scale)))
        chances = (odds[-1] * scale).cumsum()
        saturation, half_thickness, length = map(float, later[np.searchsorted(chances, quantile * chances[-1])])
        # A source that is too long all the same cannot have both the area and the width, and misses each as much.
        excess = max(source.length / length, 1)
        half_thickness, ratio = max(half_thickness / excess**0.5, source.half_thickness), saturation / half_thickness
        return Severity(ratio * half_thickness * excess, half_thickness, length * excess)


def typical_pixels(dataset: Dataset, indices: Sequence[int]) -> int:
    return int(np.median([dataset.facts[index].height * dataset.facts[index].width for index in indices]))


def training_indices(dataset: Dataset) -> list[int]:
    """The images that the set does not hold out."""
    return [index for index, sample in enumerate(dataset.samples) if sample.split in ("train", None)]


def select(dataset: Dataset, split: str) -> list[int]:
    chosen = [index for index, sample in enumerate(dataset.samples) if split in ("all", sample.split or "train")]
    if not chosen:
        raise RsnetError(f"the data has no {split} images; use --split all")
    return chosen


def measure_set(dataset: Dataset, indices: Sequence[int]) -> list[Severity]:
    return files.map_all(lambda index: measure_severity(dataset[index].label), indices)


def open_cracks(data: DataSource, foreground: str = "", **reading: Any) -> Dataset:
    """Opens a set of crack photos, which have no field of view. `reading` holds further fields of `DataOptions`."""
    return open_dataset(data, DataOptions(fundus="no", foreground=foreground, **reading))


def stages(data: DataSource, foreground: str = "", **reading: Any) -> dict[str, Any]:
    """Measures how severe each crack of a data set is.

    Args:
        data: The data set.
        foreground: Which label values are cracks, where that is ambiguous.
        **reading: `line_width` and `skip_unlabelled`, as in a config's `data` section.

    Returns:
        `images`, with each image's severity and stage, and `stages`, the table that was fitted on the training images.
    """
    compile_cache.enable()
    dataset = open_cracks(data, foreground, **reading)
    severities = measure_set(dataset, range(len(dataset)))
    fitted = Stages.fit([severities[index] for index in training_indices(dataset) or range(len(dataset))])
    rows: list[dict[str, Any]] = [
        {"image": sample.name, "split": sample.split, "stage": fitted.stage(found), "score": float(fitted.score(found))}
        | found._asdict()
        for sample, found in zip(dataset.samples, severities, strict=True)
    ]
    groups = sorted({(row["split"] or "", row["stage"]) for row in rows})
    table = [
        {"split": split or None, "stage": stage, "images": len(own)}
        | {
            f"{name}{suffix}": float(summary([row[name] for row in own]))
            for name in Severity._fields[:2]
            for suffix, summary in (("", np.mean), ("_sd", np.std))
        }
        for split, stage in groups
        for own in [[row for row in rows if (row["split"] or "", row["stage"]) == (split, stage)]]
    ]
    return files.stamp("stages", {"cuts": fitted.cuts.tolist(), "stages": table, "images": rows})
