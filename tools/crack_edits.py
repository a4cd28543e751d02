"""Makes further training pairs from real photos: close-ups, transplanted cracks, and model-labelled roads."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image
from scipy import ndimage
from skimage import morphology

import rsnet

CRACK, IGNORED = np.uint8(255), np.uint8(128)
_PANEL = 384, 544  # As DeepCrack's photos.
# Only one lane is labelled. A place with a mean probability above this shows another, cracked one.
_UNLABELLED_CRACKS = 0.02
_BRUSH = np.ones((2, 2), bool)  # Nobody labels a hairline more narrowly than this.


class Pair(NamedTuple):
    name: str
    group: str  # Photos of one group stay in one split.
    photo: np.ndarray
    label: np.ndarray


# From a random generator and a real crack, the share of the light that is left in each pixel, and a label.
Layer = Callable[[np.random.Generator, Pair], tuple[np.ndarray, np.ndarray]]


def _scaled(plane: np.ndarray, factor: float) -> np.ndarray:
    size = round(factor * plane.shape[1]), round(factor * plane.shape[0])
    return np.array(Image.fromarray(plane).resize(size, Image.Resampling.BICUBIC))


def _filled(plane: np.ndarray) -> np.ndarray:
    """Mirrors a plane to the size of a panel, so that a crack does not end in the middle of the surface."""
    margins = [(0, max(side - own, 0)) for side, own in zip(_PANEL, plane.shape, strict=False)]
    return np.pad(plane, margins + [(0, 0)] * (plane.ndim - 2), "reflect")[: _PANEL[0], : _PANEL[1]]


def close_ups(pairs: Sequence[Pair], count: int) -> Iterator[Pair]:
    """The photos with the widest cracks at twice their size, since few real ones show a crack from near by."""
    for pair in sorted(pairs, key=lambda pair: -ndimage.distance_transform_edt(pair.label).max())[:count]:
        yield Pair(f"{pair.name}_x2", pair.group, _scaled(pair.photo, 2), (_scaled(pair.label, 2) > 127) * CRACK)


def _surface(rng: np.random.Generator, host: Pair, largest_zoom: float) -> np.ndarray:
    """A panel of a sound surface, in other colours. It has no range limit yet."""
    photo = _scaled(np.rot90(host.photo, rng.integers(4)), np.exp(rng.uniform(np.log(0.7), np.log(largest_zoom))))
    top, left = (rng.integers(max(spare, 0) + 1) for spare in np.subtract(photo.shape[:2], _PANEL))
    logarithm = np.log(_filled(photo[top:, left:]) + np.float32(8))
    mean, grey = logarithm.mean(axis=(0, 1)), logarithm.mean(axis=2, keepdims=True)
    colour = rng.uniform(0.3, 1.2) * (logarithm - grey) + rng.normal(0, 0.03, 3)
    surface = np.exp(rng.uniform(0.6, 1.3) * (grey - mean.mean()) + colour)
    return surface * min(rng.uniform(80, 200) / surface.mean(), 270 / np.percentile(surface, 99))


def _shade(rng: np.random.Generator, pair: Pair) -> np.ndarray:
    """The share of the surface's light that is left in each pixel of a crack, and about 1 elsewhere."""
    is_crack, grey = pair.label > 0, pair.photo.mean(axis=2, dtype=np.float32) + 5
    is_surface = ~ndimage.binary_dilation(is_crack, iterations=4)
    total, weight = (ndimage.gaussian_filter(part * is_surface, 16) + 1e-6 for part in (grey, np.float32(1)))
    near = ndimage.gaussian_filter(np.float32(1) * ndimage.binary_dilation(is_crack), 0.8)
    # Some of the crack's own surface comes along, or else the seam around it would give it away.
    kept = np.maximum(near, max(rng.uniform(-0.3, 0.6), 0))
    return 1 + kept * (np.minimum(grey * weight / total, 1.3) - 1)


def whole_crack(rng: np.random.Generator, pair: Pair) -> tuple[np.ndarray, np.ndarray]:
    """A `Layer` with the crack as it was photographed."""
    return _shade(rng, pair), pair.label > 0


def hairline(rng: np.random.Generator, pair: Pair) -> tuple[np.ndarray, np.ndarray]:
    """A `Layer` with the crack seen from so far that it is a pixel or two wide."""
    is_crack = pair.label > 0
    factor = np.clip(rng.uniform(0.8, 2.2) * morphology.skeletonize(is_crack).sum() / is_crack.sum(), 0.25, 1)
    light, cover = _scaled(_shade(rng, pair), factor), _scaled(is_crack.astype(np.float32), factor)
    return light, (cover > 0.5) | ndimage.binary_dilation(morphology.skeletonize(cover > 0.15), _BRUSH)


def transplants(
    cracked: Sequence[Pair], hosts: Sequence[Pair], count: int, seed: int, layer: Layer | None
) -> Iterator[Pair]:
    """Real cracks, darkened into sound surfaces. Otherwise those would only ever be seen without a real crack.

    Each picture has two surfaces, one above the other. Without a `layer`, they stay sound.
    """
    rng = np.random.default_rng(seed)

    def panel(host: Pair) -> tuple[np.ndarray, np.ndarray]:
        surface = _surface(rng, host, 1.3 if layer is hairline else 2.8)
        if layer is None:
            return surface, np.zeros(_PANEL, bool)
        light, is_crack = map(_filled, layer(rng, cracked[rng.integers(len(cracked))]))
        if layer is hairline:  # It is only as dark as it must be to show.
            grey = surface.mean(axis=2)
            grain = (grey - ndimage.gaussian_filter(grey, 2)).std() / grey.mean()
            wanted = rng.uniform(1, 2) * (0.04 + 1.5 * grain)
            light = 1 + (light - 1) * np.clip(wanted / (1 - light[is_crack].mean()), 0, 1.3)
        return surface * light[..., None], is_crack

    for number in range(count):
        photos, labels = zip(*(panel(hosts[index]) for index in rng.integers(len(hosts), size=2)), strict=True)
        name = f"{seed}_{number}"
        yield Pair(name, name, np.concatenate(photos).clip(0, 255).astype(np.uint8), np.concatenate(labels) * CRACK)


def _halves(pair: Pair) -> list[Pair]:
    parts = zip(*(np.array_split(plane, 2, axis=1) for plane in (pair.photo, pair.label)), strict=True)
    return [Pair(f"{pair.name}_{number}", pair.group, *part) for number, part in enumerate(parts)]


def sound_roads(model: rsnet.Model, sound: Iterable[Pair]) -> Iterator[Pair]:
    """Both halves of each crack-free photo. Where the model finds a mass of cracks all the same, they are ignored."""
    for pair in sound:
        probability = model.probabilities(pair.photo)
        is_cracked = (ndimage.uniform_filter(probability, 128) > _UNLABELLED_CRACKS) & (probability > 0.1)
        yield from _halves(pair._replace(label=ndimage.binary_dilation(is_cracked, iterations=3) * IGNORED))


def cracked_roads(model: rsnet.Model, rough: Iterable[Pair]) -> Iterator[Pair]:
    """Each photo's more cracked half, with model-labelled cracks: those that the model finds along a rough label.

    The label is incomplete, so all else that the model suspects is ignored, and so is the rest of the label.
    """
    for pair in rough:
        probability, near = model.probabilities(pair.photo), ndimage.binary_dilation(pair.label, iterations=3)
        found = near & (probability > 0.4)
        doubtful = ndimage.binary_dilation(near | (probability > 0.1), iterations=2)
        rim = ndimage.binary_dilation(found, iterations=2) & (probability < 0.1)
        halves = _halves(pair._replace(label=np.where(found, CRACK, (doubtful & ~rim) * IGNORED)))
        yield max(halves, key=lambda half: (half.label == CRACK).sum())
