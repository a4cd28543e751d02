"""Draws small vessel trees into a fundus photo, along the same walks as cracks."""

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from cracks.augment.new_cracks import add_to_label
from cracks.augment.strands import Style, draw_tree
from rsnet.pipeline.draws import Draws
from rsnet.pipeline.extras import Image, Label

_ABSORPTION = (0.4, 1.0, 0.6)  # Blood takes more green light than red or blue.


def new_vessels(key: PRNGKeyArray, image: Image, label: Label, share: float = 0.4) -> tuple[Image, Label]:
    """Draws a smooth, faint vessel of 1 to 5 pixels, with up to two branches.

    Args:
        key: A random key.
        image: An RGB crop, from 0 to 1.
        label: Its label. The vessel joins the first class.
        share: The share of crops that get one.
    """
    draw_key, walk_key = jax.random.split(key)
    draws = Draws(draw_key)
    width, blur = draws.log_uniform(1, 5), draws.uniform(1.8, 3.2)
    style = Style(width * draws.chance(share), 0.0, 0.05, 1.0, blur, 0.7, False, label_margin=0.5, brush=2.0)
    cover, _, drawn = draw_tree(walk_key, draws, image.shape[:2], style)
    light = 1 - draws.log_uniform(0.06, 0.22) * cover[..., None] * jnp.array(_ABSORPTION)
    return image * light, add_to_label(label, drawn)
