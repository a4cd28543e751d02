"""One LSGAN step of the generator, the renderer and their discriminators."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree
from ml_collections import ConfigDict

from cracks.gan import generator, renderer
from cracks.gan.examples import Example
from cracks.gan.layers import Discriminator, Maps, blur
from rsnet import parallel
from rsnet.models.fused import accelerated
from rsnet.training import optimizers

_EMPTY_PATCH_WEIGHT = 0.02
_MOMENTUM = 0.5  # Adam's b1, as is usual for a GAN.


@dataclasses.dataclass(frozen=True)
class Networks:
    """The `model` section of a config."""

    coarse_widths: tuple[int, ...]
    fine_widths: tuple[int, ...]
    renderer_widths: tuple[int, ...]
    critic_widths: tuple[int, ...]  # Of the discriminators.
    dtype: str

    @classmethod
    def from_config(cls, model: Mapping[str, Any], dtype: str) -> "Networks":
        return cls(**{name: tuple(widths) for name, widths in model.items()}, dtype=dtype)

    @property
    def generator(self) -> Any:
        return generator.Generator(self.coarse_widths, self.fine_widths, self.dtype)

    @property
    def renderer(self) -> Any:
        return renderer.Renderer(self.renderer_widths, self.dtype)

    @property
    def discriminator(self) -> Any:
        return Discriminator(self.critic_widths)


@dataclasses.dataclass(frozen=True)
class LossWeights:
    """The `loss` section of a config. The adversarial losses have a weight of 1."""

    saturation: float
    thickness: float
    coverage: float
    containment: float
    paired: float
    photo: float
    features: float


class _Verdict(NamedTuple):
    """What a discriminator makes of a batch, at each of its scales."""

    scores: list[Maps]
    features: list[Maps]
    focus: Array  # The pixels where real and generated examples can differ.


def _weighted_mean(values: Array, weights: Array) -> Array:
    weights = jnp.broadcast_to(weights, values.shape)
    total, weight = parallel.mean(jnp.stack([(values * weights).mean(), weights.mean()]))
    return total / jnp.maximum(weight, 1e-6)


def _per_patch(focus: Array, like: Maps) -> Maps:
    """Weights that favour the patches with some of `focus` in them: elsewhere real and fake are the same."""
    batch, rows, columns, _ = like.shape
    blocks = focus.reshape(batch, rows, -1, columns, focus.shape[2] // columns)
    return jax.lax.stop_gradient(jnp.maximum(blocks.max(axis=(2, 4)), _EMPTY_PATCH_WEIGHT))[..., None]


def _least_squares(verdict: _Verdict, goal: float) -> Array:
    """The LSGAN loss, averaged over a discriminator's scales."""
    errors = [_weighted_mean((score - goal) ** 2, _per_patch(verdict.focus, score)) for score in verdict.scores]
    return jnp.mean(jnp.stack(errors))


def _hardened(margin: Array) -> Array:
    """0 or 1 like a real label, so that the discriminator cannot win on softness, with a sigmoid's gradient."""
    soft = jax.nn.sigmoid(1.5 * margin)
    return soft + jax.lax.stop_gradient((margin > 0) - soft)


@dataclasses.dataclass(frozen=True)
class GanStep:
    """Updates the two generators, of masks and of photos, and then a discriminator for each.

    The state holds the generators as `variables`, the `discriminators`, and an optimiser's state for both.
    """

    networks: Networks
    weights: LossWeights
    optimizer: optimizers.Optimizer

    @classmethod
    def from_config(cls, config: ConfigDict, dtype: str) -> "GanStep":
        optimizer = optimizers.Optimizer.from_config(config.train, b1=_MOMENTUM)
        return cls(Networks.from_config(config.model, dtype), LossWeights(**config.loss), optimizer)

    def discriminator_inputs(self, batch: Example, mask: Array, image: Array) -> dict[str, tuple[Array, Array]]:
        """What each discriminator sees, and its condition: the target stage's statistics, or the crack's colour."""
        detail = 3 * (image - blur(image, 3))
        photo = jnp.concatenate([image / 2, detail, batch.canvas.mask[..., None], batch.canvas.hole[..., None]], axis=3)
        signed_mask = 2 * mask[..., None] - 1
        return {
            "mask": (signed_mask.astype(self.networks.dtype), generator.encode(batch.growth.target_statistics)),
            "photo": (photo.astype(self.networks.dtype), batch.canvas.colour / 2),
        }

    def __call__(self, state: PyTree, batch: Example) -> tuple[PyTree, dict[str, Array]]:
        with accelerated():
            return self._update(state, batch)

    def _update(self, state: PyTree, batch: Example) -> tuple[PyTree, dict[str, Array]]:
        generators, discriminators = state["variables"], state["discriminators"]
        gradients, (mask, image, terms) = jax.grad(self._generator_loss, has_aux=True)(
            generators, discriminators, batch
        )
        generators, optimizer = self.optimizer.update(generators, gradients, state["optimizer"])
        gradients, more_terms = jax.grad(self._discriminator_loss, has_aux=True)(discriminators, batch, mask, image)
        discriminators, their_optimizer = self.optimizer.update(
            discriminators, gradients, state["discriminator_optimizer"]
        )
        updated = {
            "variables": generators,
            "optimizer": optimizer,
            "discriminators": discriminators,
            "discriminator_optimizer": their_optimizer,
        }
        return updated, terms | more_terms

    def _discriminate(self, discriminators: PyTree, batch: Example, mask: Array, image: Array) -> dict[str, _Verdict]:
        inputs = self.discriminator_inputs(batch, mask, image)
        focus = {"mask": mask, "photo": batch.canvas.hole}
        outputs = {name: self.networks.discriminator.apply(discriminators[name], *inputs[name]) for name in inputs}
        return {name: _Verdict(scores, features, focus[name]) for name, (scores, features) in outputs.items()}

    def _generator_loss(self, generators: PyTree, discriminators: PyTree, batch: Example) -> tuple[Any, ...]:
        coarse, fine = self.networks.generator.apply(generators["generator"], batch.growth)
        image = self.networks.renderer.apply(generators["renderer"], batch.canvas)
        mask = jnp.maximum(_hardened(fine.margin(batch.growth.distance)), batch.growth.source) * batch.inside
        fake = self._discriminate(discriminators, batch, mask, image)
        real = self._discriminate(discriminators, batch, batch.canvas.mask, batch.image)
        adversarial = {f"{name}_generator": _least_squares(fake[name], 1) for name in fake}
        terms = _shape_losses(batch, coarse, fine, mask)
        terms |= _photo_losses(batch, image, fake["photo"].features, real["photo"].features)
        loss = sum(adversarial.values()) + sum(getattr(self.weights, name) * term for name, term in terms.items())
        return loss, (mask, image, adversarial | terms)

    def _discriminator_loss(
        self, discriminators: PyTree, batch: Example, mask: Array, image: Array
    ) -> tuple[Array, dict[str, Array]]:
        fake = self._discriminate(discriminators, batch, mask, image)
        real = self._discriminate(discriminators, batch, batch.canvas.mask, batch.image)
        terms = {
            f"{name}_discriminator": (_least_squares(fake[name], 0) + _least_squares(real[name], 1)) / 2
            for name in fake
        }
        return jnp.sum(jnp.stack(list(terms.values()))), terms


def upgrade_state(state: PyTree) -> PyTree:
    """Converts the state in a version 1 checkpoint. A newer one is returned as it is."""
    if "critics" not in state:
        return state
    return {
        "variables": state["variables"],
        "optimizer": optimizers.upgrade(state["optimizer"]),
        "discriminators": state["critics"],
        "discriminator_optimizer": optimizers.upgrade(state["critics_optimizer"]),
    }


def _shape_losses(batch: Example, coarse: generator.Outline, fine: generator.Outline, mask: Array) -> dict[str, Array]:
    growth = batch.growth
    skeleton = (growth.distance == 0) * batch.inside
    length = skeleton.sum(axis=(1, 2))
    # On the skeleton, the radius stands in for the distance transform, which has no gradient.
    achieved = (
        jnp.stack([(fine.radius * skeleton).sum(axis=(1, 2)), mask.sum(axis=(1, 2))], axis=1)
        / jnp.maximum(length, 1)[:, None]
    )
    misses = jnp.log((achieved + 1) / (growth.target_statistics + 1)) ** 2
    left_out = jax.nn.relu(0.5 - fine.margin(growth.distance))
    sketch, real = jax.nn.sigmoid(coarse.margin(growth.distance)) * batch.inside, batch.canvas.mask
    dice = (2 * (sketch * real).sum(axis=(1, 2)) + 1) / ((sketch + real).sum(axis=(1, 2)) + 1)
    return {
        "thickness": _weighted_mean(misses[:, 0], length > 0),
        "saturation": _weighted_mean(misses[:, 1], length > 0),
        "coverage": _weighted_mean(left_out, skeleton),
        "containment": _weighted_mean(left_out, growth.source),
        "paired": _weighted_mean(1 - dice, batch.is_paired),
    }


def _photo_losses(batch: Example, image: Array, fake: list[Maps], real: list[Maps]) -> dict[str, Array]:
    """Both compare averages: grain cannot be predicted pixel by pixel, and asking for that gives none."""
    hole = batch.canvas.hole

    def strengths(features: Maps) -> Array:
        weights = _per_patch(hole, features)
        return jnp.log((jnp.abs(features) * weights).sum(axis=(1, 2)) / weights.sum(axis=(1, 2)) + 1e-2)

    features = [
        _weighted_mean(jnp.abs(strengths(a) - strengths(b)), jnp.ones(())) for a, b in zip(fake, real, strict=True)
    ]
    error = blur(image - batch.image, 15) / jnp.maximum(blur(hole[..., None], 15), 0.05)
    return {"photo": _weighted_mean(jnp.abs(error), hole[..., None]), "features": jnp.mean(jnp.stack(features))}
