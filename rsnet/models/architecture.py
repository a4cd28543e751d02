"""Names a network and its settings, and runs it. Built-in networks and the user's own take the same path."""

import dataclasses
import functools
import json
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from rsnet import ops, parallel
from rsnet.errors import RsnetError, unknown
from rsnet.ops.tiles import QUANTUM, round_up
from rsnet.runtime import plugins

NETWORKS = {
    "unet": "rsnet.models.unet:UNet",
    "attention": "rsnet.models.attention:AttentionUNet",
    "resnet": "rsnet.models.resnet:ResNetUNet",
    "sides": "rsnet.models.sides:SideNet",
}
_LARGEST_STRIDE = 1024
_BUILT_IN_ARGS = "widths", "deep_supervision"
Images = Float[Array, "b h w channels"]
Logits = Float[Array, "b h w num_classes"]


@dataclasses.dataclass(frozen=True)
class Architecture:
    """A network's name and settings. It is hashable and holds only JSON values, and making one imports nothing.

    A user's network is a Flax module that is built as `Net(num_classes=..., **args)` and called as
    `net(images, train=...)`. It may use `batch_stats` and a `dropout` key, sow `side_logits` into `intermediates`
    for deep supervision, and have the attributes `stride` and `axis_name`, as the built-in networks do.

    Attributes:
        name: A key of `NETWORKS`, or `module:attribute`.
        widths: The channels at each level of a built-in network. If empty, it keeps its default.
        fold: The side of the pixel blocks that become channels. A user's network is then given `fold`² times
            as many channels, and is asked for `fold`² times as many classes.
        deep_supervision: Whether a built-in U-Net's coarser levels predict too, in training.
        num_classes: The number of logits per pixel.
        channels: The number of channels in the photos.
        args: Further keyword arguments of the network. They win over `widths` and `deep_supervision`.
    """

    name: str
    widths: tuple[int, ...] = ()
    fold: int = 1
    deep_supervision: bool = False
    num_classes: int = 1
    channels: int = 3
    args: Mapping[str, Any] = dataclasses.field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        if self.name not in NETWORKS and ":" not in self.name:
            raise unknown("model.name", self.name, [*NETWORKS, "module:attribute"])
        try:
            # The round trip makes an architecture equal to itself after it has been stored and loaded.
            object.__setattr__(self, "args", json.loads(json.dumps(dict(self.args))))
        except TypeError as error:
            raise RsnetError(
                f"model.args is stored with the model, so it holds only numbers, strings, lists and dicts: {error}"
            ) from error
        if min(self.fold, self.num_classes, self.channels) < 1:
            raise RsnetError("input.fold and the numbers of classes and channels must be positive")
        if self.is_built_in:
            self._check_built_in()

    def _check_built_in(self) -> None:
        keys = (*_BUILT_IN_ARGS, "context") if self.name == "resnet" else _BUILT_IN_ARGS
        if others := sorted(self.args.keys() - keys):
            raise unknown(f"key of model.args for {self.name},", others[0], keys)
        widths, context = self.args.get("widths", self.widths), self.args.get("context", ())
        for name, own in {"model.widths": widths, "model.args.context": context}.items():
            if not isinstance(own, list | tuple) or not all(isinstance(width, int) and width > 0 for width in own):
                raise RsnetError(f"{name} must be positive whole numbers, such as (16, 32, 64)")
        if len(widths) + len(context) > (levels := (QUANTUM // self.fold).bit_length()):
            counted = "model.widths and model.args.context together" if context else "model.widths"
            raise RsnetError(f"{counted} can have at most {levels} levels at a fold of {self.fold}")

    @property
    def is_built_in(self) -> bool:
        """Whether the network is rsnet's own, so that building it runs no outside code."""
        return self.name in NETWORKS or self.name in NETWORKS.values()

    @property
    def _outer_fold(self) -> int:
        """The fold that is applied around the network. Built-in networks fold their input themselves."""
        return 1 if self.is_built_in else self.fold

    @functools.cached_property
    def stride(self) -> int:
        """What the network needs the height and width of its images to be multiples of."""
        stride = getattr(self.build(), "stride", 1)
        if not isinstance(stride, int) or not 1 <= stride <= _LARGEST_STRIDE:
            raise RsnetError(f"{self.name}: its stride must be a whole number up to {_LARGEST_STRIDE}, not {stride!r}")
        return stride * self._outer_fold

    def build(self, axis_name: str | None = None) -> Any:
        """Imports the network and returns the Flax module. `axis_name` is passed on if the module has that field."""
        import flax.linen as nn  # Flax is slow to import, and a stored architecture can be read without it.

        factory = plugins.find(self.name, "model.name", NETWORKS)
        args: dict[str, Any] = {"num_classes": self.num_classes * self._outer_fold**2}
        if self.is_built_in:
            args |= {"fold": self.fold, "deep_supervision": self.deep_supervision}
            args |= {"widths": self.widths} if self.widths else {}
        args |= {name: _with_tuples(value) for name, value in self.args.items()}
        try:
            network = factory(**args)
        except TypeError as error:
            call = ", ".join(f"{name}={value!r}" for name, value in args.items())
            raise RsnetError(f"cannot build {self.name}({call}); check model.args: {error}") from error
        if not isinstance(network, nn.Module):
            raise RsnetError(f"model.name: {self.name} gives a {type(network).__name__}, not a flax.linen.Module")
        return network.clone(axis_name=axis_name) if hasattr(network, "axis_name") else network

    @parallel.default_numerics()
    def check_crop(self, crop: int) -> None:
        """Refuses a crop that the network cannot take, and a user's network that does not keep the contract."""
        if crop % self.stride:
            nearest = round_up(crop, self.stride)
            raise RsnetError(f"train.crop must be a multiple of {self.stride} for this model, such as {nearest}")
        if self.is_built_in:
            return
        images = jax.ShapeDtypeStruct((2, *[crop or self._example_side] * 2, self.channels), np.float32)
        try:
            variables = self.shapes()
            _, updated = jax.eval_shape(self.training_logits, variables, images, jax.random.key(0))
        except RsnetError:
            raise
        except Exception as error:  # The user's code can raise anything.
            raise self._broken_contract(images.shape, str(plugins.failure("it", error))) from error
        for name, collection in updated.items():
            if jax.tree.structure(collection) != jax.tree.structure(variables[name]):  # type: ignore[operator]
                raise RsnetError(f"{self.name}: its collection {name!r} grows at each step; sow into 'intermediates'")

    def initialise(self, seed: int) -> PyTree:
        """The network's first variables, as NumPy arrays. They include those that only training uses."""
        from rsnet.models import weights

        return weights.initialise(self.build(), seed, self._example(), train=True)

    def shapes(self) -> PyTree:
        """The shape and dtype of each of the network's variables. Nothing is allocated."""
        from rsnet.models import weights

        return weights.shapes(self.build(), self._example(), train=True)

    def logits(
        self, variables: PyTree, images: Images, fused: bool = True, sizes: Int[Array, "b 2"] | None = None
    ) -> Logits:
        """The prediction, in evaluation mode and in float32.

        Args:
            variables: The network's parameters and other collections.
            images: Standardised images of any height and width.
            fused: Whether faster kernels may stand in for the layers. They allow `jax.grad`, but not `jax.jvp`.
            sizes: For a built-in network, the height and width of the part at each image's top left that it is to
                take as the whole image. The rest must be zero.
        """
        from rsnet.models.extent import confined

        height, width = images.shape[1:3]
        # This rounds up in a form that JAX can follow for the symbolic sizes of an export.
        below, right = (self.stride * -(-side // self.stride) - side for side in (height, width))
        padded = jnp.pad(images, ((0, 0), (0, below), (0, right), (0, 0)))
        with confined(None if sizes is None else self.stride * -(-sizes // self.stride), padded.shape[1]):
            logits = self._apply(self.build(), variables, padded, fused, train=False)
        return self._finish(logits, padded.shape)[:, :height, :width]

    def training_logits(
        self, variables: PyTree, images: Images, key: PRNGKeyArray, sync_batch_norm: bool = True
    ) -> tuple[list[Logits], PyTree]:
        """One pass in training mode.

        Args:
            variables: The network's parameters and other collections.
            images: Standardised crops, whose sides are multiples of `stride`.
            key: The key for dropout.
            sync_batch_norm: Whether, under rsnet's `pmap`, a network that has an `axis_name` is given that axis, so
                that its BatchNorm sees the whole batch.

        Returns:
            The prediction followed by any side outputs, and the collections that the pass updated.
        """
        network = self.build(parallel.bound_axis() if sync_batch_norm else None)
        mutable = ["intermediates", *(name for name in variables if name != "params")]
        logits, updated = self._apply(
            network, variables, images, True, train=True, mutable=mutable, rngs={"dropout": key}
        )
        sides = updated.pop("intermediates", {}).get("side_logits", ())
        if not (self.is_built_in and sync_batch_norm):
            # Each device may have seen only its own crops, and all must keep the same state.
            updated = jax.tree.map(lambda x: parallel.mean(x) if jnp.issubdtype(x.dtype, jnp.floating) else x, updated)
        return [self._finish(output, images.shape) for output in (logits, *sides)], updated

    def _apply(self, network: Any, variables: PyTree, images: Images, fused: bool, **options: Any) -> Any:
        from rsnet.models.fused import accelerated

        with accelerated(fused):
            return network.apply(variables, ops.fold(images, self._outer_fold), **options)

    def _finish(self, logits: Any, image_shape: tuple[int, ...]) -> Logits:
        """Checks the network's output, and brings it to the images' size."""
        (batch, height, width, _), fold = image_shape, self._outer_fold
        expected = batch, height // fold, width // fold, self.num_classes * fold**2
        if getattr(logits, "shape", None) != expected:
            found = f"shape {logits.shape}" if hasattr(logits, "shape") else f"a {type(logits).__name__}"
            raise self._broken_contract(image_shape, f"it returned {found}, not logits of shape {expected}")
        return ops.unfold(logits, fold).astype(jnp.float32)

    def _broken_contract(self, image_shape: tuple[int, ...], outcome: str) -> RsnetError:
        (batch, height, width, channels), fold = image_shape, self._outer_fold
        given = batch, height // fold, width // fold, channels * fold**2
        message = (
            f"{self.name} was called as net(images, train=...) on shape {given}, and {outcome.rstrip('.')}. "
            "It must map (b, h, w, c) to (b, h, w, num_classes). If it pools, give it an attribute `stride`, which h "
            "and w must be multiples of."
        )
        if fold > 1:
            message += f" The input is folded {fold}×{fold}; to give it plain pixels, set input.mode to native."
        return RsnetError(message)

    @property
    def _example_side(self) -> int:
        return round_up(QUANTUM, self.stride)

    def _example(self) -> jax.ShapeDtypeStruct:
        side, fold = self._example_side // self._outer_fold, self._outer_fold
        return jax.ShapeDtypeStruct((1, side, side, self.channels * fold**2), np.float32)


def _with_tuples(value: Any) -> Any:
    """JSON has only lists, and the fields of a Flax module should be hashable."""
    return tuple(map(_with_tuples, value)) if isinstance(value, list) else value
