"""Stands in for the plain layers, through Flax's method interception."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import lax

from rsnet.models.fused.convolution import convolve, convolve_with_xla
from rsnet.models.fused.deferred import Deferred, max_pool
from rsnet.models.layers import EPSILON, MOMENTUM, ConvNormRelu, FeatureMap, MaxPool


def accelerated(enabled: bool = True) -> contextlib.AbstractContextManager:
    """A context in which `module.apply` uses the fastest kernels for the device.

    It covers `ConvNormRelu`, `MaxPool`, 1×1 and 3×3 `nn.Conv` with the default strides and padding, and 2×2
    `nn.ConvTranspose` with strides of 2. The kernels allow `jax.grad`, but not `jax.jvp`.
    """
    return nn.intercept_methods(_Interceptor()) if enabled else contextlib.nullcontext()


class _Interceptor:
    """Runs the layers of one trace.

    Networks see only ordinary arrays. For each array that it returns, the interceptor remembers the `Deferred` that
    it was computed from, and the next layer reads that one. If nothing else reads the array, XLA never computes it.
    """

    def __init__(self) -> None:
        # An entry holds the array too, so that no other object can get its id.
        self._sources: dict[int, tuple[FeatureMap, Deferred]] = {}

    def __call__(self, plain: Callable[..., Any], args: tuple, kwargs: dict, context: Any) -> Any:
        layer, kind = context.module, type(context.module)
        if context.method_name == "__call__" and args and not layer.is_initializing():
            if kind is ConvNormRelu:
                return self._publish(_conv_norm_relu(layer, [self._source(x) for x in args], **kwargs))
            if kind is MaxPool and args[0].shape[1] % 2 == args[0].shape[2] % 2 == 0:
                return self._publish(max_pool(self._source(args[0])))
            if kind is nn.Conv and _is_ordinary_conv(layer, args[0]):
                return _conv(layer, self._source(args[0]))
            if kind is nn.ConvTranspose and _is_up_conv(layer, args[0]):
                return self._publish(_up_conv(layer, self._source(args[0])))
        return plain(*args, **kwargs)

    def _publish(self, source: Deferred) -> FeatureMap:
        array = source.compute()
        self._sources[id(array)] = array, source
        return array

    def _source(self, array: FeatureMap) -> Deferred:
        return self._sources[id(array)][1] if id(array) in self._sources else Deferred(array)


def _conv_norm_relu(layer: ConvNormRelu, sources: list[Deferred], train: bool) -> Deferred:
    params = layer.variables["params"]
    running: dict[str, Any] = layer.get_variable("batch_stats", "norm")
    output, sums = convolve(sources, params["conv"]["kernel"], with_sums=train, stride=layer.stride)
    mean, variance = running["mean"], running["var"]
    if sums is not None:
        averages = sums / math.prod(output.shape[:3])
        mean, mean_square = lax.pmean(averages, layer.axis_name) if layer.axis_name else averages
        variance = jnp.maximum(mean_square - mean * mean, 0)
        latest = {"mean": mean, "var": variance}
        updated = {name: MOMENTUM * running[name] + (1 - MOMENTUM) * latest[name] for name in latest}
        layer.put_variable("batch_stats", "norm", updated)
    scale = params["norm"]["scale"] * lax.rsqrt(variance + EPSILON)
    return Deferred(output, scale, params["norm"]["bias"] - mean * scale, relu=layer.relu)


def _has_defaults(layer: nn.Module, *fields: str) -> bool:
    # Comparing the types first keeps an array, such as a mask, from being compared element by element.
    pairs = ((getattr(layer, field), getattr(type(layer), field)) for field in fields)
    return all(type(value) is type(default) and value == default for value, default in pairs)


def _is_ordinary_conv(layer: nn.Conv, x: FeatureMap) -> bool:
    geometry = "strides", "padding", "input_dilation", "kernel_dilation", "feature_group_count"
    hooks = "mask", "precision", "conv_general_dilated", "conv_general_dilated_cls"
    return layer.kernel_size in ((1, 1), (3, 3)) and _has_defaults(layer, *geometry, *hooks) and _keeps_dtype(layer, x)


def _is_up_conv(layer: nn.ConvTranspose, x: FeatureMap) -> bool:
    is_default = _has_defaults(layer, "padding", "kernel_dilation", "transpose_kernel", "mask", "precision", "use_bias")
    return layer.kernel_size == layer.strides == (2, 2) and is_default and x.ndim == 4 and layer.dtype == x.dtype


def _keeps_dtype(layer: nn.Conv, x: FeatureMap) -> bool:
    """Whether `x` is a batch of images in a dtype that the kernels take, and that the layer would not narrow."""
    return x.ndim == 4 and x.dtype in (jnp.float32, jnp.bfloat16) and layer.dtype in (None, x.dtype, jnp.float32)


def _conv(layer: nn.Conv, source: Deferred) -> FeatureMap:
    """The product runs in the input's dtype, and the bias is added in the layer's."""
    params = nn.unbox(layer.variables["params"])
    # The Pallas kernels gain by taking over an input's deferred steps. Without any, cuDNN is left to it.
    run = convolve_with_xla if source.shift is None else convolve
    output = run([source], params["kernel"], with_sums=False)[0].astype(layer.dtype or jnp.float32)
    return output + params["bias"].astype(output.dtype) if layer.use_bias else output


def _up_conv(layer: nn.ConvTranspose, source: Deferred) -> Deferred:
    """The 2×2 blocks do not overlap, so one matrix product gives each position its four output pixels."""
    params = nn.unbox(layer.variables["params"])
    matrix = params["kernel"][::-1, ::-1].transpose(2, 0, 1, 3).reshape(1, 1, source.shape[3], -1)
    return Deferred(convolve([source], matrix, with_sums=False)[0], shift=params["bias"], folded=True)
