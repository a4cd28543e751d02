"""Endpoints and walks for a batch of 64 DeepCrack masks, beside the same method in NumPy and scikit-image."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from scipy import ndimage
from scipy.signal import lfilter
from skimage import morphology

from bench.timing import Rows, median_ms, once
from cracks.growth import tips, walk
from rsnet import read_mask

_BATCH, _GAP, _RADIUS = 64, 150, 10
_RING = np.array([(0, 1), (-1, 1), (-1, 0), (-1, -1), (0, -1), (1, -1), (1, 0), (1, 1)])


def _ends(skeleton: np.ndarray, points: np.ndarray) -> np.ndarray:
    ring = skeleton[*(points[:, None] + _RING).transpose(2, 0, 1)]
    return ((ring & ~np.roll(ring, 1, axis=1)).sum(axis=1) <= 1) & (ring.sum(axis=1) <= 2)


def _numpy_walk(mask: np.ndarray, random: np.random.Generator) -> int:
    """Works on lists of skeleton pixels and on all walkers at once. Returns how many pixels it added."""
    skeleton = np.pad(morphology.skeletonize(mask), _RADIUS)
    points, worn = np.argwhere(skeleton), np.zeros_like(skeleton)
    for _ in range(tips.SPUR_LENGTH):
        is_end = _ends(skeleton, points)
        skeleton[*points[is_end].T], worn[*points[is_end].T], points = False, True, points[~is_end]
    front = points[_ends(skeleton, points)]
    for _ in range(tips.SPUR_LENGTH):
        around = (front[:, None] + _RING).reshape(-1, 2)
        front = np.unique(around[worn[*around.T]], axis=0)
        skeleton[*front.T], worn[*front.T], points = True, False, np.concatenate([points, front])
    free = points[_ends(skeleton, points)][: walk.TIPS]
    starts, headings = np.concatenate([free, random.choice(points, walk.BRANCHES)]) - _RADIUS, []
    for top, left in starts:
        pieces, _ = ndimage.label(skeleton[top : top + 2 * _RADIUS + 1, left : left + 2 * _RADIUS + 1], np.ones((3, 3)))
        offsets = np.argwhere(pieces == pieces[_RADIUS, _RADIUS]) - _RADIUS
        direction = np.linalg.eigh(np.cov(offsets.T, bias=True))[1][:, 1]
        headings.append(np.arctan2(*(direction * -np.sign(direction @ offsets.mean(axis=0) + 1e-9))[::-1]))
    turns = lfilter([0.7], np.convolve([1, -0.3], [1, -0.85]), random.normal(0, 0.15, (len(starts), walk.STEPS))).clip(
        -1.3, 1.3
    )
    turns = (turns + 1.1 * turns[::-1].repeat(6, axis=1)[:, : walk.STEPS]).clip(-1.3, 1.3)
    angles = (np.array(headings) + (np.arange(len(starts)) >= len(free)))[:, None] + turns
    moves = np.stack([np.cos(angles), np.sin(angles)], axis=2)
    paths = starts[:, None] + np.rint((moves / np.abs(moves).max(axis=2, keepdims=True)).cumsum(axis=1)).astype(int)
    inside = paths.clip(0, np.array(mask.shape) - 1)
    is_new = ~mask[inside[..., 0], inside[..., 1]]
    is_open = ((paths != inside).any(axis=2) | (~is_new & (is_new.cumsum(axis=1) > 3))).cumsum(axis=1) == 0
    totals = np.minimum(np.arange(walk.STEPS)[:, None], (is_new & is_open).sum(axis=1)).sum(axis=1)
    return int(totals[np.abs(totals - _GAP).argmin()])


def both(data: Path) -> Rows:
    masks = np.stack([read_mask(path) for path in sorted((data / "DeepCrack/train_lab").iterdir())[:_BATCH]])
    on_device, keys, size = jnp.asarray(masks), jax.random.split(jax.random.key(0), _BATCH), jnp.array(masks.shape[1:])
    batched = jax.jit(jax.vmap(lambda key, mask: walk.walk(key, mask, size, jnp.float32(_GAP), jnp.float32(3))))
    paths, first = once(lambda: jax.device_get(batched(keys, on_device)))
    added = np.mean(
        [
            ((np.asarray(walk.draw(walk.Paths(*path), mask.shape)) > 0) & ~mask).sum()
            for *path, mask in zip(*paths, masks, strict=True)
        ]
    )
    random = np.random.default_rng(0)
    reference = np.mean([_numpy_walk(mask, random) for mask in masks])
    name = f"Endpoints and walks, {_BATCH} masks"
    yield {
        "work": name,
        "who": "rsnet",
        "ms": median_ms(lambda: batched(keys, on_device), jax.block_until_ready),
        "first_s": first,
        "check": added,
    }
    ms = median_ms(lambda: [_numpy_walk(mask, random) for mask in masks])
    yield {
        "work": name,
        "who": "NumPy, skimage",
        "ms": ms,
        "check": reference,
        "tolerance": 0.1,
        "note": "compared by pixels added",
    }
