import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization

from rsnet.errors import RsnetError
from rsnet.runtime import checkpoints, settings
from rsnet.runtime.workdir import Workdir
from rsnet.training import optimizers

PARAMS = {"a": np.ones((2, 3), np.float32), "b": np.arange(4, dtype=np.float32)}
SCHEDULE = optax.warmup_cosine_decay_schedule(0.004, 0.1, 3, 10)


def clipped(learning_rate, norm):
    return optax.chain(optax.clip_by_global_norm(norm), optax.sgd(learning_rate, momentum=0.5))


def configured(name="adamw", args=None, **changes):
    fields = {"steps": 10, "warmup": 0.3, "learning_rate": 0.1, "optimizer": name, "optimizer_args": args or {}}
    train = settings.load("base", {"train": fields | changes}).train
    return optimizers.Optimizer.from_config(train), train


def descend(optimizer, params, state, steps):
    update = jax.jit(lambda params, state: optimizer.update(params, jax.tree.map(jnp.cos, params), state))
    for _ in range(steps):
        params, state = update(params, state)
    return params, state


def descend_with_optax(reference, steps):
    def step(carry, _):
        updates, state = reference.update(jax.tree.map(jnp.cos, carry[0]), carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    return jax.jit(lambda: jax.lax.scan(step, (PARAMS, reference.init(PARAMS)), length=steps)[0])()


def assert_close(ours, theirs):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), ours, theirs)


@pytest.mark.parametrize(
    ("name", "args", "reference"),
    [
        ("adamw", {}, optax.adamw(SCHEDULE, b2=0.99, weight_decay=0.01)),
        ("optax:lion", {"weight_decay": 0.5}, optax.lion(SCHEDULE, weight_decay=0.5)),
        ("optax:lamb", {}, optax.lamb(SCHEDULE, weight_decay=0.01)),  # It scales layer by layer, so it cannot be flat.
        (f"{__name__}:clipped", {"norm": 0.5}, clipped(SCHEDULE, 0.5)),
    ],
)
def test_an_optimiser_moves_as_in_plain_optax(name, args, reference):
    optimizer, train = configured(name, args)
    params, _ = descend(optimizer, PARAMS, optimizer.init(PARAMS, train), 10)
    assert_close(params, descend_with_optax(reference, 10)[0])


def test_a_version_1_state_goes_on_where_it_stopped():
    reference = optax.adamw(SCHEDULE, b2=0.99, weight_decay=0.01)
    params, (adam, *_) = descend_with_optax(reference, 4)
    mu, nu = (np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)]) for tree in (adam.mu, adam.nu))
    stored = {"count": np.int32(4), "mu": mu, "nu": nu, "settings": np.float32([0.1, 3, 10, 0.01, 0.9])}
    optimizer, train = configured()
    state = serialization.from_state_dict(
        optimizer.init(params, train), serialization.to_state_dict(optimizers.upgrade(stored))
    )
    assert_close(descend(optimizer, params, state, 6)[0], descend_with_optax(reference, 10)[0])


@pytest.mark.parametrize(("name", "args"), [("optax:sgd", {}), ("optax:adafactor", {"min_dim_size_to_factor": 2})])
def test_any_optimiser_resumes_from_a_checkpoint(name, args, tmp_path):
    optimizer, train = configured(name, args)
    params, state = jax.device_get(descend(optimizer, PARAMS, optimizer.init(PARAMS, train), 2))
    folder = Workdir(tmp_path).checkpoints
    checkpoints.save(folder, checkpoints.Checkpoint(2, {"variables": params, "optimizer": state}))
    restored = checkpoints.fill(optimizer.init(PARAMS, train), checkpoints.restore(folder).state["optimizer"])
    assert_close(restored, state)


def test_runs_of_another_rate_or_length_share_compiled_code():
    assert len({configured()[0], configured(steps=50, learning_rate=1.0, warmup=0.0)[0]}) == 1
    assert configured()[0] != configured(args={"b1": 0.5})[0]


@pytest.mark.parametrize(
    ("name", "args", "message"),
    [
        ("optax:sgd", {"momentun": 0.9}, "unexpected keyword argument 'momentun'"),
        ("optax:constant_schedule", {}, "must return an optax optimiser"),
        ("optax:loin", {}, "cannot load optax:loin"),
        ("lion", {}, "Valid: adamw, module:attribute"),
    ],
)
def test_a_bad_optimiser_is_named(name, args, message):
    with pytest.raises(RsnetError, match=message):
        configured(name, args)
