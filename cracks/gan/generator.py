"""The two-stage generator, which gives a lengthened skeleton its thickness and outline."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from cracks.gan.layers import FilmUNet, blur
from rsnet import ops

REACH = 48  # No crack grows to more than this half-thickness, in pixels.
Plane = Float[Array, "*batch h w"]


class Growth(NamedTuple):
    """The generator's input for one crack."""

    source: Plane  # The mask before it grows.
    distance: Plane  # From the lengthened skeleton.
    noise: Float[Array, "*batch h w 3"]
    source_statistics: Float[Array, "*batch 2"]  # Half-thickness, and area per skeleton pixel.
    target_statistics: Float[Array, "*batch 2"]


class Outline(NamedTuple):
    """A mask, as the pixels within a varying radius of the skeleton. Scaling the radius calibrates it."""

    radius: Plane
    roughness: Plane

    def margin(self, distance: Plane, scale: Array | float = 1.0) -> Plane:
        """How far inside the outline each pixel lies, given its `distance` from the skeleton. Negative outside."""
        return jnp.minimum(scale * self.radius + self.roughness, REACH) - distance


def distance_to(mask: Bool[Array, "h w"], reach: int = REACH) -> Float[Array, "h w"]:
    """Each pixel's distance to the mask, which is exact up to `reach`."""
    return jnp.sqrt(ops.bounded_squared_distance(mask, reach).astype(jnp.float32))


def smooth_noise(key: PRNGKeyArray, shape: tuple[int, ...], scales: tuple[int, ...]) -> Float[Array, "h w scales"]:
    """Smooth random fields of about unit variance. Each of `scales` is one field's feature size, in pixels."""
    grids = [
        jax.random.uniform(k, [side // scale for side in shape], minval=-2.5, maxval=2.5)
        for k, scale in zip(jax.random.split(key, len(scales)), scales, strict=True)
    ]
    return jnp.stack([ops.resize(grid, (shape[0], shape[1])) for grid in grids], axis=2)


def describe(
    key: PRNGKeyArray, source: Bool[Array, "h w"], skeleton: Bool[Array, "h w"], before: Array, after: Array
) -> Growth:
    """The generator's input, from a mask, its lengthened skeleton, and its statistics `before` and `after` growing."""
    noise = smooth_noise(key, source.shape, (32, 12, 4))
    return Growth(source.astype(jnp.float32), distance_to(skeleton), noise, before, after)


def encode(statistics: Float[Array, "b 2"]) -> Float[Array, "b 2"]:
    """Statistics as a network's condition: logarithms that are near 0 for a typical crack."""
    return jnp.log(jnp.maximum(statistics, 1) / jnp.array([4, 7]))


class Generator(nn.Module):
    """Maps a batch of `Growth` to the coarse and the refined `Outline`.

    Both stages multiply the target's radius by a learnt factor, so an untrained generator is a noisy dilation.

    Attributes:
        coarse_widths: The channels at each level of the first stage's U-Net.
        fine_widths: The same for the second stage.
        dtype: What the U-Nets compute in.
    """

    coarse_widths: tuple[int, ...]
    fine_widths: tuple[int, ...]
    dtype: str = "float32"

    @nn.compact
    def __call__(self, growth: Growth) -> tuple[Outline, Outline]:
        target = growth.target_statistics[:, 0, None, None]
        condition = jnp.concatenate([encode(growth.source_statistics), encode(growth.target_statistics)], axis=1)
        nearness = jnp.exp(-growth.distance / target)
        planes = [growth.source, jnp.exp(-growth.distance), nearness, growth.noise[..., 0]]
        change = FilmUNet(self.coarse_widths, 1, name="coarse")(jnp.stack(planes, 3).astype(self.dtype), condition)
        # A radius that varied quickly across the crack would leave rings around it.
        coarse = Outline(
            target * jnp.exp(1.5 * blur(jnp.tanh(change[..., 0]), 15, has_channels=False)), jnp.zeros_like(nearness)
        )

        planes = [growth.source, jnp.tanh(coarse.margin(growth.distance) / 3), nearness, growth.noise[..., 2]]
        change = FilmUNet(self.fine_widths, 5, name="fine")(jnp.stack(planes, 3).astype(self.dtype), condition[:, 2:])
        # Noise goes straight into the outline, at a strength that the network sets: a GAN learns to ignore an input.
        noise = nn.sigmoid(change[..., 2:]) * growth.noise
        swelling = 0.4 * jnp.tanh(change[..., 0]) + 0.6 * noise[..., 0] + 0.5 * noise[..., 1]
        radius = coarse.radius * jnp.exp(blur(swelling, 9, has_channels=False))
        return coarse, Outline(radius, 0.7 * jnp.tanh(change[..., 1]) + noise[..., 2])
