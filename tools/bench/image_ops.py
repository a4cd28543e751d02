"""Width bins, skeleton, scores and resizing of one HRF image."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import cv2
import jax
import jax.numpy as jnp
import numpy as np
from PIL import Image
from scipy import ndimage
from skimage import morphology
from sklearn.metrics import roc_auc_score

import rsnet
from bench.timing import Rows, hrf_photo, median_ms, once
from rsnet import ops


def _scipy_bins(label: np.ndarray) -> np.ndarray:
    distance = ndimage.distance_transform_edt
    depth = distance(label)
    return label * np.where(distance(depth <= 7) <= 7, np.uint8(3), np.uint8(1) + (distance(depth < 3) < 3))


def opencv_bins(label: np.ndarray) -> np.ndarray:
    """One exact transform and two dilations by a disc, which is faster than three transforms."""
    depth = cv2.distanceTransform(label.view(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_PRECISE)
    squared = (np.mgrid[-7:8, -7:8] ** 2).sum(axis=0)
    thick = cv2.dilate((depth > 7.01).view(np.uint8), (squared <= 49).view(np.uint8))
    medium = cv2.dilate((depth > 2.99).view(np.uint8), (squared[5:-5, 5:-5] < 9).view(np.uint8))
    return label * np.maximum(1 + medium, 3 * thick)


def reference_scores(
    probability: np.ndarray, label: np.ndarray, bin_widths: Callable[[np.ndarray], np.ndarray] = _scipy_bins
) -> list[float]:
    """With `skeletonize`, which is much faster than the `thin` that rsnet equals."""
    mask, bins = probability >= 0.5, bin_widths(label)
    covered = [other[morphology.skeletonize(own)].mean() for own, other in ((label, mask), (mask, label))]
    dice = 2 * (mask & label).sum() / (mask.sum() + label.sum())
    area = roc_auc_score(label.ravel(), probability.ravel())
    return [dice, *(mask[bins == index].mean() for index in (1, 2, 3)), 2 * np.prod(covered) / np.sum(covered), area]


def all_ops(data: Path) -> Rows:
    photo, label = hrf_photo(data), np.asarray(Image.open(data / "HRF/manual1/01_h.tif")) > 127
    noise = np.random.default_rng(0).standard_normal(label.shape, np.float32)
    probability = 1 / (1 + np.exp(5 - cv2.GaussianBlur(10 * label + 6 * noise, (0, 0), 2)))
    device_photo, device_label, pillow_photo = jnp.asarray(photo), jnp.asarray(label), Image.fromarray(photo)
    names = ("dice", "thin_sensitivity", "medium_sensitivity", "thick_sensitivity", "cl_dice", "auc")
    # Each work's contenders, the numbers that are compared, and how closely they must agree.
    cases: dict[str, tuple[dict[str, Callable[[], Any]], Callable[[np.ndarray], Any], float]] = {
        "Width bins of an HRF label": (
            {"rsnet": lambda: ops.width_bins(device_label), "OpenCV": lambda: opencv_bins(label)},
            lambda bins: np.bincount(bins.ravel()),
            0,
        ),
        "Skeleton of an HRF label": (
            {
                "rsnet": lambda: ops.skeletonize(device_label),
                "skimage skeletonize": lambda: morphology.skeletonize(label),
            },
            np.sum,
            0.05,
        ),
        "All scores of an HRF image": (
            {
                "rsnet": lambda: list(map(rsnet.score(probability, label).get, names)),
                "SciPy, skimage, sklearn": lambda: reference_scores(probability, label),
            },
            np.asarray,
            0.01,
        ),
        "Resize an HRF photo to 876×584": (
            {
                "rsnet": lambda: ops.resize(device_photo, (584, 876)),
                "Pillow": lambda: pillow_photo.resize((876, 584), Image.Resampling.BILINEAR),
            },
            lambda small: small.mean(axis=(0, 1)),
            0.005,
        ),
    }
    warmed = {
        (name, who): once(lambda w=work: np.asarray(w()))
        for name, case in cases.items()
        for who, work in case[0].items()
    }
    for name, (contenders, digest, tolerance) in cases.items():
        for who, work in contenders.items():
            result, first = warmed[name, who]
            ms = median_ms(work, jax.block_until_ready)
            yield {
                "work": name,
                "who": who,
                "ms": ms,
                "first_s": first,
                "check": digest(result).tolist(),
                "tolerance": tolerance,
            }
