"""A trained CrackForward model: grows a photo and its mask to a later stage."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath
from jaxtyping import Array, ArrayLike, PRNGKeyArray, PyTree, UInt8

from cracks.gan.step import Networks
from cracks.growth.thicken import METHODS, grow_mask
from cracks.render.painting import paint
from cracks.severity import STAGES, Severity, Stages, measure_severity
from rsnet.data import images, masks
from rsnet.data.alignment import align
from rsnet.errors import RsnetError, unknown
from rsnet.inference import bundle
from rsnet.inference.model import compute_dtype
from rsnet.ops import tiles
from rsnet.runtime import compile_cache, files
from rsnet.runtime.workdir import Workdir

MAX_PIXELS = 16_000_000


class Grown(NamedTuple):
    photo: images.Photo
    mask: masks.Mask
    status: str  # "grown"; or "empty" or "already at stage", with the source unchanged.
    source: Severity
    target: Severity
    achieved: Severity


@dataclasses.dataclass(frozen=True)
class Grower:
    """A trained CrackForward model. Get one from `cracks.load_grower`."""

    config: Mapping[str, Any]
    variables: PyTree
    stages: Stages

    def grow(
        self,
        photo: ArrayLike,
        mask: ArrayLike,
        stage: int,
        seed: int | Sequence[int] = 0,
        method: str = "full",
        quantile: float | None = None,
    ) -> Grown:
        """Grows a crack to a later stage, in its mask and in its photo.

        Args:
            photo: The photo, (h, w) or (h, w, channels).
            mask: Its label, (h, w).
            stage: The stage to grow to, 2 or 3.
            seed: The same seed gives the same crack, also from `cracks grow`.
            method: For comparisons, `uncalibrated` is the network alone, `walk` thickens the walk by dilation, and
                `dilate` does not lengthen.
            quantile: Picks the target, from the stage's smallest crack at 0 to its largest at 1. By default the
                seed does.

        Returns:
            The grown photo and mask, with the severities of the source, the target and the result.
        """
        check_request(stage, method)
        if quantile is not None and not 0 <= quantile <= 1:
            raise RsnetError(f"the quantile must be from 0 to 1, not {quantile}")
        pixels = images.to_photo(images.Decoded(np.asarray(photo)))
        label = align(masks.from_array(mask, "mask"), pixels.shape, "mask", "the photo")
        if label.size > MAX_PIXELS:
            raise RsnetError(
                f"cracks grow in photos of at most {MAX_PIXELS // 10**6} megapixels; cut larger ones into tiles"
            )
        source = measure_severity(label)
        if not 0 < self.stages.stage(source) < stage:
            return Grown(pixels, label, "already at stage" if source.saturation else "empty", source, source, source)
        random = np.random.default_rng(seed)
        target = self.stages.draw_target(source, stage, random.uniform() if quantile is None else quantile)
        (height, width), inside = label.shape, tiles.pad_to_bucket(np.ones_like(label))
        shape_key, paint_key = map(jax.random.key, random.integers(2**31, size=2))
        size, padded, shared = np.array(label.shape), tiles.pad_to_bucket(label), (self.networks, self._on_device)
        grown = grow_mask(*shared, method, shape_key, padded, inside, size, source, target)
        painted = _paint(*shared, paint_key, tiles.pad_to_bucket(pixels), padded, grown, inside, size, source, target)
        grown_label = np.array(grown)[:height, :width]
        return Grown(
            np.array(painted)[:height, :width], grown_label, "grown", source, target, measure_severity(grown_label)
        )

    def grow_batch(
        self, photos: Sequence[ArrayLike], labels: Sequence[ArrayLike], stage: int, seed: int = 0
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
        header = {"config": self.config, "stages": self.stages.cracks.tolist()}
        bundle.write_weights(epath.Path(path), "grower", header, self.variables, half)


def check_request(stage: int, method: str = "full") -> None:
    if stage not in STAGES[1:]:
        raise unknown("target stage", stage, STAGES[1:])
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
        header, variables = bundle.read_weights(workdir.root, "grower")
    return Grower(header["config"], variables, Stages(np.array(header["stages"])))


@functools.partial(jax.jit, static_argnames="networks")
def _paint(
    networks: Networks,
    variables: PyTree,
    key: PRNGKeyArray,
    photo: UInt8[Array, "h w 3"],
    old: Array,
    new: Array,
    inside: Array,
    size: Array,
    source: Severity,
    target: Severity,
) -> UInt8[Array, "h w 3"]:
    pixels = photo.astype(jnp.float32)
    mean = pixels.sum(axis=1).sum(axis=0) / size.prod()  # The padding is zero.
    halves = source.half_thickness, target.half_thickness
    painted = paint(networks, variables, key, pixels, mean, old, new, inside, size, halves)
    return jnp.round(painted).astype(jnp.uint8)
