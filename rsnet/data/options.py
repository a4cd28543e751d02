"""What a user says about a data set: where it is, and how to read it."""

import dataclasses
from collections.abc import Mapping
from typing import Any


@dataclasses.dataclass(frozen=True)
class Patterns:
    """Photos and labels that are named directly, each as a folder or as a pattern such as `data/*_gt.png`."""

    images: str
    labels: str

    def __str__(self) -> str:
        return self.labels


@dataclasses.dataclass(frozen=True)
class DataOptions:
    """The fields of a config's `data` section that say how its files are read."""

    fundus: str = "auto"
    foreground: str = ""
    ignore: str = ""
    classes: tuple[tuple[str, str], ...] = ()  # Each class's name, and the label values that belong to it.
    negatives: str = ""
    line_width: float = 0.0
    skip_unlabelled: bool = False

    @classmethod
    def from_config(cls, section: Mapping[str, Any], **changes: Any) -> "DataOptions":
        """The options in a config's `data` section, replaced by those of `changes` that are not None."""
        fields = dict(section) | {name: value for name, value in changes.items() if value is not None}
        fields["classes"] = tuple((name, str(values)) for name, values in dict(fields.get("classes", ())).items())
        return cls(**{field.name: fields[field.name] for field in dataclasses.fields(cls) if field.name in fields})


DEFAULT_OPTIONS = DataOptions()
