"""Paints a grown mask into one photo, on the device. Whole photos and training crops both go through here."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from cracks.gan import generator, renderer
from cracks.gan.step import Networks
from cracks.render import relief

_REPAINT_REACH = 12  # Old crack pixels this near to new ones are painted again, so that no seam runs inside.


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
    deepening = _deepening(*(half / magnification for half in half_thicknesses))
    image = (pixels - mean) / renderer.DEVIATION * inside[..., None]
    repaint = generator.distance_to(new & ~old, _REPAINT_REACH) <= _REPAINT_REACH
    moments = jnp.stack([mean, jnp.full(3, renderer.DEVIATION)])
    colour = _deepen(renderer.crack_colour(image, old), moments, deepening)
    canvas = renderer.make_canvas(canvas_key, image, new, repaint, inside, size, colour)
    painted = networks.renderer.apply(variables["renderer"], jax.tree.map(lambda leaf: leaf[None], canvas))[0]
    painted = jnp.where(canvas.hole[..., None] > 0, jnp.clip(painted * renderer.DEVIATION + mean, 0, 255), pixels)
    return relief.light_wall(relief_key, painted, pixels, new | ~inside, repaint & new, half_thicknesses[1])


def _deepening(before: Array, after: Array) -> Array:
    """How much a crack's optical depth grows with its half-thickness. A hairline is pale because it is blurred."""
    return jnp.maximum((1 + 2 / before**2) / (1 + 2 / after**2), 1)


def _deepen(colour: Float[Array, " 3"], moments: Float[Array, "2 3"], factor: Array) -> Float[Array, " 3"]:
    """Raises a standardised colour's brightness, as a share of the photo's mean, to the power `factor`."""
    mean, deviation = moments
    pixel = colour * deviation + mean
    share = jnp.clip(pixel.mean() / (mean.mean() + 1), 1e-3, 1)
    return (pixel * share ** (factor - 1) - mean) / deviation
