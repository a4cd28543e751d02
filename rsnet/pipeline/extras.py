"""Augmentations that a config names in `augment.extra`, whether built in or the user's own.

Each is a function `augment(key, image, label, **args) -> (image, label)` of one crop, written in `jax.numpy`. The image
is (h, w, channels), from 0 to 1 and not yet standardised. The label is (h, w, classes), from 0 to 1.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray
from ml_collections import FrozenConfigDict

from rsnet.errors import RsnetError
from rsnet.runtime import plugins

Image = Float[Array, "h w channels"]
Label = Float[Array, "h w classes"]
BUILT_IN = {"shadows": f"{__name__}:shadows"}
_SHADOW_GRIDS = (2, 5, 12, 32)  # How many random values lie along a crop's side, in each octave.


class Extra(NamedTuple):
    """An augmentation with its arguments. It is hashable, so that it can be a static argument."""

    field: str  # Where the config names it, for messages.
    function: Callable[..., tuple[Image, Label]]
    args: FrozenConfigDict

    @classmethod
    def from_config(cls, field: str, entry: Mapping[str, Any]) -> "Extra":
        """Looks up an entry of the form `{"name": "module:attribute", "args": {...}}`."""
        return cls(field, plugins.find(entry["name"], field, BUILT_IN), FrozenConfigDict(entry.get("args", {})))

    def __call__(self, key: PRNGKeyArray, image: Image, label: Label) -> tuple[Image, Label]:
        try:
            result = self.function(key, image, label, **self.args.to_dict())
        except Exception as error:
            raise RsnetError(f"{self.field} failed with {type(error).__name__}: {error}") from error
        shapes = jax.tree.map(jnp.shape, result)
        if shapes != (image.shape, label.shape):
            raise RsnetError(
                f"{self.field} must return (image, label) of the shapes {image.shape} and {label.shape}, not {shapes}"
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
