"""Results on standard output."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from rsnet.runtime import tables


def print_json(content: Mapping[str, Any]) -> None:
    print(json.dumps(content, indent=1, allow_nan=False))


def print_table(rows: Sequence[Mapping[str, Any]]) -> None:
    print(tables.render(rows))
