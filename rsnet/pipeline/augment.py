"""Cuts one augmented crop from a prepared image, on the device.

A crop is warped, edited, passed through the photometric and the user's augmentations, standardised, and recoloured, in
that order.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from rsnet.ops.fusion import stored
from rsnet.pipeline import extras, packing, preprocessing
from rsnet.pipeline.packing import Layout, Words
from rsnet.pipeline.preprocessing import WHITE, Size, Statistics

Fetch = Callable[[Int[Array, "*shape"], Int[Array, "*shape"]], Words]
CANDIDATE_CENTRES = 256
_MARKED_FROM = 0.3  # This is below a half, because a shrunken line covers only part of a pixel.
_SHADOWS_KEY, _EDITOR_KEY, _FIRST_EXTRA_KEY = 98, 99, 100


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
    extra: Any = ()  # The config's entries by key. They are held as a tuple of plug-ins, which is hashable.

    def __post_init__(self) -> None:
        if not isinstance(self.extra, tuple):
            object.__setattr__(self, "extra", extras.load(self.extra))

    @property
    def is_warped(self) -> bool:
        """Whether a crop's pixels can fall between the image's."""
        return self.rotate or self.zoom > 1


class Recipe(NamedTuple):
    """All that is the same for every crop of a run."""

    shape: Size
    is_whole: bool  # Whether a crop is centred on its image, which it holds whole.
    augmentation: Augmentation
    layout: Layout
    contrast: str
    with_marks: bool

    @property
    def reach(self) -> Size:
        """How many rows and columns from its centre a crop can read."""
        settings = self.augmentation
        sides = (math.hypot(*self.shape),) * 2 if settings.rotate else self.shape
        down, across = (math.ceil((side / 2 + 1) * settings.zoom) + 2 for side in sides)
        return down, across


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
        """The share of each batch that it edits. It is rounded to whole crops, and is at least one."""

    def __call__(self, key: PRNGKeyArray, crop: Crop, moments: Statistics, magnification: Array) -> Crop:
        """The edited crop. In both, `image * moments[1] + moments[0]` is the photo, from 0 to 255."""


class _Draws:
    """A crop's uniform random numbers. They come from one call of the generator, since each is slow to compile."""

    def __init__(self, key: PRNGKeyArray, channels: int) -> None:
        self._values, self._used = jax.random.uniform(key, (12 + channels * (channels + 1),)), 0

    def uniform(self, *shape: int) -> Array:
        """The next numbers, from 0 to 1."""
        start, self._used = self._used, self._used + math.prod(shape)
        return self._values[start : self._used].reshape(shape)

    def signed(self, *shape: int) -> Array:
        """The next numbers, from -1 to 1."""
        return 2 * self.uniform(*shape) - 1


def candidate_centres(
    key: PRNGKeyArray, size: Int[Array, " 2"], recipe: Recipe
) -> tuple[Float[Array, "candidates 2"], Float[Array, ""]]:
    """Random points of an image, and a draw that decides what `merit` looks for. Crops can overhang the border."""
    draw_key, centre_key, _ = jax.random.split(key, 3)
    margin = jnp.minimum(jnp.array(recipe.shape) / 4, size / 2)
    points = margin + jax.random.uniform(centre_key, (CANDIDATE_CENTRES, 2)) * (size - 2 * margin)
    return size[None] / 2 if recipe.is_whole else points, _Draws(draw_key, recipe.layout.channels).uniform()


def merit(words: Words, draw: Any, recipe: Recipe) -> tuple[Any, Any]:
    """How many wishes each candidate centre meets, and how many there are. The first of the best is chosen.

    A crop is to be centred in the region and, in its share of the draws, on the label or on a thin structure. This
    takes NumPy or JAX arrays, so that the host and the device choose alike.
    """
    layout, settings = recipe.layout, recipe.augmentation
    wants_thin, wants_label = 1 * (draw < settings.thin_bias), 1 * (1 - draw <= settings.label_bias)
    met = layout.valid(words)[..., 0] + wants_thin * layout.thin(words).any(axis=-1)
    return met + wants_label * (layout.label(words) > 0.5).any(axis=-1), 1 + wants_thin + wants_label


def cut(
    key: PRNGKeyArray,
    fetch: Fetch,
    point: Float[Array, " 2"],
    statistics: Statistics,
    recipe: Recipe,
    edit: Callable[..., Crop] | None = None,
) -> Crop:
    """One crop.

    Args:
        key: The key that `candidate_centres` was given.
        fetch: Gives the image's words at (rows, columns), and zeros outside the image.
        point: The candidate that was chosen as the centre.
        statistics: The image's.
        recipe: The run's settings.
        edit: An `Editor`, if this crop may be edited.
    """
    draw_key, _, noise_key = jax.random.split(key, 3)
    draws, settings, layout = _Draws(draw_key, recipe.layout.channels), recipe.augmentation, recipe.layout
    if not recipe.is_whole:
        draws.uniform()  # The first draw went into choosing the centre.
    # Without a warp, the centre moves so that every pixel of the crop lies exactly on one of the image.
    half = (jnp.array(recipe.shape) - 1) / 2
    centre = point - 0.5 if settings.is_warped else jnp.floor(point - 0.5) + half % 1
    down, across, zoom = _offsets(draws, recipe)
    rows, columns = jnp.broadcast_arrays(centre[0] + down, centre[1] + across)

    # The words are stored, or else a CPU would fetch them again for each channel, label and mark.
    nearest = marks = stored(fetch, jnp.round(rows).astype(int), jnp.round(columns).astype(int))
    image, label = (layout.levels(nearest) - statistics[0]) * layout.region(nearest), layout.label(nearest)
    if settings.is_warped:
        image, label, marks = _interpolate(fetch, rows, columns, zoom, statistics[0], recipe)
    region, valid, thin, skeleton = (
        flags.astype(jnp.float32)
        for flags in (layout.region(nearest), layout.valid(nearest), layout.thin(marks), layout.skeleton(marks))
    )
    crop = Crop(image / statistics[1], label, valid, thin, skeleton)
    if edit is not None:
        crop = edit(jax.random.fold_in(draw_key, _EDITOR_KEY), crop, statistics, 1 / zoom)
    if settings.shadows or settings.extra or recipe.contrast == "local":
        pixels, crop = _apply_extras(draw_key, (crop.image * statistics[1] + statistics[0]) / WHITE, crop, recipe)
        crop = crop._replace(image=preprocessing.standardise(pixels * WHITE, region, statistics, recipe.contrast))
    position = down / recipe.shape[0], across / recipe.shape[1]
    return crop._replace(image=_recolour(draws, noise_key, crop.image, position, settings) * region)


def _offsets(draws: _Draws, recipe: Recipe) -> tuple[Array, Array, Array]:
    """How far down and across from the centre each pixel of the crop lies in the image, and the zoom."""
    (height, width), settings = recipe.shape, recipe.augmentation
    down, across = jnp.arange(height)[:, None] - (height - 1) / 2, jnp.arange(width)[None, :] - (width - 1) / 2
    if settings.flips:
        down, across = (jnp.where(draws.uniform() < 0.5, -axis, axis) for axis in (down, across))
        if height == width:
            swap = draws.uniform() < 0.5
            down, across = jnp.where(swap, across, down), jnp.where(swap, down, across)
    if not settings.is_warped:
        return down, across, jnp.ones(())
    angle = 2 * jnp.pi * draws.uniform() * settings.rotate
    zoom = settings.zoom ** draws.signed()
    cos, sin = zoom * jnp.cos(angle), zoom * jnp.sin(angle)
    # A matrix product is stored. As plain sums, a CPU would redo all of the above in each gather, pixel by pixel.
    turn, offsets = jnp.array([[cos, -sin], [sin, cos]]), jnp.stack(jnp.broadcast_arrays(down, across))
    down, across = jnp.tensordot(turn, offsets, 1, precision="highest")
    return down, across, zoom


def _interpolate(
    fetch: Fetch,
    rows: Float[Array, "h w"],
    columns: Float[Array, "h w"],
    zoom: Array,
    mean: Float[Array, " channels"],
    recipe: Recipe,
) -> tuple[Float[Array, "h w channels"], Float[Array, "h w classes"], Words]:
    """Averages the image and label over each output pixel's area, which is bilinear interpolation unless it shrinks.

    Returns:
        The image less its mean, which is zero outside the region; the label; and words with every mark of the pixels
        that lie in that area, so that a line one pixel wide cannot vanish.
    """
    layout, width = recipe.layout, jnp.maximum(zoom, 1)
    reach, taps = (width + 1) / 2, jnp.arange(1.0, math.ceil(recipe.augmentation.zoom) + 2)[:, None, None]
    tap_rows, tap_columns = jnp.floor(rows - reach) + taps, jnp.floor(columns - reach) + taps
    words = stored(fetch, tap_rows.astype(int)[:, None], tap_columns.astype(int)[None])
    down, across = stored(
        lambda *gaps: jnp.clip(reach - jnp.abs(jnp.stack(gaps)), 0, 1), rows - tap_rows, columns - tap_columns
    )
    pairs = list(itertools.product(range(len(taps)), repeat=2))

    def average(read: Callable[[Words], Float[Array, "h w planes"]], planes: int) -> Float[Array, "h w planes"]:
        def plane(number: int) -> Array:
            return sum(down[i] * across[j] * read(words[i, j])[..., number] for i, j in pairs) / width**2

        # One plane at a time, because a CPU cannot vectorise along a short last axis.
        return jnp.stack([stored(functools.partial(plane, number)) for number in range(planes)], axis=-1)

    image = average(lambda tap: (layout.levels(tap) - mean) * layout.region(tap), layout.channels)
    label = average(layout.label, layout.classes)
    covered = (jnp.where(((down[i] >= 0.5) & (across[j] >= 0.5))[..., None], words[i, j], 0) for i, j in pairs)
    return image, label, functools.reduce(jnp.bitwise_or, covered)


def _apply_extras(key: PRNGKeyArray, pixels: extras.Image, crop: Crop, recipe: Recipe) -> tuple[extras.Image, Crop]:
    """Gives the new pixels, and the crop with the new label. A class whose label has changed gets new marks."""
    settings, label = recipe.augmentation, crop.label
    if settings.shadows:
        pixels, _ = extras.shadows(jax.random.fold_in(key, _SHADOWS_KEY), pixels, label, settings.shadows)
    for number, extra in enumerate(settings.extra, _FIRST_EXTRA_KEY):
        pixels, label = extras.apply(extra, jax.random.fold_in(key, number), pixels, label)
    if recipe.with_marks and label is not crop.label:
        is_changed = (label != crop.label).any(axis=(0, 1))
        thin, skeleton = packing.find_marks(label > _MARKED_FROM)
        crop = crop._replace(
            thin=jnp.where(is_changed, thin, crop.thin), skeleton=jnp.where(is_changed, skeleton, crop.skeleton)
        )
    return pixels, crop._replace(label=label)


def _recolour(
    draws: _Draws, noise_key: PRNGKeyArray, image: extras.Image, position: tuple[Array, Array], settings: Augmentation
) -> extras.Image:
    """Changes a standardised crop's contrast, mixes and shifts its channels, tilts its light, and adds noise."""
    channels = image.shape[2]
    image *= 1 + settings.gain * draws.signed()
    if settings.colour:
        # The root keeps the mixing as strong with many channels as it is with three.
        spread = 0.5 * settings.colour * math.sqrt(min(3 / channels, 1))
        mixing = jnp.eye(channels) + spread * draws.signed(channels, channels)
        shift, slope = draws.signed(channels), draws.signed(2)
        light = slope[0] * position[0] + slope[1] * position[1]
        mixed = sum(image[..., channel, None] * mixing[channel] for channel in range(channels))
        image = mixed + settings.colour * (shift + light[..., None])
    if settings.noise:
        random_bytes = Layout(channels, classes=0)  # One random word serves several channels.
        grain = random_bytes.levels(jax.random.bits(noise_key, (*image.shape[:2], random_bytes.words)))
        image += settings.noise * draws.uniform() * 3**0.5 * (2 * grain / WHITE - 1)
    return image
