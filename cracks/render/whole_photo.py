"""Paints a crack of any width into a photo of any size."""

import jax
import numpy as np
from jaxtyping import Float, PRNGKeyArray, PyTree
from PIL import Image
from scipy import ndimage

from cracks import tiling
from cracks.gan.step import Networks
from cracks.render import looks, painting
from rsnet.data.images import Photo
from rsnet.data.masks import Mask
from rsnet.ops.tiles import bucket, pad_to_bucket

_FLOOR = 8.0  # Added to both sides of a ratio of brightnesses, so that the noise in dark pixels is not magnified.


def paint_photo(
    networks: Networks,
    variables: PyTree,
    styles: Float[np.ndarray, "cracks 4"],
    key: PRNGKeyArray,
    photo: Photo,
    old: Mask,
    new: Mask,
    surface: Mask,
    half_thicknesses: tuple[float, float],
) -> Photo:
    """The 8-bit RGB photo with the crack `new` in place of `old`. `half_thicknesses` are those two cracks'."""
    picture, factor = Image.fromarray(photo), tiling.shrinkage(half_thicknesses[1])
    (look, mean), (look_key, key) = looks.measure_photo(photo, old), jax.random.split(key)
    look = looks.widen(look_key, look, mean, styles, *half_thicknesses)

    small = np.asarray(picture.reduce(factor))
    small_old = tiling.shrink_mask(old, factor)
    small_new = small_old | (tiling.shrink_mask(new, factor, np.mean) >= 0.5)
    pixels = _pad_photo(small)
    masks = [pad_to_bucket(mask) for mask in (small_old, small_new, tiling.shrink_mask(surface, factor))]

    def paint_tile(key: PRNGKeyArray, tile: tiling.Window) -> jax.Array:
        return painting.paint(networks, variables, key, pixels[tile], mean, *(mask[tile] for mask in masks), look)

    painted = tiling.blend_tiles(paint_tile, key, masks[1] & ~masks[0], pixels)[: len(small), : small.shape[1]]
    if factor == 1:
        return np.round(painted).astype(np.uint8)
    return _transfer((painted + _FLOOR) / (small + _FLOOR), small_new, factor, photo, new, surface)


def _pad_photo(photo: Photo) -> Photo:
    """Repeats the border, since the renderer would take black padding for a dark surface."""
    return np.pad(photo, [*((0, bucket(side) - side) for side in photo.shape[:2]), (0, 0)], "edge")


def _transfer(
    gain: Float[np.ndarray, "rows columns 3"], small_mask: Mask, factor: int, photo: Photo, mask: Mask, surface: Mask
) -> Photo:
    """Multiplies the photo by the gain that was painted in its shrunken copy, which keeps the photo's fine grain.

    The gains inside and outside the crack are enlarged apart, so that its edge is as sharp as the full-size mask's.
    """
    is_changed = ndimage.binary_dilation((np.abs(gain - 1) > 1e-3).any(axis=2))
    is_changed = is_changed.repeat(factor, axis=0).repeat(factor, axis=1)[: len(mask), : mask.shape[1]]
    where = np.nonzero(is_changed & (surface | mask))
    places = (np.stack(where) + 0.5) / factor - 0.5

    def enlarged(part: Mask) -> np.ndarray:
        # Each pixel of the other part takes the nearest gain of this one, so that interpolation cannot mix the two.
        spread = gain[*ndimage.distance_transform_edt(~part, return_distances=False, return_indices=True)]
        return np.stack([ndimage.map_coordinates(spread[..., c], places, order=1, mode="nearest") for c in range(3)], 1)

    inside = ndimage.uniform_filter(mask * np.uint8(255), 3)[where][:, None] / 255
    result, blended = photo.copy(), inside * enlarged(small_mask) + (1 - inside) * enlarged(~small_mask)
    result[where] = np.round((photo[where] + _FLOOR) * blended - _FLOOR).clip(0, 255)
    return result
