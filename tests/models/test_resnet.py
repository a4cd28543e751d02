"""A ResNet-18's weights, as PyTorch stores them, give PyTorch's features."""

import jax
import numpy as np
import pytest
import safetensors.numpy
from helpers import resnet_weights
from scipy import signal

import rsnet
from rsnet.models import Architecture
from rsnet.models.fused import accelerated
from rsnet.models.resnet import Encoder
from rsnet.models.weights import initialise
from rsnet.training import specs

ARCHITECTURE = Architecture("resnet", (4, 4))
random = np.random.default_rng(0)


def reference(weights, x):
    """torchvision's ResNet up to `layer2`, on (channels, h, w), but for the 2×2 pooling."""

    def layer(x, conv, norm, stride=1):
        kernel = weights[f"{conv}.weight"]
        padded = np.pad(x, [(0, 0)] + 2 * [(kernel.shape[2] // 2,) * 2])
        y = np.concatenate([signal.correlate(padded, own, "valid") for own in kernel])[:, ::stride, ::stride]
        scale, shift, mean, var = (
            weights[f"{norm}.{n}"][:, None, None] for n in ("weight", "bias", "running_mean", "running_var")
        )
        return (y - mean) / np.sqrt(var + 1e-5) * scale + shift

    x = layer(x, "conv1", "bn1", 2).clip(0)
    x = x.reshape(64, -1, 2, x.shape[2] // 2, 2).max(axis=(2, 4))
    for block, stride in (("layer1.0", 1), ("layer1.1", 1), ("layer2.0", 2), ("layer2.1", 1)):
        y = layer(layer(x, f"{block}.conv1", f"{block}.bn1", stride).clip(0), f"{block}.conv2", f"{block}.bn2")
        x = (y + (x if stride == 1 else layer(x, f"{block}.downsample.0", f"{block}.downsample.1", 2))).clip(0)
    return x


@pytest.mark.parametrize("fused", [False, True])
def test_the_encoder_gives_pytorchs_features(tmp_path, fused):
    weights, image = resnet_weights(), jax.numpy.array(random.normal(size=(1, 16, 24, 3)))
    safetensors.numpy.save_file(weights, tmp_path / "resnet.safetensors")
    variables = specs.load_encoder(tmp_path / "resnet.safetensors", ARCHITECTURE.initialise(0))

    @jax.jit
    def features(variables):
        with accelerated(fused):
            _, sown = ARCHITECTURE.build().apply(variables, image, capture_intermediates=True)
        return sown["intermediates"]["stage2_1"]["__call__"][0][0].transpose(2, 0, 1)

    expected = reference(weights, np.array(image[0]).transpose(2, 0, 1))
    np.testing.assert_allclose(features(variables), expected, atol=1e-3)
    alone = specs.load_encoder(tmp_path / "resnet.safetensors", initialise(Encoder(), 0, image))
    np.testing.assert_allclose(jax.jit(Encoder().apply)(alone, image)[1][0].transpose(2, 0, 1), expected, atol=1e-3)


@pytest.mark.parametrize(("context", "sees_far"), [((), False), ((4, 4), True)])
def test_context_levels_let_a_pixel_see_farther(context, sees_far):
    architecture = Architecture("resnet", (4,), args={"context": context})
    images = np.repeat(random.normal(size=(1, 16, 160, 3)), 2, axis=0).astype(np.float32)
    images[1, :, 64:] += 5
    logits = jax.jit(architecture.logits)(architecture.initialise(0), images)[:, :, :8]
    assert (logits[0] != logits[1]).any() == sees_far


def test_context_must_fit_the_network():
    for name, context, message in (
        ("resnet", (4,) * 6, "at most 8"),
        ("resnet", 4, "whole"),
        ("unet", (4,), "context"),
    ):
        with pytest.raises(rsnet.RsnetError, match=message):
            Architecture(name, (4, 4, 4), args={"context": context})


def test_another_file_or_network_is_refused(tmp_path, vessels):
    (tmp_path / "text").write_text("not weights")
    safetensors.numpy.save_file({"conv1.weight": np.zeros((64, 1, 7, 7), np.float32)}, tmp_path / "other")
    for name in ("text", "other"):
        with pytest.raises(rsnet.RsnetError, match="not the safetensors file of a ResNet-18"):
            specs.load_encoder(tmp_path / name, ARCHITECTURE.initialise(0))
    with pytest.raises(rsnet.RsnetError, match=r"needs model\.name to be resnet"):
        rsnet.train("base", vessels, tmp_path / "run", {"train.init_encoder": "file"})
