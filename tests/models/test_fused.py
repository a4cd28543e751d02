"""The fused forms equal the plain layers, in values and in gradients."""

import re
import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import signal

from rsnet import parallel
from rsnet.models import NETWORKS, Architecture
from rsnet.models.fused import accelerated, convolution, cpu, winograd
from rsnet.models.fused.deferred import Deferred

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
    network, images = architecture.build(), normal(2, 2 * architecture.stride, 4 * architecture.stride, 1)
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


@pytest.mark.parametrize(
    ("shape", "side", "channels", "outputs"),
    [
        ((2, 12, 20), 3, (8, 17), 5),  # Winograd.
        ((1, 4, 4), 3, (9,), 5),
        ((2, 6, 8), 3, (3, 20), 16),  # Wide pixels of 4 and of 1, and of 2 for the gradient.
        ((1, 5, 7), 3, (2,), 3),
        ((2, 2, 3), 3, (9, 2), 4),  # Smaller than the kernel.
        ((3, 5, 4), 1, (8,), 5),
    ],
)
def test_cpu_convolutions_match_scipy_and_its_transposes(shape, side, channels, outputs):
    inputs, kernels = [normal(*shape, c) for c in channels], [normal(side, side, c, outputs) for c in channels]
    assert winograd.suits(inputs[0], kernels[0]) == (shape[1] % 4 == 0)
    cotangent = normal(*shape, outputs)

    def run(inputs, kernels):
        output, pull_back = jax.vjp(cpu.convolve, inputs, kernels)
        d_inputs, d_kernels = pull_back(cotangent)
        return cpu.convolve(inputs, kernels), output, jnp.concatenate(d_inputs, 3), jnp.concatenate(d_kernels, 2)

    def correlate(array, window):
        padded = np.pad(np.float64(array), ((0, 0), (side // 2,) * 2, (side // 2,) * 2, (0, 0)))
        return signal.correlate(padded, np.float64(window), "valid")

    x, kernel, gradient = np.concatenate(inputs, 3), np.concatenate(kernels, 2), np.asarray(cotangent)
    output = np.concatenate([correlate(x, kernel[None, ..., k]) for k in range(outputs)], 3)
    d_x = np.concatenate([correlate(gradient, kernel[None, ::-1, ::-1, c]) for c in range(sum(channels))], 3)
    d_kernel = np.stack([correlate(x, gradient[..., k, None])[0] for k in range(outputs)], 3)
    assert_close(quickly(run)(inputs, kernels), (output, output, d_x, d_kernel), share=1e-5)


def test_other_convolutions_are_left_to_flax():
    layers = [
        nn.Conv(4, (3, 3), **options)
        for options in ({}, {"strides": 2}, {"kernel_dilation": 2}, {"padding": "VALID"}, {"feature_group_count": 2})
    ]
    layers += [nn.Conv(4, (3, 3), mask=np.ones((3, 3, 4, 4)) / 2), nn.ConvTranspose(4, (2, 2), dtype=jnp.float32)]
    x = normal(1, 4, 4, 4)
    variables = [jax.tree.map(lambda s: normal(*s.shape), jax.eval_shape(f.init, jax.random.key(0), x)) for f in layers]

    def run(is_fused):
        with accelerated(is_fused):
            return [layer.apply(own, x) for layer, own in zip(layers, variables, strict=True)]

    assert_close(*quickly(lambda: (run(True), run(False)))(), share=1e-5)


@pytest.mark.parametrize(("side", "width", "dtype"), [(3, 24, "float32"), (1, 1, "float32"), (3, 16, "bfloat16")])
def test_pallas_kernels_match_xla(side, width, dtype):
    pallas = pytest.importorskip("rsnet.models.fused.pallas", exc_type=ImportError)
    """In Pallas's interpreter, on sizes that fill neither a strip nor the lanes."""

    def values(*shape):
        # In eighths, which bfloat16 scales and shifts exactly, so that both forms agree on where ReLU is active.
        return jax.device_put((random.integers(-8, 9, shape) / 8).astype(jnp.dtype(dtype if shape[1:] else "float32")))

    sources = [
        Deferred(values(2, 18, 34, 20), values(20), values(20), relu=True),
        Deferred(values(2, 9, 17, 64), shift=values(16), folded=True),
        Deferred(values(2, 18, 34, 3), relu=True),
    ]
    kernel = normal(side, side, 39, width)
    cotangent = values(2, 18, 34, width), normal(2, width) if side == 3 else None

    def with_gradients(convolve):
        result, pull_back = jax.vjp(lambda s, k: convolve(s, k, side == 3), sources, kernel)
        return result, pull_back(cotangent)

    both = quickly(lambda: list(map(with_gradients, (pallas.convolve_with_pallas, convolution.convolve_with_xla))))
    assert_close(*both(), share=1e-5 if dtype == "float32" else 0.03)


@pytest.mark.parametrize(
    ("has_tensor_cores", "has_triton", "dtype", "kernels"),
    [
        (True, True, "bfloat16", 11),
        (True, False, "bfloat16", 0),
        (False, True, "bfloat16", 0),
        (True, True, "float32", 0),
    ],
)
def test_a_gpu_step_lowers_with_the_kernels_that_it_can_run(monkeypatch, has_tensor_cores, has_triton, dtype, kernels):
    """Lowering for CUDA runs Pallas's Triton backend, and needs no GPU."""
    monkeypatch.setattr(parallel, "on_accelerator", lambda: True)
    monkeypatch.setattr(parallel, "has_bf16_tensor_cores", lambda: has_tensor_cores)
    if kernels and not convolution.has_triton():
        pytest.skip("this JAX has no Triton backend")
    if not has_triton:
        monkeypatch.setitem(sys.modules, "jax.experimental.pallas.triton", None)
    monkeypatch.setattr(convolution, "has_triton", convolution.has_triton.__wrapped__)
    architecture = Architecture("unet", (16, 64))

    def loss(params, variables, images):
        return architecture.training_logits(variables | {"params": params}, images, jax.random.key(0))[0][0].sum()

    def ten_steps(variables, batches):
        return jax.lax.scan(
            lambda params, x: (jax.grad(loss)(params, variables, x), None), variables["params"], batches
        )

    traced = jax.jit(ten_steps).trace(architecture.shapes(), jax.ShapeDtypeStruct((10, 1, 32, 32, 3), dtype))
    program = traced.lower(lowering_platforms=("cuda",)).as_text()
    # The six narrow layers have five distinct kernels forward, and six backward.
    assert program.count("__gpu$xla.gpu.triton") == kernels
    if kernels:
        # Every full-size layer is a kernel that normalises as it loads, so XLA neither activates nor joins them.
        assert not re.search(r"stablehlo\.(maximum|concatenate) .*x32x32x(16|32)x", program)
