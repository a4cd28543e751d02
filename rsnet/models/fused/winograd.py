"""3×3 convolution on a CPU by Winograd's F(4×4, 3×3) (Lavin and Gray, CVPR 2016).

Each 4×4 tile becomes 36 values, on which the convolution is 36 matrix products with a quarter of the arithmetic.
The kernel's gradient is matrix products too, which spares the transposes that XLA's own makes.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from rsnet.ops.fusion import stored

_TILE = 4
_LARGEST = (
    2**25
)  # Values in an input. Its transform, the spectrum, is 2.25 times as large and is kept for the gradient.
_POINTS = np.array([0, 2 / 3, -2 / 3, 3 / 2, -3 / 2])  # These round less in float32 than the usual 0, ±1, ±2.

Image = Float[Array, "b h w c"]
Kernel = Float[Array, "k k c_in c_out"]
Spectrum = Float[Array, "6 6 b h/4 w/4 c"]


def _evaluation(terms: int) -> Float[np.ndarray, "6 terms"]:
    """Evaluates a polynomial at the points and at infinity."""
    return np.vstack([np.vander(_POINTS, terms, increasing=True), np.eye(terms)[-1]])


# Both transforms act on a tile's 4 pixels and one more on each side. Output tiles do not overlap, so the output's
# transform gives those two no weight.
_INPUT, _OUTPUT = np.linalg.inv(_evaluation(6)).T, np.pad(_evaluation(_TILE), ((0, 0), (1, 1)))
_KERNEL = np.kron(_evaluation(3), _evaluation(3)).astype(np.float32)


def suits(x: Image, kernel: Kernel) -> bool:
    """Whether `convolve` is worth using. Fewer than 8 channels do not fill a vector, and bfloat16 is too coarse."""
    is_tiled = x.shape[1] % _TILE == x.shape[2] % _TILE == 0
    return len(kernel) == 3 and is_tiled and x.shape[3] >= 8 and x.dtype == jnp.float32 and x.size <= _LARGEST


def convolve(inputs: list[Image], kernels: list[Kernel]) -> Image:
    """The sum of each input's convolution with its kernel."""

    def product(x: Image, kernel: Kernel) -> Spectrum:
        spectrum, weights = _from_input(x), (_KERNEL @ kernel.reshape(9, -1)).reshape(36, *kernel.shape[2:])
        return (spectrum.reshape(36, -1, x.shape[3]) @ weights).reshape(*spectrum.shape[:5], -1)

    return _to_output(functools.reduce(jnp.add, map(product, inputs, kernels)))


@jax.custom_vjp
def _from_input(image: Image) -> Spectrum:
    return _spread(_INPUT, image)


@jax.custom_vjp
def _to_output(spectrum: Spectrum) -> Image:
    return _collect(_OUTPUT, spectrum)


# JAX's own transposes of slices and broadcasts would be pads and reductions, which are far slower.
_from_input.defvjp(lambda x: (_from_input(x), None), lambda _, gradient: (_collect(_INPUT, gradient),))
_to_output.defvjp(lambda x: (_to_output(x), None), lambda _, gradient: (_spread(_OUTPUT, gradient),))


def _spread(matrix: Float[np.ndarray, "6 6"], image: Image) -> Spectrum:
    """Applies `matrix` down and across each tile with its border."""
    batch, height, width, channels = image.shape
    tiles = image.reshape(batch, height // _TILE, _TILE, width // _TILE, _TILE, channels)
    rows = stored(lambda x: _mix(matrix, _with_border(x, axis=2, tile_axis=1), axis=2), tiles)
    return stored(lambda x: _mix(matrix, _with_border(jnp.moveaxis(x, 2, 0), axis=4, tile_axis=3), axis=1), rows)


def _collect(matrix: Float[np.ndarray, "6 6"], spectrum: Spectrum) -> Image:
    """The transpose of `_spread`."""
    # Only the last value of a spectrum reads the next tile's first pixel, and only its first the previous tile's last.
    edges = np.eye(_TILE)[[0, -1]] * matrix[[-1, 0], [-1, 0], None]
    transposed = np.column_stack([edges[0], matrix.T[1:-1], edges[1]])
    batch, down, across, channels = spectrum.shape[2:]
    rows = stored(lambda x: _mix(transposed, _with_border(x, axis=1, tile_axis=3), axis=4), spectrum)
    tiles = stored(lambda x: _mix(transposed, _with_border(x, axis=0, tile_axis=1), axis=2), rows)
    return tiles.reshape(batch, _TILE * down, _TILE * across, channels)


def _with_border(x: Array, axis: int, tile_axis: int) -> list[Array]:
    """The slices along `axis`, between the previous tile's last and the next tile's first."""
    parts = [lax.index_in_dim(x, index, axis, keepdims=False) for index in range(x.shape[axis])]
    later, earlier = ([(by, -by, 0) if i == tile_axis else (0, 0, 0) for i in range(x.ndim - 1)] for by in (1, -1))
    zero = np.float32(0)
    return [lax.pad(parts[-1], zero, later), *parts, lax.pad(parts[0], zero, earlier)]


def _mix(matrix: np.ndarray, parts: list[Array], axis: int) -> Array:
    """`matrix @ parts`, along a new `axis`. As a sum of broadcasts it is one vectorised loop."""
    columns = matrix.T.astype(np.float32).reshape(len(parts), -1, *[1] * (parts[0].ndim - axis))
    terms = (column * jnp.expand_dims(part, axis) for column, part in zip(columns, parts, strict=True))
    return functools.reduce(jnp.add, terms)
