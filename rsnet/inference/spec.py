"""The description of a model that is stored beside its weights."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from rsnet.models import Architecture
from rsnet.pipeline.preprocessing import Preprocessing


@dataclasses.dataclass(frozen=True)
class ModelSpec:
    """All that a set of weights needs in order to run."""

    architecture: Architecture
    preprocessing: Preprocessing
    classes: tuple[str, ...] = ()  # Their names, if the network has named classes.

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "ModelSpec":
        network, inputs = (
            {name: tuple(value) if isinstance(value, list) else value for name, value in fields[part].items()}
            for part in ("architecture", "preprocessing")
        )
        return cls(Architecture(**network), Preprocessing(**inputs), tuple(fields.get("classes", ())))  # type: ignore[arg-type]
