"""How like real cracks the grown ones are, beside the two dilation baselines."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, PyTree, UInt8
from scipy import ndimage, spatial, stats

from cracks.gan.layers import Discriminator
from cracks.grower import METHODS, load_grower
from cracks.severity import STAGES, measure_set, measure_severity, open_cracks, select, training_indices
from cracks.synthesis import GrowerSource
from rsnet.data import images, splits
from rsnet.data.dataset import DataSource
from rsnet.data.masks import Mask, outline_length
from rsnet.models.fused import accelerated
from rsnet.models.weights import initialise
from rsnet.morphometry.centreline import trace
from rsnet.runtime import files

_SAMPLES = 100  # Per transition: a few sources are each grown several times.
_GOLDEN_RATIO = (1 + 5**0.5) / 2
_PATCH, _PATCHES_PER_IMAGE = 32, 48
_CLASSIFIER_STEPS, _CLASSIFIER_BATCH = 600, 64
Patches = UInt8[np.ndarray, "n side side 3"]


def shape_of(mask: Mask) -> dict[str, float]:
    """Size, and four measures of shape.

    `width_variation` is the width's coefficient of variation along the centreline. `roughness` is the share of the
    outline that smoothing removes. `branching` is branch points per 1,000 pixels. `tortuosity` is the mean turn, in
    degrees, between points 10 pixels apart.
    """
    line, severity = trace(mask), measure_severity(mask)
    pairs = spatial.KDTree(line.points).query_pairs(10.5, output_type="ndarray")
    pairs = pairs[np.linalg.norm(line.points[pairs[:, 0]] - line.points[pairs[:, 1]], axis=1) > 9.5]
    turns = np.arccos(np.abs((line.directions[pairs[:, 0]] * line.directions[pairs[:, 1]]).sum(axis=1)).clip(0, 1))
    smoothed = ndimage.gaussian_filter(mask.astype(np.float32), 1.5) > 0.5
    mean_width = np.average(line.widths, weights=line.lengths)
    variance = np.average((line.widths - mean_width) ** 2, weights=line.lengths)
    return {
        "saturation": severity.saturation,
        "half_thickness": severity.half_thickness,
        "width_variation": float(np.sqrt(variance) / mean_width),
        "roughness": 1 - outline_length(smoothed) / max(outline_length(mask), 1),
        "branching": float(1000 * line.branches / line.lengths.sum()),
        "tortuosity": float(np.degrees(turns.mean())) if len(turns) else 0.0,
    }


def _summary(shapes: list[dict[str, float]]) -> dict[str, Any]:
    summary: dict[str, Any] = {"masks": len(shapes)}
    for name in shapes[0]:
        values = [shape[name] for shape in shapes]
        summary |= {name: float(np.mean(values))} | (
            {f"{name}_sd": float(np.std(values))} if name in ("saturation", "half_thickness") else {}
        )
    return summary


def quality(
    data: DataSource, *, model: GrowerSource = None, split: str = "test", seed: int = 0, **reading: Any
) -> dict[str, Any]:
    """Compares grown cracks with real ones, for each transition between stages and each method.

    Args:
        data: The data set. Its training split gives the real masks.
        model: A grower, its run directory or its file. The default is the shipped one.
        split: The images to grow.
        seed: Decides the cracks, and the classifier's folds.
        **reading: `foreground`, `line_width` and `skip_unlabelled`, as in a config's `data` section.

    Returns:
        `masks`, with the shape statistics, and `photos`, with a classifier's AUC for painted against real patches.
    """
    grower, dataset = load_grower(model), open_cracks(data, **reading)
    stage_of = [grower.stages.stage(found) for found in measure_set(dataset, range(len(dataset)))]
    chosen, subject = select(dataset, split), splits.subjects(dataset)
    masks, photos = [], []
    for earlier, later in itertools.combinations(STAGES, 2):
        sources, real = (
            [i for i in own if stage_of[i] == stage]
            for own, stage in ((chosen, earlier), (training_indices(dataset), later))
        )
        if not (sources and real):
            continue
        start = {"stages": f"{earlier} to {later}"}
        jobs = list(itertools.product(sources, range(-(-_SAMPLES // len(sources)))))
        summary = _summary(files.map_all(lambda index: shape_of(dataset[index].label), real))
        masks.append(start | {"method": "real"} | summary | {"source_kept": None, "more_pieces": None})
        for method in METHODS:

            def grow(number: int, method: str = method, later: int = later, jobs: list = jobs) -> tuple[Any, ...]:
                example = dataset[jobs[number][0]]
                photo, label = example.photo, example.label
                # Evenly spread quantiles take the luck of the draw out of the targets' mean.
                quantile = (number + 0.5) * _GOLDEN_RATIO % 1
                grown = grower.grow(photo, label, later, (seed, *jobs[number]), method, quantile)
                before, after = (ndimage.label(mask, np.ones((3, 3)))[1] for mask in (label, grown.mask))
                return (
                    shape_of(grown.mask),
                    grown.mask[label].mean(),
                    after > before,
                    _patches(grown.photo, grown.mask & ~label),
                )

            shapes, kept, more_pieces, painted = zip(*files.map_all(grow, range(len(jobs))), strict=True)
            masks.append(
                start
                | {"method": method}
                | _summary(list(shapes))
                | {"source_kept": float(min(kept)), "more_pieces": int(sum(more_pieces))}
            )
            peers = [index for index in chosen if stage_of[index] == later]
            if method == "full" and peers:
                genuine = [
                    _patches(images.conform(example.photo), example.label)
                    for example in map(dataset.__getitem__, peers)
                ]
                groups = [subject[index] for index in (*peers, *(index for index, _ in jobs))]
                photos.append(start | {"classifier_auc": classifier_auc(genuine, painted, groups, seed)})
    return files.stamp("quality", {"split": split, "masks": masks, "photos": photos})


def _patches(photo: np.ndarray, where: Mask) -> Patches:
    """Patches centred on pixels of `where`, wholly inside the photo."""
    half = _PATCH // 2
    corners = np.argwhere(where[half:-half, half:-half])
    corners = np.random.default_rng(0).permutation(corners)[:_PATCHES_PER_IMAGE]
    return np.array([photo[top : top + _PATCH, left : left + _PATCH] for top, left in corners], np.uint8).reshape(
        -1, _PATCH, _PATCH, 3
    )


def classifier_auc(
    real: Sequence[Patches], painted: Sequence[Patches], groups: Sequence[int], seed: int
) -> float | None:
    """Trains a small network on half of the subjects and scores the other half, both ways round. 0.5 is chance."""
    sets = [*real, *painted]
    patches, counts = np.concatenate(sets), [len(patches) for patches in sets]
    is_painted = np.repeat(np.arange(len(sets)) >= len(real), counts)
    random = np.random.default_rng(seed)
    half = np.repeat(random.permutation(len(set(groups)))[np.unique(groups, return_inverse=True)[1]] % 2, counts)
    network, optimizer = Discriminator((16, 32, 32)), optax.adam(optax.cosine_decay_schedule(2e-3, _CLASSIFIER_STEPS))

    @jax.jit
    def logits(variables: PyTree, batch: Patches) -> Float[Array, " n"]:
        x = batch - batch.mean(axis=(1, 2), keepdims=True)
        scores, _ = network.apply(variables, x / (x.std(axis=(1, 2, 3), keepdims=True) + 1), jnp.zeros((len(x), 1)))
        return jnp.sum(jnp.stack([score.mean(axis=(1, 2, 3)) for score in scores]), axis=0)

    @jax.jit
    def learn(variables: PyTree, state: PyTree, batch: Patches, truth: Array) -> tuple[PyTree, PyTree]:
        with accelerated():
            gradients = jax.grad(lambda v: optax.sigmoid_binary_cross_entropy(logits(v, batch), truth).mean())(
                variables
            )
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(variables, updates), state

    areas = []
    for side in (0, 1):
        taught, held = (
            [np.flatnonzero((is_painted == kind) & (half == part)) for kind in (False, True)]
            for part in (side, 1 - side)
        )
        if not all(map(len, taught + held)):
            return None
        variables = initialise(
            network, seed, np.zeros((1, _PATCH, _PATCH, 3), np.float32), np.zeros((1, 1), np.float32)
        )
        state = optimizer.init(variables)
        for step in range(_CLASSIFIER_STEPS):
            drawn = np.concatenate([random.choice(kind, _CLASSIFIER_BATCH // 2) for kind in taught])
            variables, state = learn(
                variables, state, np.rot90(patches[drawn], step, (1, 2)), is_painted[drawn].astype(np.float32)
            )
        genuine, fake = (np.asarray(logits(variables, patches[kind])) for kind in held)
        areas.append(stats.mannwhitneyu(fake, genuine).statistic / len(fake) / len(genuine))
    return float(np.mean(areas))
