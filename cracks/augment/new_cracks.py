"""Draws new cracks on any surface, from hairlines under a pixel wide to open gaps, with their labels."""

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from cracks.augment.strands import Style, draw_tree
from rsnet.ops.fusion import stored
from rsnet.pipeline.draws import Draws, Plane, Scalar, textures
from rsnet.pipeline.extras import Image, Label


def new_cracks(
    key: PRNGKeyArray, image: Image, label: Label, share: float = 0.4, widest: float = 40.0, networks: float = 0.12
) -> tuple[Image, Label]:
    """Draws a crack with up to two branches, or a network of cracks, each along a directional random walk.

    Args:
        key: A random key.
        image: The crop, from 0 to 1.
        label: Its label. The crack joins the first class.
        share: The share of crops that get a crack.
        widest: The largest mean width, in pixels. Most cracks are far narrower, down to half a pixel.
        networks: The share of those cracks that repeat side by side, and so break the surface into cells.
    """
    draw_key, walk_key, texture_key = jax.random.split(key, 3)
    draws, shape = Draws(draw_key), image.shape[:2]
    width = jnp.where(draws.chance(0.6), draws.log_uniform(0.5, 2.2), draws.log_uniform(1.5, widest))
    ragged, rubble = textures(texture_key, shape, [jnp.clip(0.6 * width, 2.7, 8), draws.log_uniform(3, 12)])
    style = Style(
        width=width * draws.chance(share),
        jaggedness=draws.uniform(0.05, 0.45),
        swelling=0.2,
        ragged=jnp.maximum(1 + 0.17 * ragged, 0.2),
        blur=draws.uniform(1.0, 2.2),
        branching=0.3,
        is_network=draws.chance(networks),
        label_margin=1.1,
        brush=2.4,
    )
    cover, wall, drawn = draw_tree(walk_key, draws, shape, style)
    return paint(draws, image, cover, wall * (1 - cover), rubble, width / style.blur), add_to_label(label, drawn)


def paint(draws: Draws, image: Image, cover: Plane, wall: Plane, rubble: Plane, resolved: Scalar) -> Image:
    """Darkens the crack, and lightens one wall. `resolved` is the crack's width over that of the camera's blur."""
    green = image[..., image.shape[2] // 2]
    roughness = jnp.abs(green[2:] - green[:-2]).mean() / (green.mean() + 0.05)
    # A crack that the surface's own texture would hide cannot be learnt, so the faintest one depends on that texture.
    faintest = jnp.clip(
        (0.04 + 1.7 * roughness) / jnp.minimum(resolved, 1) + jnp.minimum(0.1 * resolved, 0.35), 0, 0.75
    )
    depth = draws.log_uniform(faintest, 0.95) * (1 + draws.uniform(0.05, 0.3) * rubble)
    light = 1 - jnp.clip(depth, 0, 0.97) * cover + draws.chance(0.3) * draws.uniform(0, 0.3) * wall
    return jnp.clip(image * stored(lambda x: x, light)[..., None], 0, 1)


def add_to_label(label: Label, drawn: Plane) -> Label:
    return label.at[..., 0].max(drawn)
