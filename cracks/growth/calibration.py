"""Corrections to what the networks give. Their constants were set on DeepCrack's training split."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from cracks.gan.generator import REACH, Outline, Plane, distance_to
from cracks.gan.layers import blur
from cracks.growth import tips
from cracks.severity import Severity, severity_of
from rsnet.ops import bits

_BISECTIONS = 7
_SLOW_SIDE = 25
_SLIVER, _WIDEST_SLIVER = 0.7, 8


def length_to_walk(source: Severity, target: Severity) -> Array:
    """Less than the target's, because an uneven outline lengthens the skeleton as it thickens."""
    return target.length / (1 + 0.04 * jnp.clip(target.half_thickness - source.half_thickness - 1.5, 0, 8))


def temper(outline: Outline, distance: Plane, half_thickness: Array, size: Array) -> Outline:
    """Damps the outline's quick changes, stretches its slow ones, and tapers its tips.

    The generator learns on crops, so its outline is too ragged up close and too even along a whole crack.
    """

    def smooth(values: Plane) -> Plane:
        return blur(blur(values, _SLOW_SIDE, has_channels=False), _SLOW_SIDE, has_channels=False)

    log_radius, weight = jnp.log(outline.radius / half_thickness), jnp.exp(-distance / half_thickness) + 1e-6
    slow = smooth(log_radius * weight) / smooth(weight)
    mean = slow.mean(where=distance == 0)
    stretched = jnp.clip(jnp.minimum(0.75 * half_thickness, 2.5) * (slow - mean), -1.2, 1.2)
    damped = 0.6 / half_thickness * (log_radius - slow)
    ends = bits.unpack(tips.ends(tips.prune(bits.pack(distance == 0))), len(distance))
    place, margin = jnp.stack(jnp.indices(distance.shape), axis=2), tips.border_margin(half_thickness)
    from_tip = distance_to(ends & ((place >= margin) & (place < size - margin)).all(axis=2))
    taper = jnp.minimum(0.4 + 0.6 * from_tip / jnp.minimum(5 * half_thickness, REACH), 1)
    return Outline(half_thickness * taper * jnp.exp(mean + stretched + damped), 0.4 * outline.roughness)


def fill_slips(mask: Bool[Array, "h w"], distance: Plane, inside: Bool[Array, "h w"], half_thickness: Array) -> Array:
    """Fills the holes that lie wholly near the skeleton. They are slips of the outline, not islands in the crack."""
    interior = jnp.pad(inside[1:-1, 1:-1], 1)
    return ~bits.connected_to(~interior | (distance > jnp.minimum(2 * half_thickness, REACH)), ~mask)


def slivers(mask: Bool[Array, "h w"], half_thickness: Array) -> Bool[Array, "h w"]:
    """The thin surface between strands and in deep notches, which a wide crack would break off.

    It is what a closing adds, less the closing's outer pixels, so that the outline stays rough.
    """
    radius = jnp.clip(_SLIVER * (half_thickness - 1), 0, _WIDEST_SLIVER)
    return distance_to(distance_to(mask, _WIDEST_SLIVER) > radius, _WIDEST_SLIVER + 2) > radius + 1.5


def fit_scale(at_scale: Callable[[Array], Bool[Array, "h w"]], inside: Bool[Array, "h w"], target: Severity) -> Array:
    """The log of the radius's factor, within ±1, at which saturation times half-thickness is the target's."""

    def bisect(step: int, log_scale: Array) -> Array:
        found = severity_of(at_scale(log_scale), inside)
        is_too_large = found.saturation * found.half_thickness > target.saturation * target.half_thickness
        return log_scale + jnp.where(is_too_large, -0.5, 0.5) / 2**step

    return jax.lax.fori_loop(0, _BISECTIONS, bisect, jnp.zeros(()))
