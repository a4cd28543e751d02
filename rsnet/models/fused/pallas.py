"""The Pallas convolution with its gradient, and how each kernel is launched. The launches were tuned on an H100."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array

from rsnet.models.fused import triton_kernels as kernels
from rsnet.models.fused.deferred import Deferred
from rsnet.models.fused.triton_kernels import Launch, lanes

Result = tuple[Array, Array | None]
# Four warps reach the asynchronous tensor core instructions, which need 64 rows.
_WIDE = Launch(rows=16, columns=64, warps=4, stages=3)
# A kernel's gradient is too small a product to share among four warps.
_ONE_WARP = Launch(rows=32, columns=32, warps=1, stages=2)
_TWO_WARPS = Launch(rows=16, columns=32, warps=2, stages=2)


def convolve_with_pallas(sources: list[Deferred], kernel: Array, with_sums: bool) -> Result:
    """As `convolution.convolve`, for narrow layers on an NVIDIA GPU. On a CPU, Pallas interprets the kernels."""
    # The kernels apply a source's deferred steps only if it has a shift.
    ready = [Deferred(source.compute()) if source.shift is None else source for source in sources]
    return _convolve(ready, kernel, with_sums)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _convolve(sources: list[Deferred], kernel: Array, with_sums: bool) -> Result:
    is_photo = sources[0].shape[3] < 8  # Too few channels for vector loads, so there is nothing to pipeline.
    return kernels.forward(sources, kernel, with_sums, _ONE_WARP._replace(stages=1) if is_photo else _WIDE)


def _forward(sources: list[Deferred], kernel: Array, with_sums: bool) -> tuple[Result, tuple]:
    result = _convolve(sources, kernel, with_sums)
    return result, (sources, kernel, result[0])


def _backward(_with_sums: bool, saved: tuple, gradients: Result) -> tuple[list[Deferred], Array]:
    sources, kernel, output = saved
    parts, first = [], 0
    for source in sources:
        run = functools.partial(kernels.backward, source, first, kernel, output, *gradients)
        # The size of one tap's matrix decides how many registers its gradient takes.
        tap = lanes(source.shape[3]) * lanes(kernel.shape[3])
        launch = _WIDE if len(kernel) == 1 else _ONE_WARP if tap == 16 * 16 else _TWO_WARPS
        # Two launches, one per gradient, need fewer registers each, and let XLA drop the gradient of the photo.
        if source.shift is None or (len(kernel) == 3 and tap > 16 * 32):
            parts.append((run(launch, for_kernel=False)[0], run(launch, for_source=False)[1]))
        else:
            parts.append(run(launch))
        first += source.shape[3]
    d_sources, d_kernels = zip(*parts, strict=True)
    return list(d_sources), jnp.concatenate(d_kernels, axis=2)


_convolve.defvjp(_forward, _backward)
