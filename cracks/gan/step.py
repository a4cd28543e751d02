"""One LSGAN step of the generator, the renderer and their discriminators."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree
from ml_collections import ConfigDict

from cracks.gan import generator, losses, renderer
from cracks.gan.examples import Example
from cracks.gan.layers import Discriminator, ProjectedDiscriminator, blur
from cracks.gan.losses import Verdict, least_squares
from rsnet.models.fused import accelerated
from rsnet.models.resnet import Encoder
from rsnet.pipeline.preprocessing import FIXED_UNIT
from rsnet.training import optimizers

# For each discriminator, its inputs and the pixels where real and generated examples can differ.
Views = dict[str, tuple[tuple, Array]]
_MOMENTUM = 0.5  # Adam's b1, as is usual for a GAN.


@dataclasses.dataclass(frozen=True)
class Networks:
    """The `model` section of a config."""

    coarse_widths: tuple[int, ...]
    fine_widths: tuple[int, ...]
    renderer_widths: tuple[int, ...]
    critic_widths: tuple[int, ...]  # Of the discriminators.
    dtype: str
    renderer_blocks: int = 0

    @classmethod
    def from_config(cls, model: Mapping[str, Any], dtype: str) -> "Networks":
        fields: dict[str, Any] = {name: tuple(own) if name.endswith("_widths") else own for name, own in model.items()}
        return cls(**fields, dtype=dtype)

    @property
    def generator(self) -> Any:
        return generator.Generator(self.coarse_widths, self.fine_widths, self.dtype)

    @property
    def renderer(self) -> Any:
        return renderer.Renderer(self.renderer_widths, self.renderer_blocks, self.dtype)

    @property
    def discriminators(self) -> dict[str, Any]:
        """By name. The projected one is used only if there is a pretrained encoder."""
        plain = Discriminator(self.critic_widths)
        return {"mask": plain, "photo": plain, "projected": ProjectedDiscriminator()}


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
    pretrained: float


@dataclasses.dataclass(frozen=True)
class GanStep:
    """Updates the two generators, of masks and of photos, and then a discriminator for each.

    The state holds the generators as `variables`, the `discriminators`, and an optimiser's state for both. If it has
    a pretrained `encoder`, which is never trained, a third discriminator judges the photos by that one's features.
    """

    networks: Networks
    weights: LossWeights
    optimizer: optimizers.Optimizer

    @classmethod
    def from_config(cls, config: ConfigDict, dtype: str) -> "GanStep":
        optimizer = optimizers.Optimizer.from_config(config.train, b1=_MOMENTUM)
        return cls(Networks.from_config(config.model, dtype), LossWeights(**config.loss), optimizer)

    def __call__(self, state: PyTree, batch: Example) -> tuple[PyTree, dict[str, Array]]:
        with accelerated():
            return self._update(state, batch)

    def views(self, encoder: PyTree | None, batch: Example, mask: Array, image: Array) -> Views:
        """What each discriminator sees of a mask and its photo, with its condition."""
        dtype, canvas = self.networks.dtype, batch.canvas
        planes = jnp.stack([canvas.mask, canvas.hole], axis=3)
        photo = jnp.concatenate([image / 2, 3 * (image - blur(image, 3)), planes], axis=3)
        target = generator.encode(batch.growth.target_statistics)
        views: Views = {
            "mask": (((2 * mask[..., None] - 1).astype(dtype), target), mask),
            "photo": ((photo.astype(dtype), canvas.colour / 2), canvas.hole),
        }
        if encoder:
            # The renderer's units are near enough to ImageNet's, and leave out the photo's mean colour.
            features = Encoder().apply(encoder, (image * renderer.DEVIATION / FIXED_UNIT).astype(dtype))
            views["projected"] = (features, planes), canvas.hole
        return views

    def _update(self, state: PyTree, batch: Example) -> tuple[PyTree, dict[str, Array]]:
        generators, discriminators, encoder = state["variables"], state["discriminators"], state.get("encoder")
        real = self.views(encoder, batch, batch.canvas.mask, batch.image)
        gradients, (fake, terms) = jax.grad(self._generator_loss, has_aux=True)(
            generators, discriminators, encoder, batch, real
        )
        generators, optimizer = self.optimizer.update(generators, gradients, state["optimizer"])
        gradients, more_terms = jax.grad(self._discriminator_loss, has_aux=True)(discriminators, fake, real)
        discriminators, their_optimizer = self.optimizer.update(
            discriminators, gradients, state["discriminator_optimizer"]
        )
        updated = {
            "variables": generators,
            "optimizer": optimizer,
            "discriminators": discriminators,
            "discriminator_optimizer": their_optimizer,
        }
        return state | updated, terms | more_terms

    def _discriminate(self, discriminators: PyTree, views: Views) -> dict[str, Verdict]:
        return {
            name: Verdict(*self.networks.discriminators[name].apply(discriminators[name], *inputs), focus=focus)  # type: ignore[misc]
            for name, (inputs, focus) in views.items()
        }

    def _generator_loss(
        self, generators: PyTree, discriminators: PyTree, encoder: PyTree | None, batch: Example, real_views: Views
    ) -> tuple[Any, ...]:
        coarse, fine = self.networks.generator.apply(generators["generator"], batch.growth)
        image = self.networks.renderer.apply(generators["renderer"], batch.canvas)
        mask = jnp.maximum(losses.hardened(fine.margin), batch.growth.source) * batch.inside
        views = self.views(encoder, batch, mask, image)
        fake, real = (self._discriminate(discriminators, own) for own in (views, real_views))
        adversarial = {f"{name}_generator": least_squares(fake[name], 1) for name in fake}
        terms = losses.shape_losses(batch, coarse, fine, mask) | {"photo": losses.photo_loss(batch, image)}
        terms["features"] = jnp.add(*(losses.feature_loss(fake[name], real[name]) for name in ("mask", "photo")))
        if encoder:
            terms["pretrained"] = losses.pretrained_loss(fake["projected"], real["projected"])
        terms = {name: losses.SCALES.get(name, 1) * term for name, term in terms.items()}
        loss = sum(adversarial.values()) + sum(getattr(self.weights, name) * term for name, term in terms.items())
        return loss, (views, adversarial | terms)

    def _discriminator_loss(self, discriminators: PyTree, *views: Views) -> tuple[Array, dict[str, Array]]:
        fake, real = (self._discriminate(discriminators, own) for own in views)
        terms = {
            f"{name}_discriminator": (least_squares(fake[name], 0) + least_squares(real[name], 1)) / 2 for name in fake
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
