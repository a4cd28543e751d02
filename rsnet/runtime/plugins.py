"""Finds the function or class that a config names, whether it is built in or the user's own."""

import pkgutil
from collections.abc import Mapping
from typing import Any

from rsnet.errors import RsnetError, unknown


def find(name: str, what: str, built_in: Mapping[str, str] | None = None) -> Any:
    """Imports `module:attribute`.

    Args:
        name: `module:attribute`, or a key of `built_in`.
        what: The config field that gave the name, for messages.
        built_in: Short names, each with the `module:attribute` that it stands for.
    """
    target = (built_in or {}).get(name, name)
    if ":" not in target:
        raise unknown(what, name, [*(built_in or ()), "module:attribute"])
    try:
        return pkgutil.resolve_name(target)
    except (ImportError, AttributeError, ValueError) as error:
        raise RsnetError(
            f"{what}: cannot load {target} ({error}); install it, or add its folder to PYTHONPATH"
        ) from error
