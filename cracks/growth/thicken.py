"""Grows one mask on the device. Whole photos and training crops both go through here."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, PRNGKeyArray, PyTree

from cracks.gan import generator
from cracks.gan.step import Networks
from cracks.growth import calibration, walk
from cracks.severity import Severity
from rsnet import ops

METHODS = ("full", "uncalibrated", "walk", "dilate")


@functools.partial(jax.jit, static_argnames=("networks", "method"))
def grow_mask(
    networks: Networks,
    variables: PyTree,
    method: str,
    key: PRNGKeyArray,
    mask: Bool[Array, "h w"],
    inside: Bool[Array, "h w"],
    size: Int[Array, " 2"],
    source: Severity,
    target: Severity,
) -> Bool[Array, "h w"]:
    """Lengthens a crack by walks, and thickens it until it has the severity `target`.

    `inside` marks the real pixels of a padded `mask`, and `size` is their extent. `method` is one of `METHODS`.
    """
    walk_key, noise_key = jax.random.split(key)
    skeleton, lengthened = ops.skeletonize(mask), mask
    if method != "dilate":
        length = calibration.length_to_walk(source, target) if method == "full" else target.length
        paths = walk.walk(walk_key, mask, size, (length - source.length) * size.prod(), source.half_thickness)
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
        _, fine = networks.generator.apply(variables["generator"], jax.tree.map(lambda leaf: leaf[None], growth))
        distance, outline = growth.distance, generator.Outline(fine.radius[0], fine.roughness[0])
        if method == "full":
            outline = calibration.temper(outline, distance, target.half_thickness, size)

    def at_scale(log_scale: Array) -> Bool[Array, "h w"]:
        mask = lengthened | (inside & (outline.margin(distance, jnp.exp(log_scale)) > 0))
        if method == "full":
            mask |= inside & calibration.slivers(mask, target.half_thickness)
            mask = calibration.fill_slips(mask, distance, inside, target.half_thickness)
        # Only what touches the crack is kept, so the number of pieces cannot rise.
        return ops.connected_to(lengthened, mask)

    return at_scale(jnp.zeros(()) if method == "uncalibrated" else calibration.fit_scale(at_scale, inside, target))
