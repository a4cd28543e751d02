import contextlib
import itertools

import jax
import numpy as np
from hypothesis import strategies
from PIL import Image
from scipy import ndimage

TINY = {
    "model.widths": (8, 16),
    "train.crop": 32,
    "train.batch": 4,
    "train.steps": 6,
    "train.validations": 2,
    "train.log_every": 3,
}
# Few shapes, because each one compiles; they straddle the 32-pixel word.
SHAPES = [(1, 1), (1, 9), (33, 47), (70, 31)]


@contextlib.contextmanager
def quick_compiling():
    """For large programs that run only a few times, on tiny inputs."""
    jax.config.update("jax_disable_most_optimizations", True)
    try:
        yield
    finally:
        jax.config.update("jax_disable_most_optimizations", False)


def flags(overrides):
    return [f"--config.{name}={value}" for name, value in overrides.items()]


def blobs(seed, shape, smoothness=2.0, share=0.4):
    field = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=shape), smoothness)
    return field > np.quantile(field, 1 - share)


masks = strategies.builds(
    blobs,
    strategies.integers(0, 10**6),
    strategies.sampled_from(SHAPES),
    strategies.floats(0, 9),
    strategies.floats(0.02, 0.98),
)


def edge_cases():
    for shape in SHAPES:
        dot = np.zeros(shape, bool)
        dot[-1, 0] = True
        yield from (np.zeros(shape, bool), np.ones(shape, bool), dot, ~dot)


def reference_distance(mask):
    return np.full(mask.shape, np.inf) if mask.all() else ndimage.distance_transform_edt(mask)


def reference_bins(mask, definition="disc", thin=3, thick=7):
    depth = reference_distance(mask)
    is_medium, is_thick = depth >= thin, depth > thick
    if definition == "disc":
        is_medium, is_thick = reference_distance(~is_medium) < thin, reference_distance(~is_thick) <= thick
    return mask * np.where(is_thick, 3, 1 + is_medium)


def save(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
    image.save(path, **options)
    return path


def photo(seed, shape=(40, 56)):
    return np.random.default_rng(seed).integers(0, 256, (*shape, 3), np.uint8)


def label(seed, shape=(40, 56)):
    return blobs(seed, shape, share=0.2)


def resnet_weights():
    """Random weights for ResNet-18's first three stages, by PyTorch's names."""
    random, layers = np.random.default_rng(0), {("conv1", "bn1"): (64, 3, 7, 7)}
    for stage, (before, width) in enumerate([(64, 64), (64, 128), (128, 256)], 1):
        for block, n in itertools.product((0, 1), (1, 2)):
            name, inputs = f"layer{stage}.{block}", before if (block, n) == (0, 1) else width
            layers[f"{name}.conv{n}", f"{name}.bn{n}"] = width, inputs, 3, 3
        if stage > 1:
            layers[f"layer{stage}.0.downsample.0", f"layer{stage}.0.downsample.1"] = width, before, 1, 1
    weights = {f"{conv}.weight": random.normal(0, 0.04, shape) for (conv, _), shape in layers.items()}
    for (_, norm), shape in layers.items():
        for name in ("weight", "bias", "running_mean", "running_var"):
            weights[f"{norm}.{name}"] = random.uniform(0.5, 1, shape[0])
    return {name: array.astype(np.float32) for name, array in weights.items()}
