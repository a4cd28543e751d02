"""An augmentation that adds spots which are not vessels to a crop of a fundus photo."""

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from rsnet.ops.fusion import stored
from rsnet.pipeline.draws import Draws, textures
from rsnet.pipeline.extras import Image, Label

_BLOOD = (0.45, 1.0, 0.7)  # How strongly it absorbs red, green and blue.
_EXUDATE = (0.5, 1.0, 0.6)


def lesions(key: PRNGKeyArray, image: Image, label: Label, share: float = 0.25) -> tuple[Image, Label]:
    """Adds dark spots like haemorrhages, bright ones like exudates, and uneven light.

    Args:
        key: A random key.
        image: An RGB crop, from 0 to 1.
        label: Its label, which is returned unchanged, since the vessels stay visible.
        share: The share of crops that get each kind of spot.
    """
    draw_key, texture_key = jax.random.split(key)
    draws = Draws(draw_key)
    grains = [draws.log_uniform(5, 30), draws.log_uniform(4, 24), 4.0, draws.log_uniform(25, 90)]
    dark, bright, ragged, light = textures(texture_key, image.shape, grains)

    def spots(field: jax.Array, strongest: float) -> jax.Array:
        edge = (field + draws.uniform(0, 0.3) * ragged - draws.uniform(1.0, 2.0)) * draws.log_uniform(1.5, 6)
        return draws.chance(share) * draws.uniform(0.1, strongest) * jnp.clip(edge, 0, 1)

    planes = jnp.stack([spots(dark, 0.5), spots(bright, 0.6), draws.chance(0.4) * draws.uniform(0, 0.15) * light], 2)
    log_gain = stored(lambda x: x, planes) @ jnp.array([[-value for value in _BLOOD], _EXUDATE, (1.0, 1.0, 1.0)])
    return jnp.clip(image * jnp.exp(log_gain), 0, 1), label
