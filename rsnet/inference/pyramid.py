"""Chooses the scales at which to look at a large photo, for a model that is meant for structures of any width.

A photo that shows no detail in its finest pixels is shrunk until it does, which loses nothing. Structures too wide for
the network at that scale are then found in copies a quarter as large, of which only the wide findings count.
"""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from rsnet.data.images import Photo

_SMALLEST_SIDE = 400  # No photo is shrunk until its longer side is under this.
_STEP = 4  # Between levels. The network copes with that range of widths by itself.
_WIDE = 5  # In a coarse level's own pixels.
_LINES = 48
# Second differences over two gaps, one twice the other, have the ratio 1/4 in a smooth photo and up to 1 if sharp.
_SHARP_FROM = 0.4
_NOISE = 1.0  # In levels of 255. So much detail comes from rounding and compression alone.


def levels(photo: Photo) -> list[float]:
    """The factors by which to shrink a photo (h, w, channels), from the finest level to the coarsest."""
    factors = [_finest_scale(photo)]
    while factors[-1] / _STEP * max(photo.shape[:2]) >= _SMALLEST_SIDE:
        factors.append(factors[-1] / _STEP)
    return factors


def _finest_scale(photo: Photo) -> float:
    """The power of two by which a photo can shrink without losing detail."""
    halvings = int(np.log2(max(max(photo.shape[:2]) / _SMALLEST_SIDE, 1)))
    if not halvings or min(photo.shape[:2]) <= 2 ** (halvings + 2):
        return 1.0
    ratios = np.maximum(_detail_ratios(photo, halvings), _detail_ratios(photo.swapaxes(0, 1), halvings))
    # Noise can make the finest gaps look sharp, so the coarsest smooth one decides.
    return 0.5 ** max((number for number, ratio in enumerate(ratios, 1) if ratio < _SHARP_FROM), default=0)


def _detail_ratios(photo: Photo, halvings: int) -> Float[np.ndarray, " halvings"]:
    """For the gaps 1, 2, 4, ..., the detail along a typical row at that gap, over the detail at twice the gap."""
    rows = photo[np.linspace(0, len(photo) - 1, _LINES).astype(int)].mean(axis=2, dtype=np.float32)
    bends = (rows[:, : -2 * gap] + rows[:, 2 * gap :] - 2 * rows[:, gap:-gap] for gap in 2 ** np.arange(halvings + 1))
    # The fourth power lets one hairline on a smooth wall count as detail.
    strengths = np.array([np.square(bend * bend).mean(axis=1) ** 0.25 for bend in bends]) + 1e-3
    return np.median((strengths[:-1] - _NOISE * np.iinfo(photo.dtype).max / 255) / strengths[1:], axis=1)


def keep_wide(probabilities: Float[Array, "h w classes"]) -> Float[Array, "h w classes"]:
    """A morphological opening, which removes all that is narrower than `_WIDE` pixels."""
    for start, pick in ((jnp.inf, lax.min), (-jnp.inf, lax.max)):
        for window in ((_WIDE, 1, 1), (1, _WIDE, 1)):
            probabilities = lax.reduce_window(probabilities, start, pick, window, (1, 1, 1), "SAME")
    return probabilities
