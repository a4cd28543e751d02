"""Segmentation networks. Each maps images (b, h, w, c) to logits (b, h, w, outputs).

Output 0 is the prediction; any others are supervised in training only.
"""

import dataclasses
from typing import Any

import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from rsnet.errors import RsnetError, unknown
from rsnet.models.attention import AttentionUNet
from rsnet.models.sides import SideNet
from rsnet.models.unet import UNet
from rsnet.models.weights import initialise
from rsnet.ops.tiles import QUANTUM, round_up

NETWORKS: dict[str, Any] = {"unet": UNet, "attention": AttentionUNet, "sides": SideNet}


@dataclasses.dataclass(frozen=True)
class Architecture:
    name: str
    widths: tuple[int, ...]
    fold: int = 1
    deep_supervision: bool = False
    num_classes: int = 1
    channels: int = 3  # Of the photos.

    def __post_init__(self) -> None:
        if self.name not in NETWORKS:
            raise unknown("model.name", self.name, NETWORKS)
        if self.stride > QUANTUM:
            levels = (QUANTUM // self.fold).bit_length()
            raise RsnetError(f"model.widths can have at most {levels} levels at a fold of {self.fold}")

    @property
    def stride(self) -> int:
        """Image sides must be multiples of this."""
        return self.fold * 2 ** (len(self.widths) - 1)

    def check_crop(self, crop: int) -> None:
        if crop % self.stride:
            nearest = round_up(crop, self.stride)
            raise RsnetError(f"train.crop must be a multiple of {self.stride} for this model, such as {nearest}")

    def build(self) -> Any:
        return NETWORKS[self.name](self.widths, self.fold, self.deep_supervision)

    def logits(self, variables: PyTree, images: Float[Array, "b h w c"]) -> Float[Array, "b h w classes"]:
        """The prediction, in evaluation mode."""
        return self.build().apply(variables, images, train=False)[..., :1]

    def training_logits(
        self, variables: PyTree, images: Float[Array, "b h w c"], key: PRNGKeyArray
    ) -> tuple[list[Float[Array, "b h w classes"]], PyTree]:
        """The prediction followed by any side outputs, and the collections that the pass updated."""
        logits, updated = self.build().apply(
            variables, images, train=True, mutable=["batch_stats"], rngs={"dropout": key}
        )
        return [logits[..., index, None] for index in range(logits.shape[3])], updated

    def initialise(self, seed: int) -> PyTree:
        return initialise(self.build(), seed, np.zeros((1, self.stride, self.stride, 3), np.float32))
