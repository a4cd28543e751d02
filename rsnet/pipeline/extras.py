"""Augmentations that a config names in `augment.extra`, whether built in or the user's own.

Each is a function `augment(key, image, label, **args) -> (image, label)` of one crop, written in `jax.numpy`. The image
is (h, w, channels), from 0 to 1 and not yet standardised. The label is (h, w, classes), from 0 to 1.
"""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from rsnet.errors import RsnetError
from rsnet.runtime import plugins

Image = Float[Array, "h w channels"]
Label = Float[Array, "h w classes"]
BUILT_IN = {
    "camera": "rsnet.pipeline.camera:camera",
    "lesions": "rsnet.pipeline.lesions:lesions",
    "low_resolution": "rsnet.pipeline.camera:low_resolution",
    "shadows": "rsnet.pipeline.extras:shadows",
}
_SHADOW_GRIDS = (2, 5, 12, 32)  # How many random values lie along a crop's side, in each octave.


def load(section: Mapping[str, Any]) -> tuple[plugins.Plugin, ...]:
    """The augmentations of a config's `augment.extra`, in the sorted order of their keys."""
    return tuple(plugins.load_section("augment.extra", section, "key, image, label", BUILT_IN).values())


def apply(extra: plugins.Plugin, key: PRNGKeyArray, image: Image, label: Label) -> tuple[Image, Label]:
    """Runs an augmentation, and checks that it keeps the shapes."""
    result = extra(key, image, label)
    shapes = jax.tree.map(jnp.shape, result)
    if shapes != (image.shape, label.shape):
        raise RsnetError(
            f"{extra.field} must return (image, label) of the shapes {image.shape} and {label.shape}, not {shapes}"
        )
    return result[0].astype(image.dtype), result[1].astype(label.dtype)


def shadows(key: PRNGKeyArray, image: Image, label: Label, strength: float = 0.5) -> tuple[Image, Label]:
    """Gives half of the crops shadows or stains, with sharp or soft edges, where fractal noise passes a random level.

    Args:
        key: The crop's random key.
        image: The crop, (h, w, channels).
        label: Its label, (h, w, classes), which is returned as it is.
        strength: The largest share of the light that a shadow takes.
    """
    # One draw serves everything, because each further one would slow compiling.
    draws = jax.random.uniform(key, (1 + sum(_SHADOW_GRIDS), _SHADOW_GRIDS[-1]))
    is_drawn, depth, level, roughness, softness = draws[0, :5]
    grids = jnp.split(12**0.5 * (draws[1:] - 0.5), np.cumsum(_SHADOW_GRIDS[:-1]))
    field = sum(
        jax.image.resize(grid[:, : len(grid)], image.shape[:2], "cubic") * (0.15 + 0.45 * roughness) ** octave
        for octave, grid in enumerate(grids)
    )
    cover = jnp.clip((field - level) * 40 ** (1 - softness) + 0.5, 0, 1)
    light = 1 - (is_drawn < 0.5) * strength * (0.25 + 0.75 * depth) * cover
    return image * light[..., None], label
