"""Classes of label pixels by the half-width of their structure."""

import math

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Shaped, UInt8

from rsnet.ops.distance import bounded_squared_distance
from rsnet.runtime import executables

BIN_NAMES = ("thin", "medium", "thick")
DEFINITIONS = ("disc", "pixel")


@executables.jit("definition", "thin", "thick")
def width_bins(
    mask: Shaped[ArrayLike, "h w"],
    definition: str = "disc",
    thin: float | int = 3,
    thick: float | int = 7,
    inside: Bool[ArrayLike, "h w"] | None = None,
) -> UInt8[Array, "h w"]:
    """0 for background, 1 thin, 2 medium, 3 thick.

    With `d` the distance to the background, `pixel` bins each pixel by its own `d`: thin below `thin`, thick above
    `thick`. That calls the rim of every wide vessel thin, so `disc` gives a pixel the class of the widest disc that
    covers it. `inside` marks the real pixels of a padded mask: like the border, padding is not background.

    Args:
        mask: Nonzero on the structure, (h, w).
        definition: `disc` or `pixel`.
        thin: The half-width below which a structure is thin, in pixels.
        thick: The half-width above which it is thick.
        inside: Boolean, (h, w). By default all pixels are real.

    Returns:
        Each pixel's bin, (h, w).
    """
    if definition not in DEFINITIONS or not 0 < thin <= thick:
        raise ValueError(f"need a definition in {DEFINITIONS} and 0 < thin <= thick, not {definition, thin, thick}")
    label = jnp.asarray(mask) != 0
    background = ~label
    if inside is not None:
        label, background = label & inside, background & inside
    # Squared distances are integers, which makes every comparison exact.
    medium_from, thick_above = math.ceil(thin**2), math.floor(thick**2)
    squared = bounded_squared_distance(background, math.floor(thick))
    is_medium, is_thick = label & (squared >= medium_from), label & (squared > thick_above)
    if definition == "disc":
        is_medium = bounded_squared_distance(is_medium, math.ceil(thin) - 1) < medium_from
        is_thick = bounded_squared_distance(is_thick, math.floor(thick)) <= thick_above
    one = jnp.uint8(1)
    return label * jnp.where(is_thick, 3 * one, one + is_medium)
