"""What `measure` and `measure_files` return."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from rsnet.errors import RsnetError
from rsnet.morphometry.figures import Columns, Row
from rsnet.runtime.tables import Result


def to_frame(parts: Sequence[Columns]) -> pd.DataFrame:
    """One table of the parts' rows. Parts in different units fill different columns."""
    names = dict.fromkeys(name for part in parts for name in part)
    gaps = [np.full(len(part["piece"]), np.nan) for part in parts]
    return pd.DataFrame(
        {name: np.concatenate([part.get(name, gap) for part, gap in zip(parts, gaps, strict=True)]) for name in names}
    )


class Measures(Result):
    """One mask's figures, as a dict. The attributes `pieces` and `segments` are data frames with a row for each."""

    def __init__(self, row: Row, pieces: Columns, segments: Columns) -> None:
        super().__init__(row)
        self.pieces, self.segments = pd.DataFrame(pieces), pd.DataFrame(segments)


class Measurements(list[Row]):
    """The rows of `measures.csv`, as a list of dicts. The attributes `pieces` and `segments` are data frames."""

    def __init__(self, rows: Sequence[Row], pieces: pd.DataFrame, segments: pd.DataFrame) -> None:
        super().__init__(rows)
        self.pieces, self.segments = pieces, segments

    @property
    def images(self) -> int:
        """How many images were measured."""
        return len({row["image"] for row in self})

    def to_frame(self) -> pd.DataFrame:
        """The rows, as a pandas data frame."""
        return pd.DataFrame(list(self))

    def __repr__(self) -> str:
        return f"Measurements(images={self.images}, pieces={len(self.pieces)}, segments={len(self.segments)})"


class IncompleteError(RsnetError):
    """Some files could not be measured. `results` holds the others, which have been written too."""

    def __init__(self, message: str, results: Measurements) -> None:
        super().__init__(message)
        self.results = results
