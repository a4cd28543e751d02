"""Cuts batches of crops from the images that lie on the devices.

Every random choice is keyed by the seed, the step and the crop's slot in the global batch. So a batch is the same on
any number of devices, and whether its images were on the device all along or came from the disk just now.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray, UInt32

from rsnet import parallel
from rsnet.pipeline import augment
from rsnet.pipeline.augment import Crop, Editor, Recipe
from rsnet.pipeline.cache import STRIP
from rsnet.pipeline.packing import Words


class Pool(NamedTuple):
    """One device's images, end to end, in the strips of the cache.

    Without `centres` these are whole images, from which each crop picks its own. With them, there is one for each slot,
    and only the part around the centre is here.
    """

    words: UInt32[Array, " words"]
    starts: Int[Array, " images"]  # The place of each image's first pixel, in pixels, if all of the image were here.
    heights: Int[Array, " images"]  # Of its strips here.
    sizes: Int[Array, "images 2"]
    statistics: Float[Array, "images 2 channels"]
    centres: Float[Array, "images 2"] | None = None


def _pick(seed: int, step: Array, slot: Array, choices: int) -> tuple[Int[Array, ""], PRNGKeyArray]:
    """Which of `choices` images a crop comes from, and the key for all else about it."""
    pick_key, key = jax.random.split(jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), step), slot))
    return jax.random.randint(pick_key, (), 0, choices), key


@parallel.default_numerics()
@functools.partial(jax.jit, static_argnames="recipe")
def plan(
    seed: int,
    steps: Int[Array, " steps"],
    slots: Int[Array, " slots"],
    order: Int[Array, " images"],
    firsts: Int[Array, " steps"],
    choices: int,
    sizes: Int[Array, "images 2"],
    recipe: Recipe,
) -> tuple[Int[Array, "steps slots"], Float[Array, "steps slots candidates 2"], Float[Array, "steps slots"]]:
    """Each crop's image, and what `augment.candidate_centres` gives for it, so that the host can fetch its pixels.

    A step chooses among `choices` images of `order`, counted from its entry of `firsts` and around the end.
    """

    def crop(step: Array, first: Array, slot: Array) -> tuple[Array, Array, Array]:
        choice, key = _pick(seed, step, slot, choices)
        image = order[(first + choice) % len(order)]
        return image, *augment.candidate_centres(key, sizes[image], recipe)

    return jax.vmap(jax.vmap(crop, (None, None, 0)), (0, 0, None))(steps, firsts, slots)


@functools.partial(parallel.pmap, in_axes=(0, 0, 0, None, None), static_broadcasted_argnums=(5, 6, 7))
def sample(
    pools: list[Pool],
    slots: Int[Array, " slots"],
    editor: Editor | None,
    seed: int,
    first_step: int,
    steps: int,
    recipe: Recipe,
    dtype: str,
) -> Crop:
    """Each device's crops as (step, slot, ...), from one pool of whole images or from a pool for each step."""
    pool, words_per_pixel = jax.tree.map(lambda *parts: jnp.concatenate(parts), *pools), recipe.layout.words

    def crop(number: Array, place: Array, is_edited: Array | None) -> Crop:
        image, key = _pick(seed, first_step + number, slots[place], len(pool.sizes))
        if pool.centres is None:
            start = pool.starts[image]
        else:
            image = number * len(slots) + place
            start = pool.starts[image] + number * (len(pools[0].words) // words_per_pixel)
        size, height = pool.sizes[image], pool.heights[image]

        def fetch(rows: Array, columns: Array) -> Words:
            inside = (rows >= 0) & (rows < size[0]) & (columns >= 0) & (columns < size[1])
            # A shift and a mask find the strip, because signed division is slow on a CPU.
            pixel = start + ((columns >> (STRIP.bit_length() - 1)) * height + rows) * STRIP + (columns & (STRIP - 1))
            index = jnp.where(inside, pixel, 0)[..., None] * words_per_pixel + jnp.arange(words_per_pixel)
            words = pool.words.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)
            return jnp.where(inside[..., None], words, 0)

        def edit(key: Array, plain: Crop, *details: Array) -> Crop:
            assert editor is not None and is_edited is not None
            return jax.tree.map(functools.partial(jnp.where, is_edited), editor(key, plain, *details), plain)

        if pool.centres is None:
            points, draw = augment.candidate_centres(key, size, recipe)
            centre = points[augment.merit(fetch(*points.astype(int).T), draw, recipe)[0].argmax()]
        else:
            centre = pool.centres[image]
        cut = augment.cut(key, fetch, centre, pool.statistics[image], recipe, None if is_edited is None else edit)
        return jax.tree.map(lambda part: part.astype(dtype), cut)

    def crops(places: Array, is_edited: Array | None = None) -> Crop:
        return jax.vmap(jax.vmap(crop, (None, 0, 0)), (0, None, None))(jnp.arange(steps), places, is_edited)

    if editor is None:
        return crops(jnp.arange(len(slots)))
    # Edited slots are spread evenly over the global batch, and the editor runs on no more than a device can hold.
    batch = len(slots) * parallel.device_count()
    count = max(round(editor.share * batch), 1)
    is_edited = (slots + 1) * count // batch > slots * count // batch
    edited, plain = jnp.split(jnp.argsort(~is_edited), [math.ceil(count * len(slots) / batch)])
    parts = [crops(edited, is_edited[edited]), *([crops(plain)] if len(plain) else [])]
    return jax.tree.map(lambda *halves: jnp.concatenate(halves, axis=1), *parts)
