"""Lengths as users write them, and the size of a pixel."""

import math
import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

from rsnet.errors import RsnetError

MILLIMETRES = {"nm": 1e-6, "um": 1e-3, "mm": 1.0, "cm": 10.0, "m": 1000.0, "in": 25.4}
UNITS = "|".join([*MILLIMETRES, "px"])
_LENGTH = re.compile(rf"\+?((?:\d+[.,]?\d*|[.,]\d+)(?:e[-+]?\d+)?)\s*({UNITS})?(?:\s*(?:/|per)\s*(?:px|pixel))?")


class Length(NamedTuple):
    value: float
    unit: str  # Empty if the user gave none.

    def __str__(self) -> str:
        return f"{self.value:g}{self.unit}"


class Scale(NamedTuple):
    """A pixel's height and width, in the unit that the results have."""

    spacing: tuple[float, float] = (1.0, 1.0)
    unit: str = "px"

    @property
    def pixel(self) -> float:
        """The side of a square pixel of the same area."""
        return math.sqrt(math.prod(self.spacing))

    def convert(self, length: Length) -> float:
        """The length in this scale's unit."""
        if length.unit == "px" or not length.value or (not length.unit and self.unit == "px"):
            return length.value * self.pixel
        if not length.unit:
            raise RsnetError(f"the length {length} needs a unit: write {length}{self.unit} or {length}px")
        if self.unit == "px":
            raise RsnetError(f"{length} needs the size of a pixel: give --pixel-size, or write the length in px")
        return length.value * (MILLIMETRES[length.unit] / MILLIMETRES[self.unit])


def normalise(text: str) -> str:
    """Lower case, with plain digits and one spelling for micrometres."""
    return re.sub("μm|microns?", "um", unicodedata.normalize("NFKC", text).strip().lower())


def parse_length(given: str | float, what: str) -> Length:
    """Reads a length such as `5mm`, `0,1 mm` or `12px`. `what` names it in an error."""
    match = _LENGTH.fullmatch(normalise(str(given)))
    if match and re.fullmatch(r"[1-9]\d{0,2},\d{3}", match[1]):
        raise RsnetError(f"{what}: the comma in {given!r} could mark decimals or thousands; write a point, or no mark")
    value = float(match[1].replace(",", ".")) if match else math.nan
    if not match or not math.isfinite(value):
        raise RsnetError(f"{what} must be a number and nm, um, mm, cm, m, in or px, such as 0.1mm, not {given!r}")
    return Length(value, match[2] or "")


def parse_limits(given: str | Sequence[str | float], what: str) -> tuple[Length, ...]:
    """Reads rising lengths, such as `0.1mm,0.3mm`. A unit after the last one serves those that have none."""
    parts = list(filter(None, given.split(","))) if isinstance(given, str) else given
    lengths = [parse_length(part, what) for part in parts]
    lengths = [Length(length.value, length.unit or lengths[-1].unit) for length in lengths]
    sizes = [0, *(length.value * MILLIMETRES.get(length.unit, 1) for length in lengths)]
    if sorted(set(sizes)) != sizes or len({length.unit in MILLIMETRES for length in lengths}) > 1:
        raise RsnetError(f"{what} must rise from above 0, all in pixels or none, such as 0.1mm,0.3mm, not {given!r}")
    return tuple(lengths)


def parse_pixel_size(given: str, what: str = "the pixel size", unit: str = "") -> Scale:
    """Reads the side of a square pixel. `unit` is the unit of a bare number."""
    size = parse_length(given, what)
    unit = size.unit or unit
    if not size.value or not (unit in MILLIMETRES or (size.value, unit) == (1, "px")):
        raise RsnetError(f"{what} must be above 0 and in nm, um, mm, cm, m or in, such as 0.1mm, not {given!r}")
    return Scale((size.value, size.value), unit)
