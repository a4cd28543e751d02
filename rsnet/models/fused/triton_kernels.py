"""Pallas kernels for narrow 1×1 and 3×3 convolutions on NVIDIA GPUs.

Each program slides down a strip of the image. It loads a row once per horizontal offset and feeds rolling
accumulators, one per vertical offset. The input's deferred BatchNorm and ReLU are applied on load and the output's
statistics are summed on store, so a layer costs two passes over memory forward and four backward.
"""

import dataclasses
import functools
import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jaxtyping import Array, Float

from rsnet import parallel
from rsnet.models.fused.deferred import Deferred

Ref = Any
# Where the backend is gone, `convolution.py` does not import this module and uses XLA.
warnings.filterwarnings("ignore", "The Pallas Triton backend is deprecated")


class Launch(NamedTuple):
    """The strip that one program covers, and how Triton runs it."""

    rows: int
    columns: int
    warps: int
    stages: int


def lanes(channels: int) -> int:
    """Tensor cores take powers of two from 16; the extra lanes are masked."""
    return max(16, pl.next_power_of_2(channels))


class _Strip:
    """Addresses one program's pixels in arrays of shape (all pixels, channels)."""

    def __init__(self, height: int, width: int, launch: Launch) -> None:
        self.height, self.width, self.launch = height, width, launch
        self.left, self.top = pl.program_id(0) * launch.columns, pl.program_id(1) * launch.rows
        self.first_pixel = pl.program_id(2) * (height * width)
        band = pl.program_id(2) * pl.num_programs(1) + pl.program_id(1)
        self.program = band * pl.num_programs(0) + pl.program_id(0)

    def owns(self, row: Array) -> Array:
        return (row >= self.top) & (row < self.top + self.launch.rows)

    def at(self, ref: Ref, row: Array, offset: int = 0, folded: bool = False) -> tuple[Ref, Array]:
        """A view of one row, moved right by `offset`, and which of its entries exist."""
        column = self.left + offset + jnp.arange(self.launch.columns)[:, None]
        channel = jnp.arange(lanes(ref.shape[1]))[None, :]
        exists = (row >= 0) & (row < self.height) & (column >= 0) & (column < self.width) & (channel < ref.shape[1])
        if folded:  # The four pixels of each 2×2 block lie next to each other.
            pixel = ((row & ~1) * self.width + (row & 1) * 2) + ((column & ~1) * 2 + (column & 1))
        else:
            pixel = row * self.width + column
        return ref.at[self.first_pixel + pixel, channel], exists

    def load(
        self, ref: Ref, row: Array, offset: int = 0, folded: bool = False, when: Any = True
    ) -> tuple[Array, Array]:
        view, exists = self.at(ref, row, offset, folded)
        exists &= when
        return triton.load(view, mask=exists, other=0), exists

    def slide(self, halo: int, visit: Callable[[Array, Any], Any], carry: Any) -> Any:
        """Visits the strip's rows and `halo` more on each side."""
        return lax.fori_loop(0, self.launch.rows + 2 * halo, lambda i, carry: visit(self.top - halo + i, carry), carry)

    def store_sums(self, ref: Ref, *blocks: Array) -> None:
        """Programs lie along the last axis, which XLA sums several times faster than the first."""
        for index, block in enumerate(blocks):
            ref[index, :, self.program] = block.sum(axis=0)


def _dot(a: Array, b: Array) -> Array:
    return jnp.dot(a, b, preferred_element_type=jnp.float32)


def _read_vector(ref: Ref, *index: int) -> Array:
    channel = jnp.arange(lanes(ref.shape[-1]))
    return triton.load(ref.at[*index, channel], mask=channel < ref.shape[-1], other=0)[None, :]


def _read_affine(source: Deferred) -> Deferred:
    scale, shift = (None if ref is None else _read_vector(ref) for ref in (source.scale, source.shift))
    return dataclasses.replace(source, scale=scale, shift=shift)


def _read_taps(kernel: Ref, first: int, source: Deferred, transposed: bool = False) -> list[list[Array]]:
    """The kernel's matrices for the input channels of `source`, which start at `first`."""
    side, channels = kernel.shape[0], source.values.shape[1]
    ins, outs = jnp.arange(lanes(channels)), jnp.arange(lanes(kernel.shape[3]))
    ins, outs = (ins[None, :], outs[:, None]) if transposed else (ins[:, None], outs[None, :])
    exists = (ins < channels) & (outs < kernel.shape[3])
    return [
        [
            triton.load(kernel.at[i, j, first + ins, outs], mask=exists, other=0).astype(source.values.dtype)
            for j in range(side)
        ]
        for i in range(side)
    ]


def _activate(values: Array, exists: Array, source: Deferred) -> Array:
    """Applies the deferred steps. Zero padding comes after them."""
    if source.shift is None:
        return values
    scaled = values if source.scale is None else values * source.scale.astype(values.dtype)
    result = scaled + source.shift.astype(values.dtype)
    return jnp.where(exists, jnp.maximum(result, 0) if source.relu else result, 0)


def _forward_kernel(
    sources: list[Deferred], kernel: Ref, output: Ref, sums: Ref | None, *, size: tuple[int, int], launch: Launch
) -> None:
    strip, side, halo = _Strip(*size, launch), kernel.shape[0], kernel.shape[0] // 2
    sources = [_read_affine(source) for source in sources]
    taps = [_read_taps(kernel, sum(s.values.shape[1] for s in sources[:n]), source) for n, source in enumerate(sources)]
    zeros = jnp.zeros((launch.columns, lanes(output.shape[1])), jnp.float32)

    def visit(row: Array, carry: tuple[Any, ...]) -> tuple[Any, ...]:
        unfinished, total, squares = carry
        rows = [*unfinished, zeros]  # From output row `row - halo` down.
        for source, tap in zip(sources, taps, strict=True):
            for j in range(side):
                x = _activate(*strip.load(source.values, row, j - halo, source.folded), source)
                rows = [rows[i] + _dot(x, tap[side - 1 - i][j]) for i in range(side)]
        view, exists = strip.at(output, row - halo)
        exists &= strip.owns(row - halo)
        triton.store(view, rows[0].astype(output.dtype), mask=exists)
        if sums is not None:
            finished = jnp.where(exists, rows[0], 0)
            total, squares = total + finished, squares + finished * finished
        return rows[1:], total, squares

    _, total, squares = strip.slide(halo, visit, ([zeros] * (side - 1), zeros, zeros))
    if sums is not None:
        strip.store_sums(sums, total, squares)


def _backward_kernel(
    source: Deferred,
    kernel: Ref,
    output: Ref,
    d_output: Ref,
    d_sums: Ref | None,
    d_values: Ref | None,
    d_affine: Ref | None,
    d_kernel: Ref | None,
    *,
    first: int,
    size: tuple[int, int],
    launch: Launch,
) -> None:
    strip, side, halo = _Strip(*size, launch), kernel.shape[0], kernel.shape[0] // 2
    source = _read_affine(source)
    taps = _read_taps(kernel, first, source, transposed=True)
    lanes_out, lanes_in = taps[0][0].shape
    zeros = jnp.zeros((launch.columns, lanes_in), jnp.float32)
    if d_sums is not None:
        d_total, twice_d_squares = (((i + 1) * _read_vector(d_sums, i)).astype(output.dtype) for i in (0, 1))

    def own_row(row: Array) -> tuple[Array, Array]:
        return strip.load(source.values, row, 0, source.folded, when=strip.owns(row))

    def gradient_at(row: Array, offset: int) -> Array:
        direct, exists = strip.load(d_output, row, offset)
        if d_sums is None:
            return direct
        return jnp.where(exists, direct + (d_total + strip.load(output, row, offset)[0] * twice_d_squares), 0)

    def visit(row: Array, carry: tuple[Any, ...]) -> tuple[Any, ...]:
        unfinished, earlier, d_scale, d_shift, d_taps = carry
        # Tap (i, j) joins output row `row` to input row `row + i - halo`.
        d_rows, d_taps = [*unfinished, zeros], list(d_taps)
        inputs = [*earlier, _activate(*own_row(row + halo), source).T]
        for j in range(side):
            gradient = gradient_at(row, halo - j)
            for i in range(side):
                if d_values is not None:
                    d_rows[i] += _dot(gradient, taps[i][j])
                if d_kernel is not None:
                    d_taps[side * i + j] += _dot(inputs[i], gradient)
        if d_values is not None:
            values, exists = own_row(row - halo)
            passed = jnp.where(_activate(values, exists, source) > 0 if source.relu else exists, d_rows[0], 0)
            d_scale, d_shift = d_scale + passed * values, d_shift + passed
            passed = passed if source.scale is None else passed * source.scale
            triton.store(strip.at(d_values, row - halo, 0, source.folded)[0], passed.astype(values.dtype), mask=exists)
        return d_rows[1:], inputs[1:], d_scale, d_shift, d_taps

    no_input, no_tap = jnp.zeros(zeros.shape[::-1], output.dtype), jnp.zeros((lanes_in, lanes_out), jnp.float32)
    start = [zeros] * (side - 1), [no_input] * (side - 1), zeros, zeros, [no_tap] * side**2
    _, _, d_scale, d_shift, d_taps = strip.slide(halo, visit, start)
    if d_affine is not None:
        strip.store_sums(d_affine, d_scale, d_shift)
    if d_kernel is not None:
        for tap, d_tap in enumerate(d_taps):
            d_kernel[strip.program, tap] = d_tap


def _as_rows(source: Deferred) -> Deferred:
    return dataclasses.replace(source, values=source.values.reshape(-1, source.shape[3]))


def _grid(shape: tuple[int, ...], launch: Launch) -> tuple[int, int, int]:
    return pl.cdiv(shape[2], launch.columns), pl.cdiv(shape[1], launch.rows), shape[0]


def _call(
    kernel: Callable[..., None], name: str, results: tuple[Any, ...], shape: tuple[int, ...], launch: Launch
) -> Any:
    return pl.pallas_call(
        functools.partial(kernel, size=shape[1:3], launch=launch),
        out_shape=results,
        grid=_grid(shape, launch),
        compiler_params=triton.CompilerParams(num_warps=launch.warps, num_stages=launch.stages),
        interpret=not parallel.on_accelerator(),
        name=name,
    )


@functools.partial(jax.jit, static_argnames=("with_sums", "launch"))
def forward(
    sources: list[Deferred], kernel: Float[Array, "k k c_in c_out"], with_sums: bool, launch: Launch
) -> tuple[Float[Array, "b h w c_out"], Float[Array, "2 c_out"] | None]:
    """The convolution of the concatenated sources, and that output's sum and sum of squares."""
    pixels, channels = sources[0].shape[:3], kernel.shape[3]
    results = (
        jax.ShapeDtypeStruct((math.prod(pixels), channels), sources[0].values.dtype),
        jax.ShapeDtypeStruct((2, lanes(channels), math.prod(_grid(pixels, launch))), jnp.float32)
        if with_sums
        else None,
    )
    name = f"conv{len(kernel)}_{kernel.shape[2]}_{channels}_forward"
    output, sums = _call(_forward_kernel, name, results, pixels, launch)(
        [_as_rows(source) for source in sources], kernel
    )
    return output.reshape(*pixels, channels), sums[:, :channels].sum(axis=2) if with_sums else None


@functools.partial(jax.jit, static_argnames=("first", "launch", "for_source", "for_kernel"))
def backward(
    source: Deferred,
    first: int,
    kernel: Float[Array, "k k c_in c_out"],
    output: Float[Array, "b h w c_out"],
    d_output: Float[Array, "b h w c_out"],
    d_sums: Float[Array, "2 c_out"] | None,
    launch: Launch,
    for_source: bool = True,
    for_kernel: bool = True,
) -> tuple[Deferred | None, Array | None]:
    """The gradients of `forward` for one source, whose channels start at `first`, and for its part of the kernel."""
    side, ins, outs = kernel.shape[0], source.shape[3], kernel.shape[3]
    programs, rows = math.prod(_grid(output.shape, launch)), _as_rows(source)
    results = (
        jax.ShapeDtypeStruct(rows.values.shape, output.dtype) if for_source else None,
        jax.ShapeDtypeStruct((2, lanes(ins), programs), jnp.float32) if for_source else None,
        jax.ShapeDtypeStruct((programs, side**2, lanes(ins), lanes(outs)), jnp.float32) if for_kernel else None,
    )
    name = f"conv{side}_{ins}_{outs}_backward"
    run = _call(functools.partial(_backward_kernel, first=first), name, results, output.shape, launch)
    d_values, d_affine, d_kernel = run(rows, kernel, output.reshape(-1, outs), d_output.reshape(-1, outs), d_sums)
    d_source = None
    if for_source:
        d_scale, d_shift = d_affine[:, :ins].sum(axis=2)
        d_source = dataclasses.replace(
            source,
            values=d_values.reshape(source.values.shape),
            scale=None if source.scale is None else d_scale,
            shift=None if source.shift is None else d_shift,
        )
    return d_source, d_kernel.sum(axis=0)[:, :ins, :outs].reshape(side, side, ins, outs) if for_kernel else None
