"""How like real cracks the grown ones are, beside the two dilation baselines."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import ndimage, spatial

from cracks.evaluation import classifiers
from cracks.grower import Grower, check_seed, load_grower
from cracks.severity import STAGES, measure_set, measure_severity, open_cracks, select, training_indices
from cracks.synthesis import GrowerSource
from rsnet.data import images, splits
from rsnet.data.dataset import DataSource, Example
from rsnet.data.masks import Mask, outline_length
from rsnet.morphometry.centreline import trace
from rsnet.runtime import files

_SAMPLES = 100  # Per transition: a few sources are each grown several times.
_TWIN_EVERY = 5  # One in so many cracks is grown again with another seed.
_QUANTILE_STEPS = 0.7548776662, 0.5698402910  # Roberts's R2 sequence, which spreads pairs evenly over a square.
_SIZES = ("saturation", "half_thickness")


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


class _Trial(NamedTuple):
    """One grown crack."""

    shape: dict[str, float]
    errors: list[float]  # In saturation and half-thickness, as shares of its own target's.
    source_kept: float
    has_more_pieces: bool
    diversity: float | None  # One less the IoU of the pixels that it and another seed's crack add.
    patches: classifiers.Patches | None


def _try(grower: Grower, example: Example, stage: int, method: str, seed: int, number: int) -> _Trial:
    # Evenly spread quantiles take the luck of the draw out of the targets' mean.
    quantile, label = [(number + 0.5) * step % 1 for step in _QUANTILE_STEPS], example.label
    history, *twins = (
        grower.history(example.photo, label, stage, (seed, number, twin), method, quantile, ignored=example.ignored)
        for twin in range(1 if number % _TWIN_EVERY else 2)
    )
    mask, target = history.mask_at(stage), history.steps[-1].target
    shape, diversity = shape_of(mask), None
    for other in (twin.mask_at(stage) for twin in twins):
        diversity = (mask ^ other).sum() / max(((mask | other) & ~label).sum(), 1)
    before, after = (ndimage.label(own, np.ones((3, 3)))[1] for own in (label, mask))
    patches = classifiers.cut_patches(history.at(stage).photo, mask & ~label) if method == "full" else None
    errors = [abs(shape[name] / getattr(target, name) - 1) for name in _SIZES]
    return _Trial(shape, errors, mask[label].mean(), after > before, diversity, patches)


def _surface_patches(example: Example) -> classifiers.Patches:
    is_clear = ~ndimage.maximum_filter(example.label, classifiers.PATCH + 8)
    return classifiers.cut_patches(images.conform(example.photo), is_clear)


def _summary(shapes: Sequence[dict[str, float]], trials: Sequence[_Trial] = ()) -> dict[str, Any]:
    summary: dict[str, Any] = {"masks": len(shapes)}
    for name in shapes[0]:
        values = [shape[name] for shape in shapes]
        summary |= {name: float(np.mean(values))} | ({f"{name}_sd": float(np.std(values))} if name in _SIZES else {})
    names = [*(f"{name}_error" for name in _SIZES), "diversity", "source_kept", "more_pieces"]
    if not trials:
        return summary | dict.fromkeys(names)
    _, errors, kept, more_pieces, diversities, _ = zip(*trials, strict=True)
    diversity = np.mean([value for value in diversities if value is not None])
    figures = [*np.median(errors, axis=0).tolist(), float(diversity), float(min(kept)), int(sum(more_pieces))]
    return summary | dict(zip(names, figures, strict=True))


def quality(
    data: DataSource,
    *,
    model: GrowerSource = None,
    split: str = "test",
    seed: int = 0,
    encoder: files.PathLike | None = None,
    **reading: Any,
) -> dict[str, Any]:
    """Compares grown cracks with real ones, for each transition between stages and each method.

    Args:
        data: The data set. Its training split gives the real masks.
        model: A grower, its run directory or its file. The default is the shipped one.
        split: The images to grow.
        seed: Decides the cracks, and the classifiers' folds.
        encoder: A ResNet-18's safetensors file. If given, a second classifier works on its features.
        **reading: `foreground`, `line_width` and `skip_unlabelled`, as in a config's `data` section.

    Returns:
        `masks`, with the shape statistics, and `photos`, with each classifier's AUC for painted against real patches.
        Its `surface` rows are a control: the AUC for patches of the same photos that hold no crack and no paint.
    """
    check_seed(seed)
    grower, dataset = load_grower(model), open_cracks(data, **reading)
    judges = {"classifier": classifiers.small_network} | (
        {"pretrained": classifiers.on_features(encoder)} if encoder else {}
    )
    stage_of = [
        grower.stages.for_photo((facts.height, facts.width)).stage(found)
        for facts, found in zip(dataset.facts, measure_set(dataset, range(len(dataset))), strict=True)
    ]
    chosen, subject = select(dataset, split), splits.subjects(dataset)
    masks, photos = [], []
    for earlier, later in itertools.combinations(STAGES, 2):
        sources, peers = ([index for index in chosen if stage_of[index] == stage] for stage in (earlier, later))
        real = [index for index in training_indices(dataset) if stage_of[index] == later]
        if not (sources and real):
            continue
        start, jobs = {"stages": f"{earlier} to {later}"}, sources * -(-_SAMPLES // len(sources))
        shapes = files.map_all(lambda index: shape_of(dataset[index].label), real)
        masks.append(start | {"method": "real"} | _summary(shapes))
        for method in ("full", "walk", "dilate"):
            arguments = ((dataset[index], later, method, seed, number) for number, index in enumerate(jobs))
            trials = files.map_all(lambda own: _try(grower, *own), arguments)
            masks.append(start | {"method": method} | _summary([trial.shape for trial in trials], trials))
            if method == "full" and peers:
                examples = map(dataset.__getitem__, peers)
                genuine = [classifiers.cut_patches(images.conform(own.photo), own.label) for own in examples]
                painted = [trial.patches for trial in trials if trial.patches is not None]
                groups = [subject[index] for index in (*peers, *jobs)]
                photos.append(start | {"patches": "cracks"} | classifiers.score(judges, genuine, painted, groups, seed))
                # Wide cracks are photographed from nearer, so their sound surface alone may give them away.
                near, far = ([_surface_patches(dataset[index]) for index in own] for own in (peers, sources))
                control = classifiers.score(judges, near, far, [subject[index] for index in (*peers, *sources)], seed)
                photos.append(start | {"patches": "surface"} | control)
    return files.stamp("quality", {"split": split, "masks": masks, "photos": photos})
