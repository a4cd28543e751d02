"""Draws new cracks on any surface, from hairlines under a pixel wide to open gaps, with their labels."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from cracks.growth import walk
from rsnet.ops.fusion import stored
from rsnet.pipeline.draws import Draws, Plane, Scalar, line_cover, textures, turned_axes
from rsnet.pipeline.extras import Image, Label

_BRANCHES = 2
_ALONE = 1e5  # A spacing that leaves room for no second copy of a crack.
_STEP = 2.0  # Pixels along the first heading per step of a walk.
# People draw a crack's label a little wider than the crack, and never narrower than their brush.
_LABEL_MARGIN, _BRUSH = 1.1, 2.4


class Strand(NamedTuple):
    """One unbranched crack, drawn."""

    cover: Plane  # The share of each pixel that lies in the crack.
    wall: Plane  # The same for its lit wall.
    label: Plane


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

    # A walk never turns back, so its path is a function of the distance along its first heading. A pixel then finds
    # its distance to the crack by one look-up, and need not search the path.
    steps = 2 * int(0.75 * max(shape) / _STEP)
    kicks, swelling = jax.random.normal(walk_key, (2, 1 + _BRANCHES, steps))
    drift, swelling = (jax.vmap(walk.deviations)(noise) for noise in (draws.uniform(0.1, 0.3) * kicks, 0.2 * swelling))
    slopes = jnp.tan(jnp.clip(drift + draws.uniform(0.05, 0.45) * kicks, -1.15, 1.15))
    paths = _STEP * slopes.cumsum(axis=1)

    origin = jnp.stack([draws.uniform(0.15, 0.85) * side for side in shape])
    heading, blur, is_drawn = draws.uniform(0, 2 * jnp.pi), draws.uniform(1.0, 2.2), draws.chance(share)
    is_network = draws.chance(networks)
    middle = steps // 2
    along = _STEP * (jnp.arange(steps) - middle)
    strands = []
    for index in range(1 + _BRANCHES):
        # The main crack runs through the origin, and branches start on it. Any of them may end in a tip.
        tip = jnp.where(draws.chance(0.4 if index else 0.25), draws.uniform(15, 70), 1e4)
        taper = jnp.clip((tip - along) / (10 + 4 * width), 0, 1) ** 0.5
        start, angle, widths = origin, heading, width * jnp.exp(swelling[index]) * taper * is_drawn
        if index:
            fork = (middle - draws.uniform(0, 20)).astype(int)
            aside = paths[0, fork] - paths[0, middle]
            cos, sin = jnp.cos(heading), jnp.sin(heading)
            start = origin + jnp.stack([along[fork] * cos - aside * sin, along[fork] * sin + aside * cos])
            angle = heading + jnp.sign(draws.uniform(-1, 1)) * draws.uniform(0.5, 1.9)
            thinning = jnp.maximum(draws.uniform(0.3, 1), jnp.minimum(1 / width, 1))
            widths *= thinning * (((along >= 0) & draws.chance(0.3)) | (is_network & (index == 1)))
        path = paths[index] - paths[index, middle]
        spacing = jnp.where(is_network & (index < 2), draws.log_uniform(30, 110) + 6 * width, _ALONE)
        path = 0.42 * spacing * jnp.tanh(path / (0.42 * spacing))  # This keeps each copy clear of its neighbours.
        strands.append(_strand(shape, start, angle, path, widths, spacing, ragged, blur))
    cover, wall, drawn = (jnp.stack(planes).max(axis=0) for planes in zip(*strands, strict=True))
    return paint(draws, image, cover, wall * (1 - cover), rubble, width / blur), add_to_label(label, drawn)


def _strand(
    shape: tuple[int, ...],
    start: Float[Array, " 2"],
    angle: Scalar,
    path: Float[Array, " steps"],
    widths: Float[Array, " steps"],
    spacing: Scalar,
    ragged: Plane,
    blur: Scalar,
) -> Strand:
    """`path` and `widths` give the crack's sideways offset and its width at each step, with `start` in the middle.

    The crack repeats every `spacing` pixels across its heading, and each copy shows another stretch of the path.
    """
    along, across = turned_axes(shape, (start[0], start[1]), angle)
    copy = jnp.round(across / spacing)
    across -= copy * spacing
    place = jnp.clip(along / _STEP + len(path) * (0.5 + 0.2 * jnp.sin(2.4 * copy)), 0, len(path) - 1.001)
    table = stored(lambda *columns: jnp.stack(columns, axis=1), path, jnp.diff(path, append=path[-1]), widths)
    looked_up = stored(lambda rows, at: rows.at[at].get(mode="promise_in_bounds"), table, place.astype(int))
    offset, rise, width = (looked_up[..., column] for column in range(3))
    offset = across - offset - rise * (place % 1)
    # Both walls of a crack have the same shape, so its width is measured across the heading. Blur and the brush act
    # at right angles to the path, so they reach farther across the heading where the path is steep.
    slant = jnp.sqrt(1 + (rise / _STEP) ** 2)
    width *= jnp.maximum(1 + 0.17 * ragged, 0.2) * jnp.where(width < 2, slant, 1)
    label = line_cover(offset, jnp.maximum(width + _LABEL_MARGIN * slant, _BRUSH * slant), slant) * (width > 0.15)
    wall = line_cover(offset - 0.7 * width - slant, 0.4 * width, blur * slant)
    return Strand(*stored(lambda *planes: jnp.stack(planes), line_cover(offset, width, blur * slant), wall, label))


def paint(draws: Draws, image: Image, cover: Plane, wall: Plane, rubble: Plane, resolved: Scalar) -> Image:
    """Darkens the crack, and lightens one wall. `resolved` is the crack's width over that of the camera's blur."""
    green = image[..., image.shape[2] // 2]
    roughness = jnp.abs(green[2:] - green[:-2]).mean() / (green.mean() + 0.05)
    # A crack that the surface's own texture would hide cannot be learnt, so the faintest one depends on that texture.
    faintest = jnp.clip((0.06 + 2.0 * roughness) / jnp.minimum(resolved, 1) + 0.1 * resolved, 0, 0.75)
    depth = draws.log_uniform(faintest, 0.95) * (1 + draws.uniform(0.05, 0.22) * rubble)
    light = 1 - jnp.clip(depth, 0, 0.97) * cover + draws.chance(0.3) * draws.uniform(0, 0.3) * wall
    return jnp.clip(image * stored(lambda x: x, light)[..., None], 0, 1)


def add_to_label(label: Label, drawn: Plane) -> Label:
    return label.at[..., 0].max(drawn)
