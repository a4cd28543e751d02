"""The renderer, which paints a mask into a photo with that photo's own crack colour and texture.

It works on pixel values from which the photo's mean is subtracted, in units of `DEVIATION`. It repaints only the
"hole", which is the crack and a rim around it.
"""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from cracks.gan.layers import FilmUNet, blur
from cracks.gan.noise import facets
from cracks.growth.discs import Plane, distance_to

Colours = Float[Array, "*batch h w 3"]
RIM = 2  # A crack darkens this many pixels beyond its label.
DEVIATION = 48.0  # Fixed, because a photo's own depends on how large its crack is.
FLOOR_DEPTH = 0.6  # Of `Canvas.depth`. Deeper pixels, which lie over two from the edge, are the crack's floor.
_DONORS = 3  # How many random shifts of the photo are tried, to find sound surface that lends a pixel its texture.


class Look(NamedTuple):
    """What sets one crack's appearance apart from another's."""

    colour: Float[Array, " 3"]
    light: Float[Array, " 2"]  # How much brighter a wall is if it faces down, or to the right.
    debris: Float[Array, ""]  # The contrast of what lies on its floor.


class Canvas(NamedTuple):
    """The renderer's input for one photo. Only `colour` and `relief` tell anything of what lay in the hole."""

    context: Colours  # The photo, with zeros in the hole.
    hole: Plane
    mask: Plane
    depth: Plane  # Grows with the distance from the crack's edge.
    relief: Plane  # How much brighter the light on its walls and its debris make each pixel.
    texture: Float[Array, "*batch h w 6"]  # Fine grain, then coarse.
    noise: Float[Array, "*batch h w 2"]
    colour: Float[Array, "*batch 3"]


def look_of(image: Float[Array, "h w 3"], mask: Bool[Array, "h w"]) -> Look:
    """A crack's colour, the side from which it is lit, and how uneven its floor is."""
    grey = image.mean(axis=2)
    # The lighter half of its pixels are mixed with the surface, more so in a thin crack.
    core = mask & (grey <= (grey * mask).sum() / jnp.maximum(mask.sum(), 1) + 1e-3)
    colour = (image * core[..., None]).sum(axis=(0, 1)) / jnp.maximum(core.sum(), 1)
    depth = _depth(mask, ~mask)
    facing, floor = _facing(depth) * mask, 1.0 * (depth > FLOOR_DEPTH)
    light = (facing * (grey - colour.mean())).sum(axis=(1, 2)) / ((facing**2).sum(axis=(1, 2)) + 20)
    around = blur(grey * floor, 11, has_channels=False) / (blur(floor, 11, has_channels=False) + 1e-6)
    return Look(colour, light, (jnp.abs(grey - around) * floor).sum() / (floor.sum() + 20))


def _depth(mask: Bool[Array, "h w"], surface: Bool[Array, "h w"]) -> Float[Array, "h w"]:
    return jnp.log1p(distance_to(surface, 15)) / 2 * mask


def _facing(depth: Float[Array, "h w"]) -> Float[Array, "2 h w"]:
    """The way in which the crack's walls face, down and to the right. Opposite walls cancel."""
    slope = jnp.stack(jnp.gradient(blur(depth, 5, has_channels=False)))
    return slope / jnp.sqrt((slope**2).sum(axis=0) + 1e-3)


def make_canvas(
    key: PRNGKeyArray,
    image: Float[Array, "h w 3"],
    old: Bool[Array, "h w"],
    mask: Bool[Array, "h w"],
    repaint: Bool[Array, "h w"],
    inside: Bool[Array, "h w"],
    look: Look,
) -> Canvas:
    """Cuts the hole, and gathers what the renderer needs in order to fill it.

    Args:
        key: Draws the noise, and the places that lend texture.
        image: The photo, in this module's units.
        old: The crack that the photo shows.
        mask: The crack to paint.
        repaint: The pixels that may change.
        inside: The pixels of the cracked material, as opposed to padding and other things.
        look: The crack's, from `look_of`.
    """
    shift_key, noise_key = jax.random.split(key)
    hole = (distance_to(mask, RIM + 1) <= RIM + 0.5) & repaint & inside
    is_surface = (distance_to(old, 2 * RIM + 1) > 2 * RIM + 1) & inside
    # No small network could invent grain as well as the photo's own. Where the old crack hides it, it is borrowed.
    surface = is_surface[..., None].astype(jnp.float32)
    smooth, broad = (blur(image * surface, side) / jnp.maximum(blur(surface, side), 1e-3) for side in (3, 11))
    donor, has_donor = jnp.zeros(mask.shape, int), jnp.zeros(mask.shape, bool)
    shifts = jnp.array(mask.shape) * jax.random.uniform(shift_key, (_DONORS, 2), minval=0.15, maxval=0.85)
    for shift in (*shifts.astype(int), (0, 0)):
        rows, columns = ((jnp.arange(length) + shift[axis]) % length for axis, length in enumerate(mask.shape))
        lends = is_surface[rows][:, columns]
        donor, has_donor = jnp.where(lends, rows[:, None] * mask.shape[1] + columns, donor), has_donor | lends
    lent = [layer.reshape(-1, 3)[donor] * has_donor[..., None] for layer in (image, smooth, broad)]
    texture = jnp.concatenate([lent[0] - lent[1], lent[1] - lent[2]], axis=2)
    depth = _depth(mask, ~mask & inside)
    broad_noise, middle, fine = facets(noise_key, mask.shape, [19, 7, 3.2])
    # A wall that faces the light is lit up to the ragged edge of a shadow, and debris shows best there.
    strength = jnp.linalg.norm(look.light) + 1e-6
    lit = jnp.clip(
        0.5 + 1.5 * jnp.tensordot(look.light / strength, _facing(depth), 1) + 0.6 * broad_noise + 0.5 * middle, 0, 1
    )
    rubble = 0.5 * broad_noise + 0.8 * jnp.tanh(3 * middle) + 0.7 * fine
    relief = mask * 2 * strength * lit + look.debris * (0.5 + lit) * rubble * jnp.clip(4 * depth - 1.5, 0, 1)
    noise = jnp.stack([broad_noise, fine], axis=2)
    hole_plane, mask_plane = hole.astype(jnp.float32), mask.astype(jnp.float32)
    return Canvas(image * ~hole[..., None], hole_plane, mask_plane, depth, relief, texture, noise, look.colour)


class Renderer(nn.Module):
    """Maps a batch of `Canvas` to painted photos. It sketches the hole in flat colours, which a U-Net corrects.

    Attributes:
        widths: The channels at each level of the U-Net.
        blocks: Its residual layers at each level. With none, it is too small to draw light and debris, so the sketch
            holds those. Otherwise they are only a hint to it, in a plane of their own.
        dtype: What the U-Net computes in.
    """

    widths: tuple[int, ...]
    blocks: int = 0
    dtype: str = "float32"

    @nn.compact
    def __call__(self, canvas: Canvas) -> Colours:
        hole, flat = canvas.hole[..., None], canvas.mask[..., None] * canvas.colour[:, None, None]
        around = blur(canvas.context, 7) / jnp.maximum(blur(1 - hole, 7), 0.02)
        relief, hints = (0, [canvas.relief]) if self.blocks else (canvas.relief[..., None], [])
        sketch = canvas.context + hole * (jnp.where(canvas.mask[..., None] > 0, flat, around) + relief)
        planes = jnp.stack([canvas.hole, canvas.mask, canvas.depth, *hints], axis=3)
        fine, coarse = jnp.split(canvas.texture, 2, axis=3)
        x = jnp.concatenate([sketch / 2, fine[..., 1:2], coarse[..., 1:2], canvas.noise, planes], axis=3)
        change = FilmUNet(self.widths, 8, self.blocks)(x.astype(self.dtype), canvas.colour / 2)
        # A shade that is shared by the channels keeps a grey surface grey. The rest are strengths of texture and noise.
        shade, tint = 3 * jnp.tanh(change[..., :1] / 3), 0.3 * jnp.tanh(change[..., 1:4])
        layers = 2 * fine, 2 * coarse, canvas.noise[..., :1] / 2, canvas.noise[..., 1:] / 4
        grain = sum(nn.sigmoid(change[..., 4 + i, None]) * layer for i, layer in enumerate(layers))
        return canvas.context + hole * (sketch + shade + tint + grain)
