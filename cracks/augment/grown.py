"""Grows the cracks in a segmenter's training crops, on the device, so that every batch has new ones."""

from typing import Any

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from cracks.gan.step import Networks
from cracks.grower import Grower
from cracks.growth.surface import find_surface
from cracks.growth.thicken import lengthen, thicken
from cracks.render import looks
from cracks.render.painting import paint
from cracks.severity import STAGES, Severity, Stages, severity_of
from rsnet import ops
from rsnet.ops.tiles import round_up
from rsnet.pipeline.augment import Crop

_LEAST_THICKENING = 1.2


@flax.struct.dataclass
class CropGrower:
    """An `augment.Editor`. A crop with no crack, or with one as thick as every target, stays as it is."""

    variables: PyTree
    styles: Float[Array, "cracks 4"]
    targets: Float[Array, "n 3"]  # Severities to grow to.
    lengthening: Float[Array, ""]  # How much longer than a mild crack they are, on average.
    networks: Networks = flax.struct.field(pytree_node=False)
    method: str = flax.struct.field(pytree_node=False)
    share: float = flax.struct.field(pytree_node=False)
    contrast: str = flax.struct.field(pytree_node=False)  # As in the config's `input`.

    @classmethod
    def make(cls, grower: Grower, stages: Stages, method: str, share: float, contrast: str) -> "CropGrower":
        """The targets are the later stages of `stages`."""
        later = np.concatenate([stages.members(stage) for stage in STAGES[1:]]).astype(np.float32)
        later = np.resize(later, (round_up(len(later), 1024), 3))  # Few shapes, so that runs share compiled code.
        lengthening = np.maximum(later[:, 2].mean() / stages.members(STAGES[0])[:, 2].mean() - 1, 0, dtype=np.float32)
        arrays: Any = grower.styles.astype(np.float32), later, lengthening
        return cls(grower.variables, *arrays, grower.networks, method, share, contrast)  # type: ignore[call-arg]

    def __call__(self, key: PRNGKeyArray, crop: Crop, moments: Float[Array, "2 3"], magnification: Array) -> Crop:
        target_key, length_key, walk_key, shape_key, look_key, paint_key = jax.random.split(key, 6)
        mask, inside = crop.label[..., 0] > 0.5, crop.valid[..., 0] > 0.5
        size = jnp.array(mask.shape)
        source = Severity(*(jnp.maximum(value, 1e-6) for value in severity_of(mask, inside)))
        is_thicker = self.targets[:, 1] * magnification > _LEAST_THICKENING * source.half_thickness
        drawn = Severity(*self.targets[(is_thicker + jax.random.uniform(target_key, is_thicker.shape)).argmax()])
        # A crop holds only part of a crack, so it takes the target's width but not its length.
        length = source.length * (1 + 2 * self.lengthening * jax.random.uniform(length_key))
        target = Severity(
            length * drawn.saturation / drawn.length * magnification, drawn.half_thickness * magnification, length
        )
        shared, photo = (self.networks, self.variables), crop.image * moments[1] + moments[0]
        surface = find_surface(photo, mask, inside)
        crack = lengthen(self.method, walk_key, mask, surface, size, source, target)
        grown = ops.connected_to(mask, thicken(*shared, self.method, shape_key, crack, surface, source, target) > 0)
        halves = source.half_thickness / magnification, drawn.half_thickness
        look = looks.widen(look_key, looks.measure(photo, moments[0], mask), moments[0], self.styles, *halves)
        pixels = paint(*shared, paint_key, photo, moments[0], mask, grown, surface, look)
        image = (pixels - moments[0]) / moments[1]

        if self.contrast == "spread":  # A larger crack moves the whole photo's mean and widens its spread.
            added = drawn.saturation * (grown & ~mask).sum() / jnp.maximum(grown.sum(), 1)
            colour = (image * grown[..., None]).sum(axis=(0, 1)) / jnp.maximum(grown.sum(), 1)
            image = (image - added * colour) * jax.lax.rsqrt((1 - added) * (1 + added * colour**2))

        thin, skeleton = (
            mark[..., None].astype(jnp.float32) for mark in (ops.width_bins(grown) == 1, ops.skeletonize(grown))
        )
        edited = Crop(image, jnp.maximum(crop.label, grown[..., None]), crop.valid, thin, skeleton)
        return jax.tree.map(lambda new, old: jnp.where(mask.any() & is_thicker.any(), new, old), edited, crop)
