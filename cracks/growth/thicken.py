"""The two halves of a crack's growth, on the device. Whole photos and training crops both go through here."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from cracks.gan import generator
from cracks.gan.step import Networks
from cracks.growth import tips, walk
from cracks.growth.discs import distance_to, nearest_disc
from cracks.severity import Severity, severity_of
from rsnet.runtime import executables

METHODS = ("full", "uncalibrated", "walk", "dilate")
_BISECTIONS = 7
_LATEST_TIP = 0.9  # The walks end at this share of a step, so that their last pixels have time to widen.


class Lengthened(NamedTuple):
    """A crack with its new paths."""

    mask: Bool[Array, "h w"]  # The source alone.
    skeleton: Bool[Array, "h w"]  # The source's, and the paths.
    progress: Float[Array, "h w"]  # When the walk reached each new pixel, from 0 to 1. It is 0 off the paths.


@executables.jit("method")
def lengthen(
    method: str,
    key: PRNGKeyArray,
    mask: Bool[Array, "h w"],
    surface: Bool[Array, "h w"],
    size: Int[Array, " 2"],
    source: Severity,
    target: Severity,
) -> Lengthened:
    """Walks on `surface` until the skeleton has the target's length. `size` is the extent of a padded `mask`."""
    skeleton = tips.backbone(mask)
    if method == "dilate":
        return Lengthened(mask, skeleton, jnp.zeros(mask.shape))
    gap = target.length * size.prod() - skeleton.sum()
    paths = walk.walk(key, mask, size, gap, source.half_thickness, surface, target.half_thickness)
    progress = walk.draw(paths, mask.shape)
    return Lengthened(mask, skeleton | (progress > 0), progress * ~mask)


@executables.jit("networks", "method")
def thicken(
    networks: Networks,
    variables: PyTree,
    method: str,
    key: PRNGKeyArray,
    crack: Lengthened,
    surface: Bool[Array, "h w"],
    source: Severity,
    target: Severity,
) -> Float[Array, "h w"]:
    """How far inside the grown crack each pixel lies, in pixels. It is negative outside, and off the `surface`.

    Only the target's half-thickness and its area per skeleton pixel count, so a part of a photo can grow by itself.
    """
    if method in ("walk", "dilate"):
        margin = _dilate(crack, surface, source, target)
    else:
        before, after = (jnp.stack([s.half_thickness, s.saturation / s.length]) for s in (source, target))
        growth = generator.describe(key, crack.mask, crack.skeleton, before, after)
        _, fine = networks.generator.apply(variables["generator"], jax.tree.map(lambda leaf: leaf[None], growth))
        margin = fine.margin[0]
    return jnp.where(crack.mask | crack.skeleton, jnp.maximum(margin, 0.5), jnp.where(surface, margin, -0.5))


def _dilate(crack: Lengthened, surface: Bool[Array, "h w"], source: Severity, target: Severity) -> Float[Array, "h w"]:
    """The baseline. Bisection finds the radius at which area times half-thickness is the target's."""
    # New paths are first brought to the source's thickness, so that both dilate alike.
    distance = jnp.minimum(distance_to(crack.mask) + source.half_thickness, distance_to(crack.progress > 0) + 0.5)
    wanted = target.saturation / target.length * crack.skeleton.sum() * target.half_thickness

    def bisect(step: int, radius: Array) -> Array:
        mask = crack.mask | crack.skeleton | (surface & (distance < radius))
        is_too_large = mask.sum() * severity_of(mask, jnp.ones_like(mask)).half_thickness > wanted
        return radius * jnp.exp(jnp.where(is_too_large, -0.5, 0.5) / 2**step)

    return jax.lax.fori_loop(0, _BISECTIONS, bisect, jnp.float32(target.half_thickness)) - distance


@executables.jit()
def ages(crack: Lengthened, margin: Float[Array, "h w"]) -> Float[Array, "h w"]:
    """When each pixel breaks: at 0 in the source, by 1 in the grown crack, and between 1 and 2 outside it.

    A path appears as it is walked, and the crack then widens at a steady pace from there to its outline.
    """
    index, distance = nearest_disc(crack.mask | crack.skeleton)
    start = _LATEST_TIP * crack.progress.ravel()[index]
    return jnp.minimum(start + (1 - start) * distance / jnp.maximum(distance + margin, 1e-3), 2)
