"""The one table writer."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import pandas as pd

Rows: TypeAlias = pd.DataFrame | Sequence[Mapping[str, Any]]
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def to_csv(rows: Rows) -> bytes:
    """A table as a spreadsheet reads it. Text that it would run as a formula gets a leading apostrophe."""

    def as_text(cell: Any) -> Any:
        return f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA_STARTS) else cell

    frame = pd.DataFrame(rows, dtype=object).rename(columns=as_text)
    frame = pd.DataFrame([[as_text(cell) for cell in row] for row in frame.values], None, frame.columns, object)
    text = frame.to_csv(index=False, lineterminator="\n")
    # Excel reads a file as UTF-8 only if it starts with a byte order mark. Plain ASCII is the same in any encoding.
    return text.encode("ascii" if text.isascii() else "utf-8-sig", errors="backslashreplace")
