"""One LSGAN step of the generator, the renderer and their critics."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from cracks.gan import generator, renderer
from cracks.gan.examples import Example
from cracks.gan.layers import Critic, Maps, blur
from rsnet import parallel
from rsnet.training import optimizers

_EMPTY_PATCH_WEIGHT = 0.02


@dataclasses.dataclass(frozen=True)
class Networks:
    """The `model` section of a config."""

    coarse_widths: tuple[int, ...]
    fine_widths: tuple[int, ...]
    renderer_widths: tuple[int, ...]
    critic_widths: tuple[int, ...]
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
    def critic(self) -> Any:
        return Critic(self.critic_widths)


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


def _weighted_mean(values: Array, weights: Array) -> Array:
    weights = jnp.broadcast_to(weights, values.shape)
    total, weight = parallel.mean(jnp.stack([(values * weights).mean(), weights.mean()]))
    return total / jnp.maximum(weight, 1e-6)


def _per_patch(focus: Array, like: Maps) -> Maps:
    """Weights that favour the patches with some of `focus` in them: elsewhere real and fake are the same."""
    batch, rows, columns, _ = like.shape
    blocks = focus.reshape(batch, rows, -1, columns, focus.shape[2] // columns)
    return jax.lax.stop_gradient(jnp.maximum(blocks.max(axis=(2, 4)), _EMPTY_PATCH_WEIGHT))[..., None]


def _least_squares(scores: list[Maps], goal: float, focus: Array) -> Array:
    return jnp.mean(jnp.stack([_weighted_mean((score - goal) ** 2, _per_patch(focus, score)) for score in scores]))


def _hardened(margin: Array) -> Array:
    """0 or 1 like a real label, so that the critic cannot win on softness, with a sigmoid's gradient."""
    soft = jax.nn.sigmoid(1.5 * margin)
    return soft + jax.lax.stop_gradient((margin > 0) - soft)


@dataclasses.dataclass(frozen=True)
class GanStep:
    networks: Networks
    weights: LossWeights

    def critic_inputs(self, batch: Example, mask: Array, image: Array) -> dict[str, tuple[Array, Array]]:
        """The mask critic is conditioned on the target stage's statistics, the photo critic on the crack's colour."""
        detail = 3 * (image - blur(image, 3))
        photo = jnp.concatenate([image / 2, detail, batch.canvas.mask[..., None], batch.canvas.hole[..., None]], axis=3)
        return {
            "mask": (
                (2 * mask[..., None] - 1).astype(self.networks.dtype),
                generator.encode(batch.growth.target_statistics),
            ),
            "photo": (photo.astype(self.networks.dtype), batch.canvas.colour / 2),
        }

    def __call__(self, state: PyTree, batch: Example) -> tuple[PyTree, dict[str, Array]]:
        def judge(critics: PyTree, mask: Array, image: Array) -> dict[str, Any]:
            inputs = self.critic_inputs(batch, mask, image)
            return {name: self.networks.critic.apply(critics[name], *inputs[name]) for name in inputs}

        real_focus = {"mask": batch.canvas.mask, "photo": batch.canvas.hole}

        def makers_loss(makers: PyTree) -> tuple[Any, ...]:
            coarse, fine = self.networks.generator.apply(makers["generator"], batch.growth)
            image = self.networks.renderer.apply(makers["renderer"], batch.canvas)
            mask = jnp.maximum(_hardened(fine.margin(batch.growth.distance)), batch.growth.source) * batch.inside
            fake, real = judge(state["critics"], mask, image), judge(state["critics"], batch.canvas.mask, batch.image)
            focus = real_focus | {"mask": mask}
            fooling = {f"{name}_generator": _least_squares(fake[name][0], 1, focus[name]) for name in fake}
            terms = _shape_losses(batch, coarse, fine, mask) | _photo_losses(
                batch, image, fake["photo"][1], real["photo"][1]
            )
            loss = sum(fooling.values()) + sum(getattr(self.weights, name) * term for name, term in terms.items())
            return loss, (mask, image, fooling | terms)

        def critics_loss(critics: PyTree, mask: Array, image: Array) -> tuple[Array, dict[str, Array]]:
            fake, real = judge(critics, mask, image), judge(critics, batch.canvas.mask, batch.image)
            focus = real_focus | {"mask": mask}
            terms = {
                f"{name}_critic": (
                    _least_squares(fake[name][0], 0, focus[name]) + _least_squares(real[name][0], 1, real_focus[name])
                )
                / 2
                for name in fake
            }
            return jnp.sum(jnp.stack(list(terms.values()))), terms

        gradients, (mask, image, made) = jax.grad(makers_loss, has_aux=True)(state["variables"])
        makers, makers_optimizer = optimizers.update(state["variables"], gradients, state["optimizer"])
        gradients, judged = jax.grad(critics_loss, has_aux=True)(state["critics"], mask, image)
        critics, critics_optimizer = optimizers.update(state["critics"], gradients, state["critics_optimizer"])
        updated = {
            "variables": makers,
            "optimizer": makers_optimizer,
            "critics": critics,
            "critics_optimizer": critics_optimizer,
        }
        return updated, made | judged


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
