"""Decides how a crack will look once it is wider, from real cracks of that width.

A hairline does not show how dark it will be, nor what lies inside. So a model stores the style of each of its training
cracks: its brightness, the strength of the light on its walls and the contrast of its debris, all as shares of its
photo's brightness. The hue and the side of the light come from the photo itself.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray

from cracks.gan.renderer import DEVIATION, Look, look_of
from rsnet.data import images
from rsnet.data.examples import Example
from rsnet.data.masks import Mask
from rsnet.ops.tiles import pad_to_bucket
from rsnet.runtime import executables

_SIDE = 1024  # A crack's look is measured in a window of at most this side.
_NEAR = 0.3  # Cracks whose half-thicknesses have about this logarithmic ratio count as equally wide.


@executables.jit()
def measure(pixels: ArrayLike, mean: Float[Array, " 3"], crack: Bool[Array, "h w"]) -> Look:
    """A crack's look, from `pixels` (h, w, 3) from 0 to 255 and the whole photo's `mean`."""
    return look_of((pixels - mean) / DEVIATION, crack)


def measure_photo(photo: images.Photo, crack: Mask) -> tuple[Look, Float[np.ndarray, " 3"]]:
    """The look of the crack in an 8-bit RGB photo of any size, and the mean colour around it."""
    centre = np.argwhere(crack)[crack.sum() // 2]
    corner = np.clip(centre - _SIDE // 2, 0, np.maximum(np.array(crack.shape) - _SIDE, 0))
    window = tuple(slice(start, start + _SIDE) for start in corner)
    mean = photo[window][::2, ::2].mean(axis=(0, 1), dtype=np.float32)
    return measure(pad_to_bucket(photo[window]), mean, pad_to_bucket(crack[window])), mean


@executables.jit()
def _style(look: Look, mean: Float[Array, " 3"]) -> Float[Array, " 3"]:
    parts = jnp.stack([look.colour.mean() + mean.mean() / DEVIATION, jnp.linalg.norm(look.light), look.debris])
    return parts * DEVIATION / (mean.mean() + 1)


def style_of(example: Example) -> Float[np.ndarray, " 3"]:
    """A labelled crack's brightness, light and debris."""
    return np.asarray(_style(*measure_photo(images.conform(example.photo), example.label)))


@executables.jit()
def widen(
    key: PRNGKeyArray,
    look: Look,
    mean: Float[Array, " 3"],
    styles: Float[Array, "cracks 4"],
    before: Array,
    after: Array,
) -> Look:
    """The look of a crack whose half-thickness goes from `before` to `after`. Without `styles`, it stays as it is.

    `key` decides a rank, and the style is that of the real cracks of the new width at that rank. So it changes
    smoothly as the crack grows.
    """
    if not len(styles):
        return look
    half, real = styles[:, 0], styles[:, 1:]
    weights = jax.nn.softmax(-0.5 * (jnp.log(half / jnp.minimum(after, half.max())) / _NEAR) ** 2)
    order, (rank, darkness) = real.argsort(axis=0), jax.random.uniform(key, (2,), minval=0.1, maxval=0.95)
    # A floor that catches the light also shows its debris, so those two share a rank.
    places = (weights[order].cumsum(axis=0) < jnp.stack([darkness, rank, rank])).sum(axis=0)
    drawn, own = jnp.take_along_axis(real, order, axis=0)[places, jnp.arange(3)], _style(look, mean)
    # No crack gets paler as it opens.
    brightness, light, debris = own + jnp.clip(1 - before / after, 0, 0.5) * 2 * (drawn.at[0].min(own[0]) - own)
    colour = (look.colour + mean / DEVIATION) * brightness / (own[0] + 1e-6) - mean / DEVIATION
    direction = (look.light + 1e-6) / jnp.linalg.norm(look.light + 1e-6)
    unit = (mean.mean() + 1) / DEVIATION
    return Look(colour, direction * light * unit, debris * unit)
