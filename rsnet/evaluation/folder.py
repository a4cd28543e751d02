"""The folders that `evaluate`, `score` and `compare` write into. They replace only their own earlier files."""

import itertools
import os
import re
from collections.abc import Sequence

import numpy as np
from etils import epath
from jaxtyping import Bool

from rsnet import parallel
from rsnet.data import images, naming
from rsnet.data.masks import Mask
from rsnet.data.options import Patterns
from rsnet.evaluation import pictures
from rsnet.evaluation.confusion import ConfusionCounts
from rsnet.evaluation.counts import Widths
from rsnet.runtime import files, outputs, tables

_TABLES = "scores.json", "per_image.csv"


def origin_of(*sources: object) -> outputs.Origin:
    """Scores come from the same source if every path that went into them is the same."""

    def place(source: object) -> str:
        if isinstance(source, Patterns):
            return place(source.images) + place(source.labels)
        return f"{files.absolute(source)}\n" if isinstance(source, str | os.PathLike) else "in memory\n"

    return outputs.Origin("table", ("".join(map(place, sources)),))


def first_free(wanted: epath.Path, origin: outputs.Origin, names: Sequence[str] = _TABLES) -> epath.Path:
    """`wanted`, or else `wanted-2`, `wanted-3`, ...: the first folder in which the named files may be written."""
    numbered = (wanted.parent / f"{wanted.name}-{number}" for number in itertools.count(2))
    folders = itertools.chain([wanted], numbered)
    return next(folder for folder in folders if all(outputs.may_write(folder / name, origin) for name in names))


class TableFolder:
    """A result as JSON and as CSV. Opening one refuses, before any work is done, to replace what must be kept."""

    def __init__(self, out: files.PathLike, origin: outputs.Origin, names: tuple[str, str]) -> None:
        self._paths, self._origin = [files.to_path(out) / name for name in names], origin
        parallel.on_lead(lambda: outputs.check((path, origin) for path in self._paths))

    def write(self, result: tables.Result, rows: tables.Rows) -> None:
        if parallel.is_lead():
            outputs.write(self._paths[0], files.to_json(result, 1).encode() + b"\n", self._origin)
            outputs.write(self._paths[1], tables.to_csv(rows), self._origin)


class ScoresFolder(TableFolder):
    """The scores' tables, and an error map for each of the named images and classes."""

    def __init__(
        self, out: files.PathLike, origin: outputs.Origin, names: Sequence[str], classes: Sequence[str]
    ) -> None:
        super().__init__(out, origin, _TABLES)
        self._errors, self._picture = files.to_path(out) / "errors", origin._replace(role="picture")
        parts = ["_" + re.sub(r"[^\w-]", "_", name) for name in classes] or [""]
        self._maps = {
            name: [self._errors / f"{stem}{part}_errors.png" for part in parts]
            for name, stem in zip(names, naming.output_stems(names), strict=True)
        }
        self._planned = [path for paths in self._maps.values() for path in paths]
        parallel.on_lead(lambda: outputs.check((path, self._picture) for path in self._planned))

    def draw_errors(
        self,
        name: str,
        masks: Sequence[Mask] | Bool[np.ndarray, "classes h w"],
        labels: Bool[np.ndarray, "classes h w"],
        valid: Mask | None,
        widths: Widths,
    ) -> None:
        """Writes one image's error map for each class."""
        for path, mask, label in zip(self._maps[name], masks, labels, strict=True):
            picture = pictures.paint(pictures.error_classes(mask, label, valid, widths), pictures.ERROR_COLOURS)
            outputs.write(path, images.encode(picture), self._picture)

    def write(self, result: tables.Result, rows: tables.Rows) -> None:
        """Also deletes the error maps of images that were scored earlier but not now."""
        super().write(result, rows)
        if parallel.is_lead():
            for path in set(files.glob(self._errors, "*_errors.png")).difference(self._planned):
                outputs.remove(path, self._picture)


def conclude(counted: ConfusionCounts, folder: ScoresFolder | None, **protocol: object) -> tables.Result:
    """The scores with their protocol, which are also saved if there is a folder."""
    summary, rows = files.stamp("scores", counted.summary() | protocol), counted.rows()
    shown = {name: summary["pooled"][name] for name in ("dice", "precision", "sensitivity", "thin_sensitivity")}
    result = tables.Result(summary, rows, {"images": summary["images"]} | shown)
    if folder:
        folder.write(result, rows)
    return result
