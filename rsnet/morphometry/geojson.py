"""Segments as GeoJSON lines, which QGIS and QuPath open."""

import json
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import shapely

from rsnet.morphometry.centreline import Centreline
from rsnet.morphometry.figures import Columns, plain

_TOLERANCE = 0.05  # In pixels. Points that a line passes this closely anyway are left out.
_FOR_QUPATH = ("length", "mean_width", "p95_width", "max_width_", "orientation", "tortuosity")


class Placement(NamedTuple):
    """Where a GeoTIFF lies on the map. Without a transform, coordinates are pixels from the top left corner."""

    transform: tuple[float, ...] | None = None  # x = a × column + b × row + c, and y likewise from d, e and f.
    epsg: int | None = None

    @property
    def system(self) -> str:
        """The coordinate system's name. Lines can share a file only if they share that."""
        return "pixels" if self.transform is None else f"EPSG:{self.epsg}" if self.epsg else "an unnamed map system"


def features(lines: Centreline, segments: Columns, placement: Placement) -> list[str]:
    """Each segment of a centreline in pixels as the text of a feature, with its row as the properties."""
    corners = lines.points[:, ::-1] + 0.5
    drawn = shapely.linestrings(corners, indices=lines.segments.owner)
    matrix = np.reshape(placement.transform or (1, 0, 0, 0, 1, 0), (2, 3))
    decimals = 3 - int(np.floor(np.log10(np.abs(matrix[:, :2]).max())))  # About a thousandth of a pixel.
    drawn = shapely.transform(
        shapely.simplify(drawn, _TOLERANCE), lambda xy: (xy @ matrix[:, :2].T + matrix[:, 2]).round(decimals)
    )
    texts = []
    for geometry, *cells in zip(shapely.to_geojson(drawn), *(c.tolist() for c in segments.values()), strict=True):
        row = {name: plain(cell) for name, cell in zip(segments, cells, strict=True)}
        # QGIS shows the plain properties. QuPath reads only those with its own names.
        measured = {name: cell for name, cell in row.items() if name.startswith(_FOR_QUPATH) and type(cell) is float}
        row |= {"objectType": "annotation", "name": f"segment {row['segment']}", "measurements": measured}
        if row["class"]:
            row["classification"] = {"name": row["class"]}
        texts.append(f'{{"type":"Feature","geometry":{geometry},"properties":{json.dumps(row, allow_nan=False)}}}')
    return texts


def collection(texts: Iterable[str], placement: Placement) -> bytes:
    """A file of features. GDAL, and so QGIS, takes the coordinate system from the `crs` member of GeoJSON 2008."""
    system = {"type": "name", "properties": {"name": f"urn:ogc:def:crs:EPSG::{placement.epsg}"}}
    crs = f'"crs":{json.dumps(system)},' if placement.transform and placement.epsg else ""
    body = ",\n".join(texts)
    return f'{{"type":"FeatureCollection",{crs}"features":[\n{body}\n]}}\n'.encode()
