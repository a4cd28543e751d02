"""Draws a branching line along directional random walks, with its label."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from cracks.growth import walk
from rsnet.ops.fusion import stored
from rsnet.pipeline.draws import Draws, Plane, Scalar, line_cover, turned_axes

_BRANCHES = 2
_ALONE = 1e5  # A spacing that leaves room for no second copy of a line.
_STEP = 2.0  # Pixels along the first heading per step of a walk.


class Style(NamedTuple):
    """What sets a crack apart from a vessel."""

    width: Scalar  # The main line's mean, in pixels. At 0, nothing is drawn.
    jaggedness: Scalar | float  # Of the quick turns, in radians.
    swelling: float  # Of the width along the line.
    ragged: Plane | float  # A factor on the width at each pixel.
    blur: Scalar  # The camera's, in pixels.
    branching: float  # The chance of each branch.
    is_network: Array | bool  # Whether lines repeat side by side and cross, which breaks the surface into cells.
    label_margin: float  # People draw a label this much wider than the line,
    brush: float  # and never narrower than this.


class Strand(NamedTuple):
    """A drawn line."""

    cover: Plane  # The share of each pixel that lies in it.
    wall: Plane  # The same for a strip along one of its sides.
    label: Plane


def draw_tree(key: PRNGKeyArray, draws: Draws, shape: tuple[int, ...], style: Style) -> Strand:
    """A line through the crop, with up to two branches."""
    # A walk never turns back, so its path is a function of the distance along its first heading. A pixel then finds
    # its distance to the line by one look-up, and need not search the path.
    steps, width = 2 * int(0.75 * max(shape) / _STEP), style.width
    kicks, swelling = jax.random.normal(key, (2, 1 + _BRANCHES, steps))
    drift, swelling = map(jax.vmap(walk.deviations), (draws.uniform(0.1, 0.3) * kicks, style.swelling * swelling))
    paths = _STEP * jnp.tan(jnp.clip(drift + style.jaggedness * kicks, -1.15, 1.15)).cumsum(axis=1)

    origin = jnp.stack([draws.uniform(0.15, 0.85) * side for side in shape])
    heading, middle = draws.uniform(0, 2 * jnp.pi), steps // 2
    along = _STEP * (jnp.arange(steps) - middle)
    strands = []
    for index in range(1 + _BRANCHES):
        # The main line runs through the origin, and branches start on it. Any of them may end in a tip.
        tip = jnp.where(draws.chance(0.4 if index else 0.25), draws.uniform(15, 70), 1e4)
        taper = jnp.clip((tip - along) / (10 + 4 * width), 0, 1) ** 0.5
        start, angle, widths = origin, heading, width * jnp.exp(swelling[index]) * taper
        if index:
            fork = (middle - draws.uniform(0, 20)).astype(int)
            aside = paths[0, fork] - paths[0, middle]
            cos, sin = jnp.cos(heading), jnp.sin(heading)
            start = origin + jnp.stack([along[fork] * cos - aside * sin, along[fork] * sin + aside * cos])
            angle = heading + jnp.sign(draws.uniform(-1, 1)) * draws.uniform(0.5, 1.9)
            thinning = jnp.maximum(draws.uniform(0.3, 1), 1 / jnp.maximum(width, 1))
            widths *= thinning * (((along >= 0) & draws.chance(style.branching)) | (style.is_network & (index == 1)))
        spacing = jnp.where(style.is_network & (index < 2), draws.log_uniform(30, 110) + 6 * width, _ALONE)
        # Squashing the path keeps each copy clear of its neighbours.
        path = 0.42 * spacing * jnp.tanh((paths[index] - paths[index, middle]) / (0.42 * spacing))
        strands.append(_strand(shape, start, angle, path, widths, spacing, style))
    return Strand(*(jnp.stack(planes).max(axis=0) for planes in zip(*strands, strict=True)))


def _strand(
    shape: tuple[int, ...],
    start: Float[Array, " 2"],
    angle: Scalar,
    path: Float[Array, " steps"],
    widths: Float[Array, " steps"],
    spacing: Scalar,
    style: Style,
) -> Strand:
    """`path` and `widths` give the line's sideways offset and its width at each step, with `start` in the middle.

    The line repeats every `spacing` pixels across its heading, and each copy shows another stretch of the path.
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
    width *= style.ragged * jnp.where(width < 2, slant, 1)
    label = line_cover(offset, jnp.maximum(width + style.label_margin * slant, style.brush * slant), slant) * (
        width > 0.15
    )
    wall = line_cover(offset - 0.7 * width - slant, 0.4 * width, style.blur * slant)
    return Strand(
        *stored(lambda *planes: jnp.stack(planes), line_cover(offset, width, style.blur * slant), wall, label)
    )
