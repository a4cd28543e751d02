"""Chooses the shapes that the network is compiled for, when photos come in many sizes.

A new shape costs seconds of compiling, which a few photos never earn back. Tiles of rare shapes therefore share a
larger canvas, on which the network is confined to each tile's extent, and so gives the same result up to rounding.
"""

import collections
import math
from collections.abc import Sequence

from rsnet import parallel
from rsnet.pipeline.preprocessing import Size

# The network takes about as long for so many pixels as it does to compile.
_PIXELS_PER_COMPILATION = {"cpu": 2**24, "accelerator": 2**32}
_FEWEST_SHAPES = 3  # One camera gives two, upright and sideways, and those are worth a program each.
_LARGEST_RATIO = 2  # Between the sides of shapes that share a canvas.


class Canvases:
    """Remembers the shapes that a model has met. Its sets are replaced and never changed, so threads can share it."""

    def __init__(self, passes: int) -> None:
        """`passes` is how often each tile goes through the network."""
        self._allowance = _PIXELS_PER_COMPILATION["accelerator" if parallel.on_accelerator() else "cpu"] / passes
        self._own = self._canvases = frozenset[Size]()
        self._wasted = collections.Counter[Size]()

    def choose(self, shape: Size, count: int, coming: Sequence[Size]) -> Size | None:
        """The canvas for a photo's tiles, or None if their shape is to have a program of its own.

        Args:
            shape: Each tile's.
            count: How many there are.
            coming: The shapes of these tiles and of those that follow, as far as they are known.
        """
        if shape not in self._own and (canvas := self._known(shape) or self._new(shape, coming)):
            waste = math.prod(canvas) - math.prod(shape)
            # Once a shape has wasted as much as its own program would cost, it is likely to go on doing so.
            if self._wasted[shape] + waste * coming.count(shape) <= self._allowance:
                self._wasted[shape] += waste * count
                self._canvases |= {canvas}
                return canvas
        self._own |= {shape}
        return None

    def _known(self, shape: Size) -> Size | None:
        holding = [own for own in self._canvases if _are_alike(own, shape) and _around([own, shape]) == own]
        return min(holding, key=math.prod, default=None)

    def _new(self, shape: Size, coming: Sequence[Size]) -> Size | None:
        alike = [other for other in {*coming, *self._own, *self._canvases} if _are_alike(other, shape)]
        return _around(alike) if len(alike) >= _FEWEST_SHAPES else None


def _are_alike(first: Size, second: Size) -> bool:
    return all(max(sides) <= _LARGEST_RATIO * min(sides) for sides in zip(first, second, strict=True))


def _around(shapes: list[Size]) -> Size:
    heights, widths = zip(*shapes, strict=True)
    return max(heights), max(widths)
