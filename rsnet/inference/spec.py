"""The description of a model that is stored beside its weights."""

import dataclasses
import math
import typing
from collections.abc import Mapping
from typing import Any

from rsnet.errors import RsnetError
from rsnet.models import Architecture
from rsnet.pipeline.preprocessing import CONTRASTS, GROW_BACK_TAPS, LABEL_TAPS, Preprocessing


@dataclasses.dataclass(frozen=True)
class ModelSpec:
    """All that a set of weights needs in order to run.

    Attributes:
        architecture: The network.
        preprocessing: How a photo becomes the network's input.
        classes: The names of the network's classes, or nothing if it has one class without a name.
    """

    architecture: Architecture
    preprocessing: Preprocessing
    classes: tuple[str, ...] = ()

    def to_json(self) -> dict[str, Any]:
        """The spec as plain dicts, which `from_json` reads."""
        return dataclasses.asdict(self)

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "ModelSpec":
        """Reads a stored spec, in which newer fields may be missing. Raises `RsnetError` if it is malformed."""
        spec = _read(cls, fields, "design")
        architecture, inputs = spec.architecture, spec.preprocessing
        if max(len(set(spec.classes)), 1) != architecture.num_classes or inputs.channels != architecture.channels:
            raise RsnetError("the design's classes or channels are not its network's")
        is_sized = inputs.scale > 0 and len(inputs.size) in (0, 2) and 0 not in inputs.size
        is_known = inputs.contrast in CONTRASTS and inputs.labels in LABEL_TAPS and inputs.grow_back in GROW_BACK_TAPS
        if not is_sized or not is_known or inputs.bits not in (8, 16):
            raise RsnetError(f"the design's preprocessing is not valid: {inputs}")
        return spec


def _read(kind: Any, value: Any, name: str) -> Any:
    """Turns a JSON value into the type `kind`, and refuses one of another type. No number may be negative."""
    if dataclasses.is_dataclass(kind) and isinstance(kind, type) and isinstance(value, Mapping):
        kinds = typing.get_type_hints(kind)
        try:
            return kind(**{key: _read(kinds[key], part, f"{name}.{key}") for key, part in value.items()})
        except (KeyError, TypeError) as error:
            raise RsnetError(f"{name} has a missing or unknown field: {error}") from error
    base = typing.get_origin(kind) or kind
    if base is tuple and isinstance(value, list | tuple):
        return tuple(_read(typing.get_args(kind)[0], part, name) for part in value)
    if base in (int, float):
        if isinstance(value, base | int) and 0 <= value < math.inf:
            return value
    elif isinstance(value, base):
        return value
    raise RsnetError(f"{name} cannot be {value!r:.40}")
