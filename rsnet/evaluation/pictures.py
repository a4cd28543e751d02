"""Palette pictures of masks, with a legend."""

import functools
import itertools
from collections.abc import Mapping

import numpy as np
from jaxtyping import UInt8
from PIL import Image, ImageColor, ImageDraw, ImageFont, ImageOps

from rsnet import ops
from rsnet.data.examples import Example
from rsnet.data.images import Photo, conform
from rsnet.data.masks import Mask
from rsnet.evaluation.counts import Widths
from rsnet.ops import tiles
from rsnet.pipeline.preprocessing import upload_region

BIN_COLOURS = {"thin": "#ff3b6b", "medium": "#ffb000", "thick": "#7be04a"}
ERROR_COLOURS = {f"missed {name}": colour for name, colour in BIN_COLOURS.items()} | {
    "found": "#e6e6e6",
    "false": "#3b9dff",
}


def bins_of(mask: Mask, widths: Widths) -> UInt8[np.ndarray, "h w"]:
    """Each pixel's width bin: 0 for background, 1 thin, 2 medium and 3 thick."""
    height, width = mask.shape
    inside = upload_region(None, (height, width))
    padded = ops.width_bins(tiles.pad_to_bucket(mask), widths.definition, widths.thin, widths.thick, inside)
    return np.asarray(padded)[:height, :width]


def error_classes(prediction: Mask, label: Mask, region: Mask | None, widths: Widths) -> UInt8[np.ndarray, "h w"]:
    """0 for background, then the entries of `ERROR_COLOURS` in order."""
    classes = np.where(prediction, np.uint8(5) - label, bins_of(label, widths))
    return classes if region is None else classes * region


def paint(classes: UInt8[np.ndarray, "h w"], colours: Mapping[str, str], legend: bool = True) -> Image.Image:
    """Class 0 is black. The legend is a strip below, so pixels keep their coordinates."""
    if legend:
        classes = np.concatenate([classes, _legend(tuple(colours), classes.shape[1])])
    picture = Image.fromarray(classes)
    picture.putpalette([0, 0, 0, *(value for colour in colours.values() for value in ImageColor.getrgb(colour))])
    return picture


@functools.lru_cache(maxsize=16)
def _legend(names: tuple[str, ...], width: int) -> UInt8[np.ndarray, "h w"]:
    """A strip with each name written in its own class."""
    size = max(width // 48, 9)
    picture = Image.new("P", (width, 2 * size))
    draw, font, left = ImageDraw.Draw(picture), ImageFont.load_default(size), size / 2
    for index, name in enumerate(names, 1):
        draw.text((left, size), name, fill=index, font=font, anchor="lm")
        left += draw.textlength(name, font) + size
    return np.asarray(picture)


def close_up(example: Example, prediction: Mask, widths: Widths) -> Photo:
    """The photo's green channel above its errors, where the label has the most thin pixels."""
    thin = bins_of(example.label, widths) == 1
    side = min(max(max(thin.shape) // 8, 128), *thin.shape)
    corners = itertools.product(*(range(0, length - side + 1, max(side // 2, 1)) for length in thin.shape))
    windows = [np.s_[top : top + side, left : left + side] for top, left in corners]
    window = max(windows, key=lambda window: np.count_nonzero(thin[window]))
    errors = error_classes(prediction, example.label, example.valid, widths)[window]
    photo = ImageOps.autocontrast(Image.fromarray(conform(example.photo)[window][..., 1]), cutoff=0.5).convert("RGB")
    return np.concatenate([photo, paint(errors, ERROR_COLOURS, legend=False).convert("RGB")])


def strip(panels: Mapping[str, Image.Image]) -> Image.Image:
    """Pictures side by side, each under its title."""
    sizes = [panel.size for panel in panels.values()]
    picture = Image.new("RGB", (sum(width + 4 for width, _ in sizes) - 4, max(height for _, height in sizes) + 26))
    left = 0
    for title, panel in panels.items():
        picture.paste(panel.convert("RGB"), (left, 26))
        ImageDraw.Draw(picture).text((left + 6, 4), title, fill="white", font=ImageFont.load_default(15))
        left += panel.width + 4
    return picture
