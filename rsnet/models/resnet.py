"""A U-Net on ResNet-18's encoder (He et al., CVPR 2016), which can start from weights that were learnt on ImageNet."""

import re
from collections.abc import Mapping

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from jax import lax
from jaxtyping import Array, Float, PyTree

from rsnet import ops
from rsnet.models.layers import PRIOR_LOGIT, ConvNormRelu, DoubleConv, FeatureMap, MaxPool, head, side_logits, up_conv

_STAGE_WIDTHS = (64, 128, 256, 512, 512)
_TORCH_LAYERS = {"first": ("conv1", "bn1"), "second": ("conv2", "bn2"), "shortcut": ("downsample.0", "downsample.1")}
_TORCH_NORM = {"scale": "weight", "bias": "bias", "mean": "running_mean", "var": "running_var"}


class BasicBlock(nn.Module):
    """Two 3×3 layers beside a shortcut. With a stride, the shortcut is a 1×1 layer."""

    features: int
    stride: int = 1
    axis_name: str | None = None

    @nn.compact
    def __call__(self, x: FeatureMap, train: bool) -> FeatureMap:
        y = ConvNormRelu(self.features, self.axis_name, stride=self.stride, name="first")(x, train=train)
        y = ConvNormRelu(self.features, self.axis_name, relu=False, name="second")(y, train=train)
        if self.stride > 1:
            shortcut = ConvNormRelu(self.features, self.axis_name, relu=False, size=1, name="shortcut")
            x = shortcut(x[:, :: self.stride, :: self.stride], train=train)
        return nn.relu(x + y)


def _stem(pixels: FeatureMap, axis_name: str | None, train: bool) -> FeatureMap:
    """ResNet's first layer. It pools over 2×2 pixels where ResNet pools over 3×3. Call it from a compact module."""
    return MaxPool()(ConvNormRelu(_STAGE_WIDTHS[0], axis_name, size=7, stride=2, name="stem")(pixels, train=train))


def _stages(x: FeatureMap, count: int, axis_name: str | None, train: bool) -> list[FeatureMap]:
    """The outputs of ResNet's first stages, from that of its stem. Call it from a compact module."""
    outputs = []
    for stage, width in enumerate(_STAGE_WIDTHS[:count], 1):
        x = BasicBlock(width, 1 if stage == 1 else 2, axis_name, name=f"stage{stage}_0")(x, train)
        x = BasicBlock(width, 1, axis_name, name=f"stage{stage}_1")(x, train)
        outputs.append(x)
    return outputs


class Encoder(nn.Module):
    """ResNet-18's first three stages, as fixed features at a quarter, an eighth and a sixteenth of the size."""

    @nn.compact
    def __call__(self, images: Float[Array, "b h w 3"]) -> list[FeatureMap]:
        return _stages(_stem(images, None, train=False), 3, None, train=False)


class ResNetUNet(nn.Module):
    """ResNet's first stages under a narrow decoder. The stem, which is the first layer, is not trained.

    Attributes:
        num_classes: The number of logits per pixel.
        widths: The decoder's channels at a half of the image's size, a quarter, and so on. The encoder has as many
            stages as there are widths, so three widths leave out the last of ResNet-18's four.
        context: The channels of further, coarser levels below the encoder. Each doubles the distance from which a
            pixel is judged, at a small share of the cost of one of ResNet's stages.
        fold: The side of the pixel blocks that become channels before the first layer (space-to-depth).
        deep_supervision: Whether the coarser levels predict too. They are sown as `side_logits` in `intermediates`.
        axis_name: The mapped axis over which BatchNorm averages too, if any.
    """

    num_classes: int = 1
    widths: tuple[int, ...] = (16, 48, 64)
    context: tuple[int, ...] = ()
    fold: int = 1
    deep_supervision: bool = False
    axis_name: str | None = None

    @property
    def stride(self) -> int:
        """The height and width of an input must be multiples of this."""
        return self.fold * 2 ** (len(self.widths) + len(self.context) + 1)

    @nn.compact
    def __call__(self, images: Float[Array, "b h w c"], train: bool = False) -> Float[Array, "b h w num_classes"]:
        pixels = ops.fold(images, self.fold)
        # The decoder's finest level reads the pixels themselves, which costs far less than the stem's 64 channels.
        skips = [ConvNormRelu(self.widths[0], self.axis_name, name="detail")(ops.fold(pixels, 2), train=train)]
        # The stem's edge and colour filters suit any photo, and their gradient would take a fifth of a step on a CPU.
        x = lax.stop_gradient(_stem(pixels, self.axis_name, train))
        skips += _stages(x, len(self.widths), self.axis_name, train)
        x = self._with_context(skips.pop(), train) if self.context else skips.pop()

        for level, width in reversed(list(enumerate(self.widths))):
            x = up_conv(x, width, name=f"grow{level}")
            x = ConvNormRelu(width, self.axis_name, name=f"up{level}")(skips[level], x, train=train)
            if level and self.deep_supervision:
                logits = side_logits(x, level, self.num_classes, 2 * self.fold)
                self.sow("intermediates", "side_logits", logits + PRIOR_LOGIT)
        return head(x, self.num_classes, 2 * self.fold, "head", PRIOR_LOGIT)

    @nn.nowrap
    def _with_context(self, deepest: FeatureMap, train: bool) -> FeatureMap:
        """Joins the encoder's last output with that of a small U-Net on top of it."""
        x = ConvNormRelu(self.context[0], self.axis_name, size=1, name="context_in")(deepest, train=train)
        levels = []
        for level, width in enumerate(self.context):
            levels.append(x)
            x = DoubleConv(width, self.axis_name, name=f"context{level}")(MaxPool()(x), train=train)
        for level, skip in reversed(list(enumerate(levels))):
            x = skip + up_conv(x, skip.shape[3], name=f"context_grow{level}")
            x = ConvNormRelu(skip.shape[3], self.axis_name, name=f"context_up{level}")(x, train=train)
        return jnp.concatenate([deepest, x], axis=3)


def with_encoder(variables: PyTree, torch_weights: Mapping[str, np.ndarray]) -> PyTree:
    """Puts a ResNet-18's weights into an `Encoder`, or into that of a `ResNetUNet`.

    Args:
        variables: The network's variables.
        torch_weights: The arrays of a ResNet-18, by the names that torchvision and timm give them.

    Raises:
        ValueError: If an array is missing or has another shape.
    """
    flat = traverse_util.flatten_dict(variables, sep="/")
    for path, fresh in flat.items():
        if match := re.fullmatch(r"\w+/(?:stem|stage(\d)_(\d)/(\w+))/(?:conv|norm)/(\w+)", path):
            stage, block, layer, leaf = match.groups()
            prefix, (conv, norm) = f"layer{stage}.{block}." if stage else "", _TORCH_LAYERS[layer or "first"]
            name = f"{prefix}{conv}.weight" if leaf == "kernel" else f"{prefix}{norm}.{_TORCH_NORM[leaf]}"
            if name not in torch_weights:
                raise ValueError(f"it has no {name}")
            weights = torch_weights[name].astype(np.float32)
            flat[path] = weights.transpose(2, 3, 1, 0) if leaf == "kernel" else weights
            if flat[path].shape != fresh.shape:
                raise ValueError(f"its {name} has the shape {flat[path].shape}, and the network needs {fresh.shape}")
    return traverse_util.unflatten_dict(flat, sep="/")
