"""The convolution behind every block: XLA's own, or a form that is faster on the device at hand."""

import functools
import itertools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from rsnet import parallel
from rsnet.models.fused import winograd
from rsnet.models.fused.deferred import Deferred
from rsnet.models.fused.winograd import Kernel

Result = tuple[Float[Array, "b h w c_out"], Float[Array, "2 c_out"] | None]


def convolve(sources: list[Deferred], kernel: Kernel, with_sums: bool = False) -> Result:
    """Convolves the sources as if concatenated. Can also give the output's sum and sum of squares per channel."""
    ins, outs = max(source.shape[3] for source in sources), kernel.shape[3]
    is_narrow = max(ins, outs) <= 32 if len(kernel) == 3 else ins <= 64 and outs <= 128
    if is_narrow and sources[0].values.dtype == jnp.bfloat16 and parallel.has_bf16_tensor_cores():
        from rsnet.models.fused.pallas import (
            convolve_with_pallas,
        )  # Importing Pallas takes time that a CPU need not spend.

        return convolve_with_pallas(sources, kernel, with_sums)
    return convolve_with_xla(sources, kernel, with_sums)


def convolve_with_xla(sources: list[Deferred], kernel: Kernel, with_sums: bool) -> Result:
    inputs = [source.compute() for source in sources]
    if parallel.on_accelerator():
        inputs = [jnp.concatenate(inputs, axis=3)]
    edges = itertools.pairwise(itertools.accumulate((x.shape[3] for x in inputs), initial=0))
    kernels = [kernel[:, :, first:last].astype(inputs[0].dtype) for first, last in edges]
    output = convolve_arrays(inputs, kernels)
    if not with_sums:
        return output, None
    exact = output.astype(jnp.float32)
    return output, jnp.stack([exact.sum(axis=(0, 1, 2)), (exact * exact).sum(axis=(0, 1, 2))])


def convolve_arrays(inputs: list[Float[Array, "b h w c_in"]], kernels: list[Kernel]) -> Float[Array, "b h w c_out"]:
    """The sum of each input's convolution with its kernel."""
    return (_direct if parallel.on_accelerator() else _on_cpu)(inputs, kernels)


def _direct(inputs: list[Array], kernels: list[Kernel]) -> Array:
    def one(x: Array, kernel: Kernel) -> Array:
        if len(kernel) == 1:
            return x @ kernel[0, 0]
        return lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))

    return functools.reduce(jnp.add, map(one, inputs, kernels))


def _for_cpu_gradients(inputs: list[Array], kernels: list[Kernel]) -> Array:
    x, kernel = inputs[0], kernels[0]
    if len(kernel) == 1 and len(inputs) == 1:
        # With a product per image, XLA finds the kernel's gradient without transposing the activations.
        copies = jnp.broadcast_to(kernel[0], (len(x), *kernel.shape[2:]))
        return (x.reshape(len(x), -1, x.shape[3]) @ copies).reshape(*x.shape[:3], -1)
    return (winograd.convolve if winograd.suits(x, kernel) else _direct)(inputs, kernels)


# On a CPU the forward pass is fastest as it is. The other forms pay only when there is a gradient to find.
_on_cpu = jax.custom_vjp(_direct)
_on_cpu.defvjp(functools.partial(jax.vjp, _for_cpu_gradients), lambda pull_back, gradient: pull_back(gradient))
