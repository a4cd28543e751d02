"""What a set's label values mean, as a small value that a run stores, and how a file is read by it."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool

from rsnet.data.images import Decoded
from rsnet.data.label_values import Planes, Runs, parse

# LabelMe's names for pixels that do not count, and for those that belong to no class.
IGNORED_NAME, BACKGROUND_NAME = "__ignore__", "_background_"


class Labels(NamedTuple):
    """One label file, read."""

    masks: Bool[np.ndarray, "classes h w"]  # Classes may overlap.
    ignored: Bool[np.ndarray, "h w"] | None = None

    @property
    def any(self) -> Bool[np.ndarray, "h w"]:
        """The pixels that belong to any class."""
        return self.masks[0] if len(self.masks) == 1 else np.logical_or.reduce(self.masks)

    def valid(self, region: Bool[np.ndarray, "h w"] | None) -> Bool[np.ndarray, "h w"] | None:
        """The pixels of a region that losses and scores count. None stands for the whole image."""
        if self.ignored is None:
            return region
        return ~self.ignored if region is None else region & ~self.ignored


@dataclasses.dataclass(frozen=True)
class Meaning:
    """The one decision on what a set's labels mean. `labels.decide` makes it.

    Attributes:
        rule: "bright" or "dark" for labels of two levels, "nonzero" if all but the background is foreground, or
            "values" if each class is exactly its listed values.
        classes: Each class's name and values. The only class of a set without named classes is called "".
        background: The other values that were seen.
        ignore: The values whose pixels are not counted.
        levels: The dark and the bright level, out of 255, if the set has soft edges or JPEG ringing.
    """

    rule: str
    classes: tuple[tuple[str, tuple[str, ...]], ...]
    background: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    levels: tuple[float, ...] = ()

    @property
    def names(self) -> tuple[str, ...]:
        """The classes' names. A set without named classes has none."""
        return tuple(name for name, _ in self.classes if name)

    @property
    def foreground(self) -> tuple[str, ...]:
        """The values that belong to any class."""
        return tuple(value for _, values in self.classes for value in values)

    def describe(self) -> str:
        """One line, such as "foreground 1; background 0; ignored 255"."""
        groups = [(name or "foreground", values) for name, values in self.classes]
        groups += [("background", self.background), ("ignored", self.ignore)]
        parts = [f"{name} {shorten(values)}" for name, values in groups if values]
        if self.rule == "nonzero":
            parts.insert(0, "foreground all other values")
        if self.levels:
            parts.append(
                f"shades are cut halfway, and the {'dark' if self.rule == 'dark' else 'bright'} side is foreground"
            )
        return "; ".join(parts) or "no foreground"

    def to_json(self) -> dict[str, Any]:
        """Plain lists and texts, which `from_json` reads."""
        lists = {name: list(getattr(self, name)) for name in ("background", "ignore", "levels")}
        return {"rule": self.rule, "classes": [[name, list(values)] for name, values in self.classes], **lists}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Meaning":
        """The meaning that `to_json` stored."""
        classes = tuple((name, tuple(values)) for name, values in stored["classes"])
        return cls(stored["rule"], classes, *(tuple(stored[name]) for name in ("background", "ignore", "levels")))

    def read(self, decoded: Decoded, name: object = "label") -> Labels:
        """Reads one of the files that this meaning was decided for."""
        return self.apply(parse(decoded, name))

    def apply(self, runs: Runs | Planes) -> Labels:
        """Like `read`, for a label that is already parsed."""
        if isinstance(runs, Planes):
            return self._apply_to_planes(runs)
        is_ignored = runs.among(self.ignore)
        if self.levels and self._needs_cutting(runs, is_ignored):
            tables = [(runs.brightness > self._cut(runs)) != (self.rule == "dark")]
        elif self.rule == "nonzero":
            tables = [~runs.among(self.background)]
        else:
            tables = [runs.among(values) for _, values in self.classes]
        masks = [runs.paint(table & ~is_ignored) for table in tables]
        stacked = masks[0][None] if len(masks) == 1 else np.stack(masks)
        return Labels(stacked, runs.paint(is_ignored) if is_ignored.any() else None)

    def _apply_to_planes(self, planes: Planes) -> Labels:
        def union(names: Iterable[str]) -> np.ndarray:
            wanted, found = {name.casefold() for name in names}, np.zeros(planes.masks.shape[:2], bool)
            for channel, name in enumerate(planes.names):
                if name.casefold() in wanted:
                    found |= planes.masks[..., channel]
            return found

        ignored = union([*self.ignore, IGNORED_NAME])
        everything = set(planes.names) - {BACKGROUND_NAME}
        masks = [union(values if self.rule == "values" else everything) & ~ignored for _, values in self.classes]
        return Labels(np.stack(masks), ignored if ignored.any() else None)

    def _needs_cutting(self, runs: Runs, is_ignored: np.ndarray) -> bool:
        if self.rule == "nonzero":
            return runs.is_lossy
        is_listed = runs.among(self.foreground + self.background)[~is_ignored]
        return len(is_listed) > 2 or not is_listed.all()

    def _cut(self, runs: Runs) -> float:
        """Halfway between a file's own levels, which JPEG shifts, unless its lines are too thin to reach the set's."""
        low, high = self.levels
        own = float(np.mean(runs.levels()))
        is_close = abs(own - (low + high) / 2) < 0.1 * (high - low)
        return own if len(runs.codes) > 2 and (runs.is_lossy or is_close) else (low + high) / 2


def shorten(values: Sequence[str], limit: int = 8) -> str:
    """A list for a message, of which only the ends are shown if it is long."""
    return ", ".join(values if len(values) <= limit else [*values[:3], "…", *values[-2:]])
