"""Gives a wide painted crack depth. The renderer alone fills it evenly, like tar."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from cracks.gan.generator import distance_to, smooth_noise

_DEEPEST = 15
_LEAST_SHADOW = 2.0  # In pixels, so that a thin crack lies wholly in shadow.
_BRIGHTEST = 0.75  # Of the wall, as a share of the surface.


def light_wall(
    key: PRNGKeyArray,
    painted: Float[Array, "h w 3"],
    photo: Float[Array, "h w 3"],
    mask: Bool[Array, "h w"],
    repainted: Bool[Array, "h w"],
    half_thickness: Array,
) -> Float[Array, "h w 3"]:
    """One edge casts a shadow across the crack. Beyond it lies rough, dim rubble, made of the surface that was there.

    The old crack stays dark within that rubble, as the deepest part.
    """
    draw_key, noise_key = jax.random.split(key)
    angle, length, brightness, gloom = jax.random.uniform(draw_key, (4,))
    shadow = _LEAST_SHADOW + (0.1 + 0.9 * length) * half_thickness
    shift = jnp.round(shadow * jnp.stack([jnp.cos(2 * jnp.pi * angle), jnp.sin(2 * jnp.pi * angle)])).astype(int)
    rows, columns = (jnp.clip(jnp.arange(side) + shift[axis], 0, side - 1) for axis, side in enumerate(mask.shape))
    depth = distance_to(~mask, _DEEPEST)
    broad, middle, fine = jnp.unstack(smooth_noise(noise_key, mask.shape, (24, 7, 3)), axis=2)
    lit = jnp.clip((depth[rows][:, columns] - 1) / 3 + 0.3 * broad + 0.15 * middle, 0, 1)
    strength = repainted * jnp.clip((half_thickness - 1.5) / 2, 0, 1)
    lit *= strength * jnp.clip(depth / 2, 0, 1)
    optical_depth = strength * (0.2 + gloom) * jnp.clip((depth - 1) / 4, 0, 1) * jnp.exp(0.25 * (middle - fine))
    painted *= jnp.exp(-optical_depth)[..., None]
    rubble = jnp.minimum(_BRIGHTEST * (0.2 + 0.8 * brightness**1.5) * jnp.exp(0.15 * (broad + fine) + 0.25 * middle), 1)
    return painted + lit[..., None] * jnp.maximum(photo * rubble[..., None] - painted, 0)
