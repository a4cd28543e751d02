"""The renderer, which paints a mask into a photo with that photo's own crack colour and texture.

It works on pixel values from which the photo's mean is subtracted, in units of `DEVIATION`. It repaints only the
"hole", which is the crack and a rim around it.
"""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from cracks.gan.generator import Plane, distance_to, smooth_noise
from cracks.gan.layers import FilmUNet, blur

Colours = Float[Array, "*batch h w 3"]
RIM = 2  # A crack darkens this many pixels beyond its label.
DEVIATION = 48.0  # Fixed, because a photo's own depends on how large its crack is.
_DONORS = 3  # How many random shifts of the photo are tried, to find sound surface that lends a pixel its texture.


class Canvas(NamedTuple):
    """The renderer's input for one photo. Only `colour` tells anything of what lay in the hole."""

    context: Colours  # The photo, with zeros in the hole.
    hole: Plane
    mask: Plane
    depth: Plane  # Grows with the distance from the crack's edge.
    texture: Float[Array, "*batch h w 6"]  # Fine grain, then coarse.
    noise: Float[Array, "*batch h w 2"]
    colour: Float[Array, "*batch 3"]


def crack_colour(image: Float[Array, "h w 3"], mask: Bool[Array, "h w"]) -> Float[Array, " 3"]:
    """The mean of the crack's darker half. Its lighter pixels are mixed with the surface, more so in a thin one."""
    grey = image.mean(axis=2)
    core = mask & (grey <= (grey * mask).sum() / jnp.maximum(mask.sum(), 1) + 1e-3)
    return (image * core[..., None]).sum(axis=(0, 1)) / jnp.maximum(core.sum(), 1)


def make_canvas(
    key: PRNGKeyArray,
    image: Float[Array, "h w 3"],
    mask: Bool[Array, "h w"],
    repaint: Bool[Array, "h w"],
    inside: Bool[Array, "h w"],
    size: Int[Array, " 2"],
    colour: Float[Array, " 3"],
) -> Canvas:
    """Cuts the hole, and gathers what the renderer needs in order to fill it.

    Args:
        key: Draws the noise, and the places that lend texture.
        image: The photo, in this module's units.
        mask: The crack to paint.
        repaint: The pixels that may change.
        inside: The photo's own pixels, as opposed to padding.
        size: The height and width of the part that can lend texture.
        colour: The crack's colour, from `crack_colour`.
    """
    shift_key, noise_key = jax.random.split(key)
    from_crack = distance_to(mask, 2 * RIM + 1)
    hole, is_surface = (from_crack <= RIM + 0.5) & repaint & inside, (from_crack > 2 * RIM + 1) & inside
    # Grain comes from elsewhere in the same photo, which no small network could invent as well.
    surface = is_surface[..., None].astype(jnp.float32)
    smooth, broad = (blur(image * surface, side) / jnp.maximum(blur(surface, side), 1e-3) for side in (3, 11))
    donor, has_donor = jnp.zeros(mask.shape, int), jnp.zeros(mask.shape, bool)
    for shift in (size * jax.random.uniform(shift_key, (_DONORS, 2), minval=0.15, maxval=0.85)).astype(int):
        rows, columns = ((jnp.arange(length) + shift[axis]) % size[axis] for axis, length in enumerate(mask.shape))
        lends = is_surface[rows][:, columns]
        donor, has_donor = jnp.where(lends, rows[:, None] * mask.shape[1] + columns, donor), has_donor | lends
    lent = [layer.reshape(-1, 3)[donor] * has_donor[..., None] for layer in (image, smooth, broad)]
    texture = jnp.concatenate([lent[0] - lent[1], lent[1] - lent[2]], axis=2)
    depth = jnp.log1p(distance_to(~mask & inside, 15)) / 2 * mask
    noise = smooth_noise(noise_key, mask.shape, (16, 4))
    return Canvas(
        image * ~hole[..., None], hole.astype(jnp.float32), mask.astype(jnp.float32), depth, texture, noise, colour
    )


class Renderer(nn.Module):
    """Maps a batch of `Canvas` to painted photos. It fills the hole with flat colours, and a U-Net corrects them.

    Attributes:
        widths: The channels at each level of the U-Net.
        dtype: What the U-Net computes in.
    """

    widths: tuple[int, ...]
    dtype: str = "float32"

    @nn.compact
    def __call__(self, canvas: Canvas) -> Colours:
        hole, flat = canvas.hole[..., None], canvas.mask[..., None] * canvas.colour[:, None, None]
        around = blur(canvas.context, 7) / jnp.maximum(blur(1 - hole, 7), 0.02)
        sketch = canvas.context + hole * jnp.where(canvas.mask[..., None] > 0, flat, around)
        planes = jnp.stack([canvas.hole, canvas.mask, canvas.depth], axis=3)
        fine, coarse = jnp.split(canvas.texture, 2, axis=3)
        x = jnp.concatenate([sketch / 2, fine[..., 1:2], coarse[..., 1:2], canvas.noise, planes], axis=3)
        change = FilmUNet(self.widths, 8)(x.astype(self.dtype), canvas.colour / 2)
        # A shade that is shared by the channels keeps a grey surface grey. The rest are strengths of texture and noise.
        shade, tint = 3 * jnp.tanh(change[..., :1] / 3), 0.3 * jnp.tanh(change[..., 1:4])
        layers = 2 * fine, 2 * coarse, canvas.noise[..., :1] / 2, canvas.noise[..., 1:] / 4
        grain = sum(nn.sigmoid(change[..., 4 + i, None]) * layer for i, layer in enumerate(layers))
        return canvas.context + hole * (sketch + shade + tint + grain)
