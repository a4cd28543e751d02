"""Models that need no training and compile quickly, and photos that they segment exactly."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np

from rsnet.inference.model import Model
from rsnet.inference.spec import ModelSpec
from rsnet.models import Architecture
from rsnet.pipeline.preprocessing import Preprocessing
from rsnet.runtime import settings


class Darkness(nn.Module):
    """Class k is where channel k is dark, `shift` rows further down. A shift makes it sensitive to flips and seams."""

    num_classes: int
    shift: int = 0
    stride: int = 1

    @nn.compact
    def __call__(self, images, train=False):
        assert images.shape[1] % self.stride == images.shape[2] % self.stride == 0
        shifted = jnp.pad(images[:, self.shift :, :, : self.num_classes], ((0, 0), (0, self.shift), (0, 0), (0, 0)))
        return -shifted - self.param("level", nn.initializers.zeros, ())


def darkness_model(classes=(), args=None, **inputs):
    preprocessing = Preprocessing(**inputs)
    architecture = Architecture(
        "toy_models:Darkness", num_classes=max(len(classes), 1), channels=preprocessing.channels, args=args or {}
    )
    members = [{"params": {"level": np.float32(1.5)}}]
    return Model(ModelSpec(architecture, preprocessing, classes), members, settings.read("base"))


def lined(seed, shape=(70, 90)):
    """A rough grey surface with two dark lines, and their mask."""
    random, mask = np.random.default_rng(seed), np.zeros(shape, bool)
    row, column = random.integers(np.array(shape) // 4, np.array(shape) * 3 // 4)
    mask[row : row + 3, 5:-5] = mask[5:-5, column : column + 2] = True
    return (random.integers(140, 160, (*shape, 3)) - 100 * mask[..., None]).astype(np.uint8), mask
