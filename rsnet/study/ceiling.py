"""What resizing costs before any training: the labels themselves, shrunk and grown back."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import Int

from rsnet.data.dataset import Dataset
from rsnet.data.examples import Example
from rsnet.evaluation import metrics
from rsnet.evaluation.counts import CLASS_BINS, DEFAULT_WIDTHS
from rsnet.evaluation.pictures import bins_of
from rsnet.ops import BIN_NAMES, resizing, tiles
from rsnet.pipeline.preprocessing import Preprocessing, taps_between
from rsnet.runtime import files

SCALES = (1, 3 / 4, 1 / 2, 1 / 3, 1 / 4, 1 / 8)
KEPT = 0.95


def ceiling(dataset: Dataset, indices: Sequence[int]) -> list[metrics.Scores]:
    """For each scale, the pooled Dice and sensitivity by width of a network that outputs the shrunken label."""
    confusions, bins = np.zeros((len(SCALES), 7, 2), np.int64), CLASS_BINS[DEFAULT_WIDTHS.definition]
    # Scores take seven classes of width, so each bin's pixels go into the first of its classes.
    confusions[:, np.unique(bins, return_index=True)[1]] = sum(
        files.map_all(lambda index: _confusions(dataset[index]), indices)
    )
    names = ("dice", *(f"{name}_sensitivity" for name in BIN_NAMES))
    rows = [metrics.pixel_scores(confusion) for confusion in confusions]
    return [
        {"scale": round(scale, 3)} | {name: row[name] for name in names}
        for scale, row in zip(SCALES, rows, strict=True)
    ]


def _confusions(example: Example) -> Int[np.ndarray, "scales bins 2"]:
    """For the background and each width bin, the pixels that are not marked at each scale, and those that are."""
    label, valid = example.label, example.valid
    height, width = native = label.shape[0], label.shape[1]
    padded, bins = jnp.asarray(tiles.pad_to_bucket(label)), bins_of(label, DEFAULT_WIDTHS)
    totals, marked = np.bincount(bins.ravel() if valid is None else bins[valid], minlength=4), []
    for scale in SCALES:
        small, regrown = Preprocessing(scale).scaled_size(native, 0), padded
        for taps in filter(None, (taps_between(native, small), taps_between(small, native))):
            regrown = resizing.resample(regrown, *taps)
        mask = np.asarray(regrown)[:height, :width] >= 0.5
        marked.append(np.bincount(bins[mask if valid is None else mask & valid], minlength=4))
    return np.stack([totals - marked, marked], axis=2)


def suggest_scale(rows: list[metrics.Scores]) -> float:
    """The smallest scale that keeps 95% of every width bin."""
    return min(
        row["scale"] for row in rows if all(row[name] is None or row[name] >= KEPT for name in row if name != "scale")
    )
