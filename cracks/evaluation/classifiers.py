"""Classifiers that try to tell patches of painted cracks from patches of real ones."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, PyTree, UInt8
from scipy import stats

from cracks.gan.layers import Discriminator
from rsnet import parallel
from rsnet.data.images import Photo
from rsnet.data.masks import Mask
from rsnet.models.fused import accelerated
from rsnet.models.resnet import Encoder
from rsnet.models.weights import initialise
from rsnet.pipeline.preprocessing import FIXED_MEAN, FIXED_UNIT
from rsnet.runtime import files
from rsnet.training.specs import load_encoder

Patches = UInt8[np.ndarray, "n side side 3"]
Flags = Bool[np.ndarray, " n"]
Scores = Float[np.ndarray, " m"]
# It takes patches, whether each is painted, and folds. For each fold, it learns from the other patches and scores the
# fold's own. A higher score means painted.
Classifier = Callable[[Patches, Flags, Sequence[Flags]], Iterator[Scores]]
PATCH, _PATCHES_PER_IMAGE = 32, 24
_STEPS, _BATCH = 400, 64
_FOLDS, _RESAMPLES = 3, 200
_NETWORK, _OPTIMIZER = Discriminator((16, 32, 32)), optax.adam(optax.cosine_decay_schedule(2e-3, _STEPS))


def cut_patches(photo: Photo, where: Mask) -> Patches:
    """Patches centred on pixels of `where`, wholly inside the photo."""
    half = PATCH // 2
    corners = np.random.default_rng(0).permutation(np.argwhere(where[half:-half, half:-half]))[:_PATCHES_PER_IMAGE]
    patches = [photo[top : top + PATCH, left : left + PATCH] for top, left in corners]
    return np.array(patches, np.uint8).reshape(-1, PATCH, PATCH, 3)


@jax.jit
def _logits(variables: PyTree, batch: Patches) -> Float[Array, " n"]:
    x = batch - batch.mean(axis=(1, 2), keepdims=True)
    scores, _ = _NETWORK.apply(variables, x / (x.std(axis=(1, 2, 3), keepdims=True) + 1), jnp.zeros((len(x), 1)))
    return jnp.sum(jnp.stack([score.mean(axis=(1, 2, 3)) for score in scores]), axis=0)


@jax.jit
def _learn(variables: PyTree, state: PyTree, batch: Patches, truth: Array) -> tuple[PyTree, PyTree]:
    with accelerated():
        gradients = jax.grad(lambda own: optax.sigmoid_binary_cross_entropy(_logits(own, batch), truth).mean())(
            variables
        )
    updates, state = _OPTIMIZER.update(gradients, state)
    return optax.apply_updates(variables, updates), state


def _in_batches(function: Callable[[Patches], Array], patches: Patches) -> np.ndarray:
    batches = np.resize(patches, (-(-len(patches) // _BATCH), _BATCH, *patches.shape[1:]))
    return np.concatenate([function(batch) for batch in batches])[: len(patches)]


def small_network(patches: Patches, is_painted: Flags, folds: Sequence[Flags]) -> Iterator[Scores]:
    """A `Classifier` that trains a small convolutional network from nothing."""
    for held in folds:
        variables = initialise(_NETWORK, 0, patches[:1].astype(np.float32), np.zeros((1, 1), np.float32))
        state, random = _OPTIMIZER.init(variables), np.random.default_rng(0)
        kinds = [np.flatnonzero(~held & (is_painted == kind)) for kind in (False, True)]
        for step in range(_STEPS):
            drawn = np.concatenate([random.choice(own, _BATCH // 2) for own in kinds])
            batch = np.rot90(patches[drawn], step, (1, 2))
            variables, state = _learn(variables, state, batch, 1.0 * is_painted[drawn])
        yield _in_batches(functools.partial(_logits, variables), patches[held])


@jax.jit
def _features(variables: PyTree, batch: Patches) -> Float[Array, "n features"]:
    with accelerated():
        stages: Any = Encoder().apply(variables, (batch - FIXED_MEAN) / FIXED_UNIT)
    return jnp.concatenate([maps.mean(axis=(1, 2)) for maps in stages], axis=1)


def on_features(encoder: files.PathLike) -> Classifier:
    """A `Classifier` by linear discriminant analysis, on the mean features of a ResNet-18's first three stages."""
    variables = load_encoder(encoder, initialise(Encoder(), 0, np.zeros((1, PATCH, PATCH, 3), np.float32)))

    def classify(patches: Patches, is_painted: Flags, folds: Sequence[Flags]) -> Iterator[Scores]:
        features = _in_batches(functools.partial(_features, jax.device_put(variables)), patches)
        for held in folds:
            painted, real = features[~held & is_painted], features[~held & ~is_painted]
            scatter = np.cov(painted.T) + np.cov(real.T)
            scatter += np.diag(0.3 * np.diag(scatter) + 1e-6)  # Shrinkage, since the patches come from few photos.
            direction = np.linalg.solve(scatter, painted.mean(axis=0) - real.mean(axis=0))
            yield (features[held] - (painted.mean(axis=0) + real.mean(axis=0)) / 2) @ direction

    return classify


def _auc(scores: Float[np.ndarray, " n"], is_painted: Flags) -> float:
    pairs = is_painted.sum() * (~is_painted).sum()
    return stats.mannwhitneyu(scores[is_painted], scores[~is_painted]).statistic / pairs if pairs else np.nan


@parallel.default_numerics()
def score(
    judges: Mapping[str, Classifier],
    real: Sequence[Patches],
    painted: Sequence[Patches],
    groups: Sequence[int],
    seed: int,
) -> dict[str, Any]:
    """Each classifier's AUC, where 0.5 is chance, with a 95% bootstrap interval over subjects.

    Args:
        judges: The classifiers by name.
        real: Each real photo's patches.
        painted: Each painted photo's.
        groups: The subject of each of those photos, the real ones first. Folds keep a subject's photos together.
        seed: Decides the folds and the resamples.
    """
    sets, random = [*real, *painted], np.random.default_rng(seed)
    patches, counts = np.concatenate(sets), [len(own) for own in sets]
    is_painted, subjects = np.repeat(np.arange(len(sets)) >= len(real), counts), np.repeat(groups, counts)
    members = [np.flatnonzero(subjects == subject) for subject in random.permutation(np.unique(subjects))]
    # Dealing the subjects out in the order of their kind gives each fold some of both.
    members.sort(key=lambda own: is_painted[own].mean())
    folds = [np.isin(np.arange(len(patches)), np.concatenate([[], *members[fold::_FOLDS]])) for fold in range(_FOLDS)]
    can_learn = all(held.any() and min(np.bincount(is_painted[~held], minlength=2)) > 1 for held in folds)
    row: dict[str, Any] = {"subjects": len(members)}
    for name, classify in judges.items():
        scores = np.zeros(len(patches))
        figures: list[float | None] = [None] * 3
        if can_learn:
            for held, own in zip(folds, classify(patches, is_painted, folds), strict=True):
                scores[held] = own
            draws = (
                np.concatenate([members[i] for i in own])
                for own in random.integers(len(members), size=(_RESAMPLES, len(members)))
            )
            interval = np.nanpercentile([_auc(scores[drawn], is_painted[drawn]) for drawn in draws], [2.5, 97.5])
            figures = [float(_auc(scores, is_painted)), *interval.tolist()]
        row |= dict(zip((f"{name}_auc", f"{name}_low", f"{name}_high"), figures, strict=True))
    return row
