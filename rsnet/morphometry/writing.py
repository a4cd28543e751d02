"""The files that `measure` writes. None replaces a user's file, or the results of other inputs."""

import collections
import logging
from collections.abc import Sequence
from typing import NamedTuple

from etils import epath

from rsnet.data import images, naming
from rsnet.morphometry import drawing, geojson, page
from rsnet.morphometry.figures import Measured
from rsnet.morphometry.scenes import Scene
from rsnet.runtime import files, outputs
from rsnet.runtime.tables import Rows, to_csv

_log = logging.getLogger(__name__)
_SUMMARIES = ("measures.csv", "pieces.csv", "segments.csv", "segments.geojson", "index.html")


class Drawn(NamedTuple):
    """What the files need of an image, for each of its classes, once its pixels are gone."""

    pictures: list[bytes]
    cards: list[page.Card]
    features: list[str]
    placement: geojson.Placement


def draw(scene: Scene, measured: Sequence[Measured]) -> Drawn:
    """Makes an image's part of the files, without writing any."""
    photo = None if scene.photo is None else images.to_photo(scene.photo, scene.path)
    drawn = Drawn([], [], [], geojson.Placement(scene.header.transform, scene.header.epsg))
    for network, rows, pieces, segments in measured:
        drawn.pictures.append(images.encode(drawing.widths_picture(network, segments)))
        drawn.cards.append(page.make_card(network, photo, rows, pieces))
        drawn.features.extend(geojson.features(network.in_pixels, segments, drawn.placement))
    return drawn


class Writer:
    """Writes each image's files as it is measured, and the summaries at the end.

    Raises:
        RsnetError: At once, if an output would replace a file that must be kept.
    """

    def __init__(
        self, out: files.PathLike, given: Sequence[files.PathLike], paths: Sequence[epath.Path], classes: Sequence[str]
    ) -> None:
        self._folder, self._classes = files.to_path(out), classes
        self._stems = dict(zip(paths, naming.output_stems([str(path) for path in paths]), strict=True))
        self._kept: dict[epath.Path, Drawn] = {}
        # A run has the same source as an earlier one if it names the same inputs, or finds the same files.
        source = tuple("\n".join(sorted(str(files.absolute(path)) for path in some)) for some in (given, paths))
        self._origin = outputs.Origin("picture", source)
        planned = [(self._folder / name, self._origin) for name in _SUMMARIES]
        for path in paths:
            planned += [(own, _origin_of(path)) for own in (*self._pictures(path), *self._own_geojson(path))]
        outputs.check(planned)

    def _pictures(self, path: epath.Path) -> list[epath.Path]:
        infixes = [f"_{name}" for name in self._classes] or [""]
        return [self._folder / f"{self._stems[path]}{infix}_widths.png" for infix in infixes]

    def _own_geojson(self, path: epath.Path) -> list[epath.Path]:
        """QuPath lays all of a file's lines on one image, so each of several images also gets a file of its own."""
        return [self._folder / f"{self._stems[path]}_segments.geojson"] if len(self._stems) > 1 else []

    def add(self, path: epath.Path, drawn: Drawn) -> None:
        """Writes one image's files. Several threads may call this."""
        for target, picture in zip(self._pictures(path), drawn.pictures, strict=True):
            outputs.write(target, picture, _origin_of(path))
        for target in self._own_geojson(path):
            outputs.write(target, geojson.collection(drawn.features, drawn.placement), _origin_of(path))
        self._kept[path] = drawn._replace(pictures=[])

    def finish(self, tables: Sequence[Rows], problems: Sequence[str]) -> None:
        """Writes the summaries of the images that were added. `tables` are their rows, pieces and segments."""
        kept = {path: self._kept[path] for path in self._stems if path in self._kept}
        system = collections.Counter(one.placement.system for one in kept.values()).most_common(1)[0][0]
        shared = [one for one in kept.values() if one.placement.system == system]
        for path, one in kept.items():
            if one.placement.system != system:
                own = self._own_geojson(path)[0]
                _log.warning(f"{path}: lies in {one.placement.system}, not in {system}, so its lines are only in {own}")
        contents = (
            *map(to_csv, tables),
            geojson.collection((text for one in shared for text in one.features), shared[0].placement),
            page.render([card for one in kept.values() for card in one.cards], problems),
        )
        for name, content in zip(_SUMMARIES, contents, strict=True):
            outputs.write(self._folder / name, content, self._origin)


def _origin_of(path: epath.Path) -> outputs.Origin:
    return outputs.Origin("picture", (str(files.absolute(path)),))
