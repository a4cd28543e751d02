import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import ndimage, signal

from rsnet.models import NETWORKS, Architecture, convolution, fused, heads, winograd
from rsnet.models.blocks import ConvNormRelu
from rsnet.models.features import Features
from rsnet.runtime import settings

random = np.random.default_rng(0)


def normal(*shape):
    return jnp.asarray(random.normal(size=shape), jnp.float32)


def test_the_papers_network_has_its_parameter_count():
    config = settings.load("vessels/paper")
    variables = Architecture(config.model.name, config.model.widths).initialise(0)
    assert sum(leaf.size for leaf in jax.tree.leaves(variables["params"])) == 1_942_577


@pytest.mark.parametrize("name", NETWORKS)
def test_contract(name):
    """Full-size float32 logits, a gradient for every weight, and predictions that ignore the rest of the batch."""
    architecture = Architecture(name, (4, 6, 8), fold=2, deep_supervision=True)
    network, variables, images = architecture.build(), architecture.initialise(0), normal(2, 16, 24, 3)
    predict = jax.jit(network.apply)
    logits = predict(variables, images)
    assert logits.shape[:3] == (2, 16, 24) and logits.dtype == jnp.float32
    assert jax.eval_shape(predict, variables, images.astype(jnp.bfloat16)).dtype == jnp.float32
    np.testing.assert_allclose(predict(variables, images.at[1].set(0))[0], logits[0], atol=1e-6)

    def loss(params):
        return jnp.sin(network.apply(variables | {"params": params}, images, True, mutable=["batch_stats"])[0]).sum()

    assert all(np.abs(leaf).max() > 0 for leaf in jax.tree.leaves(jax.jit(jax.grad(loss))(variables["params"])))


@pytest.mark.parametrize("factor", [2, 8])
def test_side_outputs_are_enlarged_linearly(factor):
    plane = normal(2, 5, 7, 1)
    expected = ndimage.zoom(plane, (1, factor, factor, 1), order=1, mode="grid-constant", grid_mode=True)
    np.testing.assert_allclose(heads.enlarge(plane, factor), expected, atol=1e-5)


def test_a_block_is_convolution_batch_norm_and_relu():
    x, kernel, gain, bias = normal(2, 6, 8, 3), normal(3, 3, 3, 4), normal(4), normal(4)
    variables = {
        "params": {"kernel": kernel, "scale": gain, "bias": bias},
        "batch_stats": {"mean_and_variance": jnp.ones((2, 4))},
    }
    result, updated = ConvNormRelu(4).apply(
        variables, [Features(x[..., :1]), Features(x[..., 1:])], True, mutable=["batch_stats"]
    )
    padded = np.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)))
    z = np.concatenate([signal.correlate(padded, kernel[None, ..., out], "valid") for out in range(4)], axis=3)
    mean, variance = z.mean(axis=(0, 1, 2)), z.var(axis=(0, 1, 2))
    np.testing.assert_allclose(
        result.compute(), np.maximum((z - mean) / np.sqrt(variance + 1e-5) * gain + bias, 0), atol=1e-5
    )
    np.testing.assert_allclose(
        updated["batch_stats"]["mean_and_variance"], 0.9 + 0.1 * np.stack([mean, variance]), rtol=1e-5
    )


def test_early_pooling_equals_pooling_after_the_activation():
    features = Features(normal(2, 6, 8, 4), jnp.array([1.0, -2, 0.5, -1]), normal(4), relu=True)
    early = jax.value_and_grad(lambda f: jnp.sin(f.pooled().compute()).sum())(features)
    late = jax.value_and_grad(lambda f: jnp.sin(f.compute().reshape(2, 3, 2, 4, 2, 4).max(axis=(2, 4))).sum())(features)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), early, late)


@pytest.mark.parametrize(
    ("shape", "side", "channels"),
    [((2, 12, 20), 3, (8, 17)), ((1, 4, 4), 3, (9,)), ((2, 6, 8), 3, (8,)), ((3, 5, 4), 1, (8,))],
)
def test_cpu_training_convolutions_match_scipy_and_its_transposes(shape, side, channels):
    inputs, kernels = [normal(*shape, c) for c in channels], [normal(side, side, c, 5) for c in channels]
    assert winograd.suits(inputs[0], kernels[0]) == (shape[1] % 4 == 0)
    cotangent = normal(*shape, 5)

    def with_gradients(inputs, kernels):
        output, pull_back = jax.vjp(convolution.convolve_arrays, inputs, kernels)
        return output, *(jnp.concatenate(parts, axis) for parts, axis in zip(pull_back(cotangent), (3, 2), strict=True))

    def padded(x):
        return np.pad(np.float64(x), ((0, 0), (side // 2,) * 2, (side // 2,) * 2, (0, 0)))

    x, kernel = padded(np.concatenate(inputs, 3)), np.concatenate(kernels, 2)
    expected = (
        np.concatenate([signal.correlate(x, kernel[None, ..., k], "valid") for k in range(5)], 3),
        np.concatenate(
            [signal.correlate(padded(cotangent), kernel[None, ::-1, ::-1, c], "valid") for c in range(sum(channels))], 3
        ),
        np.stack([signal.correlate(x, np.float64(cotangent[..., k, None]), "valid")[0] for k in range(5)], 3),
    )
    for found, wanted in zip(jax.jit(with_gradients)(inputs, kernels), expected, strict=True):
        np.testing.assert_allclose(found, wanted, atol=2e-5 * wanted.std())


@pytest.mark.parametrize(("side", "width"), [(3, 24), (1, 1)])
def test_pallas_kernels_match_xla(side, width):
    """In Pallas's interpreter, on sizes that fill neither a strip nor the lanes."""
    sources = [
        Features(normal(2, 18, 34, 20), normal(20), normal(20), relu=True),
        Features(normal(2, 9, 17, 64), shift=normal(16), folded=True),
        Features(normal(2, 18, 34, 3)),
        Features(normal(2, 18, 34, 4), relu=True),
    ]
    kernel, cotangent = (
        normal(side, side, 43, width),
        (normal(2, 18, 34, width), normal(2, width) if side == 3 else None),
    )

    def with_gradients(convolve):
        result, pull_back = jax.vjp(lambda s, k: convolve(s, k, side == 3), sources, kernel)
        return result, pull_back(cotangent)

    expected, found = (jax.jit(with_gradients, static_argnums=0)(f) for f in (convolution.with_xla, fused.with_pallas))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5 * np.abs(b).max()), found, expected)
