"""Finds photos that are nearly the same, also when flipped or turned."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float
from PIL import Image
from scipy import ndimage

from rsnet.data.images import Photo
from rsnet.data.masks import Mask

Signature = Float[np.ndarray, "48 48"]
_SIDE = 48
_SAME_FROM = 0.7  # In the public sets, distinct photos stay below 0.3 and copies lie above 0.9.
_BLOCK = 1024


def signature(photo: Photo, region: Mask) -> Signature:
    """A thumbnail's fine detail at unit length. Lighting and the FOV's rim, which all photos share, are removed."""
    step = max(min(region.shape) // (8 * _SIDE), 1)
    green, inside = (
        np.asarray(
            Image.fromarray(plane[::step, ::step].astype(np.float32)).resize((_SIDE, _SIDE), Image.Resampling.BOX)
        )
        for plane in (photo[..., 1], region)
    )
    detail = (green - ndimage.uniform_filter(green, 3)) * (ndimage.minimum_filter(inside, 3) > 0.99)
    detail = np.sign(detail) * np.sqrt(np.abs(detail))  # So that one bright spot cannot make a match.
    return (detail / max(np.linalg.norm(detail), 1)).astype(np.float16)


def near_duplicates(signatures: Sequence[Signature]) -> list[tuple[int, int]]:
    """The index pairs, lower first, whose signatures correlate in any of the eight orientations."""
    stack = np.stack(signatures).astype(np.float32)
    flat = stack.reshape(len(stack), -1)
    pairs = set()
    for start in range(0, len(stack), _BLOCK):
        block = stack[start : start + _BLOCK]
        for turned in (np.rot90(side, turns, (1, 2)) for side in (block, block[:, ::-1]) for turns in range(4)):
            rows, columns = np.nonzero(turned.reshape(len(block), -1) @ flat[start:].T > _SAME_FROM)
            pairs |= {(start + int(a), start + int(b)) for a, b in zip(rows, columns, strict=True) if a < b}
    return sorted(pairs)
