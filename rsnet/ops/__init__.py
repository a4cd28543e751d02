"""Pure `jax.numpy` operations on images and masks. All work under `jit` and `vmap`."""

from rsnet.ops.bits import connected_to
from rsnet.ops.distance import bounded_squared_distance, distance_transform
from rsnet.ops.folding import fold, unfold
from rsnet.ops.resizing import resize
from rsnet.ops.skeleton import skeletonize
from rsnet.ops.widths import BIN_NAMES, width_bins

__all__ = [
    "BIN_NAMES",
    "bounded_squared_distance",
    "connected_to",
    "distance_transform",
    "fold",
    "resize",
    "skeletonize",
    "unfold",
    "width_bins",
]
