"""Makes further training pairs from real photos: close-ups, transplanted cracks, and a model's worst tiles."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image
from scipy import ndimage
from skimage import morphology

import rsnet

CRACK, IGNORED = np.uint8(255), np.uint8(128)
_TILE = 256
# Only one lane is labelled. A tile with a mean probability above this shows another, cracked one.
_UNLABELLED_CRACKS = 0.02
_BRUSH = np.ones((2, 2), bool)  # Nobody labels a hairline more narrowly than this.


class Pair(NamedTuple):
    name: str
    group: str  # Photos of one group stay in one split.
    photo: np.ndarray
    label: np.ndarray


def _scaled(plane: np.ndarray, factor: float) -> np.ndarray:
    size = round(factor * plane.shape[1]), round(factor * plane.shape[0])
    return np.array(Image.fromarray(plane).resize(size, Image.Resampling.BICUBIC))


def close_ups(pairs: Sequence[Pair], count: int) -> Iterator[Pair]:
    """The photos with the widest cracks at twice their size, since few real ones show a crack from near by."""
    for pair in sorted(pairs, key=lambda pair: -ndimage.distance_transform_edt(pair.label).max())[:count]:
        yield Pair(f"{pair.name}_x2", pair.group, _scaled(pair.photo, 2), (_scaled(pair.label, 2) > 127) * CRACK)


def _shade(pair: Pair) -> np.ndarray:
    """The share of the surface's light that is left in each pixel of a crack, and 1 elsewhere."""
    is_crack, grey = pair.label > 0, pair.photo.mean(axis=2) + 5
    is_surface = ~ndimage.binary_dilation(is_crack, iterations=4)
    total, weight = (ndimage.gaussian_filter(part * is_surface, 16) + 1e-6 for part in (grey, 1.0))
    near = ndimage.gaussian_filter(1.0 * ndimage.binary_dilation(is_crack), 0.8)
    return (1 + near * (np.minimum(grey * weight / total, 1.1) - 1)).astype(np.float32)


def transplants(
    cracked: Sequence[Pair], hosts: Sequence[Pair], count: int, seed: int, hairlines: bool = False
) -> Iterator[Pair]:
    """Real cracks, darkened into sound surfaces. Otherwise those would only ever be seen without a real crack.

    With `hairlines`, each crack is seen from several times as far, and is only as dark as it must be to show.
    """
    rng = np.random.default_rng(seed)
    for number in range(count):
        crack, host = cracked[rng.integers(len(cracked))], hosts[number % len(hosts)]
        light, is_crack = _shade(crack), crack.label > 0
        if hairlines:
            skeleton = morphology.skeletonize(is_crack)
            factor = np.clip(rng.uniform(0.8, 2.2) * skeleton.sum() / is_crack.sum(), 0.25, 1)
            light, cover = _scaled(light, factor), _scaled(is_crack.astype(np.float32), factor)
            is_crack = (cover > 0.5) | ndimage.binary_dilation(morphology.skeletonize(cover > 0.15), _BRUSH)
        height, width = np.maximum(is_crack.shape, (272, 320))
        surface = _scaled(
            host.photo, max(rng.uniform(0.7, 1.2 if hairlines else 2.5), *np.divide((height, width), host.label.shape))
        )
        top, left = (rng.integers(spare + 1) for spare in np.subtract(surface.shape[:2], (height, width)))
        surface = surface[top : top + height, left : left + width].astype(np.float32)
        surface *= min(rng.uniform(90, 190) / surface.mean(), 270 / np.percentile(surface, 99))
        if hairlines:
            grey = surface.mean(axis=2)
            grain = (grey - ndimage.gaussian_filter(grey, 2)).std() / grey.mean()
            wanted = rng.uniform(1, 2) * (0.04 + 1.5 * grain)
            light = 1 + (light - 1) * np.clip(wanted / (1 - light[is_crack].mean()), 0, 1.3)
        # A shrunken crack is mirrored to fill the photo, so that it does not end in the middle of the surface.
        margins = (0, height - len(light)), (0, width - light.shape[1])
        light, is_crack = (np.pad(plane, margins, "reflect") for plane in (light, is_crack))
        photo = (surface * light[..., None]).clip(0, 255).astype(np.uint8)
        yield Pair(f"{seed}_{number}_{crack.name}", host.group, photo, is_crack * CRACK)


def _busiest_tiles(marks: np.ndarray, count: int) -> Iterator[tuple[float, tuple[slice, slice]]]:
    """The tiles around the densest marks, with that density. No two have their middles close together."""
    density = ndimage.uniform_filter(marks.astype(np.float32), _TILE // 2, mode="constant")
    for _ in range(count):
        centre = np.array(np.unravel_index(density.argmax(), density.shape))
        top, left = np.clip(centre - _TILE // 2, 0, np.subtract(marks.shape, _TILE))
        yield density.max(), np.s_[top : top + _TILE, left : left + _TILE]
        density[top : top + _TILE, left : left + _TILE] = 0


def false_alarms(model: rsnet.Model, sound: Iterable[Pair]) -> Iterator[Pair]:
    """Each crack-free photo's tiles with the most dark detail or false marks. Plain asphalt teaches little."""
    for name, group, photo, label in sound:
        green = ndimage.uniform_filter(photo[..., 1] + 15.0, 3)
        is_dark, probability = green < 0.8 * ndimage.uniform_filter(green, 41), model.probabilities(photo)
        for number, (_, tile) in enumerate([*_busiest_tiles(is_dark, 1), *_busiest_tiles(probability, 2)]):
            if probability[tile].mean() < _UNLABELLED_CRACKS:
                yield Pair(f"{name}_{number}", group, photo[tile], label[tile])


def confirmed_cracks(model: rsnet.Model, rough: Iterable[Pair], count: int) -> list[Pair]:
    """Tiles with model-labelled cracks: those that the model finds along a rough label.

    The label is incomplete, so all else that the model suspects is ignored, and so is the rest of the label.
    """
    scored = []
    for name, group, photo, label in rough:
        probability, near = model.probabilities(photo), ndimage.binary_dilation(label == CRACK, iterations=3)
        found = near & (probability > 0.4)
        doubtful = ndimage.binary_dilation(near | (probability > 0.1), iterations=2)
        rim = ndimage.binary_dilation(found, iterations=2) & (probability < 0.1)
        label = np.where(found, CRACK, (doubtful & ~rim) * IGNORED)
        tiles = enumerate(_busiest_tiles(found, 2))
        scored += [(density, Pair(f"{name}_{n}", group, photo[tile], label[tile])) for n, (density, tile) in tiles]
    return [pair for _, pair in sorted(scored, key=lambda entry: -entry[0])[:count]]
