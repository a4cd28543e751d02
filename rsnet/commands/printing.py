"""Results on standard output."""

import json
from collections.abc import Mapping, Sequence
from typing import Any


def print_json(content: Mapping[str, Any]) -> None:
    print(json.dumps(content, indent=1, allow_nan=False))


def print_table(rows: Sequence[Mapping[str, Any]]) -> None:
    def as_text(cell: Any) -> str:
        return (
            "n/a"
            if cell is None
            else f"{cell:.{4 if abs(cell) < 10 else 1}f}"
            if isinstance(cell, float)
            else str(cell)
        )

    lines = [[as_text(cell) for cell in line] for line in [*rows[:1], *(row.values() for row in rows)]]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip())
