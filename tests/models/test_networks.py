"""One contract for every built-in network, as a plain Flax module."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import ndimage, stats

from rsnet.models import NETWORKS, Architecture, layers
from rsnet.models.unet import UNet
from rsnet.runtime import settings

IMAGES = jax.device_put(np.random.default_rng(0).normal(size=(2, 16, 32, 5)).astype(np.float32))


def quickly(function):
    """Compiles without optimising, which is most of the time that a tiny network takes."""
    return jax.jit(function, compiler_options={"xla_backend_optimization_level": 0})


def test_the_papers_network_has_its_parameter_count():
    config = settings.load("vessels/paper")
    for architecture in Architecture(config.model.name, config.model.widths), Architecture("rsnet.models.unet:UNet"):
        assert sum(leaf.size for leaf in jax.tree.leaves(architecture.shapes()["params"])) == 1_942_577


@pytest.mark.parametrize("name", NETWORKS)
def test_a_network_is_an_ordinary_flax_module(name):
    """Without pmap: full-size logits, derivatives both ways that agree, and no mixing of a batch's images."""
    architecture = Architecture(name, (4, 6), fold=2, num_classes=3, channels=5)
    network, variables = architecture.build(), architecture.initialise(0)
    for dtype in jnp.float32, jnp.bfloat16:
        logits = jax.eval_shape(network.apply, variables, IMAGES.astype(dtype))
        assert logits.shape == (2, 16, 32, 3) and logits.dtype == jnp.float32

    def loss(params):
        logits, _ = network.apply(variables | {"params": params}, IMAGES, train=True, mutable=["batch_stats"])
        return jnp.sin(logits).sum()

    @quickly
    def run(params):
        gradients = jax.grad(loss)(params)
        one_by_one = jax.vmap(lambda image: network.apply(variables, image[None])[0])(IMAGES)
        return gradients, jax.jvp(loss, (params,), (gradients,))[1], network.apply(variables, IMAGES), one_by_one

    gradients, slope, together, one_by_one = jax.device_get(run(variables["params"]))
    trained = {layer: own for layer, own in gradients.items() if layer != "stem"}
    assert all(np.abs(leaf).max() > 0 for leaf in jax.tree.leaves(trained))
    assert slope == pytest.approx(sum((leaf**2).sum() for leaf in jax.tree.leaves(gradients)), rel=1e-3)
    np.testing.assert_allclose(one_by_one, together, atol=1e-5)


def test_first_kernels_are_uniform_and_independent():
    architecture = Architecture("unet", (16, 16))
    plain = quickly(lambda key: architecture.build().init(key, jnp.zeros((1, 2, 2, 3))))(jax.random.key(0))
    kernels = []
    for variables in plain, architecture.initialise(0), architecture.initialise(1):
        params = variables["params"]
        kernels += [np.ravel(params[level]["second"]["conv"]["kernel"]) * 12 for level in ("down0", "down1", "up0")]
        assert 0.95 < np.abs(params["grow0"]["kernel"]).max() * 4 <= 1
    assert all(stats.kstest(kernel, stats.uniform(-1, 2).cdf).pvalue > 1e-3 for kernel in kernels)
    shifted = [np.roll(kernels[-1], by) for by in (1, 2, 16, 256)]
    assert np.abs(np.corrcoef(kernels + shifted) - np.eye(13)).max() < 0.08


@pytest.mark.parametrize("factor", [2, 8])
def test_side_outputs_are_upsampled_linearly(factor):
    expected = ndimage.zoom(IMAGES, (1, factor, factor, 1), order=1, mode="grid-constant", grid_mode=True)
    np.testing.assert_allclose(quickly(lambda x: layers.upsample(x, factor))(IMAGES), expected, atol=1e-5)


def test_batch_norm_averages_over_a_named_axis():
    variables = Architecture("unet", (4,), channels=5).initialise(0)

    def train(images, axis_name=None):
        return UNet(widths=(4,), axis_name=axis_name).apply(variables, images, train=True, mutable=["batch_stats"])[0]

    shared = quickly(jax.vmap(lambda images: train(images, "mine"), axis_name="mine"))(IMAGES[:, None])
    np.testing.assert_allclose(shared[:, 0], quickly(train)(IMAGES), atol=1e-5)
