"""Fits a mask to its photo. Some labelling tools show a photo upright, and others show its stored pixels."""

import numpy as np
from jaxtyping import Float, Shaped
from PIL import Image

from rsnet.data import images
from rsnet.errors import RsnetError

_SIDE = 512  # Of the thumbnails that are compared.
_CLEARLY = 2.0  # How many times better than the other way a mask must fit.
_BY_CHANCE = 6.0  # In standard deviations of the correlation of unrelated pixels.


def align(
    mask: Shaped[np.ndarray, "h w *classes"],
    shape: tuple[int, ...],
    name: object,
    other: object,
    orientation: int = 1,
    photo: images.Photo | None = None,
) -> Shaped[np.ndarray, "h w *classes"]:
    """The mask as it lies on an upright image.

    Args:
        mask: The mask as it was read.
        shape: The shape of the upright image.
        name: What to call the mask in an error.
        other: What to call the image.
        orientation: The EXIF orientation that made the image upright.
        photo: The upright photo. It decides where sizes cannot: for a half turn, a mirror image or a square.

    Raises:
        RsnetError: The sizes differ, or the photo does not show which way the mask fits.
    """
    turned = images.orient(mask, orientation)
    fits, fits_turned = mask.shape[:2] == shape[:2], turned.shape[:2] == shape[:2]
    if not (fits or fits_turned):
        raise RsnetError(f"{name}: is {mask.shape[1]}×{mask.shape[0]} but {other} is {shape[1]}×{shape[0]}")
    if not (fits and fits_turned) or orientation == 1 or photo is None:
        return mask if fits else turned
    plain, flipped = (np.asarray(np.atleast_3d(candidate).any(axis=2)) for candidate in (mask, turned))
    if np.count_nonzero(plain != flipped) <= 0.002 * np.count_nonzero(plain):
        return mask
    detail = fine_detail(images.conform(photo, channels=1)[..., 0])
    fit, turned_fit = (_agreement(detail, fine_detail(candidate)) for candidate in (plain, flipped))
    if max(fit, turned_fit) > max(_CLEARLY * min(fit, turned_fit), _BY_CHANCE):
        return mask if fit > turned_fit else turned
    if np.count_nonzero(plain != flipped) < 0.1 * np.count_nonzero(plain):  # A centred disc fits well either way.
        return mask if fit >= turned_fit else turned
    raise RsnetError(
        f"{name}: fits {other} both as it is shown and as it is stored (EXIF orientation {orientation}), and lies on"
        " its structures neither way; save the photo without that tag, turned the way that the mask was drawn"
    )


def fine_detail(plane: Shaped[np.ndarray, "h w"]) -> Float[np.ndarray, "small_h small_w"]:
    """A thumbnail without its lighting and its noise, in which lines and edges remain."""
    from scipy import ndimage

    small = np.asarray(Image.fromarray(plane.astype(np.float32)).reduce(-(-max(plane.shape) // _SIDE)))
    detail = ndimage.gaussian_filter(small, 1) - ndimage.gaussian_filter(small, 4)
    return np.sign(detail) * np.sqrt(np.abs(detail))  # So that one strong edge, such as a rim, cannot decide.


def _agreement(first: np.ndarray, second: np.ndarray) -> float:
    """The size of the correlation, whether lines are dark or bright, in units of what chance would give."""
    norms = np.linalg.norm(first) * np.linalg.norm(second)
    # Neighbours in a smoothed picture are alike, so only about one pixel in nine counts as independent.
    return float(abs(np.vdot(first, second)) / max(norms, 1e-9) * np.sqrt(first.size / 9))
