"""The device's part of prediction: cutting a photo into tiles, running the network on them, and joining the results.

Each of the three is one compiled program. The network's program depends only on the tiles' shape, so photos of many
sizes share it, and their tiles can share a batch.
"""

import contextlib
import dataclasses
import functools
import itertools
import math
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PyTree, UInt, UInt8

from rsnet import parallel
from rsnet.inference import pyramid
from rsnet.inference.canvases import Canvases
from rsnet.models import Architecture
from rsnet.ops import resizing, tiles
from rsnet.ops.fusion import stored
from rsnet.pipeline import preprocessing
from rsnet.pipeline.preprocessing import BothTaps, Size, Statistics, Upload
from rsnet.runtime import executables, files

MAX_TILE = 1536
FLIPS = ((False, False), (False, True), (True, False), (True, True))
_PIXELS_PER_CALL = 2**21  # About as many as it takes to keep an accelerator busy.
_MOST_TILES_PER_CALL = 8
_MOST_THREADS = 4
# A large tile's activations can take a gigabyte, so at most two are run at once.
_LARGE_TILE, _LARGE_TURNS = 2**20, threading.Semaphore(2)
Padded = Float[Array, "classes h w"]
TileResult = Float[Array, "h w classes"]


class Tile(NamedTuple):
    pixels: UInt[Array, "*batch h w channels"]
    inside: Bool[Array, "*batch h w"]
    statistics: Statistics
    size: Int[Array, "*batch 2"] | None = None  # Its own height and width, if it has been padded to a larger canvas.


class Grid(NamedTuple):
    """How a padded photo is covered with equal tiles."""

    shape: Size
    limit: int
    canvas: Size | None = None  # The shape that each tile is padded to, if any.

    @property
    def tile_shape(self) -> Size:
        down, across = self.axes
        return down.weights.shape[1], across.weights.shape[1]

    @property
    def axes(self) -> list[tiles.Tiling]:
        return [tiles.plan_tiles(side, self.limit) for side in self.shape]

    @property
    def windows(self) -> list[tuple[slice, ...]]:
        spans = ([slice(start, start + weights.shape[1]) for start in starts] for starts, weights in self.axes)
        return list(itertools.product(*spans))


def grid_for(size: Size) -> Grid:
    """The tiles for a photo of this working size."""
    return Grid((tiles.bucket(size[0]), tiles.bucket(size[1])), MAX_TILE)


@executables.jit("contrast", "grid")
def cut(photo: Upload, contrast: str, grid: Grid) -> list[Tile]:
    """Brings a photo to its working size, and cuts it into the grid's tiles."""
    pixels, inside, statistics = preprocessing.prepare(photo, contrast)
    if contrast == "local":  # It has no use for the photo's statistics, which the compiler then leaves out.
        statistics = jnp.zeros_like(statistics)
    if grid.canvas is None:
        return [Tile(pixels[window], inside[window], statistics) for window in grid.windows]
    margins, size = _margins(grid.tile_shape, grid.canvas), jnp.array(grid.tile_shape)
    return [
        Tile(jnp.pad(pixels[window], [*margins, (0, 0)]), jnp.pad(inside[window], margins), statistics, size)
        for window in grid.windows
    ]


def _margins(shape: Sequence[int], larger: Size) -> list[tuple[int, int]]:
    return [(0, outer - inner) for outer, inner in zip(larger, shape, strict=True)]


@dataclasses.dataclass(frozen=True)
class Network:
    """Standardises a batch of tiles, and gives the network's probabilities for them."""

    architecture: Architecture
    contrast: str
    dtype: str

    def __call__(
        self, variables: PyTree, batch: tuple[Tile, Bool[Array, "b 2"] | None]
    ) -> Float[Array, "b h w classes"]:
        tile, flips = batch
        # One tile is done without `vmap`, which would gain nothing and takes time to trace.
        if len(tile.pixels) == 1:
            images = stored(lambda part: self._standardise(*jax.tree.map(lambda x: x[0], part))[None], batch)
        else:
            images = stored(jax.vmap(self._standardise), tile, flips)
        logits = self.architecture.logits(variables, images, sizes=tile.size)
        return jax.nn.sigmoid(logits if flips is None else jax.vmap(_flip)(logits, flips, tile.size))

    def _standardise(self, tile: Tile, flip: Bool[Array, " 2"] | None) -> Float[Array, "h w channels"]:
        pixels, inside = (part if flip is None else _flip(part, flip, tile.size) for part in tile[:2])
        levels = preprocessing.to_levels(pixels, 8 * pixels.itemsize)
        region = inside[..., None].astype(jnp.float32)
        return preprocessing.standardise(levels, region, tile.statistics, self.contrast).astype(self.dtype)


def _flip(tile: Array, flip: Bool[Array, " 2"], size: Int[Array, " 2"] | None) -> Array:
    """The flip is data, so that one compiled network serves all four. On a canvas, the tile stays at the top left."""
    for axis in (0, 1):
        flipped = jnp.flip(tile, axis)
        tile = jnp.where(flip[axis], flipped if size is None else jnp.roll(flipped, size[axis], axis), tile)
    return tile


def batch_size(tile: Tile) -> int:
    """How many tiles of this shape go through the network at once, over all local devices."""
    filling = _PIXELS_PER_CALL // math.prod(tile.inside.shape) if parallel.on_accelerator() else 1
    return parallel.local_device_count() * min(max(filling, 1), _MOST_TILES_PER_CALL)


def concurrent_batches() -> int:
    """A CPU shares a small convolution between its cores poorly, so it is given several tiles at once."""
    return 1 if parallel.on_accelerator() or parallel.local_device_count() > 1 else min(files.THREADS, _MOST_THREADS)


class Runner:
    """Runs an ensemble on batches of tiles. Its weights go to the devices once, when they are first needed."""

    def __init__(self, network: Network, members: Sequence[PyTree], flips: bool) -> None:
        self._network, self._members, self._flips = network, members, FLIPS if flips else (None,)
        self._placed: dict[bool, Sequence[PyTree]] = {}
        self._canvases = Canvases(self.passes)

    def with_canvas(self, grid: Grid, coming: Sequence[Size]) -> Grid:
        """The grid, with a canvas if its tiles' shape is rare. `coming` has its own tiles' shapes and the next ones."""
        if not self._network.architecture.is_built_in:  # A user's network may read neighbours in unknown ways.
            return grid
        return grid._replace(canvas=self._canvases.choose(grid.tile_shape, len(grid.windows), coming))

    @property
    def passes(self) -> int:
        return len(self._members) * len(self._flips)

    @parallel.default_numerics()
    def __call__(self, batch: list[Tile]) -> list[TileResult]:
        """For each tile, the sum of its probabilities over the members and the flips."""
        count = len(batch)
        # A short batch is filled up, so that each shape is compiled for a full batch and for a single tile only.
        batch = batch + batch[:1] * (batch_size(batch[0]) - count) if count > 1 else batch
        is_split = count > 1 and parallel.local_device_count() > 1
        if is_split not in self._placed:
            self._placed[is_split] = (parallel.on_local_devices if is_split else jax.device_put)(self._members)
        # A user's network could be edited, so its executables are not stored.
        on_one_device = _stored if self._network.architecture.is_built_in else _jitted
        run = _on_all_devices if is_split else on_one_device
        results = (
            run(self._network, variables, batch, None if flip is None else jnp.array([flip] * len(batch)))
            for variables, flip in itertools.product(self._placed[is_split], self._flips)
        )
        with _LARGE_TURNS if batch[0].inside.size > _LARGE_TILE else contextlib.nullcontext():
            totals = functools.reduce(_add, results)[:count]
            return totals if parallel.on_accelerator() else jax.block_until_ready(totals)


@jax.jit
def _stack(batch: list[Tile]) -> Tile:
    return jax.tree.map(lambda *parts: jnp.stack(parts), *batch)


@jax.jit
def _unstack(results: Float[Array, "b h w classes"]) -> list[TileResult]:
    return list(jnp.unstack(results))


@functools.partial(jax.jit, donate_argnames="totals")
def _add(totals: list[TileResult], results: list[TileResult]) -> list[TileResult]:
    return jax.tree.map(jnp.add, totals, results)


def _on_one_device(network: Network, variables: PyTree, batch: list[Tile], flips: Array | None) -> list[TileResult]:
    return _unstack(network(variables, (_stack(batch), flips)))


_jitted, _stored = jax.jit(_on_one_device, static_argnames="network"), executables.jit("network")(_on_one_device)


def _on_all_devices(network: Network, variables: PyTree, batch: list[Tile], flips: Array | None) -> list[TileResult]:
    return _unstack(_mapped(network)(variables, (_stack(batch), flips)))


@functools.cache
def _mapped(network: Network) -> Callable[[PyTree, PyTree], Array]:
    return parallel.map_locally(network)


@executables.jit("grid", "shape", "wide_only")
def join(
    results: list[TileResult],
    passes: int,
    grid: Grid,
    to_native: BothTaps | None,
    region: UInt8[Array, "h w/8"] | None,
    size: Size,
    shape: Size,
    wide_only: bool = False,
) -> Padded:
    """Blends the tiles' sums over `passes`, grows them back to the photo's size, and clears all outside its region."""
    results = [result[: grid.tile_shape[0], : grid.tile_shape[1]] for result in results]
    total = results[0]
    if len(results) > 1:
        total = jnp.zeros((*grid.shape, total.shape[2]))
        weights = itertools.product(*(axis.weights for axis in grid.axes))
        for window, (down, across), result in zip(grid.windows, weights, results, strict=True):
            blended = total[window] + result * down[:, None, None] * across[:, None]
            total = jax.lax.dynamic_update_slice(total, blended, (window[0].start, window[1].start, 0))
    total = pyramid.keep_wide(total) if wide_only else total
    total = total if to_native is None else resizing.resample(total, *to_native)
    return jnp.minimum(jnp.moveaxis(total, 2, 0) / passes, 1) * preprocessing.unpack_region(region, size, shape)


@executables.jit("shape")
def place(probabilities: Padded, corner: Size, shape: Size) -> Padded:
    """Puts a picture's probabilities into a larger frame of zeros, with their first pixel at `corner`."""
    margins = _margins(probabilities.shape[1:], shape)
    return jnp.roll(jnp.pad(probabilities, [(0, 0), *margins]), corner, axis=(1, 2))


@executables.jit()
def packed_masks(probabilities: Padded, threshold: float) -> UInt8[Array, "classes h w/8"]:
    """A bit for each pixel, since the download from a GPU can take as long as the network."""
    return jnp.packbits(probabilities >= threshold, axis=2)
