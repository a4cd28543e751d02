"""Zones of an image that are measured apart: the values of a label image, or rings around a point."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int, UInt

from rsnet.data import label_values
from rsnet.data.images import Decoded
from rsnet.data.masks import Mask
from rsnet.errors import RsnetError
from rsnet.morphometry.paths import Indices, Points
from rsnet.morphometry.units import Length, Scale

_MAX_ZONES = 4096


class Zones(NamedTuple):
    names: list[str]
    numbers: UInt[np.ndarray, "h w"]  # Each pixel's position in `names`, counted from 1. It is 0 outside all zones.

    def at(self, points: Points) -> Indices:
        """The zone of each point."""
        return self.numbers[*np.clip(np.rint(points).astype(int), 0, np.array(self.numbers.shape) - 1).T]

    def areas(self, mask: Mask | None) -> Int[np.ndarray, " zones"]:
        """How many pixels of the mask, or of the whole image, lie in each zone."""
        chosen = self.numbers.ravel() if mask is None else self.numbers[mask]
        # `bincount` makes a copy of 8 bytes a pixel, so it gets a part at a time.
        return np.sum([np.bincount(part, minlength=len(self.names) + 1) for part in np.array_split(chosen, 16)], 0)[1:]


def from_labels(decoded: Decoded, name: object) -> Zones:
    """A zone for each value or colour of a label image, except 0 or black."""
    if decoded.is_lossy:
        raise RsnetError(f"{name}: JPEG compression changes values, so its regions cannot be told apart; use PNG")
    runs = label_values.Runs.of(decoded, name)
    is_zone = ~runs.among(["0", label_values.TRANSPARENT])
    if not 0 < is_zone.sum() <= _MAX_ZONES:
        raise RsnetError(f"{name}: has {is_zone.sum()} values besides 0, and regions need from 1 to {_MAX_ZONES}")
    # A palette's colours are arbitrary, so its zones go by their indices.
    index_of = {value: index for index, value in runs.indices.items()}
    names = [index_of.get(value, value) for value in itertools.compress(runs.values, is_zone)]
    return Zones(names, runs.paint((np.cumsum(is_zone) * is_zone).astype(np.uint16)))


def rings(shape: tuple[int, ...], centre: tuple[float, float], radii: Sequence[Length], scale: Scale) -> Zones:
    """A disc around the pixel `centre` (x, y), and a ring out to each further radius."""
    down, across = (
        ((np.arange(side, dtype=np.float32) - middle) * spacing) ** 2
        for side, middle, spacing in zip(shape, centre[::-1], scale.spacing, strict=True)
    )
    index = np.zeros(shape, np.uint16)
    for number, radius in reversed(list(enumerate(radii, 1))):
        index[across < scale.convert(radius) ** 2 - down[:, None]] = number
    return Zones([f"{inner} to {outer}" for inner, outer in zip([0, *radii], radii, strict=False)], index)
