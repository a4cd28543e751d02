"""Runs a built-in network on a part of a larger canvas, as if that part were the whole image."""

import contextlib
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Int

from rsnet.models.layers import ConvNormRelu, FeatureMap


def confined(sizes: Int[Array, "b 2"] | None, canvas_height: int) -> contextlib.AbstractContextManager:
    """A context in which every layer that reads its neighbours finds zeros beyond `sizes`, as it does in padding.

    Args:
        sizes: Each image's height and width, in multiples of the network's stride. None is the whole canvas.
        canvas_height: In pixels. A layer's own height then tells how many pixels each of its positions covers.
    """
    if sizes is None:
        return contextlib.nullcontext()

    def clear(x: FeatureMap) -> FeatureMap:
        limits = sizes // (canvas_height // x.shape[1])
        rows, columns = (jnp.arange(x.shape[1 + axis]) < limits[:, axis, None] for axis in (0, 1))
        return jnp.where(rows[:, :, None, None] & columns[:, None, :, None], x, 0)

    def intercept(plain: Callable[..., Any], args: tuple, kwargs: dict, context: Any) -> Any:
        layer = context.module if context.method_name == "__call__" else None
        if isinstance(layer, ConvNormRelu) and layer.size > 1:
            return plain(*map(clear, args), **kwargs)
        # A head's logits may be interpolated, which reads neighbours too.
        return clear(plain(*args, **kwargs)) if isinstance(layer, nn.Conv) else plain(*args, **kwargs)

    return nn.intercept_methods(intercept)
