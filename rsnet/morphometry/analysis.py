"""From one mask to its repaired centreline, with the widths and the units that its figures are given in."""

import dataclasses
import functools

import numpy as np

from rsnet.data.masks import Mask
from rsnet.evaluation import pictures
from rsnet.evaluation.counts import Widths
from rsnet.morphometry import mending, profiles
from rsnet.morphometry.centreline import MIN_SPACING, Centreline, trace
from rsnet.morphometry.paths import Indices
from rsnet.morphometry.units import Length, Scale, parse_length, parse_limits
from rsnet.ops import BIN_NAMES


@dataclasses.dataclass(frozen=True)
class Rules:
    """How masks are repaired and binned. The lengths may be physical, so each image converts them."""

    widths: Widths
    limits: tuple[Length, ...]  # Between bins of the measured width. Without them, `widths` sets the bins.
    min_length: Length
    bridge: Length

    @classmethod
    def parse(cls, widths: Widths, bins: str, min_length: str | float, bridge: str | float) -> "Rules":
        limits = parse_limits(bins, "the limits of the bins")
        return cls(widths, limits, parse_length(min_length, "the smallest length"), parse_length(bridge, "the bridge"))

    @property
    def bin_names(self) -> tuple[str, ...]:
        return BIN_NAMES if len(self.limits) in (0, 2) else tuple(f"bin{i + 1}" for i in range(len(self.limits) + 1))


@dataclasses.dataclass(frozen=True)
class Network:
    """One class of one image."""

    mask: Mask  # Without the pieces that were too short. Filled holes and bridges do not count as area.
    region: Mask | None
    traced: Mask  # With the bridges.
    in_pixels: Centreline
    scale: Scale
    rules: Rules
    has_photo: bool

    @functools.cached_property
    def lines(self) -> Centreline:
        """The centreline in the unit of `scale`."""
        return self.in_pixels.scaled(self.scale.spacing)

    @functools.cached_property
    def curvature_spacing(self) -> float:
        """A quarter of the lines' mean width in the mask, so that curvature does not depend on the resolution."""
        length = self.in_pixels.lengths.sum()
        return max(np.count_nonzero(self.traced) / max(length, 1) / 4, MIN_SPACING) * self.scale.pixel

    @functools.cached_property
    def bins(self) -> Indices:
        """Each point's index into `rules.bin_names`."""
        if self.rules.limits:
            return np.digitize(self.lines.widths, [self.scale.convert(limit) for limit in self.rules.limits])
        nearest = np.clip(np.rint(self.in_pixels.points).astype(int), 0, np.array(self.mask.shape) - 1)
        bins = pictures.bins_of(self.traced, self.rules.widths)[*nearest.T].astype(int)
        # A smoothed line passes over some background pixels, which have no bin.
        return np.maximum(self.lines.segments.fill(bins, bins > 0) - 1, 0)


def analyse(
    mask: Mask,
    region: Mask | None,
    scale: Scale,
    rules: Rules,
    light: profiles.Light | None,
    others: Mask | None = None,
) -> Network:
    """Traces a mask inside its region.

    Args:
        mask: The structure (h, w).
        region: The pixels that count, or None for all.
        scale: The size of a pixel.
        rules: How to repair and bin.
        light: The photo to take widths from, or None to take them from the mask.
        others: The pixels of any class, which are no background in the photo.
    """
    gap, shortest = scale.convert(rules.bridge) / scale.pixel, scale.convert(rules.min_length)
    occupied = mask if others is None else others
    mask = traced = mask if region is None else mask & region
    lines = trace(mask)
    if gap:
        traced = mending.bridge_gaps(mask, lines, gap)
        lines = trace(traced)
    if shortest:
        traced = mending.without_short_pieces(traced, lines.scaled(scale.spacing), shortest)
        mask, lines = mask & traced, trace(traced)
    if light is not None:
        lines = profiles.with_photo_widths(lines, light, occupied if region is None else occupied | ~region)
    return Network(mask, region, traced, lines, scale, rules, light is not None)
