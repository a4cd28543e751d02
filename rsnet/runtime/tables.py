"""The one table writer, and the result type that converts to a table. Users' text stays text in every format."""

import csv
import html
import io
import itertools
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Union

if TYPE_CHECKING:
    import numpy as np
    import pandas as pd

Row = Mapping[str, Any]
Rows = Union["pd.DataFrame", Sequence[Row], Mapping[str, "np.ndarray"]]  # The last holds columns.
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_MARKDOWN_SPECIALS = re.compile(r"[\\`*|<>&~$\[\]]|(?<![^\W_])_|_(?![^\W_])")  # An underscore inside a word is safe.
_LATEX_ESCAPES = str.maketrans(
    {char: "\\" + char for char in "&%$#_{}"}
    | {char: "{" + char + "}" for char in "[*"}  # At the start of a row, these would be arguments of the line break.
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "±": r"$\pm$", "×": r"$\times$"}
)
# For each style: tabulate's name for it, how text is escaped, and how it is made bold.
_STYLES: dict[str, tuple[str, Callable[[str], str], str]] = {
    "text": ("plain", str, "%s"),
    "markdown": ("github", lambda text: _MARKDOWN_SPECIALS.sub(r"\\\g<0>", text), "**%s**"),
    "html": ("unsafehtml", html.escape, "<b>%s</b>"),
    "latex": ("latex_raw", lambda text: text.translate(_LATEX_ESCAPES), r"\textbf{%s}"),
}


class Bold(str):
    """A cell that `render` emphasises."""


class Result(dict[str, Any]):
    """A command's result. It is the dict that `--json` prints, with a short repr and a table.

    Args:
        fields: The dict's content.
        rows: The table. By default that is the dict itself, as one row.
        headline: What the repr shows. By default that is the first few fields that are single values.
    """

    def __init__(self, fields: Row, rows: Rows | None = None, headline: Row | None = None) -> None:
        super().__init__(fields)
        self._rows, self._headline = rows, headline

    def to_frame(self) -> "pd.DataFrame":
        """The result's table, as a pandas data frame."""
        import pandas as pd

        return pd.DataFrame([dict(self)] if self._rows is None else self._rows)

    def __repr__(self) -> str:
        plain = [item for item in self.items() if not isinstance(item[1], dict | list)]
        shown = self._headline or dict([item for item in plain if item[0] not in ("format", "version")][:5])
        return f"Result({', '.join(f'{name}={as_text(value)}' for name, value in shown.items())}, ...)"


def as_text(cell: Any) -> str:
    """A cell as people read it, on one line."""
    if isinstance(cell, float):
        return f"{cell:.{4 if abs(cell) < 10 else 1}f}"
    return "n/a" if cell is None else " ".join(str(cell).splitlines()).encode(errors="backslashreplace").decode()


def escape(text: str, style: str) -> str:
    """Text that shows as it is in one of `render`'s styles."""
    return _STYLES[style][1](text)


def render(rows: Rows, style: str = "text") -> str:
    """A table as aligned `text`, or as `markdown`, `html` or `latex`."""
    from tabulate import tabulate

    name, _, bold = _STYLES[style]
    header, body = _cells(rows)

    def show(cell: Any) -> str:
        return (bold if isinstance(cell, Bold) else "%s") % escape(as_text(cell), style)

    return tabulate([list(map(show, row)) for row in body], list(map(show, header)), name, disable_numparse=True)


def to_csv(rows: Rows) -> bytes:
    """A table as a spreadsheet reads it. Text that it would run as a formula gets a leading apostrophe."""

    def defuse(cell: Any) -> Any:
        if isinstance(cell, str):
            return f"'{cell}" if cell.startswith(_FORMULA_STARTS) else cell
        return None if isinstance(cell, float) and math.isnan(cell) else cell

    # The standard library writes it, because importing pandas would take longer than predicting a small photo.
    header, body = _cells(rows)
    buffer = io.StringIO()
    csv.writer(buffer, lineterminator="\n").writerows(map(defuse, row) for row in itertools.chain([header], body))
    text = buffer.getvalue()
    # Excel reads a file as UTF-8 only if it starts with a byte order mark. Plain ASCII is the same in any encoding.
    return text.encode("ascii" if text.isascii() else "utf-8-sig", errors="backslashreplace")


def _cells(rows: Rows) -> tuple[list[str], Iterable[Sequence[Any]]]:
    """The column names, and each row's cells. A cell that a row lacks is None."""
    if isinstance(rows, Mapping):
        return list(rows), zip(*(column.tolist() for column in rows.values()), strict=True)
    if not isinstance(rows, Sequence):
        return list(rows.columns), rows.itertuples(index=False, name=None)
    header = list(dict.fromkeys(name for row in rows for name in row))
    return header, ([row.get(name) for name in header] for row in rows)
