"""Turns a level's features into logits at the image's size."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from rsnet import ops
from rsnet.models.blocks import Pointwise
from rsnet.models.convolution import with_xla
from rsnet.models.features import Features

PRIOR_LOGIT = -2.0  # Thin structures cover about a tenth of an image.


def enlarge(plane: Float[Array, "b h w 1"], factor: int) -> Float[Array, "b h_out w_out 1"]:
    """Linear interpolation on half-pixel centres, with zeros beyond the border, as a convolution that ONNX has."""
    places = (np.arange(factor, dtype=np.float32) + 0.5) / factor - 0.5
    taps = np.maximum(1 - np.abs(places - np.arange(-1, 2, dtype=np.float32)[:, None]), 0)
    kernel = jnp.asarray(np.einsum("ia,jb->ijab", taps, taps).reshape(3, 3, 1, factor**2))
    return ops.unfold(with_xla([Features(plane)], kernel, with_sums=False)[0], factor)


def side_output(x: Features, level: int, fold: int) -> Float[Array, "b h w 1"]:
    """A level's own logits, less the prior. Call it from a compact module."""
    logits = ops.unfold(Pointwise(fold**2, name=f"side{level}")(x), fold)
    return enlarge(logits, 2**level) if level else logits


def decoder_outputs(levels: list[Features], fold: int, with_sides: bool) -> Float[Array, "b h w outputs"]:
    """The finest level's prediction and, for deep supervision, the others'. Call it from a compact module."""
    outputs = [ops.unfold(Pointwise(fold**2, PRIOR_LOGIT, name="head")(levels[0]), fold)]
    outputs += [side_output(x, level, fold) + PRIOR_LOGIT for level, x in enumerate(levels) if level and with_sides]
    return jnp.concatenate(outputs, axis=3)
