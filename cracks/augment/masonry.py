"""Turns a crop into a wall of bricks or stones. Mortar is not a crack, but a crack often steps along it."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from cracks.augment.new_cracks import add_to_label, paint
from rsnet.ops.fusion import stored
from rsnet.pipeline.camera import gaussian_blur
from rsnet.pipeline.draws import Draws, Plane, textures, turned_axes
from rsnet.pipeline.extras import Image, Label


def masonry(
    key: PRNGKeyArray, image: Image, label: Label, share: float = 0.2, cracked: float = 0.4
) -> tuple[Image, Label]:
    """Colours the crop as mortar with bricks or rough stones, keeping its own texture and cracks.

    Args:
        key: A random key.
        image: An RGB crop, from 0 to 1.
        label: Its label. A crack along the joints joins the first class.
        share: The share of crops that become walls.
        cracked: The share of those walls that get a crack along their joints.
    """
    draw_key, texture_key = jax.random.split(key)
    draws, shape = Draws(draw_key), image.shape[:2]
    course = draws.log_uniform(16, 130)  # A brick's height, with one joint.
    length, joint = course * draws.uniform(2, 3.6), course * draws.uniform(0.1, 0.26)
    grains = [course / 3, course / 3, 3.0, 3.0, 7.0, draws.log_uniform(4, 30)]
    bend_along, bend_across, chip_along, chip_across, wander, mottle = textures(texture_key, shape, grains)

    origin = draws.uniform(0.2, 0.8) * shape[0], draws.uniform(0.2, 0.8) * shape[1]
    angle = jnp.where(draws.chance(0.8), jnp.round(draws.uniform(0, 4)) * jnp.pi / 2, draws.uniform(0, 6.3))
    along, across = turned_axes(shape, origin, angle + draws.uniform(-0.12, 0.12))
    rough = draws.chance(0.45) * draws.uniform(0.4, 1)  # From 0 for bricks to 1 for rubble.
    bent, chipped = course * (draws.uniform(0, 0.02) + 0.05 * rough), draws.uniform(0, 0.6)
    along, across = stored(
        lambda *planes: jnp.stack(planes),
        along + bent * bend_along + chipped * chip_along,
        across + bent * bend_across + chipped * chip_across,
    )

    def brick_at(along: Plane, across: Plane) -> tuple[Plane, Plane]:
        """The position of the middle of the brick that holds each point. Every other course is shifted by a half."""
        row = jnp.floor(across / course)
        shift = row / 2 - jnp.floor(row / 2) + 0.3 * rough * jnp.sin(5 * row)
        return (jnp.floor(along / length + shift) + 0.5 - shift) * length, (row + 0.5) * course

    middle_along, middle_across = brick_at(along, across)

    def inset(down: Array) -> Plane:
        """How far inside its brick lies the point that is `down` from each pixel. Stones have round corners."""
        corner, offsets = 0.45 * course * rough, (along - middle_along, across + down - middle_across)
        x, y = (jnp.abs(offset) + corner - side / 2 for offset, side in zip(offsets, (length, course), strict=True))
        radial = jnp.hypot(x.clip(0), y.clip(0)) + jnp.minimum(jnp.maximum(x, y), 0)
        return corner - radial + 0.2 * joint * rough * bend_along - joint / 2

    is_mortar = jnp.clip(0.5 - inset(jnp.float32(0)) / draws.uniform(1, 3), 0, 1)
    # A recessed joint lies in the shadow of the brick above it, which starts at a sharp edge and fades.
    shadow = is_mortar * jnp.clip(1 + inset(-joint * draws.uniform(0.1, 0.35)) / (1 + joint / 4), 0, 1)
    depth = jnp.maximum(draws.chance(0.5) * draws.uniform(0, 0.5), 0.7 * rough) * (1 + 0.4 * rough * bend_across)
    shade = (1 - depth.clip(0, 0.8) * shadow) * (1 + draws.uniform(0, 0.12) * mottle)
    own = jnp.sin(middle_along * draws.uniform(1, 9) + middle_across * draws.uniform(1, 9))  # Differs by brick.
    is_mortar, shade, own = stored(lambda *planes: jnp.stack(planes), is_mortar, shade, own)[..., None]

    redness = (draws.uniform(-0.2, 1) - rough).clip(0) * jnp.array([0.3, -0.28, -0.45])
    brick = draws.log_uniform(0.25, 0.7) * (1 + redness) * draws.tint(0.07, 3) * (1 + draws.uniform(0, 0.3) * own)
    mortar = draws.uniform(0.2, 0.8) * draws.tint(0.05, 3) * jnp.array([1.04, 1.0, 0.92])
    is_painted = draws.chance(0.15)  # Then only the joints' shade tells them from the bricks.
    colour = jnp.where(is_painted, mortar * (1 - 0.15 * is_mortar), brick + is_mortar * (mortar - brick))
    wall = jnp.clip(image / (image.mean(axis=(0, 1)) + 0.02) * colour * shade, 0, 1)

    # The wall parts along a line, with whole bricks on either side. The gap is where the two sides have moved apart.
    split_angle, width = draws.uniform(0, jnp.pi), draws.log_uniform(1.2, 2 + joint * 0.7)
    aside = joint * (draws.uniform(-0.5, 0.5) + draws.uniform(0.05, 0.2) * wander)
    tilt = jnp.cos(split_angle), jnp.sin(split_angle)

    def side(shift: Array) -> Plane:
        middle = brick_at(along + aside + shift * jnp.sign(tilt[0]), across + aside + shift)
        return middle[0] * tilt[0] + middle[1] * tilt[1] > 0

    half = width / 2 * jnp.maximum(1 + 0.3 * chip_along, 0.3)
    gaps = stored(lambda x: jnp.stack([side(x) != side(-x), side(x + 0.9) != side(-x - 0.9)]), half)
    gap, drawn = gaussian_blur(gaps * draws.chance(cracked).astype(jnp.float32), jnp.float32(0.6))
    wall = paint(draws, wall, gap, jnp.zeros(shape), mottle, 2 + width)

    is_wall = draws.chance(share)
    return jnp.where(is_wall, wall, image), add_to_label(label, drawn * is_wall)
