"""CrackForward's training step in PyTorch, as the peer in benchmarks. It takes rsnet's weights and examples."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from skimage.morphology._skeletonize import G123_LUT, G123P_LUT
from torch import Tensor
from torch.nn import functional

from bench.torch_twin import as_cuda_graph, compiled
from cracks.gan.examples import Example
from cracks.gan.losses import SCALES
from cracks.gan.renderer import FLOOR_DEPTH
from cracks.growth.discs import REACH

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


def _best_disc(power: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For planes (b, h, w), the largest of `power` less 8 distance², and the offsets at which it lies."""
    offsets = torch.arange(-REACH, REACH + 1, device=power.device, dtype=torch.int32)
    best = power << 14
    for axis, padding, shift in ((1, (0, 0, REACH, REACH), 0), (2, (REACH, REACH), 7)):
        windows = functional.pad(best, padding, value=-(2**30)).unfold(axis, len(offsets), 1)
        best = (windows + ((offsets + REACH) << shift) - (8 * offsets**2 << 14)).amax(3)
    return best >> 14, (best & 127) - REACH, (best >> 7 & 127) - REACH


def _cover(skeleton: Tensor, radius: Tensor) -> tuple[Tensor, Tensor]:
    radius, (_, height, width) = radius.clamp(max=REACH), radius.shape
    value, down, across = _best_disc(torch.where(skeleton, (8 * radius.detach() ** 2).round().int(), -(2**16)))
    own = torch.arange(height * width, device=radius.device).reshape(height, width)
    index = torch.where(value > -(2**16), own + down * width + across, 0)
    distance = torch.where(value > -(2**16), (down**2 + across**2).sqrt(), 2.0 * REACH)
    return radius.flatten(1).gather(1, index.flatten(1)).reshape(radius.shape), distance


@torch.compiler.disable
def _thin(mask: Tensor) -> Tensor:
    """Guo and Hall's thinning, for as many passes as the widest disc needs."""
    bits = torch.tensor([[[[8, 4, 2], [16, 0, 1], [32, 64, 128]]]], device=mask.device, dtype=torch.float32)
    tables = [torch.tensor(table, device=mask.device) for table in (G123_LUT, G123P_LUT)]
    for _ in range(REACH):
        before = mask
        for table in tables:
            with torch.autocast(mask.device.type, enabled=False):
                mask = mask & ~table[functional.conv2d(mask[:, None].float(), bits, padding=1)[:, 0].long()]
        if mask.device.type == "cpu" and mask.equal(before):  # A CUDA graph cannot stop early.
            break
    return mask


def _half_thickness_and_spread(mask: Tensor, inside: Tensor) -> tuple[Tensor, Tensor]:
    skeleton, depth = _thin(mask), (-_best_disc(torch.where(~mask & inside, 0, -(2**16)).int())[0] / 8).sqrt()
    half, square = (_mean_on(skeleton, depth.clamp(max=REACH + 1) ** power).flatten().clamp(min=1) for power in (1, 2))
    return half, (square / half**2 - 1).clamp(min=0).sqrt()


def _mean_on(skeleton: Tensor, values: Tensor) -> Tensor:
    return (skeleton * values).sum((1, 2), keepdim=True) / skeleton.sum((1, 2), keepdim=True).clamp(min=1)


def _generate(weights: Weights, growth: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The coarse and the fine margin, and the fine radius."""
    target, distance, skeleton = growth.target_statistics[:, 0, None, None], growth.distance, growth.distance == 0
    condition = torch.cat([_encode(growth.source_statistics), _encode(growth.target_statistics)], 1)
    nearness = (-distance / target).exp()
    planes = [growth.source, (-distance).exp(), nearness, growth.noise[..., 0]]
    raw = 1.5 * _unet(weights["coarse"], torch.stack(planes, 3), condition)[..., 0].tanh()
    cells = 64 * functional.avg_pool2d(torch.stack([skeleton * raw, skeleton.float()], 1), 8)
    cells = _blur(cells.permute(0, 2, 3, 1), 3).permute(0, 3, 1, 2)
    total, length = functional.interpolate(cells, scale_factor=8, mode="bilinear").unbind(1)
    logits = total / length.clamp(min=1e-3)

    def share_out(extra: Tensor) -> Tensor:
        shares, correction = (logits + extra).exp(), (0.3 * _mean_on(skeleton, logits).tanh()).exp()
        return target * correction * shares / _mean_on(skeleton, shares).clamp(min=1e-3)

    coarse = torch.sub(*_cover(skeleton, share_out(0.5 * growth.taper)))
    planes = [growth.source, (coarse / 3).tanh(), nearness, growth.noise[..., 2]]
    change = _unet(weights["fine"], torch.stack(planes, 3), condition[:, 2:])
    slow, middle, quick = (_mean_on(skeleton, change[..., 2 + i].sigmoid()) * growth.noise[..., i] for i in range(3))
    radius = share_out(0.5 * growth.taper + 0.7 * slow)
    covering, gap = _cover(skeleton, radius)
    bulge = 0.15 * change[..., 0].tanh() + 0.45 * middle + 0.15 * quick
    return coarse, covering * (1 + bulge) + 0.7 * change[..., 1].tanh() + 0.7 * quick - gap, radius


def _render(weights: Weights, canvas: Any) -> Tensor:
    hole, mask = canvas.hole[..., None], canvas.mask[..., None]
    around = _blur(canvas.context, 7) / _blur(1 - hole, 7).clamp(min=0.02)
    sketch = canvas.context + hole * (
        torch.where(mask > 0, canvas.colour[:, None, None], around) + canvas.relief[..., None]
    )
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


def _through(value: Tensor, stand_in: Tensor) -> Tensor:
    return stand_in + (value - stand_in).detach()


def _hardened(margin: Tensor) -> Tensor:
    return _through((margin > 0).float(), (1.5 * margin).sigmoid())


def _strength(maps: Tensor, weights: Tensor) -> Tensor:
    return ((maps.abs() * weights).sum((1, 2)) / (weights.sum((1, 2)) + 1e-3) + 1e-2).log()


def _roughness(mask: Tensor) -> Tensor:
    def outline(x: Tensor) -> Tensor:
        return ((x.diff(dim=1)[:, :, 1:] ** 2 + x.diff(dim=2)[:, 1:] ** 2 + 1e-4).sqrt() - 1e-2).sum((1, 2, 3)) + 1

    near = _blur(mask[..., None], 3)
    return (outline(near) / outline(_hardened(6 * (_blur(near, 5) - 0.5)))).log()


def _shape_losses(batch: Any, coarse: Tensor, fine: Tensor, radius: Tensor, mask: Tensor) -> dict[str, Tensor]:
    growth, real, target = batch.growth, batch.canvas.mask, batch.growth.target_statistics
    skeleton, sketch, left_out = growth.distance == 0, coarse.sigmoid() * batch.inside, (0.5 - fine).relu()
    length, (half, spread) = skeleton.sum((1, 2)), _half_thickness_and_spread(mask > 0.5, batch.inside > 0.5)
    mean, square = (_mean_on(skeleton, radius**power).flatten() + 1e-3 for power in (1, 2))
    thickness = _through(half.log(), mean.log()) - target[:, 0].log()
    spread = _through(spread, (square / mean**2 - 1).clamp(min=1e-3).sqrt()) - batch.spread
    rough, is_long = ((_roughness(mask) - _roughness(real)) ** 2).clamp(max=0.02), length > 2 * target[:, 1]
    dice = (2 * (sketch * real).sum((1, 2)) + 1) / ((sketch + real).sum((1, 2)) + 1)
    return {
        "thickness": _mean(thickness**2 + 0.5 * spread**2 + rough, is_long),
        "saturation": _mean(((mask.sum((1, 2)) + 1) / (length * target[:, 1] + 1)).log() ** 2, is_long),
        "coverage": _mean(left_out, skeleton),
        "containment": _mean(left_out, growth.source),
        "paired": _mean(1 - dice, batch.is_paired),
    }


def _photo_loss(batch: Any, image: Tensor) -> Tensor:
    hole, error = batch.canvas.hole[..., None], image - batch.image
    floor = hole * (batch.canvas.depth[..., None] > FLOOR_DEPTH)

    def bands(colours: Tensor) -> list[Tensor]:
        grey = colours.mean(3, keepdim=True)
        return [a - b for a, b in itertools.pairwise([grey, *(_blur(grey, side) for side in (3, 7, 15))])]

    gaps = [
        _mean((_strength(a, where) - _strength(b, where)).abs(), where.mean((1, 2)))
        for a, b in zip(bands(image), bands(batch.image), strict=True)
        for where in (hole - floor, floor)
    ]
    floors = _mean(((error * floor).sum((1, 2)) / (floor.sum((1, 2)) + 1e-3)).abs(), floor.mean((1, 2)))
    return (_mean(_blur(error, 3).abs(), hole - floor) + floors) / 2 + torch.stack(gaps).mean()


def _generators_loss(
    generators: Weights, discriminators: Weights, batch: Any, weights: dict[str, float]
) -> tuple[Tensor, ...]:
    real, hole = batch.canvas.mask, batch.canvas.hole
    coarse, fine, radius = _generate(generators["generator"]["params"], batch.growth)
    image = _render(generators["renderer"]["params"], batch.canvas)
    mask = torch.maximum(_hardened(fine), batch.growth.source) * batch.inside
    fakes = _discriminate(discriminators, batch, mask, image)
    with torch.no_grad():
        reals = _discriminate(discriminators, batch, real, batch.image)
    terms = _shape_losses(batch, coarse, fine, radius, mask) | {"photo": _photo_loss(batch, image)}
    terms["features"] = sum(
        (_strength(a, _per_patch(own, a)) - _strength(b, _per_patch(true, b))).abs().mean() / len(features)
        for (_, features), (_, real_features), own, true in zip(fakes, reals, (mask, hole), (real, hole), strict=True)
        for a, b in zip(features, real_features, strict=True)
    )
    fooling = _least_squares(fakes[0][0], 1, mask) + _least_squares(fakes[1][0], 1, hole)
    return (
        fooling + sum(weights[name] * SCALES.get(name, 1) * term for name, term in terms.items()),
        mask.detach(),
        image.detach(),
    )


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
