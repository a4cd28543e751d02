"""Photos and labels that are not simply one file. Each decodes to pixels as a file does."""

import dataclasses
from typing import Any

import numpy as np

from rsnet.data import images, masks
from rsnet.errors import RsnetError


def _stack(planes: list[np.ndarray], sources: list[Any]) -> np.ndarray:
    for plane, source in zip(planes, sources, strict=True):
        if plane.shape[:2] != planes[0].shape[:2]:
            sizes = ["{1}×{0}".format(*one.shape) for one in (plane, planes[0])]
            raise RsnetError(f"{source}: is {sizes[0]} but {sources[0]} is {sizes[1]}")
    return np.dstack(planes)


@dataclasses.dataclass(frozen=True)
class Channels:
    """A photo with one file for each channel, as nnU-Net stores it."""

    paths: tuple[Any, ...]

    def __str__(self) -> str:
        return str(self.paths[0])

    def decode(self) -> images.Decoded:
        planes = [images.decode(path).pixels for path in self.paths]
        return images.Decoded(_stack(planes, list(self.paths)), has_bands=True)


@dataclasses.dataclass(frozen=True)
class Layers:
    """A label with one file for each class."""

    layers: tuple[tuple[str, Any, str], ...]  # Each class's name, its file, and whether it is "bright" or "dark".

    def __str__(self) -> str:
        return str(self.layers[0][1])

    def decode(self) -> images.Decoded:
        names, sources, _ = zip(*self.layers, strict=True)
        planes = [masks.to_mask(images.decode(source, is_label=True), source, side) for _, source, side in self.layers]
        return images.Decoded(_stack(planes, list(sources)), class_names=names)


@dataclasses.dataclass(frozen=True)
class Selection:
    """One region of a label file that numbers all the regions of its photo."""

    source: Any
    value: int

    def __str__(self) -> str:
        return str(self.source)

    def decode(self) -> images.Decoded:
        decoded = images.decode(self.source, is_label=True)
        # Regions are numbered from 1, so a file with zeros is an ordinary mask under a like name.
        return images.Decoded(decoded.pixels == self.value) if decoded.pixels.all() else decoded


@dataclasses.dataclass(frozen=True)
class Empty:
    """The label of a photo that shows none of the structure."""

    photo: Any

    def __str__(self) -> str:
        return f"the empty label of {self.photo}"

    def decode(self) -> images.Decoded:
        height, width = images.decode(self.photo).pixels.shape[:2]
        return images.Decoded(np.zeros((height, width, 0), bool), class_names=())
