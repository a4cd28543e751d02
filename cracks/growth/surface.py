"""Finds the material that a crack lies on, so that it does not grow into bushes or the sky."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from cracks.gan.layers import blur
from cracks.growth import tips
from cracks.growth.discs import distance_to
from rsnet.ops import bits
from rsnet.runtime import executables

CELL = 8  # Materials are judged in cells with this side.
_SAMPLES, _MATCHES = (
    48,
    3,
)  # A cell must resemble 3 of 48 cells beside the crack, so a few on another material are moot.
# How far one material's looks vary, as logarithms: its brightness, its red and its blue against green, and its grain.
_TOLERANCE = (0.55, 0.09, 0.12, 0.9)
_DARKEST, _SMOOTHEST = 12.0, 0.02


@executables.jit()
def find_surface(
    photo: Float[Array, "h w 3"], crack: Bool[Array, "h w"], inside: Bool[Array, "h w"]
) -> Bool[Array, "h w"]:
    """The pixels whose neighbourhood has the colour and the grain of some place beside the crack.

    Args:
        photo: From 0 to 255, with sides that are multiples of `CELL`.
        crack: The crack's mask.
        inside: The photo's own pixels, as opposed to padding.
    """

    def per_cell(plane: Array) -> Array:
        return plane.reshape(-1, CELL, plane.shape[1]).sum(axis=1).reshape(-1, plane.shape[1] // CELL, CELL).sum(axis=2)

    is_sound = (inside & (distance_to(crack, 3) > 3)).astype(jnp.float32)
    weight = per_cell(is_sound)

    def mean(plane: Array) -> Array:
        total, count = (blur(cells, 3, has_channels=False) for cells in (per_cell(plane * is_sound), weight))
        return total / jnp.maximum(count, 1e-3)

    channels = jnp.unstack(photo + _DARKEST, axis=2)
    red, green, blue = (jnp.log(jnp.maximum(mean(channel), 1)) for channel in channels)
    grain = mean(jnp.abs(channels[1] / blur(channels[1], 5, has_channels=False) - 1))
    looks = jnp.stack([green, red - green, blue - green, jnp.log(grain + _SMOOTHEST)])
    looks /= jnp.array(_TOLERANCE)[:, None, None]

    near = distance_to(per_cell(crack) > 0, 2) <= 1.5
    beside = bits.pack(near & (weight > CELL**2 / 4))
    sites = tips.pick(beside, ((jnp.arange(_SAMPLES) + 0.5) * bits.count(beside) / _SAMPLES).astype(int))
    samples = looks[:, *sites.points.T]
    gaps = sum((look - sample[:, None, None]) ** 2 for look, sample in zip(looks, samples, strict=True))
    is_alike = jnp.less(gaps, 1).sum(axis=0) >= _MATCHES
    # The neighbours vote, so that a pebble or a stain is no obstacle. Cells without sound pixels abstain.
    votes = blur(jnp.where(is_alike, 1.0, -1.0) * (weight > 0), 5, has_channels=False)
    fine = jax.image.resize(votes, (len(photo), votes.shape[1]), "linear")
    return inside & ((jax.image.resize(fine, crack.shape, "linear") >= 0) | ~sites.is_real.any())
