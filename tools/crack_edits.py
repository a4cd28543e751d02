"""Makes further training pairs from real photos: close-ups, transplanted cracks, and model-labelled roads."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image
from scipy import interpolate, ndimage, spatial
from skimage import graph, morphology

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


# From a generator, a real crack and a grey panel: the share of the light that is left in each pixel, and a label.
Layer = Callable[[np.random.Generator, Pair, np.ndarray], tuple[np.ndarray, np.ndarray]]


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


def whole_crack(rng: np.random.Generator, pair: Pair, _surface: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A `Layer` with the crack as it was photographed."""
    return _filled(_shade(rng, pair)), _filled(pair.label > 0)


def hairline(rng: np.random.Generator, pair: Pair, surface: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A `Layer` with the crack seen from so far that it is a pixel or two wide. It is only as dark as it must be."""
    is_crack = pair.label > 0
    factor = np.clip(rng.uniform(0.8, 2.2) * morphology.skeletonize(is_crack).sum() / is_crack.sum(), 0.25, 1)
    light, cover = _scaled(_shade(rng, pair), factor), _scaled(is_crack.astype(np.float32), factor)
    is_crack = (cover > 0.5) | ndimage.binary_dilation(morphology.skeletonize(cover > 0.15), _BRUSH)
    grain = (surface - ndimage.gaussian_filter(surface, 2)).std() / surface.mean()
    strength = rng.uniform(1, 2) * (0.04 + 1.5 * grain) / (1 - light[is_crack].mean())
    return _filled(1 + (light - 1) * np.clip(strength, 0, 1.3)), _filled(is_crack)


def _cheapest_path(costs: np.ndarray, start: Sequence[int], end: Sequence[int], smoothing: float) -> np.ndarray:
    points = np.array(graph.route_through_array(costs, start, end)[0], float)
    return ndimage.gaussian_filter1d(points, smoothing, axis=0, mode="nearest")


def _normals(path: np.ndarray) -> np.ndarray:
    along = ndimage.gaussian_filter1d(path, 3, axis=0, order=1, mode="nearest")
    return along[:, ::-1] * (1, -1) / (np.linalg.norm(along, axis=1, keepdims=True) + 1e-6)


def _spine(is_crack: np.ndarray) -> np.ndarray:
    """A smooth line from end to end of the largest crack."""
    pieces, _ = ndimage.label(ndimage.binary_dilation(is_crack, iterations=2))
    depth = ndimage.distance_transform_edt(pieces == 1 + np.bincount(pieces.ravel())[1:].argmax())
    points = np.argwhere(depth)
    start = points[np.linalg.norm(points - points.mean(axis=0), axis=1).argmax()]
    end = points[np.linalg.norm(points - start, axis=1).argmax()]
    return _cheapest_path(np.where(depth > 0, 1 / (depth + 1), -1), start, end, 5)


def _joints(rng: np.random.Generator, wall: np.ndarray) -> np.ndarray:
    """A way across a wall that keeps to its mortar, which is the rarer of its lighter and darker parts."""
    logarithm = np.log(wall)
    relief = ndimage.gaussian_filter(logarithm, 2.5) - ndimage.gaussian_filter(logarithm, 15)
    mortar = np.sign((relief**3).mean()) * relief / (relief.std() + 1e-6)
    start, end = rng.integers(_PANEL, size=(2, 2))
    axis = rng.integers(2)
    start[axis], end[axis] = 0, _PANEL[axis] - 1
    # A crack would not show in a joint that is already black.
    is_black = ndimage.minimum_filter(wall, 5) < 0.3 * wall.mean()
    return _cheapest_path(np.exp(-1.5 * mortar.clip(-2, 2)) + 2 * is_black, start, end, 1.5)


def along_joints(rng: np.random.Generator, pair: Pair, wall: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A `Layer` with the crack bent to follow the mortar, as most cracks in masonry do.

    Without these, a dark line along a real joint would never be a crack in training.
    """
    is_crack = pair.label > 0
    old, new = _spine(is_crack), _joints(rng, wall)
    width = is_crack.sum() / morphology.skeletonize(is_crack).sum()
    zoom = np.clip(np.exp(rng.uniform(np.log(3), np.log(16))) / width, 0.4, 2.5)
    reach = 1.8 * zoom * width + 6
    pixels = np.indices(_PANEL).reshape(2, -1).T
    distance, step = spatial.KDTree(new).query(pixels, distance_upper_bound=reach)
    pixels, distance, step = (values[distance < reach] for values in (pixels, distance, step))
    side = np.sign(((pixels - new[step]) * _normals(new)[step]).sum(axis=1))
    # Where the old crack is the shorter, it runs back and forth.
    place = np.abs((step / zoom + rng.integers(len(old))) % (2 * len(old) - 2) - (len(old) - 1))
    centre, normal = (interpolate.make_interp_spline(range(len(old)), own, 1)(place) for own in (old, _normals(old)))
    source, fade = (centre + (side * distance / zoom)[:, None] * normal).T, np.minimum(3 - 3 * distance / reach, 1)
    planes = np.zeros((2, *_PANEL))
    for plane, real in zip(planes, (_shade(rng, pair) - 1, np.float32(is_crack)), strict=True):
        plane[*pixels.T] = fade * ndimage.map_coordinates(real, source, order=1, mode="nearest")
    return 1 + planes[0], planes[1] > 0.5


class Transplants(NamedTuple):
    """Real cracks, darkened into sound surfaces. Otherwise those would only ever be seen without a real crack."""

    cracked: Sequence[Pair]
    hosts: Sequence[Pair]
    layer: Layer | None  # Without one, the surfaces stay sound.
    largest_zoom: float = 2.8

    def picture(self, seed: int, number: int) -> Pair:
        """Two surfaces, one above the other."""
        rng, name = np.random.default_rng([seed, number]), f"{seed}_{number}"
        photos, labels = zip(self._panel(rng), self._panel(rng), strict=True)
        return Pair(name, name, np.concatenate(photos).clip(0, 255).astype(np.uint8), np.concatenate(labels) * CRACK)

    def _panel(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        surface = _surface(rng, self.hosts[rng.integers(len(self.hosts))], self.largest_zoom)
        if self.layer is None:
            return surface, np.zeros(_PANEL, bool)
        light, is_crack = self.layer(rng, self.cracked[rng.integers(len(self.cracked))], surface.mean(axis=2))
        return surface * light[..., None], is_crack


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
