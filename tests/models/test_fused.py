"""The fused forms equal the plain layers, in values and in gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import signal

from rsnet.models import NETWORKS, Architecture
from rsnet.models.fused import accelerated, convolution, pallas, winograd
from rsnet.models.fused.deferred import Deferred, max_pool

random = np.random.default_rng(0)


def normal(*shape):
    return jax.device_put(random.normal(size=shape).astype(np.float32))


def quickly(function):
    return jax.jit(function, compiler_options={"xla_backend_optimization_level": 0})


def assert_close(found, expected, share):
    """Each array is within `share` of its largest value."""
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(np.float32(a), np.float32(b), atol=share * np.abs(np.float32(b)).max())


@pytest.mark.parametrize("name", NETWORKS)
def test_a_fused_network_equals_the_plain_one(name):
    architecture = Architecture(name, (8, 4), fold=2, deep_supervision=True, num_classes=2, channels=1)
    network, images = architecture.build(), normal(2, 8, 16, 1)
    # Scales of either sign, and statistics that are not the defaults.
    variables = jax.tree.map(lambda leaf: np.asarray(normal(*leaf.shape)) / 2, architecture.shapes())
    variables["batch_stats"] = jax.tree.map(np.abs, variables["batch_stats"])

    def run(params, is_fused):
        with accelerated(is_fused):
            logits, updated = network.apply(variables | {"params": params}, images, True, mutable=True)
            prediction = network.apply(variables, images)
        outputs = logits, *updated["intermediates"]["side_logits"]
        return sum(jnp.sin(output).sum() for output in outputs), (outputs, updated["batch_stats"], prediction)

    both = quickly(lambda params: [jax.grad(run, has_aux=True)(params, is_fused) for is_fused in (True, False)])
    assert_close(*both(variables["params"]), share=2e-4)


def test_early_pooling_equals_pooling_after_the_activation():
    features = Deferred(normal(2, 6, 8, 4), jnp.array([1.0, -2, 0.5, -1]), normal(4), relu=True)
    early = jax.value_and_grad(lambda f: jnp.sin(max_pool(f).compute()).sum())(features)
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
        Deferred(normal(2, 18, 34, 20), normal(20), normal(20), relu=True),
        Deferred(normal(2, 9, 17, 64), shift=normal(16), folded=True),
        Deferred(normal(2, 18, 34, 3)),
        Deferred(normal(2, 18, 34, 4), relu=True),
    ]
    kernel, cotangent = (
        normal(side, side, 43, width),
        (normal(2, 18, 34, width), normal(2, width) if side == 3 else None),
    )

    def with_gradients(convolve):
        result, pull_back = jax.vjp(lambda s, k: convolve(s, k, side == 3), sources, kernel)
        return result, pull_back(cotangent)

    expected, found = (
        jax.jit(with_gradients, static_argnums=0)(f)
        for f in (convolution.convolve_with_xla, pallas.convolve_with_pallas)
    )
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5 * np.abs(b).max()), found, expected)
