"""Cuts one augmented crop from a prepared image, on the device."""

import dataclasses
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray, UInt32

from rsnet import ops
from rsnet.pipeline import contrast, extras, preprocessing
from rsnet.pipeline.preprocessing import REGION_BIT, SKELETON_BIT, THIN_BIT

Fetch = Callable[[Int[Array, "*shape"], Int[Array, "*shape"]], UInt32[Array, "*shape"]]
_CANDIDATE_CENTRES = 256
_MARKED_FROM = 0.3  # Below a half, because a shrunken line covers only part of a pixel.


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
    extra: Any = ()  # The config's entries by key. They are held as a tuple of `Extra`, in the keys' sorted order.

    def __post_init__(self) -> None:
        if not isinstance(self.extra, tuple):
            found = (extras.Extra.from_config(f"augment.extra.{key}", self.extra[key]) for key in sorted(self.extra))
            object.__setattr__(self, "extra", tuple(found))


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
    is_local: bool = False,
    is_marked: bool = False,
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
    marks = words
    if is_warped:
        image, label, marks = _interpolate(fetch, rows, columns, moments, zoom, settings.zoom)
    region = preprocessing.flag(words, REGION_BIT)[..., None]
    thin, skeleton = (preprocessing.flag(marks, bit)[..., None] for bit in (THIN_BIT, SKELETON_BIT))
    crop = Crop(image, label[..., None], region, thin, skeleton)
    if edit is not None:
        crop = edit(jax.random.fold_in(draw_key, 99), crop, moments, 1 / zoom)

    image, label = crop.image, crop.label
    if settings.shadows or settings.extra or is_local:
        pixels = (image * moments[1] + moments[0]) / 255
        if settings.shadows:
            pixels, _ = extras.shadows(jax.random.fold_in(draw_key, 98), pixels, label, settings.shadows)
        for number, extra in enumerate(settings.extra, 100):
            pixels, label = extra(jax.random.fold_in(draw_key, number), pixels, label)
        image = contrast.standardise(pixels, region) if is_local else (pixels * 255 - moments[0]) / moments[1]
    crop = _follow_label(crop, label) if is_marked and label is not crop.label else crop._replace(label=label)
    image *= 1 + settings.gain * (2 * next(draws) - 1)
    if settings.colour:
        mixing, shift, slope = (jnp.stack([2 * next(draws) - 1 for _ in range(count)]) for count in (9, 3, 2))
        mixing = jnp.eye(3) + 0.5 * settings.colour * mixing.reshape(3, 3)
        light = slope[0] * down / shape[0] + slope[1] * across / shape[1]
        image = sum(image[..., i, None] * mixing[i] for i in range(3)) + settings.colour * (shift + light[..., None])
    if settings.noise:
        grain = preprocessing.colour(jax.random.bits(noise_key, shape))  # One random word serves three channels.
        image += settings.noise * next(draws) * 3**0.5 * (grain / 127.5 - 1)
    return crop._replace(image=image * region)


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
    fetch: Fetch,
    rows: Float[Array, "h w"],
    columns: Float[Array, "h w"],
    moments: Float[Array, "2 3"],
    zoom: Array,
    largest_zoom: float,
) -> tuple[Float[Array, "h w 3"], Float[Array, "h w"], UInt32[Array, "h w"]]:
    """Averages the image and label over each output pixel's area, which is bilinear interpolation unless it shrinks.

    The third result has every flag of the pixels that lie in that area, so that a line one pixel wide cannot vanish.
    """
    width = jnp.maximum(zoom, 1)
    reach, taps = (width + 1) / 2, range(1, math.ceil(largest_zoom) + 2)
    top, left = jnp.floor(rows - reach), jnp.floor(columns - reach)
    image, label, flags = jnp.zeros((*rows.shape, 3)), jnp.zeros(rows.shape), jnp.zeros(rows.shape, jnp.uint32)
    for row, column in itertools.product((top + i for i in taps), (left + i for i in taps)):
        down, across = (jnp.clip(reach - jnp.abs(offset), 0, 1) for offset in (rows - row, columns - column))
        words, weight = fetch(row.astype(int), column.astype(int)), down * across / width**2
        image += weight[..., None] * preprocessing.standardise(words, moments)
        label += weight * preprocessing.soft_label(words)
        flags |= jnp.where((down >= 0.5) & (across >= 0.5), words, 0)
    return image, label, flags


def _follow_label(crop: Crop, label: Float[Array, "h w classes"]) -> Crop:
    """The crop with a new label, and with the thin and skeleton marks of that label if it differs."""
    masks = jnp.moveaxis(label > _MARKED_FROM, -1, 0)
    thin, skeleton = jax.vmap(lambda mask: (ops.width_bins(mask) == 1, ops.skeletonize(mask)), out_axes=-1)(masks)
    is_changed = (label != crop.label).any(axis=(0, 1))
    return crop._replace(
        label=label,
        thin=jnp.where(is_changed, thin, crop.thin),
        skeleton=jnp.where(is_changed, skeleton, crop.skeleton),
    )
