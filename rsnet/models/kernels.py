"""Pallas kernels for narrow 3×3 convolutions on NVIDIA GPUs.

Each program slides down a strip of the image. It loads a row once per horizontal offset and feeds three rolling
accumulators, one per vertical offset. The input's pending BatchNorm and ReLU are applied on load and the output's
moments are summed on store, so a layer costs two passes over memory forward and four backward.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jaxtyping import Array, Float

from rsnet.models.features import Features

Ref = Any


class Launch(NamedTuple):
    """The strip that one program covers, and how Triton runs it."""

    rows: int = 32
    columns: int = 64
    warps: int = 4
    stages: int = 2


def _lanes(channels: int) -> int:
    """Tensor cores take powers of two from 16; the extra lanes are masked."""
    return max(16, pl.next_power_of_2(channels))


@dataclasses.dataclass(frozen=True)
class _Strip:
    """Addresses one program's pixels in arrays of shape (all pixels, channels)."""

    image: Array
    top: Array
    left: Array
    height: int
    width: int
    launch: Launch

    @classmethod
    def here(cls, height: int, width: int, launch: Launch) -> "_Strip":
        return cls(pl.program_id(2), pl.program_id(1) * launch.rows, pl.program_id(0) * launch.columns, height, width, launch)

    def owns(self, row: Array) -> Array:
        return (row >= self.top) & (row < self.top + self.launch.rows)

    def at(self, ref: Ref, row: Array, offset: int = 0, folded: bool = False) -> tuple[Ref, Array]:
        """A view of one row, moved right by `offset`, and which of its entries exist."""
        column = self.left + offset + jnp.arange(self.launch.columns)[:, None]
        channel = jnp.arange(_lanes(ref.shape[1]))[None, :]
        exists = (row >= 0) & (row < self.height) & (column >= 0) & (column < self.width) & (channel < ref.shape[1])
        if folded:
            pixel = (row & ~1) * self.width + (column & ~1) * 2 + (row & 1) * 2 + (column & 1)
        else:
            pixel = row * self.width + column
        return ref.at[self.image * (self.height * self.width) + pixel, channel], exists

    def load(self, ref: Ref, row: Array, offset: int = 0, folded: bool = False, when: Any = True) -> tuple[Array, Array]:
        view, exists = self.at(ref, row, offset, folded)
        exists &= when
        return triton.load(view, mask=exists, other=0), exists

    def slide(self, visit: Callable[[Array, Any], Any], carry: Any) -> Any:
        """Visits the strip's rows and one more on each side."""
        return lax.fori_loop(0, self.launch.rows + 2, lambda i, carry: visit(self.top - 1 + i, carry), carry)


def _dot(a: Array, b: Array) -> Array:
    return jnp.dot(a, b, preferred_element_type=jnp.float32)


def _activate(values: Array, exists: Array, source: Features) -> Array:
    """Applies the pending steps. Zero padding comes after them."""
    if source.shift is None:
        return values
    scaled = values if source.scale is None else values * source.scale
    result = scaled + source.shift
    return jnp.where(exists & (result > 0) if source.relu else exists, result, 0).astype(values.dtype)


def _read_affine(source: Features) -> Features:
    scale, shift = (None if ref is None else ref[...][None, :] for ref in (source.scale, source.shift))
    return dataclasses.replace(source, scale=scale, shift=shift)


def _forward_kernel(
    sources: list[Features], kernels: list[Ref], output: Ref, sums: Ref | None, *, size: tuple[int, int], launch: Launch
) -> None:
    strip = _Strip.here(*size, launch)
    sources = [_read_affine(source) for source in sources]
    taps = [[[kernel[i, j] for j in range(3)] for i in range(3)] for kernel in kernels]
    zeros = jnp.zeros((launch.columns, _lanes(output.shape[1])), jnp.float32)

    def visit(row: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        above, level, total, squares = carry
        below = zeros
        for source, tap in zip(sources, taps, strict=True):
            for j in range(3):
                x = _activate(*strip.load(source.values, row, j - 1, source.folded), source)
                above, level, below = above + _dot(x, tap[2][j]), level + _dot(x, tap[1][j]), below + _dot(x, tap[0][j])
        view, exists = strip.at(output, row - 1)
        exists &= strip.owns(row - 1)
        triton.store(view, above.astype(output.dtype), mask=exists)
        if sums is not None:
            finished = jnp.where(exists, above, 0)
            total, squares = total + finished, squares + finished * finished
        return level, below, total, squares

    _, _, total, squares = strip.slide(visit, (zeros,) * 4)
    if sums is not None:
        sums[0], sums[1] = total.sum(axis=0), squares.sum(axis=0)


def _backward_kernel(
    source: Features,
    transposed: Ref,
    output: Ref,
    d_output: Ref,
    d_sums: Ref,
    d_values: Ref | None,
    d_affine: Ref | None,
    d_kernel: Ref | None,
    *,
    size: tuple[int, int],
    launch: Launch,
) -> None:
    strip = _Strip.here(*size, launch)
    source = _read_affine(source)
    taps = [[transposed[i, j] for j in range(3)] for i in range(3)]
    d_total, twice_d_squares = d_sums[0][None, :], 2 * d_sums[1][None, :]
    lanes_out, lanes_in = transposed.shape[2:]
    zeros = jnp.zeros((launch.columns, lanes_in), jnp.float32)

    def own_row(row: Array) -> tuple[Array, Array]:
        return strip.load(source.values, row, 0, source.folded, when=strip.owns(row))

    def visit(row: Array, carry: tuple[Any, ...]) -> tuple[Any, ...]:
        above, level, d_scale, d_shift, d_taps = carry
        d_rows, d_taps = [above, level, zeros], list(d_taps)
        # Tap (i, j) joins output row `row` to input row `row + i - 1`.
        rows = [own_row(row + i - 1) for i in range(3)]
        inputs = [_activate(*loaded, source) for loaded in rows]
        for j in range(3):
            (z, exists), (direct, _) = strip.load(output, row, 1 - j), strip.load(d_output, row, 1 - j)
            gradient = jnp.where(exists, direct + (d_total + z * twice_d_squares), 0).astype(z.dtype)
            for i in range(3):
                if d_values is not None:
                    d_rows[i] += _dot(gradient, taps[i][j])
                if d_kernel is not None:
                    d_taps[3 * i + j] += _dot(inputs[i].T, gradient)
        if d_values is not None:
            values, exists = rows[0]
            passed = jnp.where(inputs[0] > 0 if source.relu else exists, d_rows[0], 0)
            d_scale, d_shift = d_scale + passed * values, d_shift + passed
            passed = passed if source.scale is None else passed * source.scale
            triton.store(strip.at(d_values, row - 1, 0, source.folded)[0], passed.astype(values.dtype), mask=exists)
        return d_rows[1], d_rows[2], d_scale, d_shift, d_taps

    no_taps = [jnp.zeros((lanes_in, lanes_out), jnp.float32)] * 9
    _, _, d_scale, d_shift, d_taps = strip.slide(visit, (zeros, zeros, zeros, zeros, no_taps))
    if d_affine is not None:
        d_affine[0], d_affine[1] = d_scale.sum(axis=0), d_shift.sum(axis=0)
    if d_kernel is not None:
        for tap, d_tap in enumerate(d_taps):
            d_kernel[tap] = d_tap


def _pad_lanes(array: Array, axes: int = 1) -> Array:
    margins = [(0, _lanes(length) - length) for length in array.shape[-axes:]]
    return jnp.pad(array, [(0, 0)] * (array.ndim - axes) + margins)


def _flatten(source: Features) -> Features:
    scale, shift = (None if vector is None else _pad_lanes(vector) for vector in (source.scale, source.shift))
    return dataclasses.replace(source, values=source.values.reshape(-1, source.shape[3]), scale=scale, shift=shift)


def _run(
    kernel: Callable[..., None],
    name: str,
    arguments: tuple[Any, ...],
    like: Features,
    channels: int | None,
    summed: list[tuple[int, ...] | None],
    launch: Launch,
) -> tuple[Any, ...]:
    """Runs one program per strip. The first result has `channels` per pixel; the rest are summed over programs."""
    batch, height, width, _ = like.shape
    grid = (pl.cdiv(width, launch.columns), pl.cdiv(height, launch.rows), batch)
    image = channels and jax.ShapeDtypeStruct((batch * height * width, channels), like.values.dtype)

    def own_block(shape: tuple[int, ...]) -> pl.BlockSpec:
        return pl.BlockSpec((None, None, None, *shape), lambda *program: (*program, *[0] * len(shape)))

    result, *partial = pl.pallas_call(
        functools.partial(kernel, size=(height, width), launch=launch),
        out_shape=(image, *(shape and jax.ShapeDtypeStruct((*grid, *shape), jnp.float32) for shape in summed)),
        grid=grid,
        out_specs=(image and pl.BlockSpec(), *(shape and own_block(shape) for shape in summed)),
        compiler_params=triton.CompilerParams(num_warps=launch.warps, num_stages=launch.stages),
        interpret=jax.default_backend() == "cpu",
        name=name,
    )(*arguments)
    return result, *jax.tree.map(lambda part: part.sum(axis=(0, 1, 2)), partial)


def forward(
    sources: list[Features], kernels: list[Float[Array, "3 3 c_in c_out"]], with_sums: bool, launch: Launch
) -> tuple[Float[Array, "b h w c_out"], Float[Array, "2 c_out"] | None]:
    """The sum of each source's convolution with its kernel, and that output's sum and sum of squares."""
    channels = kernels[0].shape[3]
    dtype = sources[0].values.dtype
    arguments = [_flatten(source) for source in sources], [_pad_lanes(kernel.astype(dtype), 2) for kernel in kernels]
    summed = (2, _lanes(channels)) if with_sums else None
    output, sums = _run(_forward_kernel, "conv_forward", arguments, sources[0], channels, [summed], launch)
    return output.reshape(*sources[0].shape[:3], channels), sums[:, :channels] if with_sums else None


def backward(
    source: Features,
    kernel: Float[Array, "3 3 c_in c_out"],
    output: Float[Array, "b h w c_out"],
    d_output: Float[Array, "b h w c_out"],
    d_sums: Float[Array, "2 c_out"],
    launch: Launch,
    for_source: bool = True,
    for_kernel: bool = True,
) -> tuple[Features | None, Array | None]:
    """The gradients of `forward` for one source and its kernel."""
    channels_in, channels_out = kernel.shape[2:]
    transposed = _pad_lanes(kernel.astype(output.dtype).swapaxes(2, 3), 2)
    outputs = output.reshape(-1, channels_out), d_output.reshape(-1, channels_out), _pad_lanes(d_sums)
    summed = [
        (2, _lanes(channels_in)) if for_source else None,
        (9, _lanes(channels_in), _lanes(channels_out)) if for_kernel else None,
    ]
    d_values, d_affine, d_kernel = _run(
        _backward_kernel, "conv_backward", (_flatten(source), transposed, *outputs), source,
        channels_in if for_source else None, summed, launch,
    )
    d_source = None
    if for_source:
        d_source = dataclasses.replace(
            source,
            values=d_values.reshape(source.values.shape),
            scale=None if source.scale is None else d_affine[0, :channels_in],
            shift=None if source.shift is None else d_affine[1, :channels_in],
        )
    return d_source, d_kernel[:, :channels_in, :channels_out].reshape(kernel.shape) if for_kernel else None
