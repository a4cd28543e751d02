"""A self-contained page of results, with the images ranked by their widest line."""

import base64
import io
import math
from collections.abc import Sequence
from importlib import resources
from typing import NamedTuple

import jinja2
import numpy as np

from rsnet.data.images import Photo
from rsnet.morphometry import drawing
from rsnet.morphometry.analysis import Network
from rsnet.morphometry.figures import Columns, Row, plain
from rsnet.morphometry.units import MILLIMETRES

_LISTED_PIECES = 10


class Card(NamedTuple):
    """What the page shows of one class of one image."""

    rows: list[Row]  # Of the whole image, and then of its zones.
    pieces: list[Row]  # The widest ones.
    unit: str
    picture: str  # A data URL.
    size: tuple[int, int]
    colours: dict[str, str]


def make_card(network: Network, photo: Photo | None, rows: list[Row], pieces: Columns) -> Card:
    unit = network.scale.unit
    listed = np.argsort(-pieces[f"max_width_{unit}"], kind="stable")[:_LISTED_PIECES]
    picture, encoded = drawing.overlay(network, photo, pieces, listed), io.BytesIO()
    picture.save(encoded, "JPEG", quality=75, subsampling=0)
    url = "data:image/jpeg;base64," + base64.b64encode(encoded.getvalue()).decode()
    widest = [{name: plain(column[index]) for name, column in pieces.items()} for index in listed]
    return Card(rows, widest, unit, url, picture.size, drawing.shades(network)[1])


def render(cards: Sequence[Card], problems: Sequence[str]) -> bytes:
    """The page. `problems` names the files that could not be measured."""

    def rank(card: Card) -> tuple[bool, float]:
        # Pixels cannot be compared with physical units, so those images come last.
        return card.unit == "px", -(card.rows[0][f"max_width_{card.unit}"] or 0) * MILLIMETRES.get(card.unit, 1)

    source = resources.files("rsnet.morphometry").joinpath("page.html").read_text("utf-8")
    template = jinja2.Template(source, autoescape=True, trim_blocks=True)
    text = template.render(cards=sorted(cards, key=rank), problems=problems, number=_number)
    return text.encode(errors="backslashreplace")


def _number(value: float | None, digits: int = 3) -> str:
    """At least `digits` significant digits, and never an exponent."""
    if not value:
        return "–" if value is None else "0"
    return f"{value:,.{max(digits - 1 - math.floor(math.log10(abs(value))), 0)}f}"
