"""Finds labels that do not lie on their photo's structures, as swapped, shifted or mirrored ones do not."""

import numpy as np

from rsnet.data import alignment, fact_cache, images
from rsnet.data.dataset import Dataset
from rsnet.runtime import files

# As a share of the set's median. In seven public sets, labels on another photo stayed below this.
SUSPECT_BELOW = 0.3
_LEAST_TYPICAL_CONTRAST = 0.2  # In those sets the median is near 1 or above, and chance gives about 0.05.


def rank(dataset: Dataset) -> dict[int, float]:
    """Each non-empty label's fit to its photo, the worst first.

    A fit is the photo's local contrast along the label, over the median of that in the set. So 1 is typical and 0 is
    chance, whether the structures are dark or bright. If the typical label itself is no better than chance, all fits
    are near 0.
    """
    drawn = [index for index, facts in enumerate(dataset.facts) if facts.label_pixels]

    def measure(index: int) -> float:
        return fact_cache.remember(f"contrast {dataset.fingerprint(index)}", lambda: _contrast(dataset, index))

    contrasts = np.array(files.map_all(measure, drawn))
    typical = np.median(contrasts) if drawn else 0
    fits = contrasts / (typical if abs(typical) > _LEAST_TYPICAL_CONTRAST else np.copysign(1, typical))
    return {drawn[place]: float(fits[place]) for place in np.argsort(fits)}


def _contrast(dataset: Dataset, index: int) -> float:
    """How much brighter the photo is on the label than beside it, in units of the photo's own texture."""
    example = dataset[index]
    photo, label = alignment.fine_detail(images.conform(example.photo)[..., 1]), alignment.fine_detail(example.label)
    weights = label * np.abs(label)
    return float(np.vdot(photo, weights) / max(np.abs(weights).sum() * np.abs(photo).mean(), 1e-9))
