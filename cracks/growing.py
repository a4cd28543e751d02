"""Grows one mask and paints one photo, on the device. Whole photos and training crops both go through here."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from cracks.gan import generator, renderer
from cracks.gan.step import Networks
from cracks.growth import calibration, walk
from cracks.render import relief
from cracks.severity import Severity
from rsnet import ops

METHODS = ("full", "uncalibrated", "walk", "dilate")
_REPAINT_REACH = 12  # Old crack pixels this near to new ones are painted again, so that no seam runs inside.


def _batch_of_one(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: leaf[None], tree)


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
        _, fine = networks.generator.apply(variables["generator"], _batch_of_one(growth))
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


def paint(
    networks: Networks,
    variables: PyTree,
    key: PRNGKeyArray,
    pixels: Float[Array, "h w 3"],
    mean: Float[Array, " 3"],
    old: Bool[Array, "h w"],
    new: Bool[Array, "h w"],
    inside: Bool[Array, "h w"],
    size: Int[Array, " 2"],
    half_thicknesses: tuple[Array, Array],
    magnification: Array | float = 1.0,
) -> Float[Array, "h w 3"]:
    """`pixels` and the result are from 0 to 255, and `mean` is the whole photo's.

    `half_thicknesses` are the old and the new crack's, in pixels that were enlarged by `magnification`.
    """
    canvas_key, relief_key = jax.random.split(key)
    deepening = calibration.deepening(*(half / magnification for half in half_thicknesses))
    image = (pixels - mean) / renderer.DEVIATION * inside[..., None]
    repaint = generator.distance_to(new & ~old, _REPAINT_REACH) <= _REPAINT_REACH
    moments = jnp.stack([mean, jnp.full(3, renderer.DEVIATION)])
    colour = calibration.deepen(renderer.crack_colour(image, old), moments, deepening)
    canvas = renderer.make_canvas(canvas_key, image, new, repaint, inside, size, colour)
    painted = networks.renderer.apply(variables["renderer"], _batch_of_one(canvas))[0]
    painted = jnp.where(canvas.hole[..., None] > 0, jnp.clip(painted * renderer.DEVIATION + mean, 0, 255), pixels)
    return relief.light_wall(relief_key, painted, pixels, new | ~inside, repaint & new, half_thicknesses[1])
