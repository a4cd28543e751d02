"""Draws things that look like cracks to a network that has seen only cracks."""

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from rsnet.ops.fusion import stored
from rsnet.pipeline.draws import Draws, Plane, line_cover, textures, turned_axes
from rsnet.pipeline.extras import Image, Label


def distractors(key: PRNGKeyArray, image: Image, label: Label, share: float = 0.1) -> tuple[Image, Label]:
    """Adds joints, cables, paint, shadows, dappled shade, pores, gravel, borders and sky, none of which is labelled.

    Args:
        key: A random key.
        image: The crop, from 0 to 1.
        label: Its label. Whatever a border or the sky hides leaves it.
        share: The share of crops that get each kind.
    """
    draw_key, texture_key = jax.random.split(key)
    draws, shape, channels = Draws(draw_key), image.shape[:2], image.shape[2]
    grains = [draws.log_uniform(2.7, 10), draws.log_uniform(3.5, 11), draws.log_uniform(8, 40), 3.0]
    pores, stones, blotches, fine = textures(texture_key, shape, grains)

    def offset_from_line(bend: float = 0.0) -> Plane:
        """The distance from a random line, which is upright or level half of the time, as built things are."""
        angle = jnp.where(draws.chance(0.5), jnp.round(draws.uniform(0, 4)) * jnp.pi / 2, draws.uniform(0, 2 * jnp.pi))
        along, across = turned_axes(shape, (draws.uniform(0, shape[0]), draws.uniform(0, shape[1])), angle)
        return across + draws.uniform(-bend, bend) * along**2

    # A joint or a formwork line is straight, often beside a step in brightness. A cable is smooth, and may sag.
    joint, width = offset_from_line() + draws.uniform(0, 0.25) * fine, draws.log_uniform(0.8, 12)
    plank = jnp.where(draws.chance(0.35), draws.log_uniform(25, 120) + 4 * width, 1e5)  # Formwork repeats.
    joint -= plank * jnp.round(joint / plank)
    groove = draws.log_uniform(0.08, 0.85) * line_cover(joint, width, draws.uniform(1, 3)) * (1 + 0.12 * blotches)
    step = draws.uniform(-0.15, 0.15) * jnp.clip(joint, 0, 1) * (1 - 2 * joint / plank)
    light = 1 - draws.chance(1.6 * share) * (groove + step)
    cable = line_cover(offset_from_line(0.003), draws.log_uniform(1.2, 9), 1.3)
    light *= 1 - draws.chance(0.6 * share) * draws.uniform(0.3, 0.9) * cable

    # Shadows and streaks of dirt have softer edges than a crack, and leave the surface's texture visible.
    edge = offset_from_line(0.003) + draws.uniform(0, 6) * blotches * draws.chance(0.5)
    shadow = line_cover(edge, draws.log_uniform(10, 300), draws.log_uniform(3, 16))
    light *= 1 - draws.chance(share) * draws.uniform(0.2, 0.65) * shadow
    # Leaves cast dappled shadows, and twigs winding ones. The sun's disc blurs both.
    leaves, softness = blotches + 0.45 * stones + 0.2 * pores, draws.uniform(0.35, 1.2)
    dapple = jnp.clip((leaves - draws.uniform(-0.3, 1.3)) / softness, 0, 1)
    twigs = draws.chance(0.5) * 0.6 * jnp.exp(-((blotches / draws.uniform(0.15, 0.3)) ** 2))
    light *= 1 - draws.chance(0.8 * share) * draws.uniform(0.3, 0.65) * jnp.maximum(dapple, twigs)

    holes = jnp.clip((pores + 0.2 * fine - draws.uniform(1.6, 2.6)) * 3, 0, 1)
    light *= 1 - draws.chance(1.3 * share) * draws.uniform(0.3, 0.85) * holes

    # Gravel fills one side of a line with stones, and with short dark gaps between them.
    gaps = jnp.clip(1.3 - jnp.abs(stones) * 3, 0, 1) * jnp.clip(0.7 + 0.6 * pores, 0, 1)
    gravel = draws.chance(0.6 * share) * jnp.clip(offset_from_line() + 4 * blotches, 0, 1) * (1 - label.max(axis=2))
    light *= 1 + gravel * draws.uniform(0.4, 1) * (0.18 * stones - 0.8 * gaps + 0.15)

    # Paint is brighter than the surface, so the strip between two painted lines looks like a wide crack.
    stripe, width = offset_from_line(0.001) + 0.5 * fine, draws.log_uniform(1.5, 24)
    stripe = jnp.where(draws.chance(0.4), jnp.abs(stripe) - draws.uniform(0.7, 1.3) * width, stripe)
    painted = draws.chance(share) * draws.uniform(0.3, 0.9) * line_cover(stripe, width, 1.5) * (1 - label.max(axis=2))

    # A border, the sky or a dark opening hides one side of a line.
    skyline = offset_from_line() + draws.chance(0.3) * draws.uniform(0, 8) * blotches
    hidden = draws.chance(0.8 * share) * jnp.clip(skyline / draws.uniform(0.5, 2.5), 0, 1)
    cover = jnp.clip(draws.uniform(-0.3, 1.3), 0, 1) * draws.tint(0.1, channels)

    light, painted, hidden = stored(lambda *planes: jnp.stack(planes), light, painted, hidden)[..., None]
    image = image + painted * (draws.uniform(0.75, 1) * draws.tint(0.2, channels) - image)
    image = image * light * (1 - hidden) + hidden * cover
    return jnp.clip(image, 0, 1), label * (1 - hidden)
