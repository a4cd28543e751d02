"""The convolution behind every block: XLA's own, or a Pallas kernel where that is faster."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from rsnet import parallel
from rsnet.models.features import Features

Kernel = Float[Array, "k k c_in c_out"]
Result = tuple[Float[Array, "b h w c_out"], Float[Array, "2 c_out"] | None]
PLAN = {}


def convolve(sources: list[Features], kernel: Kernel, with_sums: bool = False) -> Result:
    """Convolves the sources as if concatenated. Can also give the output's sum and sum of squares per channel."""
    ins, outs = max(source.shape[3] for source in sources), kernel.shape[3]
    is_narrow = max(ins, outs) <= 32 if len(kernel) == 3 else ins <= 64 and outs <= 128
    if is_narrow and sources[0].values.dtype == jnp.bfloat16 and parallel.has_bf16_tensor_cores():
        return with_pallas(sources, kernel, with_sums)
    return with_xla(sources, kernel, with_sums)


def with_xla(sources: list[Features], kernel: Kernel, with_sums: bool) -> Result:
    inputs = [source.compute() for source in sources]
    if parallel.on_accelerator():
        inputs = [jnp.concatenate(inputs, axis=3)]
    kernels = jnp.split(kernel.astype(inputs[0].dtype), np.cumsum([x.shape[3] for x in inputs[:-1]], dtype=int), axis=2)
    output = functools.reduce(jnp.add, map(_plain, inputs, kernels))
    if not with_sums:
        return output, None
    exact = output.astype(jnp.float32)
    return output, jnp.stack([exact.sum(axis=(0, 1, 2)), (exact * exact).sum(axis=(0, 1, 2))])


def _plain(x: Array, kernel: Kernel) -> Array:
    if len(kernel) == 1:
        return x @ kernel[0, 0]
    return lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))


def _get(kind, n, ins, kernel):
    from rsnet.models import kernels
    return kernels.Launch(*PLAN.get(f"conv{len(kernel)}_{n}x{ins}_{kernel.shape[3]}_{kind}", PLAN.get("all", (16, 64, 4, 3))))


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def with_pallas(sources: list[Features], kernel: Kernel, with_sums: bool) -> Result:
    from rsnet.models import kernels

    return kernels.forward(sources, kernel, with_sums, _get("f", len(sources), sources[0].shape[3], kernel))


def _forward(sources: list[Features], kernel: Kernel, with_sums: bool) -> tuple[Result, tuple]:
    result = with_pallas(sources, kernel, with_sums)
    return result, (sources, kernel, result[0])


def _backward(with_sums: bool, saved: tuple, gradients: Result) -> tuple[list[Features], Kernel]:
    from rsnet.models import kernels

    sources, kernel, output = saved
    parts, first = [], 0
    for source in sources:
        ins = source.shape[3]
        run = functools.partial(kernels.backward, source, first, kernel, output, *gradients)
        if source.shift is not None and PLAN.get(f"fuse{len(kernel)}_1x{ins}_{kernel.shape[3]}", PLAN.get("fuse", True)):
            parts.append(run(_get("dw", 1, ins, kernel)))
        else:
            parts.append((run(_get("d", 1, ins, kernel), for_kernel=False)[0], run(_get("w", 1, ins, kernel), for_source=False)[1]))
        first += ins
    d_sources, d_kernels = zip(*parts, strict=True)
    return list(d_sources), jnp.concatenate(d_kernels, axis=2)


with_pallas.defvjp(_forward, _backward)
