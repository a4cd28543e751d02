"""CrackForward's training step in PyTorch, as the peer in benchmarks. It takes rsnet's weights and examples."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from bench.torch_twin import as_cuda_graph, compiled
from cracks.gan.examples import Example
from cracks.gan.generator import REACH

Weights = dict[str, Any]


def to_weights(tree: Weights, device: str, leaves: list[Tensor]) -> Weights:
    """Flax's parameters as tensors, which are also added to `leaves`."""

    def convert(value: Any) -> Any:
        if isinstance(value, dict):
            return to_weights(value, device, leaves)
        tensor = torch.tensor(np.asarray(value), device=device)
        if tensor.ndim == 4:
            tensor = tensor.permute(3, 2, 0, 1).contiguous(memory_format=torch.channels_last)
        leaves.append(tensor.requires_grad_())
        return tensor

    return {name: convert(value) for name, value in tree.items()}


class Layers:
    """Applies a Flax module's layers in the order in which it made them. Maps are (b, h, w, c): channels-last."""

    def __init__(self, weights: Weights) -> None:
        self.weights, self.convolutions, self.denses = weights, 0, 0

    def conv(self, x: Tensor) -> Tensor:
        layer = self.weights[f"Conv_{self.convolutions}"]
        self.convolutions += 1
        padding = layer["kernel"].shape[2] // 2
        return functional.conv2d(x.permute(0, 3, 1, 2), layer["kernel"], layer["bias"], 1, padding).permute(0, 2, 3, 1)

    def dense(self, x: Tensor) -> Tensor:
        layer = self.weights[f"Dense_{self.denses}"]
        self.denses += 1
        return x @ layer["kernel"] + layer["bias"]

    def layer(self, x: Tensor) -> Tensor:
        x = functional.leaky_relu(2.4 * self.conv(x), 0.2)
        return x * (0.5 + 0.5 * (x * x).mean(3, keepdim=True)).rsqrt()

    def film(self, x: Tensor, condition: Tensor) -> Tensor:
        scale, shift = self.dense(functional.leaky_relu(self.dense(condition), 0.2))[:, None, None].chunk(2, 3)
        return x * (1 + scale.tanh()) + shift


def _fold(x: Tensor) -> Tensor:
    b, h, w, c = x.shape
    return x.reshape(b, h // 2, 2, w // 2, 2 * c).transpose(2, 3).reshape(b, h // 2, w // 2, 4 * c)


def _unfold(x: Tensor) -> Tensor:
    b, h, w, c = x.shape
    return x.reshape(b, h, w, 2, c // 2).transpose(2, 3).reshape(b, 2 * h, 2 * w, c // 4)


def _blur(x: Tensor, side: int) -> Tensor:
    padded = functional.pad(x.permute(0, 3, 1, 2), (side // 2,) * 4, "replicate")
    return functional.avg_pool2d(functional.avg_pool2d(padded, (side, 1), 1), (1, side), 1).permute(0, 2, 3, 1)


def _unet(weights: Weights, x: Tensor, condition: Tensor) -> Tensor:
    net, skips = Layers(weights), []
    for _ in range(sum(name.startswith("Dense") for name in weights) // 2):
        x = net.layer(_fold(x))
        skips.append(x)
    x = net.film(net.layer(skips.pop()), condition)
    for skip in reversed(skips):
        guide = _unfold(2.4 * net.conv(x))
        gate = net.conv(net.conv(torch.cat([skip, guide], 3)).relu()).sigmoid()
        x = net.layer(net.film(2 * skip * gate + guide, condition))
    return _unfold(0.3 * net.conv(x)).float()


def _discriminator(weights: Weights, x: Tensor, condition: Tensor) -> tuple[list[Tensor], list[Tensor]]:
    net, scores, features = Layers(weights), [], []
    for _ in range(sum(name.startswith("Dense") for name in weights) // 2):
        x = net.layer(_fold(x))
        features.append(x.float())
        x = net.film(x, condition)
        scores.append(0.5 + 0.3 * net.conv(net.layer(x)).float())
    return scores, features


def _encode(statistics: Tensor) -> Tensor:
    return torch.stack([statistics[:, 0].clamp(min=1) / 4, statistics[:, 1].clamp(min=1) / 7], 1).log()


def _generate(weights: Weights, growth: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The coarse and the fine margin, and the fine radius."""
    target, distance = growth.target_statistics[:, 0, None, None], growth.distance
    condition = torch.cat([_encode(growth.source_statistics), _encode(growth.target_statistics)], 1)
    nearness = (-distance / target).exp()
    planes = [growth.source, (-distance).exp(), nearness, growth.noise[..., 0]]
    radius = (
        target * (1.5 * _blur(_unet(weights["coarse"], torch.stack(planes, 3), condition).tanh(), 15)[..., 0]).exp()
    )
    coarse = radius.clamp(max=REACH) - distance
    planes = [growth.source, (coarse / 3).tanh(), nearness, growth.noise[..., 2]]
    change = _unet(weights["fine"], torch.stack(planes, 3), condition[:, 2:])
    noise = change[..., 2:].sigmoid() * growth.noise
    swelling = 0.4 * change[..., 0].tanh() + 0.6 * noise[..., 0] + 0.5 * noise[..., 1]
    radius = radius * _blur(swelling[..., None], 9)[..., 0].exp()
    return coarse, (radius + 0.7 * change[..., 1].tanh() + noise[..., 2]).clamp(max=REACH) - distance, radius


def _render(weights: Weights, canvas: Any) -> Tensor:
    hole, mask = canvas.hole[..., None], canvas.mask[..., None]
    around = _blur(canvas.context, 7) / _blur(1 - hole, 7).clamp(min=0.02)
    sketch = canvas.context + hole * torch.where(mask > 0, canvas.colour[:, None, None], around)
    fine, coarse = canvas.texture.chunk(2, 3)
    x = torch.cat([sketch / 2, fine[..., 1:2], coarse[..., 1:2], canvas.noise, hole, mask, canvas.depth[..., None]], 3)
    change = _unet(weights["FilmUNet_0"], x, canvas.colour / 2)
    layers = 2 * fine, 2 * coarse, canvas.noise[..., :1] / 2, canvas.noise[..., 1:] / 4
    grain = sum(change[..., 4 + i, None].sigmoid() * layer for i, layer in enumerate(layers))
    return canvas.context + hole * (sketch + 3 * (change[..., :1] / 3).tanh() + 0.3 * change[..., 1:4].tanh() + grain)


def _mean(values: Tensor, weights: Tensor) -> Tensor:
    weights = weights.float().expand_as(values)
    return (values * weights).mean() / weights.mean().clamp(min=1e-6)


def _per_patch(focus: Tensor, like: Tensor) -> Tensor:
    return functional.max_pool2d(focus.detach(), focus.shape[1] // like.shape[1]).clamp(min=0.02)[..., None]


def _least_squares(scores: list[Tensor], goal: float, focus: Tensor) -> Tensor:
    return torch.stack([_mean((score - goal) ** 2, _per_patch(focus, score)) for score in scores]).mean()


def _discriminate(discriminators: Weights, batch: Example, mask: Any, image: Any) -> tuple[Any, Any]:
    canvas: Any = batch.canvas
    photo = torch.cat([image / 2, 3 * (image - _blur(image, 3)), canvas.mask[..., None], canvas.hole[..., None]], 3)
    return (
        _discriminator(
            discriminators["mask"]["params"], 2 * mask[..., None] - 1, _encode(batch.growth.target_statistics)
        ),
        _discriminator(discriminators["photo"]["params"], photo, canvas.colour / 2),
    )


def _generators_loss(
    generators: Weights, discriminators: Weights, batch: Any, weights: dict[str, float]
) -> tuple[Tensor, ...]:
    growth, real, hole = batch.growth, batch.canvas.mask, batch.canvas.hole
    coarse, fine, radius = _generate(generators["generator"]["params"], growth)
    image, soft = _render(generators["renderer"]["params"], batch.canvas), (1.5 * fine).sigmoid()
    mask = torch.maximum(soft + ((fine > 0).float() - soft).detach(), growth.source) * batch.inside
    (mask_scores, _), (photo_scores, features) = _discriminate(discriminators, batch, mask, image)
    with torch.no_grad():
        real_features = _discriminate(discriminators, batch, real, batch.image)[1][1]

    def strengths(maps: Tensor) -> Tensor:
        focus = _per_patch(hole, maps)
        return ((maps.abs() * focus).sum((1, 2)) / focus.sum((1, 2)) + 1e-2).log()

    skeleton, sketch, left_out = (
        (growth.distance == 0) * batch.inside,
        coarse.sigmoid() * batch.inside,
        (0.5 - fine).relu(),
    )
    length = skeleton.sum((1, 2))
    achieved = torch.stack([(radius * skeleton).sum((1, 2)), mask.sum((1, 2))], 1) / length.clamp(min=1)[:, None]
    misses = ((achieved + 1) / (growth.target_statistics + 1)).log() ** 2
    dice = (2 * (sketch * real).sum((1, 2)) + 1) / ((sketch + real).sum((1, 2)) + 1)
    error = _blur(image - batch.image, 15) / _blur(hole[..., None], 15).clamp(min=0.05)
    gaps = [(strengths(a) - strengths(b)).abs().mean() for a, b in zip(features, real_features, strict=True)]
    terms = {
        "thickness": _mean(misses[:, 0], length > 0),
        "saturation": _mean(misses[:, 1], length > 0),
        "coverage": _mean(left_out, skeleton),
        "containment": _mean(left_out, growth.source),
        "paired": _mean(1 - dice, batch.is_paired),
        "photo": _mean(error.abs(), hole[..., None]),
        "features": torch.stack(gaps).mean(),
    }
    fooling = _least_squares(mask_scores, 1, mask) + _least_squares(photo_scores, 1, hole)
    return fooling + sum(weights[name] * term for name, term in terms.items()), mask.detach(), image.detach()


def _discriminators_loss(discriminators: Weights, batch: Any, mask: Tensor, image: Tensor) -> Tensor:
    real, hole = batch.canvas.mask, batch.canvas.hole
    verdicts = itertools.chain(
        _discriminate(discriminators, batch, mask, image), _discriminate(discriminators, batch, real, batch.image)
    )
    cases = zip(verdicts, (0, 0, 1, 1), (mask, hole, real, hole), strict=True)
    return torch.stack([_least_squares(scores, goal, focus) for (scores, _), goal, focus in cases]).sum() / 2


def make_step(
    state: Weights, batch: Example, weights: dict[str, float], mode: str, device: str
) -> Callable[[], Tensor]:
    """A step on one batch, which gives both losses. `mode` is as in `torch_twin.make_step`."""
    options, leaves = set(mode.split("+")), ([], [])
    generators, discriminators = (
        to_weights(state[name], device, own) for name, own in zip(("variables", "discriminators"), leaves, strict=True)
    )
    optimizers = [
        torch.optim.AdamW(own, 1e-5, (0.5, 0.99), fused=True, capturable="graph" in options) for own in leaves
    ]
    torch.backends.cudnn.benchmark = True
    for_generators, for_discriminators = compiled(_generators_loss, mode), compiled(_discriminators_loss, mode)

    def step() -> Tensor:
        with torch.autocast(device, torch.bfloat16, enabled="bf16" in options, cache_enabled=False):
            generator_loss, mask, image = for_generators(generators, discriminators, batch, weights)
            discriminator_loss = for_discriminators(discriminators, batch, mask, image)
        for loss, own, optimizer in zip((generator_loss, discriminator_loss), leaves, optimizers, strict=True):
            optimizer.zero_grad()
            loss.backward(inputs=own)
            optimizer.step()
        return torch.stack([generator_loss, discriminator_loss]).detach()

    return as_cuda_graph(step) if "graph" in options else step
