"""Paints a grown mask into one photo, on the device. Whole photos and training crops both go through here."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree

from cracks.gan import renderer
from cracks.gan.step import Networks
from cracks.growth.discs import distance_to
from rsnet.runtime import executables

_REPAINT_REACH = 12  # Old crack pixels this near to new ones are painted again, so that no seam runs inside.


@executables.jit("networks")
def paint(
    networks: Networks,
    variables: PyTree,
    key: PRNGKeyArray,
    pixels: Float[Array, "h w 3"],
    mean: Float[Array, " 3"],
    old: Bool[Array, "h w"],
    new: Bool[Array, "h w"],
    surface: Bool[Array, "h w"],
    look: renderer.Look,
) -> Float[Array, "h w 3"]:
    """The photo, from 0 to 255, with the crack `new` in place of `old`. Nothing changes off the `surface`."""
    image = (pixels - mean) / renderer.DEVIATION
    repaint = distance_to(new & ~old, _REPAINT_REACH) <= _REPAINT_REACH
    canvas = renderer.make_canvas(key, image, old, new, repaint, surface | old, look)
    painted = networks.renderer.apply(variables["renderer"], jax.tree.map(lambda leaf: leaf[None], canvas))[0]
    return jnp.where(canvas.hole[..., None] > 0, jnp.clip(painted * renderer.DEVIATION + mean, 0, 255), pixels)
