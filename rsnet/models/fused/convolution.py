"""The one place that chooses how a convolution runs: by the device, the dtype, the width and the installed JAX."""

import functools
import importlib
import itertools

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from rsnet import parallel
from rsnet.models.fused import cpu
from rsnet.models.fused.deferred import Deferred
from rsnet.models.fused.winograd import Kernel
from rsnet.models.layers import CHANNELS_LAST, FeatureMap

# The output and, if asked for, its sum and its sum of squares per channel, from which BatchNorm gets its statistics.
Result = tuple[FeatureMap, Float[Array, "2 c_out"] | None]


def convolve(sources: list[Deferred], kernel: Kernel, with_sums: bool, stride: int = 1) -> Result:
    """A convolution of the concatenated sources, with zero padding of half the kernel."""
    inputs, outputs = max(source.shape[3] for source in sources), kernel.shape[3]
    # Wider layers are bound by arithmetic, at which cuDNN is faster.
    is_narrow = max(inputs, outputs) <= 32 if len(kernel) == 3 else inputs <= 64 and outputs <= 128
    is_bfloat16 = all(source.values.dtype == jnp.bfloat16 for source in sources)
    if _is_small(kernel, stride) and is_narrow and is_bfloat16 and parallel.has_bf16_tensor_cores() and has_triton():
        from rsnet.models.fused.pallas import convolve_with_pallas  # Importing Pallas is slow.

        return convolve_with_pallas(sources, kernel, with_sums)
    return convolve_with_xla(sources, kernel, with_sums, stride)


def _is_small(kernel: Kernel, stride: int) -> bool:
    """Whether this is a 1×1 or 3×3 convolution without a stride, the only kinds that have faster forms."""
    return len(kernel) <= 3 and stride == 1


@functools.cache
def has_triton() -> bool:
    """Whether the installed JAX has Pallas's Triton backend, which JAX 0.12 removes."""
    try:
        triton = importlib.import_module("jax.experimental.pallas.triton")
    except ImportError:
        return False
    return all(hasattr(triton, name) for name in ("CompilerParams", "load", "store"))


def convolve_with_xla(sources: list[Deferred], kernel: Kernel, with_sums: bool, stride: int = 1) -> Result:
    """As `convolve`, on any device."""
    inputs = [source.compute() for source in sources]
    dtype = jnp.result_type(*inputs)
    kernel = kernel.astype(dtype)
    if _is_small(kernel, stride) and not parallel.on_accelerator():
        # A CPU would spend a pass over memory on concatenating, so each input gets its own part of the kernel.
        edges = itertools.pairwise(itertools.accumulate((x.shape[3] for x in inputs), initial=0))
        output = cpu.convolve([x.astype(dtype) for x in inputs], [kernel[:, :, first:last] for first, last in edges])
    elif len(kernel) == stride == 1:
        output = jnp.concatenate(inputs, axis=3) @ kernel[0, 0]
    else:
        x, padding = jnp.concatenate(inputs, axis=3), [(len(kernel) // 2,) * 2] * 2
        output = lax.conv_general_dilated(x, kernel, (stride, stride), padding, dimension_numbers=CHANNELS_LAST)
    if not with_sums:
        return output, None
    exact = output.astype(jnp.float32)
    return output, jnp.stack([exact.sum(axis=(0, 1, 2)), (exact * exact).sum(axis=(0, 1, 2))])
