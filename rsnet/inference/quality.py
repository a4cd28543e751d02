"""Flags photos whose masks should not be trusted. It looks at a few dozen rows of each, so it costs little."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, UInt8
from PIL import Image

from rsnet.data import fov, images
from rsnet.data.masks import Mask
from rsnet.pipeline import frames

_ROWS = 48
_EYE = 512  # A fundus photo is judged as if its field of view were this many pixels wide.
_NOISE, _FINE, _COARSE = 1, 3, 8  # The distances, in those pixels, over which detail is measured.
_BLUEST_RETINA = 0.6  # Blue over red. The retinas of four public sets reach 0.47, and concrete starts at 0.78.


class _Limits(NamedTuple):
    brightness: float
    sharpness: float


# Below these, a darkened or blurred photo costs a model about five points of Dice or more.
_FUNDUS_LIMITS, _OTHER_LIMITS = _Limits(35, 0.155), _Limits(16, 0.09)


class Quality(NamedTuple):
    brightness: float | None  # The mean inside the region, from 0 to 255.
    sharpness: float | None  # The energy of fine detail over that of coarser detail, from 0 to 1.
    flags: list[str]  # Any of "blank", "dark", "blurred" and "no fundus".


def assess(
    photo: images.Photo, picture: frames.Picture, region: Mask | None, is_fundus: bool, scale: float = 1.0
) -> Quality:
    """Measures a photo's brightness and sharpness, and flags what is wrong with it.

    Args:
        photo: (h, w, channels).
        picture: Its part that is not padding.
        region: Its field of view, or None for all of it.
        is_fundus: Whether it is meant to be a fundus photo.
        scale: The factor by which a pyramid shrinks it. Blur that this removes does no harm.
    """
    photo, region = photo[picture.box], picture.limit(region)
    diameter = fov.diameter(region) if is_fundus and region is not None else max(photo.shape[:2])
    grey, colours, inside = _sample_rows(photo, region, max(diameter / _EYE, 1) if is_fundus else 1 / scale)
    if not inside.any() or picture.is_blank:
        return Quality(None, None, ["blank"])
    limits = _FUNDUS_LIMITS if is_fundus else _OTHER_LIMITS
    brightness, sharpness = float(grey[inside].mean()), _sharpness(grey, inside)
    red, blue = (colours[..., channel][inside].mean() for channel in (0, 2))
    has_round_rim = inside[np.ix_(inside.any(axis=1), inside.any(axis=0))].mean() < 0.97
    faults = {
        "dark": brightness < limits.brightness,
        "blurred": sharpness is not None and sharpness < limits.sharpness,
        "no fundus": is_fundus and not has_round_rim and blue > _BLUEST_RETINA * red,
    }
    return Quality(brightness, sharpness, [name for name, applies in faults.items() if applies])


def _sample_rows(
    photo: images.Photo, region: Mask | None, cell: float
) -> tuple[Float[np.ndarray, "rows w"], UInt8[np.ndarray, "rows w 3"], Bool[np.ndarray, "rows w"]]:
    """Evenly spaced rows of square cells of this side, in grey and in colour, and which cells lie in the region."""
    depth, width = min(round(cell), len(photo)), max(round(photo.shape[1] / cell), 1)
    tops = np.linspace(0, len(photo) - depth, _ROWS).astype(int)
    bands = Image.fromarray(images.conform(photo[(tops[:, None] + np.arange(depth)).ravel()]))
    # The grey is averaged in floating point, since rounding would add noise to it.
    grey, colours = (
        np.asarray(picture.resize((width, _ROWS), Image.Resampling.BOX)) for picture in (bands.convert("F"), bands)
    )
    columns = ((np.arange(width) + 0.5) * photo.shape[1] / width).astype(int)
    return grey, colours, np.ones((_ROWS, width), bool) if region is None else region[tops[:, None], columns]


def _sharpness(grey: Float[np.ndarray, "rows w"], inside: Bool[np.ndarray, "rows w"]) -> float | None:
    """None if the photo is too small to tell, or has no detail that is coarser than its noise."""
    margin = _COARSE + 4  # The rim of a field of view is sharp even in a blurred photo, so it is kept out of reach.
    is_counted = inside[:, : -2 * margin] & inside[:, 2 * margin :]
    if not is_counted.any():
        return None

    def shifted(gap: int) -> np.ndarray:
        return grey[:, margin + gap : gap - margin]

    noise, fine, coarse = (
        np.mean((shifted(-gap) + shifted(gap) - 2 * shifted(0))[is_counted] ** 2) for gap in (_NOISE, _FINE, _COARSE)
    )
    # Noise adds the same energy at every distance, so it is taken away from both.
    return float(np.clip((fine - noise) / (coarse - noise), 0, 1)) if coarse > 1.2 * noise else None
