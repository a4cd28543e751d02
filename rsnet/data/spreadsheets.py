"""Reads a user's CSV table as spreadsheets save it."""

import csv
import io
from collections.abc import Callable
from typing import NamedTuple

from etils import epath

from rsnet.errors import RsnetError
from rsnet.runtime import files


class Table(NamedTuple):
    header: list[str]
    rows: list[tuple[int, list[str]]]  # Each row's line number, and at least as many cells as the header has.


def read(path: epath.Path, is_header: Callable[[list[str]], bool]) -> Table | None:
    """Reads a UTF-8 table whose cells are separated by commas, semicolons, tabs or bars.

    Titles above the header, empty rows and repeats of the header are left out. Cells are stripped, and a byte that is
    not UTF-8 becomes U+FFFD.

    Args:
        path: The file.
        is_header: Recognises the header by its cells.

    Returns:
        The table, or None if no row is its header.
    """
    text = files.read_bytes(path).decode("utf-8-sig", errors="replace")
    try:
        for delimiter in ",;\t|":
            reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
            lines = ((reader.line_num, [cell.strip() for cell in row]) for row in reader)
            if header := next((cells for _, cells in lines if is_header(cells)), None):
                rows = [(line, cells + [""] * (len(header) - len(cells))) for line, cells in lines if any(cells)]
                return Table(header, [(line, cells) for line, cells in rows if cells != header])
    except csv.Error as error:
        raise RsnetError(f"{path}: not a CSV file ({error})") from error
    return None
