import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from rsnet.errors import RsnetError
from rsnet.pipeline.augment import Crop
from rsnet.runtime import settings
from rsnet.training import losses


def objective(changes):
    return losses.Objective.from_config(settings.load("base", {"loss": changes}).loss)


def random_batch(classes):
    rng, shape = np.random.default_rng(0), (2, 8, 8, classes)
    labels = (rng.random(shape) < np.linspace(0.4, 0.05, classes)).astype(np.float32)
    valid = (rng.random((*shape[:3], 1)) < 0.7).astype(np.float32)
    return rng.normal(size=shape).astype(np.float32), Crop(
        None, labels, valid, labels * (rng.random(shape) < 0.5), labels
    )


def on_skeleton(logits, labels, valid, skeleton, power=1):
    assert logits.shape == labels.shape == valid.shape == skeleton.shape
    return (logits**power * skeleton).mean()


def per_pixel(logits, labels, valid):
    return logits - labels


@pytest.mark.parametrize("name", losses.BUILT_IN)
def test_each_loss_has_a_gradient_that_closes_a_gap_and_skips_ignored_pixels(name):
    line, valid = np.zeros((1, 24, 24, 2), np.float32), np.ones((1, 24, 24, 1), np.float32)
    line[0, 12, :, 0], line[0, :, 3, 1], valid[0, :4] = 1, 1, 0
    batch, loss = Crop(None, line, valid, line, line), objective({"bce": 0, "dice": 0, name: 1})
    perfect = 12 * line - 6 + np.random.default_rng(0).normal(0, 0.01, line.shape)
    broken = perfect.copy()
    broken[0, 12, 8:16, 0] = -1
    evaluate = jax.jit(jax.value_and_grad(lambda logits: loss(logits, batch)[0]))
    value, gradient = jax.device_get(evaluate(broken))
    assert value > evaluate(perfect)[0] and (gradient[0, 12, 8:16, 0] < 0).all() and not gradient[0, :4].any()


def test_cross_entropy_and_its_gradient_are_optaxs():
    logits, labels = jnp.array([-200, -9, -0.3, 0, 0, 2, 200.0]), jnp.array([1, 0, 0.4, 0, 1, 1, 0])
    ours, theirs = (
        jax.jit(jax.vmap(jax.value_and_grad(loss)))(logits, labels)
        for loss in (losses.cross_entropy, optax.sigmoid_binary_cross_entropy)
    )
    np.testing.assert_allclose(ours, theirs, atol=1e-6)


@pytest.mark.parametrize("classes", [1, 3])
def test_the_sum_matches_numpy_with_dice_for_each_class(classes):
    logits, batch = random_batch(classes)
    extra = {"own": {"name": f"{__name__}:on_skeleton", "weight": 0.5, "args": {"power": 2}}}
    total, logged = jax.jit(objective({"bce": 2, "thin_weight": 4, "extra": extra}))(logits, batch)
    kept = batch.valid[..., 0] > 0
    p, y, thin = 1 / (1 + np.exp(-logits[kept])), batch.label[kept], batch.thin[kept]
    bce = -((1 + 3 * thin) * (y * np.log(p) + (1 - y) * np.log(1 - p))).mean()
    dice, own = (2 * (p * y).sum(0) / (p + y).sum(0)).mean(), (logits**2 * batch.skeleton).mean()
    assert total == pytest.approx(2 * bce + 1 - dice + 0.5 * own, abs=1e-4)
    assert logged == pytest.approx({"soft_dice": dice, "own": own}, abs=1e-4)


def test_marks_are_found_only_for_losses_that_use_them():
    own = {"extra": {"own": {"name": f"{__name__}:on_skeleton"}}}
    changes = [{}, {"cl_dice": 1}, {"thin_weight": 2}, {"skeleton_recall": 1}, own]
    assert [objective(change).needs_marks for change in changes] == [False, False, True, True, True]


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"name": f"{__name__}:per_pixel"}, r"loss.extra.own must return a scalar.*\(2, 8, 8, 1\)"),
        ({"name": f"{__name__}:per_pixel", "args": {"gamma": 2}}, "unexpected keyword argument 'gamma'"),
        ({"name": f"{__name__}:on_skeleton", "args": {"power": "two"}}, r"failed at .*test_losses.py, line \d+"),
        ({"name": "optax:l2_loss"}, r"cannot call optax:l2_loss\(logits, labels, valid\)"),
        ({"name": "cl_dise"}, "Did you mean 'cl_dice'"),
        ({"weight": 1}, "has no name"),
    ],
)
def test_a_loss_that_breaks_its_contract_is_named(entry, message):
    with pytest.raises(RsnetError, match=message):
        jax.eval_shape(objective({"extra": {"own": entry}}), *random_batch(1))
