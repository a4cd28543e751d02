"""Sorts another tool's prediction files by image and class, and reads them."""

import collections
import logging
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from etils import epath

from rsnet.data import images, inputs, masks
from rsnet.data.labels import LabelSet
from rsnet.data.options import DataOptions
from rsnet.runtime import files, outputs

log = logging.getLogger(__name__)


class Prediction(NamedTuple):
    """The files that predict one image: one for each class, or one for all."""

    files: list[epath.Path]
    has_all_classes: bool  # Whether it is one file, in which the classes have the labels' values.
    maps: list[epath.Path]  # The probabilities that are saved beside those masks, if all have them.


def by_image(paths: Sequence[epath.Path], classes: Sequence[str]) -> dict[epath.Path, Prediction]:
    """Each image's prediction, under the path that its files have without a class's name."""
    by_class = _by_class(paths, classes)
    has_all_classes = len(classes) > 1 and not by_class
    found = collections.defaultdict(list)
    for real in by_class or [{path: path for path in paths}]:
        maps = [path for path in real if inputs.is_probability_map(path)]
        map_of, _ = inputs.pair(sorted(real.keys() - maps), maps, "map")
        # A map without a mask is the prediction itself.
        for path in sorted(real.keys() - map_of.values()):
            found[path].append((real[path], real[map_of[path]] if path in map_of else None))
    predicted = {}
    for path, pairs in found.items():
        own, beside = zip(*pairs, strict=True)
        predicted[path] = Prediction(list(own), has_all_classes, list(beside) if all(beside) else [])
    return predicted


def _by_class(paths: Sequence[epath.Path], classes: Sequence[str]) -> list[dict[epath.Path, epath.Path]]:
    """For each class that has files like `x_<class>_mask.png`, those files, under their paths without the class."""
    pattern = re.compile(rf"_({'|'.join(map(re.escape, classes))})(?=(_mask|_prob|_pred)?\.[^.]+$)")
    found: dict[str, dict[epath.Path, epath.Path]] = {name: {} for name in classes}
    others = []
    for path in paths:
        if classes and (match := pattern.search(path.name)):
            found[match[1]][path.parent / pattern.sub("", path.name)] = path
        else:
            others.append(path.name)
    if 0 < len(others) < len(paths):
        log.warning("passed over predictions that name none of the labels' classes: %s", ", ".join(others))
    return [own for own in found.values() if own]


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
