"""Activations whose last, cheap steps are left to the layer that reads them.

Narrow networks are bound by memory traffic. BatchNorm, ReLU and unfolding each cost a pass over memory when done
alone, and nothing when the next convolution applies them as it loads its input.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int8

from rsnet import ops


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Deferred:
    """Stands for `relu(unfold(values, 2) * scale + shift)`, in which each step is optional."""

    values: Float[Array, "b h w c"]
    scale: Float[Array, " c"] | None = None
    shift: Float[Array, " c"] | None = None
    relu: bool = dataclasses.field(default=False, metadata={"static": True})
    folded: bool = dataclasses.field(default=False, metadata={"static": True})

    @property
    def shape(self) -> tuple[int, int, int, int]:
        batch, height, width, channels = self.values.shape
        return (batch, 2 * height, 2 * width, channels // 4) if self.folded else (batch, height, width, channels)

    def compute(self) -> Float[Array, "b h w c"]:
        """The array that this stands for."""
        values = ops.unfold(self.values, 2) if self.folded else self.values
        if self.scale is not None:
            values = values * self.scale
        if self.shift is not None:
            values = values + self.shift
        return (jax.nn.relu(values) if self.relu else values).astype(self.values.dtype)


def max_pool(source: Deferred) -> Deferred:
    """2×2 max-pooling. The deferred steps are monotonic, so they can wait until only a quarter of the data is left."""
    source = Deferred(source.compute()) if source.folded else source
    # Where the scale is negative, the smallest value becomes the largest.
    scale = jnp.ones(source.shape[3]) if source.scale is None else source.scale
    sign = jnp.where(scale < 0, -1, 1).astype(source.values.dtype)
    return dataclasses.replace(source, values=_pick_largest(source.values, sign))


@jax.custom_vjp
def _pick_largest(values: Float[Array, "b h w c"], sign: Float[Array, " c"]) -> Float[Array, "b h/2 w/2 c"]:
    """From each 2×2 block, the first value at which `sign * values` is largest."""
    return _pick_and_locate(values, sign)[0]


def _pick_and_locate(values: Array, sign: Array) -> tuple[Array, Int8[Array, "b h/2 w/2 c"]]:
    batch, height, width, channels = values.shape
    blocks = values.reshape(batch, height // 2, 2, width // 2, 2, channels)
    best, place = blocks[:, :, 0, :, 0] * sign, jnp.zeros((), jnp.int8)
    for corner in (1, 2, 3):
        candidate = blocks[:, :, corner // 2, :, corner % 2] * sign
        best, place = jnp.maximum(best, candidate), jnp.where(candidate > best, jnp.int8(corner), place)
    return best * sign, place


def _route_gradient(place: Array, gradient: Array) -> tuple[Array, None]:
    batch, height, width, channels = gradient.shape
    corner = jnp.arange(4, dtype=jnp.int8).reshape(2, 1, 2, 1)
    blocks = jnp.where(place[:, :, None, :, None] == corner, gradient[:, :, None, :, None], 0)
    return blocks.reshape(batch, 2 * height, 2 * width, channels), None


_pick_largest.defvjp(_pick_and_locate, _route_gradient)
