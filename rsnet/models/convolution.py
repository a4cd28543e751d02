"""The convolution behind every block: XLA's own, or a Pallas kernel where that is faster."""

import functools
import itertools

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from rsnet import parallel
from rsnet.models.features import Features

Kernel = Float[Array, "k k c_in c_out"]
Result = tuple[Float[Array, "b h w c_out"], Float[Array, "2 c_out"] | None]


def convolve(sources: list[Features], kernel: Kernel, with_sums: bool = False) -> Result:
    """Convolves the sources as if concatenated. Can also give the output's sum and sum of squares per channel."""
    ins, outs = max(source.shape[3] for source in sources), kernel.shape[3]
    is_narrow = max(ins, outs) <= 32 if len(kernel) == 3 else ins <= 64 and outs <= 128
    if is_narrow and sources[0].values.dtype == jnp.bfloat16 and parallel.has_bf16_tensor_cores():
        from rsnet.models.fused import with_pallas  # Importing Pallas takes time that a CPU need not spend.

        return with_pallas(sources, kernel, with_sums)
    return with_xla(sources, kernel, with_sums)


def with_xla(sources: list[Features], kernel: Kernel, with_sums: bool) -> Result:
    inputs = [source.compute() for source in sources]
    if parallel.on_accelerator():
        inputs = [jnp.concatenate(inputs, axis=3)]
    edges = itertools.pairwise(itertools.accumulate((x.shape[3] for x in inputs), initial=0))
    kernels = [kernel[:, :, first:last].astype(inputs[0].dtype) for first, last in edges]
    output = functools.reduce(jnp.add, map(_plain, inputs, kernels))
    if not with_sums:
        return output, None
    exact = output.astype(jnp.float32)
    return output, jnp.stack([exact.sum(axis=(0, 1, 2)), (exact * exact).sum(axis=(0, 1, 2))])


def _plain(x: Array, kernel: Kernel) -> Array:
    if len(kernel) == 1:
        return x @ kernel[0, 0]
    return lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
