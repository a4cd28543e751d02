"""A trained CrackForward model: grows a photo and its mask to a later stage."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath
from jaxtyping import Array, ArrayLike, Bool, PRNGKeyArray, PyTree, UInt8

from cracks import calibration
from cracks.gan import generator, renderer
from cracks.gan.step import Networks
from cracks.growth import walk
from cracks.severity import STAGES, Severity, Stages, measure_severity
from rsnet import files, ops, parallel
from rsnet.data import images, masks, preprocessing
from rsnet.data.dataset import align
from rsnet.errors import RsnetError, unknown
from rsnet.inference import bundle
from rsnet.inference.model import compute_dtype
from rsnet.ops import tiles
from rsnet.workdir import Workdir

METHODS = ("full", "uncalibrated", "walk", "dilate")
MAX_PIXELS = 16_000_000
_REPAINT_REACH = 12  # Old crack pixels this near to new ones are painted again, so that no seam runs inside.


class Grown(NamedTuple):
    photo: images.Photo
    mask: masks.Mask
    status: str  # "grown"; or "empty" or "already at stage", with the source unchanged.
    source: Severity
    target: Severity
    achieved: Severity


@dataclasses.dataclass(frozen=True)
class Grower:
    """Get one from `cracks.load_grower`."""

    config: Mapping[str, Any]
    variables: PyTree
    stages: Stages

    def grow(
        self, photo: ArrayLike, mask: ArrayLike, stage: int, seed: int | Sequence[int] = 0, method: str = "full"
    ) -> Grown:
        """The same seed gives the same crack.

        For comparisons, `method` can drop the calibration, thicken the `walk` by dilation, or only `dilate`.
        """
        check_request(stage, method)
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
        target = self.stages.draw_target(source, stage, random)
        networks = Networks.from_config(self.config["model"], compute_dtype(self.config["train"]["precision"]))
        words, moments, (height, width), inside = preprocessing.prepare(preprocessing.Preprocessing(), pixels, None)
        shape_seed, paint_seed = random.integers(2**31, size=2)
        size, padded = np.array(label.shape), tiles.pad_to_bucket(label)
        grown = _grow_mask(
            networks, method, self._on_device, jax.random.key(shape_seed), padded, inside, size, source, target
        )
        deepening = calibration.deepening(source.half_thickness, target.half_thickness)
        painted = _paint(
            networks,
            self._on_device,
            jax.random.key(paint_seed),
            words,
            moments,
            padded,
            grown,
            inside,
            size,
            deepening,
        )
        grown_label = np.array(grown)[:height, :width]
        return Grown(
            np.array(painted)[:height, :width], grown_label, "grown", source, target, measure_severity(grown_label)
        )

    def grow_batch(
        self, photos: Sequence[ArrayLike], labels: Sequence[ArrayLike], stage: int, seed: int = 0
    ) -> list[Grown]:
        """Item i is `grow(..., seed=(seed, i))`. Sizes may differ."""
        pairs = enumerate(zip(photos, labels, strict=True))
        return files.map_all(lambda item: self.grow(*item[1], stage, (seed, item[0])), pairs)

    @functools.cached_property
    def _on_device(self) -> PyTree:
        return jax.device_put(self.variables)

    def save(self, path: files.PathLike, half: bool = False) -> None:
        """Writes one file that `load_grower` reads."""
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
    parallel.cache_compilations()
    workdir = Workdir(bundle.shipped_in("cracks")["deepcrack"] if source is None else source)
    if workdir.root.is_dir():
        header, checkpoint = bundle.restore_run(workdir, "crack generator")
        variables = checkpoint.best
    else:
        header, variables = bundle.read_weights(workdir.root, "grower")
    return Grower(header["config"], variables, Stages(np.array(header["stages"])))


def _batch_of_one(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: leaf[None], tree)


@functools.partial(jax.jit, static_argnames=("networks", "method"))
def _grow_mask(
    networks: Networks,
    method: str,
    variables: PyTree,
    key: PRNGKeyArray,
    mask: Bool[Array, "h w"],
    inside: Bool[Array, "h w"],
    size: Array,
    source: Severity,
    target: Severity,
) -> Bool[Array, "h w"]:
    walk_key, noise_key = jax.random.split(key)
    skeleton, lengthened = ops.skeletonize(mask), mask
    if method != "dilate":
        paths = walk.walk(walk_key, mask, size, (target.length - source.length) * size.prod(), source.half_thickness)
        skeleton, lengthened = (base | walk.draw(paths, mask.shape) for base in (skeleton, mask))
    if method in ("walk", "dilate"):
        # New paths are first brought to the source's thickness, so that both dilate alike.
        distance = jnp.minimum(
            generator.distance_to(mask), generator.distance_to(skeleton & ~mask) - source.half_thickness + 0.5
        )
        outline = generator.Outline(target.half_thickness, -source.half_thickness)
    else:
        before, after = (jnp.stack([s.half_thickness, s.saturation / s.length]) for s in (source, target))
        growth = generator.describe(noise_key, mask, skeleton, before, after)
        _, fine = networks.generator.apply(variables["generator"], _batch_of_one(growth))
        distance, outline = growth.distance, generator.Outline(fine.radius[0], fine.roughness[0])
        if method == "full":
            outline = calibration.temper(outline, distance, target.half_thickness, size)

    def at_scale(log_scale: Array) -> Bool[Array, "h w"]:
        mask = lengthened | (inside & (outline.margin(distance, jnp.exp(log_scale)) > 0))
        if method == "full":
            mask = calibration.fill_slips(mask, distance, inside, target.half_thickness)
        # Only what touches the crack is kept, so the number of pieces cannot rise.
        return ops.connected_to(lengthened, mask)

    return at_scale(jnp.zeros(()) if method == "uncalibrated" else calibration.fit_scale(at_scale, inside, target))


@functools.partial(jax.jit, static_argnames="networks")
def _paint(
    networks: Networks,
    variables: PyTree,
    key: PRNGKeyArray,
    words: Array,
    moments: Array,
    old: Array,
    new: Array,
    inside: Array,
    size: Array,
    deepening: float,
) -> UInt8[Array, "h w 3"]:
    moments = moments.at[1].set(renderer.DEVIATION)
    image = preprocessing.standardise(words, moments)
    repaint = generator.distance_to(new & ~old, _REPAINT_REACH) <= _REPAINT_REACH
    colour = calibration.deepen(renderer.crack_colour(image, old), moments, deepening)
    canvas = renderer.make_canvas(key, image, new, repaint, inside, size, colour)
    painted = networks.renderer.apply(variables["renderer"], _batch_of_one(canvas))[0]
    return jnp.clip(jnp.round(painted * moments[1] + moments[0]), 0, 255).astype(jnp.uint8)
