"""What resizing costs before any training: the labels themselves, shrunk and grown back."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from rsnet.data.dataset import Dataset
from rsnet.evaluation import metrics
from rsnet.evaluation.counts import count
from rsnet.evaluation.evaluate import DEFAULT_WIDTHS
from rsnet.ops import BIN_NAMES, resizing, tiles
from rsnet.pipeline.preprocessing import Preprocessing, taps_between

SCALES = (1, 3 / 4, 1 / 2, 1 / 3, 1 / 4, 1 / 8)
KEPT = 0.95


def ceiling(dataset: Dataset, indices: Sequence[int]) -> list[metrics.Scores]:
    """For each scale, the pooled Dice and sensitivity by width of a network that outputs the shrunken label."""
    confusions = np.zeros((len(SCALES), 7, 2), np.int64)
    for index in indices:
        example = dataset[index]
        label, region = example.label, example.valid
        native, padded = (label.shape[0], label.shape[1]), jnp.asarray(tiles.pad_to_bucket(label))
        for confusion, scale in zip(confusions, SCALES, strict=True):
            small, regrown = Preprocessing(scale).scaled_size(native, 0), padded
            for taps in filter(None, (taps_between(native, small), taps_between(small, native))):
                regrown = resizing.resample(regrown, *taps)
            confusion += count(regrown, label, region, 0.5, DEFAULT_WIDTHS, with_centrelines=False)[0].confusion
    names = ("dice", *(f"{name}_sensitivity" for name in BIN_NAMES))
    rows = [metrics.pixel_scores(confusion) for confusion in confusions]
    return [
        {"scale": round(scale, 3)} | {name: row[name] for name in names}
        for scale, row in zip(SCALES, rows, strict=True)
    ]


def suggest_scale(rows: list[metrics.Scores]) -> float:
    """The smallest scale that keeps 95% of every width bin."""
    return min(
        row["scale"] for row in rows if all(row[name] is None or row[name] >= KEPT for name in row if name != "scale")
    )
