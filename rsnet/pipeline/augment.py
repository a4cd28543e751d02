"""Cuts one augmented crop from a prepared image, on the device."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray, UInt32

from rsnet.pipeline import preprocessing
from rsnet.pipeline.preprocessing import REGION_BIT, SKELETON_BIT, THIN_BIT

Fetch = Callable[[Int[Array, "*shape"], Int[Array, "*shape"]], UInt32[Array, "*shape"]]
_CANDIDATE_CENTRES = 256
_SHADOW_GRIDS = (2, 5, 12, 32)  # Random values along a crop's side, for each octave.


@dataclasses.dataclass(frozen=True)
class Augmentation:
    """The `augment` section of a config."""

    flips: bool = False
    rotate: bool = False
    zoom: float = 1.0
    gain: float = 0.0
    colour: float = 0.0
    noise: float = 0.0
    shadows: float = 0.0
    label_bias: float = 0.0
    thin_bias: float = 0.0


class Crop(NamedTuple):
    image: Float[Array, "*batch h w channels"]
    label: Float[Array, "*batch h w classes"]
    valid: Float[Array, "*batch h w 1"]  # Where the loss counts.
    thin: Float[Array, "*batch h w classes"]
    skeleton: Float[Array, "*batch h w classes"]


class Editor(Protocol):
    """Changes some crops of each batch on the device, after they are warped and before they are recoloured.

    It is a pytree, so it can carry weights.
    """

    @property
    def share(self) -> float:
        """Of each batch. It is rounded to whole crops, and is at least one."""

    def __call__(self, key: PRNGKeyArray, crop: Crop, moments: Float[Array, "2 3"], magnification: Array) -> Crop: ...


def cut(
    key: PRNGKeyArray,
    fetch: Fetch,
    size: Int[Array, " 2"],
    moments: Float[Array, "2 3"],
    shape: tuple[int, int],
    is_whole: bool,
    settings: Augmentation,
    edit: Callable[..., Crop] | None = None,
) -> Crop:
    """`fetch(rows, columns)` gives the image's words, and zero outside it."""
    draw_key, centre_key, noise_key = jax.random.split(key, 3)
    draws = iter(jax.random.uniform(draw_key, (24,)))
    is_warped = settings.rotate or settings.zoom > 1
    half = (jnp.array(shape) - 1) / 2
    centre = (size - 1) / 2 if is_whole else _pick_centre(centre_key, fetch, size, shape, next(draws), settings)
    if not is_warped:
        centre = jnp.floor(centre) + 0.5  # Even sides then put every output exactly on an input pixel.

    down, across = jnp.arange(shape[0])[:, None] - half[0], jnp.arange(shape[1])[None, :] - half[1]
    if settings.flips:
        down, across = (jnp.where(next(draws) < 0.5, -axis, axis) for axis in (down, across))
        if shape[0] == shape[1]:
            swap = next(draws) < 0.5
            down, across = jnp.where(swap, across, down), jnp.where(swap, down, across)
    zoom = jnp.ones(())
    if is_warped:
        angle = 2 * jnp.pi * next(draws) * settings.rotate
        zoom = settings.zoom ** (2 * next(draws) - 1)
        cos, sin = zoom * jnp.cos(angle), zoom * jnp.sin(angle)
        # A matrix product is stored. As plain sums, a CPU would redo all of the above in each gather, pixel by pixel.
        turn, offsets = jnp.array([[cos, -sin], [sin, cos]]), jnp.stack(jnp.broadcast_arrays(down, across))
        down, across = jnp.tensordot(turn, offsets, 1, precision="highest")
    rows, columns = jnp.broadcast_arrays(centre[0] + down, centre[1] + across)

    words = fetch(jnp.round(rows).astype(int), jnp.round(columns).astype(int))
    image, label = preprocessing.standardise(words, moments), preprocessing.soft_label(words)
    if is_warped:
        image, label = _interpolate(fetch, rows, columns, moments)
    region, thin, skeleton = (preprocessing.flag(words, bit)[..., None] for bit in (REGION_BIT, THIN_BIT, SKELETON_BIT))
    label = label[..., None]
    if edit is not None:
        crop = Crop(image, label, region, thin, skeleton)
        image, label, region, thin, skeleton = edit(jax.random.fold_in(draw_key, 99), crop, moments, 1 / zoom)

    if settings.shadows:
        black = -moments[0] / moments[1]
        image = (
            black + (image - black) * _daylight(jax.random.fold_in(draw_key, 98), shape, settings.shadows)[..., None]
        )
    image *= 1 + settings.gain * (2 * next(draws) - 1)
    if settings.colour:
        mixing, shift, slope = (jnp.stack([2 * next(draws) - 1 for _ in range(count)]) for count in (9, 3, 2))
        mixing = jnp.eye(3) + 0.5 * settings.colour * mixing.reshape(3, 3)
        light = slope[0] * down / shape[0] + slope[1] * across / shape[1]
        image = sum(image[..., i, None] * mixing[i] for i in range(3)) + settings.colour * (shift + light[..., None])
    if settings.noise:
        grain = preprocessing.colour(jax.random.bits(noise_key, shape))  # One random word serves three channels.
        image += settings.noise * next(draws) * 3**0.5 * (grain / 127.5 - 1)
    return Crop(image * region, label, region, thin, skeleton)


def _daylight(key: PRNGKeyArray, shape: tuple[int, int], strength: float) -> Float[Array, "h w"]:
    """The share of light left by shadows or stains: where fractal noise passes a level, with sharp or soft edges."""
    finest = _SHADOW_GRIDS[-1]
    draws = jax.random.uniform(key, (1 + sum(_SHADOW_GRIDS), finest))  # Each further draw would slow compiling.
    is_drawn, depth, level, roughness, softness = draws[0, :5]
    grids = jnp.split(12**0.5 * (draws[1:] - 0.5), np.cumsum(_SHADOW_GRIDS[:-1]))
    field = sum(
        jax.image.resize(grid[:, : len(grid)], shape, "cubic") * (0.15 + 0.45 * roughness) ** octave
        for octave, grid in enumerate(grids)
    )
    cover = jnp.clip((field - level) * 40 ** (1 - softness) + 0.5, 0, 1)
    return 1 - (is_drawn < 0.5) * strength * (0.25 + 0.75 * depth) * cover


def _pick_centre(
    key: PRNGKeyArray, fetch: Fetch, size: Int[Array, " 2"], shape: tuple[int, int], draw: Array, settings: Augmentation
) -> Float[Array, " 2"]:
    """A random point in the region, on the label or on a thin structure. Crops can overhang the border."""
    margin = jnp.minimum(jnp.array(shape) / 4, size / 2)
    points = margin + jax.random.uniform(key, (_CANDIDATE_CENTRES, 2)) * (size - 2 * margin)
    words = fetch(*points.astype(int).T)
    merit = preprocessing.flag(words, REGION_BIT) + (draw < settings.thin_bias) * preprocessing.flag(words, THIN_BIT)
    merit += (1 - draw <= settings.label_bias) * (preprocessing.soft_label(words) > 0.5)
    return points[merit.argmax()] - 0.5


def _interpolate(
    fetch: Fetch, rows: Float[Array, "h w"], columns: Float[Array, "h w"], moments: Float[Array, "2 3"]
) -> tuple[Float[Array, "h w 3"], Float[Array, "h w"]]:
    top, left = jnp.floor(rows), jnp.floor(columns)
    image, label = jnp.zeros((*rows.shape, 3)), jnp.zeros(rows.shape)
    for row in (top, top + 1):
        for column in (left, left + 1):
            weight = (1 - jnp.abs(rows - row)) * (1 - jnp.abs(columns - column))
            words = fetch(row.astype(int), column.astype(int))
            image += weight[..., None] * preprocessing.standardise(words, moments)
            label += weight * preprocessing.soft_label(words)
    return image, label
