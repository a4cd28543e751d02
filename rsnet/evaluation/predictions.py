"""Sorts another tool's prediction files by image and class, and reads them."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from etils import epath

from rsnet.data import images, inputs, masks
from rsnet.data.labels import LabelSet
from rsnet.data.options import DataOptions
from rsnet.runtime import files, outputs


class Prediction(NamedTuple):
    """The files that predict one image: one for each class, or one for all."""

    files: list[epath.Path]
    has_all_classes: bool  # Whether it is one file, in which the classes have the labels' values.
    maps: list[epath.Path]  # The probabilities that are saved beside those masks, if all have them.


def by_image(paths: Sequence[epath.Path], classes: Sequence[str]) -> dict[epath.Path, Prediction]:
    """Each image's prediction, under the path that its files have without a class's name."""
    parts = [part for name in classes if (part := _of_class(paths, name))]
    has_all_classes, masks_and_maps = len(classes) > 1 and not parts, []
    for part in parts or [{path: path for path in paths}]:
        maps = [path for path in part if inputs.is_probability_map(path)]
        map_of, _ = inputs.pair(sorted(part.keys() - maps), maps, "map")
        alone = part.keys() - map_of.values()
        masks_and_maps.append({path: (part[path], part.get(map_of.get(path))) for path in sorted(alone)})  # type: ignore[arg-type]
    predicted = {}
    for path in dict.fromkeys(path for part in masks_and_maps for path in part):
        own, maps_beside = zip(*(part[path] for part in masks_and_maps if path in part), strict=True)
        predicted[path] = Prediction(list(own), has_all_classes, list(maps_beside) if all(maps_beside) else [])
    return predicted


def _of_class(paths: Sequence[epath.Path], name: str) -> Mapping[epath.Path, epath.Path]:
    """The files named like `x_<class>_mask.png` or `x_<class>.png`, each under its path without the class."""
    pattern = re.compile(rf"_{re.escape(name)}(?=(_mask|_prob|_pred)?\.[^.]+$)")
    return {path.parent / pattern.sub("", path.name): path for path in paths if pattern.search(path.name)}


class Reader:
    """Reads a set of predictions by one decision: which are probability maps, and what the masks' values mean."""

    def __init__(self, predictions: Sequence[Prediction], options: DataOptions, foreground: str) -> None:
        paths = [path for prediction in predictions for path in prediction.files]
        holds_all_classes = predictions[0].has_all_classes
        maps = set()
        if not (foreground or holds_all_classes):
            looks = files.map_ahead(lambda path: masks.is_probability(images.decode(path, is_label=True)), paths)
            maps = {path for path, is_map in zip(paths, looks, strict=True) if is_map is True}
        # Among probability maps, one with only a shade or two is nearly empty, and no mask.
        self._maps = set(paths) if 2 * len(maps) > len(paths) else maps
        self._maps |= {path for prediction in predictions for path in prediction.maps}
        plain = [path for path in paths if path not in self._maps]
        if not foreground and all(outputs.role_of(path) == "prediction" for path in plain):
            foreground = "bright"  # Our own masks are never inverted, however much of the photo they cover.
        meaning = DataOptions(classes=options.classes) if holds_all_classes else DataOptions(foreground=foreground)
        self._masks = LabelSet(plain, meaning, "--predicted-foreground") if plain else None

    def read(self, path: epath.Path) -> Sequence[np.ndarray]:
        """The file's mask or probabilities, for each class that it holds."""
        if self._masks is None or path in self._maps:
            return [masks.to_probability(images.decode(path, is_label=True), path)]
        return list(self._masks.read(path).masks)
