"""What `measure` and `measure_files` return."""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from rsnet.errors import RsnetError
from rsnet.morphometry.figures import Columns, Row
from rsnet.runtime.tables import Result

if TYPE_CHECKING:
    import pandas as pd


class _Details:
    """The tables of pieces and of segments. They are made when asked for, since pandas is slow to import."""

    _pieces: Sequence[Columns]
    _segments: Sequence[Columns]

    @functools.cached_property
    def pieces(self) -> "pd.DataFrame":
        """A row for each piece, as in `pieces.csv`."""
        return _frame(self._pieces)

    @functools.cached_property
    def segments(self) -> "pd.DataFrame":
        """A row for each segment, as in `segments.csv`."""
        return _frame(self._segments)


def _frame(parts: Sequence[Columns]) -> "pd.DataFrame":
    import pandas as pd

    return pd.DataFrame(join(parts))


def join(parts: Sequence[Columns]) -> Columns:
    """One table of the parts' rows. Parts in different units fill different columns."""
    names = dict.fromkeys(name for part in parts for name in part)
    gaps = [np.full(len(part["piece"]), np.nan) for part in parts]
    return {
        name: np.concatenate([part.get(name, gap) for part, gap in zip(parts, gaps, strict=True)]) for name in names
    }


class Measures(Result, _Details):
    """One mask's figures, as a dict. The attributes `pieces` and `segments` are data frames with a row for each."""

    def __init__(self, row: Row, pieces: Columns, segments: Columns) -> None:
        super().__init__(row)
        self._pieces, self._segments = [pieces], [segments]


class Measurements(list[Row], _Details):
    """The rows of `measures.csv`, as a list of dicts. The attributes `pieces` and `segments` are data frames."""

    def __init__(self, rows: Sequence[Row], pieces: Sequence[Columns], segments: Sequence[Columns]) -> None:
        super().__init__(rows)
        self._pieces, self._segments = pieces, segments

    @property
    def images(self) -> int:
        """How many images were measured."""
        return len({row["image"] for row in self})

    def to_frame(self) -> "pd.DataFrame":
        """The rows, as a pandas data frame."""
        import pandas as pd

        return pd.DataFrame(list(self))

    def __repr__(self) -> str:
        return f"Measurements(images={self.images}, pieces={len(self.pieces)}, segments={len(self.segments)})"


class IncompleteError(RsnetError):
    """Some files could not be measured. `results` holds the others, which have been written too."""

    def __init__(self, message: str, results: Measurements) -> None:
        super().__init__(message)
        self.results = results
