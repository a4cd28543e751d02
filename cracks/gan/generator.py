"""The two-stage generator, which gives a lengthened skeleton its thickness and outline."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from cracks.gan.layers import FilmUNet, blur
from cracks.gan.noise import facets
from cracks.growth import discs, tips
from cracks.growth.discs import Plane, distance_to
from rsnet import ops
from rsnet.ops import bits

_CELL = 8  # The side of the cells of a coarser grid, on which slow changes are found.


class Growth(NamedTuple):
    """The generator's input for one crack."""

    source: Plane  # The mask before it grows.
    distance: Plane  # From the lengthened skeleton.
    noise: Float[Array, "*batch h w 3"]
    taper: Plane  # The logarithm of a factor that falls from 1 towards the crack's tips.
    source_statistics: Float[Array, "*batch 2"]  # Half-thickness, and area per skeleton pixel.
    target_statistics: Float[Array, "*batch 2"]


class Outline(NamedTuple):
    """A mask, as a disc around each pixel of the skeleton."""

    radius: Plane  # Only its values on the skeleton count.
    margin: Plane  # How far inside the mask each pixel lies. It is negative outside.


def describe(
    key: PRNGKeyArray, source: Bool[Array, "h w"], skeleton: Bool[Array, "h w"], before: Array, after: Array
) -> Growth:
    """The generator's input, from a mask, its lengthened skeleton, and its statistics `before` and `after` growing."""
    half = after[0]
    # A wide crack looks like a thin one seen from nearer, so the noise grows with the target.
    slowest, slow, *quick = facets(key, source.shape, [150, 24 + 4 * half, 5 + 1.8 * half, 2.5 + 0.45 * half])
    noise = jnp.stack([0.9 * slowest + 0.5 * slow, *quick], axis=2)
    taper = jnp.log(jnp.clip(_distance_to_tips(skeleton, half) / (16 + 7 * half), 0.06, 1))
    return Growth(source.astype(jnp.float32), distance_to(skeleton), noise, taper, before, after)


def _distance_to_tips(skeleton: Bool[Array, "h w"], half_thickness: Array) -> Float[Array, "h w"]:
    """It is found on a coarse grid, to reach farther. Where the crack leaves the image, it has no tip."""
    (height, width), margin = skeleton.shape, tips.border_margin(half_thickness)
    rows, columns = (jnp.minimum(jnp.arange(side), jnp.arange(side)[::-1]) >= margin for side in skeleton.shape)
    ends = bits.unpack(tips.ends(bits.pack(skeleton)), height) & rows[:, None] & columns
    return _CELL * ops.resize(distance_to(_pool(ends[None] * 1.0)[0] > 0, 16), (height, width))


def _pool(planes: Float[Array, "b h w"]) -> Float[Array, "b rows columns"]:
    batch, height, width = planes.shape
    rows = planes.reshape(batch, height // _CELL, _CELL, width).sum(axis=2)
    return rows.reshape(batch, height // _CELL, width // _CELL, _CELL).sum(axis=3)


def _smooth_along(skeleton: Bool[Array, "b h w"], values: Plane) -> Plane:
    """The mean over the skeleton nearby. Radii that changed quickly would make the crack a string of beads."""
    _, height, width = values.shape
    total, length = (blur(_pool(skeleton * part), 3, has_channels=False) for part in (values, 1.0))
    total, length = (jax.vmap(lambda x: ops.resize(x, (height, width)))(cells) for cells in (total, length))
    return total / jnp.maximum(length, 1e-3)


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
    a disc on each of its pixels. Such a mask is about as thick as its discs. Near a tip, the opening follows the square
    root of the distance, as in any elastic solid. The second stage also breaks each edge by itself.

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

        def share_out(logits: Plane, learnt: Plane) -> Plane:
            # Softmax ignores the logits' mean, which is therefore free to correct the thickness by a little.
            weights, correction = jnp.exp(logits), jnp.exp(0.3 * jnp.tanh(mean_on(skeleton, learnt)))
            return target * correction * weights / jnp.maximum(mean_on(skeleton, weights), 1e-3)

        planes = [growth.source, jnp.exp(-growth.distance), nearness, growth.noise[..., 0]]
        change = FilmUNet(self.coarse_widths, 1, name="coarse")(jnp.stack(planes, 3).astype(self.dtype), condition)
        logits = _smooth_along(skeleton, 1.5 * jnp.tanh(change[..., 0]))
        radius = share_out(logits + 0.5 * growth.taper, logits)
        coarse = Outline(radius, jnp.subtract(*jax.vmap(discs.cover)(skeleton, radius)))

        planes = [growth.source, jnp.tanh(coarse.margin / 3), nearness, growth.noise[..., 2]]
        change = FilmUNet(self.fine_widths, 5, name="fine")(jnp.stack(planes, 3).astype(self.dtype), condition[:, 2:])
        # Noise goes straight into the outline, at a strength that the network sets: a GAN learns to ignore an input.
        strengths = jnp.unstack(nn.sigmoid(change[..., 2:]), axis=3)
        slow, middle, quick = (mean_on(skeleton, own) * growth.noise[..., i] for i, own in enumerate(strengths))
        radius = share_out(logits + 0.5 * growth.taper + 0.7 * slow, logits)
        covering, distance = jax.vmap(discs.cover)(skeleton, radius)
        bulge = 0.15 * jnp.tanh(change[..., 0]) + 0.45 * middle + 0.15 * quick
        edge = covering * bulge + 0.7 * jnp.tanh(change[..., 1]) + 0.7 * quick
        return coarse, Outline(radius, covering + edge - distance)
