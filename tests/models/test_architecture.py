"""The seam for a user's own network."""

import dataclasses
import json

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rsnet.errors import RsnetError
from rsnet.models import Architecture
from rsnet.runtime import plugins

IMAGES = np.random.default_rng(0).normal(size=(2, 8, 12, 3)).astype(np.float32)


class Net(nn.Module):
    num_classes: int
    sizes: tuple[int, ...] = (4,)
    outputs: int = 0
    stride: int = 2
    collection: str = "intermediates"

    @nn.compact
    def __call__(self, images, train):
        x = nn.BatchNorm(not train)(nn.Conv(self.sizes[0], (3, 3), strides=2)(images))
        x = nn.Dropout(0.5, deterministic=not train)(x).repeat(2, axis=1).repeat(2, axis=2)
        self.sow(self.collection, "features", x)
        if train:
            self.sow("intermediates", "side_logits", nn.Dense(self.num_classes)(x))
        return nn.Conv(self.outputs or self.num_classes, (1, 1))(x)


@pytest.fixture(autouse=True)
def own_networks(monkeypatch):
    find, own = plugins.find, {"lab:Net": Net, "lab:dict": dict, "lab:Dense": lambda num_classes: nn.Dense(1)}
    monkeypatch.setattr(plugins, "find", lambda name, *rest: own.get(name) or find(name, *rest))


def test_an_architecture_is_hashable_and_survives_json():
    architecture = Architecture("lab:Net", args={"sizes": (5, 6)})
    stored = json.loads(json.dumps(dataclasses.asdict(architecture))) | {"widths": ()}
    assert {architecture: 1}[Architecture(**stored)] and architecture != Architecture("lab:Net", args={"sizes": (5,)})
    assert architecture.build().sizes == (5, 6)


def test_a_users_network_is_folded_and_gets_its_dropout_key():
    architecture = Architecture("lab:Net", (16, 32), fold=2, num_classes=2)
    architecture.check_crop(12)
    variables = architecture.initialise(0)
    assert architecture.stride == 4 and variables["params"]["Conv_0"]["kernel"].shape == (3, 3, 12, 4)
    train = jax.jit(architecture.training_logits)
    (first, side), updated = train(variables, IMAGES, jax.random.key(0))
    again, other = (train(variables, IMAGES, jax.random.key(seed))[0][0] for seed in (0, 1))
    assert (
        first.shape == side.shape == (2, 8, 12, 2) and np.array_equal(first, again) and not np.array_equal(first, other)
    )
    assert list(updated) == ["batch_stats"] and np.any(updated["batch_stats"]["BatchNorm_0"]["mean"])
    odd = jax.eval_shape(architecture.logits, variables, IMAGES[:, :7, :9].astype(jnp.bfloat16))
    assert odd.shape == (2, 7, 9, 2) and odd.dtype == jnp.float32


@pytest.mark.parametrize(
    ("fields", "crop", "cause"),
    [
        ({"name": "unte"}, 8, "Did you mean 'unet'"),
        ({"name": "unet", "widths": (4,) * 8, "fold": 2}, 8, "at most 7 levels"),
        ({"name": "lab:dict"}, 8, "not a flax.linen.Module"),
        ({"name": "lab:Dense"}, 8, "net\\(images, train=...\\).*unexpected keyword argument 'train'"),
        ({"args": {"depth": 2}}, 8, "check model.args.*'depth'"),
        ({"args": {"sizes": print}}, 8, "only numbers, strings"),
        ({"args": {"outputs": 2}}, 8, r"returned shape \(2, 8, 8, 2\), not logits of shape \(2, 8, 8, 1\)"),
        ({"args": {"outputs": 1}, "fold": 2}, 8, "input.mode to native"),
        ({"args": {"stride": 1}}, 7, "`stride`"),
        ({"args": {"collection": "losses"}}, 8, "'losses' grows"),
        ({}, 7, "multiple of 2 for this model, such as 8"),
    ],
)
def test_a_broken_contract_gets_a_message(fields, crop, cause):
    with pytest.raises(RsnetError, match=cause):
        Architecture(**{"name": "lab:Net"} | fields).check_crop(crop)
