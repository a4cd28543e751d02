"""ONNX files give what the model gives, or are refused."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import pytest
from scipy import ndimage

import rsnet
from rsnet.inference import onnx_model, onnx_translation
from rsnet.inference.model import Model
from rsnet.inference.onnx_graph import Graph
from rsnet.inference.spec import ModelSpec
from rsnet.models import NETWORKS, Architecture
from rsnet.pipeline.preprocessing import Preprocessing
from rsnet.runtime import plugins, settings

random = np.random.default_rng(0)


def resized(x, method):
    return jax.image.resize(x[:, ::2, ::2], x.shape, method)


def gated(x):
    return x * nn.sigmoid(nn.Dense(4)(x.mean(axis=(1, 2)) + x.max(axis=(1, 2))))[:, None, None]


def attended(x):
    tokens = nn.MultiHeadDotProductAttention(2)(x[:, ::32, ::32].reshape(1, -1, 4))
    return tokens[:, 1:].mean(axis=1)


ACTIVATIONS = nn.gelu, nn.silu, nn.elu, nn.selu, nn.leaky_relu, nn.softplus, nn.hard_swish, nn.softmax, jax.nn.mish
LAYERS = {
    "convolutions": [
        lambda x: nn.Conv(4, (3, 2), strides=(2, 3), kernel_dilation=(3, 2), feature_group_count=2)(x),
        lambda x: nn.Conv(4, (3, 3), padding="VALID", feature_group_count=4)(x),
        lambda x: nn.Conv(2, (5, 3), padding="REFLECT")(x),
        lambda x: nn.Conv(2, (3, 3), input_dilation=2, strides=3, padding=((-1, 2), (0, 1)))(x),
        lambda x: nn.ConvTranspose(3, (3, 4), (2, 3), kernel_dilation=(2, 1))(x),
        lambda x: nn.ConvTranspose(3, (2, 3), (4, 2), "VALID", transpose_kernel=True)(x),
    ],
    "pooling": [
        lambda x: nn.max_pool(x - 9, (3, 3), (2, 2), "SAME"),
        lambda x: nn.avg_pool(x, (3, 2), (1, 2), "SAME"),
        lambda x: nn.avg_pool(x, (3, 3), padding="SAME", count_include_pad=False),
        lambda x: nn.pooling.min_pool(x, (2, 2), (2, 2)),
        gated,
    ],
    "resizing": [
        *(lambda x, method=method: resized(x, method) for method in ("nearest", "bilinear", "cubic")),
        lambda x: jax.image.resize(x, (1, x.shape[1] // 4, x.shape[2] // 4, 4), "linear"),
        lambda x: jnp.repeat(jnp.repeat(x, 2, axis=1), 2, axis=2),
        lambda x: jnp.tile(jnp.pad(x, ((0, 0), (1, 2), (2, 0), (0, 0)), "edge")[:, ::-1, 3:-1], (1, 2, 1, 1)),
        lambda x: jnp.stack(jnp.split(jnp.roll(x, 3, axis=2), 2, axis=3), axis=1)[..., np.array([1, 0, 1])],
    ],
    "normalisation": [
        *(lambda x, norm=norm: norm()(x) for norm in (nn.LayerNorm, nn.RMSNorm, nn.InstanceNorm)),
        lambda x: nn.GroupNorm(2)(x),
        lambda x: nn.Dropout(0.5, deterministic=True)(nn.BatchNorm(use_running_average=True)(x)),
        attended,
    ],
    "activations": [
        *ACTIVATIONS,
        lambda x: nn.gelu(x, approximate=False),
        lambda x: nn.PReLU()(x),
        lambda x: jnp.where((x > 0) & (x != 1), jnp.clip(x, 0.1, 0.5) ** 3, jnp.abs(x) ** 0.3),
        lambda x: nn.remat(nn.Dense)(2)(x),
    ],
}


@pytest.mark.parametrize("kind", LAYERS)
def test_flax_layers_are_translated_with_their_options(kind):
    class Layers(nn.Module):
        @nn.compact
        def __call__(self, x):
            return [layer(x) for layer in LAYERS[kind]]

    images, network, g = random.standard_normal((1, 256, 128, 4), np.float32), Layers(), Graph()
    shapes = jax.eval_shape(network.init, jax.random.key(0), images)
    variables = jax.tree.map(lambda leaf: random.uniform(0.1, 1, leaf.shape).astype(np.float32), shapes)
    translator = onnx_model._translator(g, g.transpose("images", (0, 3, 1, 2)))
    outputs = translator.run(onnx_model._trace(lambda x: network.apply(variables, x), 4), "images")
    ends = [onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in ("images", *outputs)]
    session = onnxruntime.InferenceSession(g.to_model(ends[:1], ends[1:]).SerializeToString())
    expected = jax.jit(network.apply, compiler_options={"xla_backend_optimization_level": 0})(variables, images)
    for index, (found, wanted) in enumerate(zip(session.run(None, {"images": images}), expected, strict=True)):
        np.testing.assert_allclose(found, wanted, atol=1e-4 * np.abs(wanted).max(), strict=True, err_msg=str(index))


class Small(nn.Module):
    num_classes: int
    flaw: str = ""
    stride = 3

    @nn.compact
    def __call__(self, x, train):
        x = jnp.sort(x) if self.flaw == "sort" else x / len(range(x.shape[1])) if self.flaw == "size" else x
        x = nn.ConvTranspose(4, (3, 3), (3, 3))(nn.Conv(4, (3, 3), 3, kernel_dilation=2)(x))
        return nn.Dense(self.num_classes)(nn.tanh(x))


@pytest.fixture(autouse=True)
def own_network(monkeypatch):
    find = plugins.find
    monkeypatch.setattr(plugins, "find", lambda name, *rest: Small if name == "lab:Small" else find(name, *rest))


def make_model(architecture, members=1, **inputs):
    def draw(path, leaf):
        values = random.normal(size=leaf.shape).astype(np.float32) / max(np.prod(leaf.shape[:-1]), 4) ** 0.5
        return np.float32(1 + np.abs(values) if path[-1].key in ("var", "scale") else values)

    classes = tuple("abc"[: architecture.num_classes]) if architecture.num_classes > 1 else ()
    spec = ModelSpec(architecture, Preprocessing(channels=architecture.channels, **inputs), classes)
    weights = [jax.tree.map_with_path(draw, architecture.shapes()) for _ in range(members)]
    return Model(spec, weights, settings.read("base"))


def check_parity(model, path, capfd):
    inputs = model.spec.preprocessing
    graph = onnx.load(str(rsnet.export(model, path)))
    onnx.checker.check_model(graph, full_check=True)
    session = onnxruntime.InferenceSession(str(path))
    for size, has_fov in ((120, 101), True), ((97, 128), False):
        values = ndimage.gaussian_filter(random.normal(size=(*size, inputs.channels)), (1, 1, 0))
        region = np.hypot(*(np.indices(size) - 50)) < 45 if has_fov or inputs.fundus else np.ones(size, bool)
        photo = (np.clip(0.6 + values / 3, 0.3, 1) * region[..., None] * (2**inputs.bits - 1)).astype(
            f"uint{inputs.bits}"
        )
        probability, mask = session.run(None, {"image": photo, "fov": region} if has_fov else {"image": photo})
        expected = model.probabilities(photo, region)
        assert probability.shape == expected.shape and expected[region].std() > 0.002
        # Where resizing rounds a pixel the other way, a few probabilities move further.
        assert np.abs(probability - expected).mean() < 1e-4 and np.abs(probability - expected).max() < 0.02
        np.testing.assert_array_equal(mask, probability >= model.threshold)
    assert capfd.readouterr().err == ""
    return graph.graph


@pytest.mark.parametrize(
    "inputs",
    [
        {"contrast": "spread", "scale": 0.6, "bits": 16},
        {"contrast": "brightness", "scale": 0.5, "blur": True},
        {"contrast": "fixed", "scale": 0.37, "grow_back": "mask"},
        {"contrast": "local", "size": (64, 80)},
        {"contrast": "local", "diameter": 40, "max_diameter": 70, "fundus": True},
    ],
)
def test_onnx_carries_the_preprocessing(tmp_path, capfd, inputs):
    shape = {"channels": 5, "num_classes": 2} if "bits" in inputs else {"channels": 1} if "size" in inputs else {}
    model = make_model(Architecture("lab:Small", fold=2, **shape), members=2, **inputs)
    check_parity(dataclasses.replace(model, threshold=0.4, flips="size" in inputs), tmp_path / "a.onnx", capfd)


@pytest.mark.parametrize("name", NETWORKS)
def test_onnx_for_every_network(tmp_path, capfd, name):
    graph = check_parity(make_model(Architecture(name, (4, 6), 2, deep_supervision=True)), tmp_path / "a.onnx", capfd)
    branches = [inner for node in graph.node for attribute in node.attribute for inner in attribute.g.node]
    read = {name for node in (*graph.node, *branches) for name in node.input} | {"mask"}
    assert {node.output[0] for node in graph.node} | {constant.name for constant in graph.initializer} <= read
    assert sum(node.op_type == "Conv" for node in graph.node) == (
        14 if name == "resnet" else 7
    )  # A U-Net's side outputs would add two.


@pytest.mark.parametrize(
    ("flaw", "cause"), [("sort", "no translation for the operation sort"), ("size", "unknown size")]
)
def test_a_network_without_a_translation_is_refused(tmp_path, flaw, cause):
    with pytest.raises(rsnet.RsnetError, match=cause):
        rsnet.export(make_model(Architecture("lab:Small", args={"flaw": flaw})), tmp_path / "a.onnx")
    assert not list(tmp_path.iterdir())


def test_a_wrong_translation_is_never_written(tmp_path, monkeypatch):
    monkeypatch.setitem(onnx_translation._ELEMENTWISE, "tanh", "Sigmoid")
    with pytest.raises(rsnet.RsnetError, match="other logits"):
        rsnet.export(make_model(Architecture("lab:Small")), tmp_path / "a.onnx")
    assert not list(tmp_path.iterdir())
