"""The 3×3 convolution behind every block: XLA's own, or a Pallas kernel where that is faster."""

import functools
import os

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from rsnet import parallel
from rsnet.models.features import Features

Result = tuple[Float[Array, "b h w c_out"], Float[Array, "2 c_out"] | None]
WIDEST = int(os.environ.get("WIDEST", 32))
PLAN = {}

def convolve(sources: list[Features], kernel: Float[Array, "3 3 c_in c_out"], with_sums: bool) -> Result:
    """Convolves the sources as if concatenated. Also gives the output's sum and sum of squares per channel."""
    kernels = jnp.split(kernel, np.cumsum([source.shape[3] for source in sources[:-1]], dtype=int), axis=2)
    widest = max(kernel.shape[3], *(source.shape[3] for source in sources))
    if widest <= WIDEST and sources[0].values.dtype == jnp.bfloat16 and parallel.has_bf16_tensor_cores():
        return with_pallas(sources, kernels, with_sums)
    return with_xla(sources, kernels, with_sums)


def with_xla(sources: list[Features], kernels: list[Array], with_sums: bool) -> Result:
    inputs = [source.compute() for source in sources]
    if parallel.on_accelerator():
        inputs, kernels = [jnp.concatenate(inputs, axis=3)], [jnp.concatenate(kernels, axis=2)]
    output = functools.reduce(jnp.add, map(_plain, inputs, kernels))
    if not with_sums:
        return output, None
    exact = output.astype(jnp.float32)
    return output, jnp.stack([exact.sum(axis=(0, 1, 2)), (exact * exact).sum(axis=(0, 1, 2))])


def _plain(x: Array, kernel: Array) -> Array:
    return lax.conv_general_dilated(x, kernel.astype(x.dtype), (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def with_pallas(sources: list[Features], kernels: list[Array], with_sums: bool) -> Result:
    from rsnet.models import kernels as pallas

    key = ("f", len(sources), *kernels[0].shape[2:])
    return pallas.forward(sources, kernels, with_sums, PLAN.get(key, pallas.Launch()))


def _forward(sources: list[Features], kernels: list[Array], with_sums: bool) -> tuple[Result, tuple]:
    result = with_pallas(sources, kernels, with_sums)
    return result, (sources, kernels, result[0])


def _backward(with_sums: bool, saved: tuple, gradients: Result) -> tuple[list, list]:
    from rsnet.models import kernels as pallas

    sources, kernels, output = saved
    d_output, d_sums = gradients
    d_sources, d_kernels = [], []
    for source, kernel in zip(sources, kernels, strict=True):
        run = functools.partial(pallas.backward, source, kernel, output, d_output, d_sums)
        get = lambda kind: PLAN.get((kind, 1, *kernel.shape[2:]), pallas.Launch())
        if ("both", 1, *kernel.shape[2:]) in PLAN and source.shift is not None:
            d_source, d_kernel = run(get("both"))
        else:
            d_source, d_kernel = run(get("d"), for_kernel=False)[0], run(get("w"), for_source=False)[1]
        d_sources.append(d_source)
        d_kernels.append(d_kernel)
    return d_sources, d_kernels


with_pallas.defvjp(_forward, _backward)
