"""What a user says about a data set: where it is, and how to read it."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

from rsnet.errors import RsnetError


@dataclasses.dataclass(frozen=True)
class Patterns:
    """Photos and labels that are named directly, each as a folder or as a pattern such as `data/*_gt.png`."""

    images: str
    labels: str

    def __str__(self) -> str:
        return self.labels


@dataclasses.dataclass(frozen=True)
class DataOptions:
    """The fields of a config's `data` section that say how its files are read.

    Attributes:
        fundus: "yes", "no", or "auto" to tell from the photos whether they have a field of view.
        foreground: "dark", "bright", "nonzero", or the label values that are the structure, such as "1,2".
        ignore: The label values whose pixels no loss or score counts.
        classes: Each class's name and label values, as a mapping or as pairs. They are kept sorted by name.
        negatives: A pattern for photos that show no structure, and have no label.
        line_width: The width of an annotation's polylines, in pixels.
        skip_unlabelled: Whether photos without a label are left out, instead of being an error.
    """

    fundus: str = "auto"
    foreground: str = ""
    ignore: str = ""
    classes: tuple[tuple[str, str], ...] = ()
    negatives: str = ""
    line_width: float = 0.0
    skip_unlabelled: bool = False

    def __post_init__(self) -> None:
        classes = tuple(sorted((str(name), _as_text(values)) for name, values in dict(self.classes).items()))
        if len(classes) < len(self.classes):
            raise RsnetError("two classes have the same name; list a class's values together, as in vein=2,3")
        if bad := [name for name, _ in classes if not re.fullmatch(r"[^/\\\0]+", name)]:
            raise RsnetError(f"{bad[0]!r} cannot name a class, because the name becomes part of file names")
        if classes and self.foreground:
            raise RsnetError("give either the foreground or the classes, not both")
        object.__setattr__(self, "classes", classes)
        for name in ("foreground", "ignore"):
            object.__setattr__(self, name, _as_text(getattr(self, name)))

    @classmethod
    def from_config(cls, section: Mapping[str, Any], **changes: Any) -> "DataOptions":
        """The options in a config's `data` section, replaced by those of `changes` that are not None."""
        given = {name: value for name, value in changes.items() if value is not None}
        # These two answer the same question, so a new answer replaces the config's, whichever way that was given.
        cleared = {"foreground": "", "classes": ()} if given.get("foreground") or given.get("classes") else {}
        fields: dict[str, Any] = dict(section) | cleared | given
        return cls(**{field.name: fields[field.name] for field in dataclasses.fields(cls) if field.name in fields})


def _as_text(values: object) -> str:
    """Values as the command line spells them, whether Python gave a text, a number or a list."""
    if isinstance(values, list | tuple):
        return ",".join(map(str, values))
    return "" if values is None else str(values)


DEFAULT_OPTIONS = DataOptions()
