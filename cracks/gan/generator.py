"""The two-stage generator, which gives a lengthened skeleton its thickness and outline."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from cracks.gan.layers import FilmUNet, blur
from cracks.growth import discs
from cracks.growth.discs import Plane, distance_to
from rsnet import ops


class Growth(NamedTuple):
    """The generator's input for one crack."""

    source: Plane  # The mask before it grows.
    distance: Plane  # From the lengthened skeleton.
    noise: Float[Array, "*batch h w 3"]
    source_statistics: Float[Array, "*batch 2"]  # Half-thickness, and area per skeleton pixel.
    target_statistics: Float[Array, "*batch 2"]


class Outline(NamedTuple):
    """A mask, as a disc around each pixel of the skeleton."""

    radius: Plane  # Only its values on the skeleton count.
    margin: Plane  # How far inside the mask each pixel lies. It is negative outside.


def smooth_noise(key: PRNGKeyArray, shape: tuple[int, ...], scales: tuple[int, ...]) -> Float[Array, "h w scales"]:
    """Smooth random fields of about unit variance. Each of `scales` is one field's feature size, in pixels."""
    grids = [
        jax.random.uniform(k, [side // scale + 1 for side in shape], minval=-2.5, maxval=2.5)
        for k, scale in zip(jax.random.split(key, len(scales)), scales, strict=True)
    ]
    return jnp.stack([ops.resize(grid, (shape[0], shape[1])) for grid in grids], axis=2)


def describe(
    key: PRNGKeyArray, source: Bool[Array, "h w"], skeleton: Bool[Array, "h w"], before: Array, after: Array
) -> Growth:
    """The generator's input, from a mask, its lengthened skeleton, and its statistics `before` and `after` growing."""
    slowest, slow, *quick = jnp.unstack(smooth_noise(key, source.shape, (100, 28, 12, 4)), axis=2)
    noise = jnp.stack([0.7 * (slowest + slow), *quick], axis=2)
    return Growth(source.astype(jnp.float32), distance_to(skeleton), noise, before, after)


def encode(statistics: Float[Array, "b 2"]) -> Float[Array, "b 2"]:
    """Statistics as a network's condition: logarithms that are near 0 for a typical crack."""
    return jnp.log(jnp.maximum(statistics, 1) / jnp.array([4, 7]))


def mean_on(skeleton: Bool[Array, "b h w"], values: Plane) -> Float[Array, "b 1 1"]:
    """Each crack's mean along its skeleton."""
    total, length = ((skeleton * part).sum(axis=(1, 2), keepdims=True) for part in (values, 1))
    return total / jnp.maximum(length, 1)


class Generator(nn.Module):
    """Maps a batch of `Growth` to the coarse and the refined `Outline`.

    Both stages share the target's half-thickness out along the skeleton, as a softmax shares out probability, and put
    a disc on each of its pixels. Such a mask has no stray holes, and is about as thick as its discs. The second stage
    also moves each edge by itself.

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
        target, skeleton = growth.target_statistics[:, 0, None, None], growth.distance == 0
        condition = jnp.concatenate([encode(growth.source_statistics), encode(growth.target_statistics)], axis=1)
        nearness = jnp.exp(-growth.distance / target)

        def share_out(logits: Plane) -> Plane:
            # Softmax ignores the logits' mean, which is therefore free to correct the thickness by a little.
            weights, correction = jnp.exp(logits), jnp.exp(0.3 * jnp.tanh(mean_on(skeleton, logits)))
            return target * correction * weights / jnp.maximum(mean_on(skeleton, weights), 1e-3)

        planes = [growth.source, jnp.exp(-growth.distance), nearness, growth.noise[..., 0]]
        change = FilmUNet(self.coarse_widths, 1, name="coarse")(jnp.stack(planes, 3).astype(self.dtype), condition)
        logits = 1.5 * blur(jnp.tanh(change[..., 0]), 5, has_channels=False)
        radius = share_out(logits)
        coarse = Outline(radius, jnp.subtract(*jax.vmap(discs.cover)(skeleton, radius)))

        planes = [growth.source, jnp.tanh(coarse.margin / 3), nearness, growth.noise[..., 2]]
        change = FilmUNet(self.fine_widths, 5, name="fine")(jnp.stack(planes, 3).astype(self.dtype), condition[:, 2:])
        # Noise goes straight into the outline, at a strength that the network sets: a GAN learns to ignore an input.
        slow, middle, quick = jnp.unstack(nn.sigmoid(change[..., 2:]) * growth.noise, axis=3)
        radius = share_out(logits + 0.8 * slow)
        covering, distance = jax.vmap(discs.cover)(skeleton, radius)
        bulge = 0.2 * jnp.tanh(change[..., 0]) + 0.5 * middle
        edge = blur(jnp.sqrt(covering) * 2 * bulge + jnp.tanh(change[..., 1]) + 1.5 * quick, 3, has_channels=False)
        return coarse, Outline(radius, covering + edge - distance)
