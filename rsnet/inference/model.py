"""A trained segmenter: the one prediction path for validation, test, the command line and Python."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, PyTree, UInt8, UInt32

from rsnet import parallel
from rsnet.data import fov as field_of_view
from rsnet.data import images
from rsnet.data.dataset import align
from rsnet.data.masks import Mask
from rsnet.inference.spec import ModelSpec
from rsnet.models import Architecture
from rsnet.ops import resizing, tiles
from rsnet.pipeline import contrast, preprocessing

T = TypeVar("T")
MAX_TILE = 1536
FLIPS = ((False, False), (False, True), (True, False), (True, True))


def compute_dtype(precision: str) -> str:
    return precision if precision != "auto" else "bfloat16" if parallel.on_accelerator() else "float32"


@dataclasses.dataclass(frozen=True)
class Model:
    """Get one from `rsnet.load_model`. Use `dataclasses.replace` to change `threshold` or `flips`."""

    spec: ModelSpec
    members: list[PyTree]  # Each one's parameters and BatchNorm statistics. Several make an ensemble.
    config: Mapping[str, Any]
    threshold: float = 0.5
    flips: bool = False
    seen: Mapping[str, list[str]] = dataclasses.field(default_factory=dict)  # Digests of its images, by split.

    @property
    def learnt_from(self) -> set[str]:
        """Digests of the images that it, or a model it was fine-tuned from, was trained or validated on."""
        return {digest for split, digests in self.seen.items() if split != "test" for digest in digests}

    def predict(self, image: ArrayLike, fov: ArrayLike | None = None) -> Mask:
        """The mask for a grey, RGB or RGBA photo of any size. A fundus model estimates `fov` if it is not given."""
        photo, region = self._read(image, fov)
        packed = np.asarray(_packed_mask(self.padded_probabilities(photo, region)[0], self.threshold))
        return np.unpackbits(packed[: len(photo)], axis=1, count=photo.shape[1]).view(bool)

    def probabilities(self, image: ArrayLike, fov: ArrayLike | None = None) -> Float[np.ndarray, "h w"]:
        """Like `predict`, before the threshold."""
        photo, region = self._read(image, fov)
        return np.array(self.padded_probabilities(photo, region))[0, : len(photo), : photo.shape[1]]

    def _read(self, image: ArrayLike, fov: ArrayLike | None) -> tuple[images.Photo, Mask | None]:
        photo = images.to_photo(images.Decoded(np.asarray(image)))
        if fov is not None:
            return photo, align(np.asarray(fov) != 0, photo.shape, "fov", "the image")
        return photo, self.default_region(photo)

    def default_region(self, photo: images.Photo) -> Mask | None:
        return field_of_view.estimate_fov(photo) if self.spec.preprocessing.fundus else None

    @functools.cached_property
    def _on_device(self) -> list[PyTree]:
        return jax.device_put(self.members)

    def stream(
        self, inputs: Iterable[tuple[T, images.Photo, Mask | None]]
    ) -> Iterator[tuple[T, Float[Array, "classes h w"]]]:
        """`padded_probabilities` for each (tag, photo, region), with its tag. The order may differ from the input's."""
        return ((tag, self.padded_probabilities(photo, region)) for tag, photo, region in inputs)

    def padded_probabilities(self, photo: images.Photo, region: Mask | None) -> Float[Array, "classes h w"]:
        """Probabilities at native size, on the device and padded to a bucket. They are zero outside the region."""
        words, moments, size, inside = preprocessing.prepare(self.spec.preprocessing, photo, region)
        dtype = compute_dtype(self.config["train"]["precision"])
        rows, columns = (tiles.plan_tiles(side, MAX_TILE) for side in words.shape)
        passes = list(itertools.product(self._on_device, FLIPS if self.flips else FLIPS[:1]))
        is_local = self.spec.preprocessing.contrast == "local"
        total = jnp.zeros(words.shape)
        for (top, down), (left, across) in itertools.product(zip(*rows, strict=True), zip(*columns, strict=True)):
            for variables, flip in passes:
                tile = _cut(words, moments, (top, left), flip, (len(down), len(across)), dtype, is_local)
                logits = forward(self.spec.architecture, variables, tile)
                total = _blend(total, logits, (top, left), flip, down / len(passes), across)
        del words
        return _regrow(total, inside, preprocessing.taps_between(size, (photo.shape[0], photo.shape[1])))[None]


@functools.partial(jax.jit, static_argnames="architecture")
def forward(architecture: Architecture, variables: PyTree, x: Float[Array, "b h w 3"]) -> Float[Array, "b h w"]:
    """Logits. Compiled apart from the cheap steps around it, once per tile shape."""
    return architecture.logits(variables, x)[..., 0]


def _flip(tile: Array, flip: tuple[bool, bool]) -> Array:
    return jnp.flip(tile, [axis for axis in (0, 1) if flip[axis]])


@functools.partial(jax.jit, static_argnames=("flip", "shape", "dtype", "is_local"))
def _cut(
    words: UInt32[Array, "h w"],
    moments: Array,
    corner: tuple[int, int],
    flip: tuple[bool, bool],
    shape: tuple[int, int],
    dtype: str,
    is_local: bool,
) -> Float[Array, "1 tile_h tile_w 3"]:
    tile = _flip(lax.dynamic_slice(words, corner, shape), flip)
    if is_local:
        region = preprocessing.flag(tile, preprocessing.REGION_BIT)[..., None]
        return contrast.standardise(preprocessing.colour(tile) / 255, region).astype(dtype)[None]
    return preprocessing.standardise(tile, moments).astype(dtype)[None]


@functools.partial(jax.jit, static_argnames="flip", donate_argnames="total")
def _blend(
    total: Float[Array, "h w"],
    logits: Array,
    corner: tuple[int, int],
    flip: tuple[bool, bool],
    down: Array,
    across: Array,
) -> Float[Array, "h w"]:
    weighted = jax.nn.sigmoid(_flip(logits[0], flip)) * down[:, None] * across
    return lax.dynamic_update_slice(total, lax.dynamic_slice(total, corner, weighted.shape) + weighted, corner)


@jax.jit
def _regrow(probability: Float[Array, "h w"], inside: Array, taps: preprocessing.BothTaps | None) -> Array:
    return jnp.minimum(probability if taps is None else resizing.resample(probability, *taps), 1) * inside


@jax.jit
def _packed_mask(probability: Float[Array, "h w"], threshold: float) -> UInt8[Array, "h w/8"]:
    """A bit per pixel, since the download from a GPU can take as long as the network."""
    return jnp.packbits(probability >= threshold, axis=1)
