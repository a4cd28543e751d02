"""The paper's UNet and its training step in PyTorch, as the peer in benchmarks."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional


def _double_conv(channels: int, width: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for inputs in (channels, width):
        layers += [nn.Conv2d(inputs, width, 3, padding=1, bias=False), nn.BatchNorm2d(width), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers)


class UNet(nn.Module):
    def __init__(self, widths: tuple[int, ...] = (16, 32, 64, 128, 256)) -> None:
        super().__init__()
        self.down = nn.ModuleList(map(_double_conv, (3, *widths), widths))
        self.grow = nn.ModuleList(nn.ConvTranspose2d(deep, width, 2, 2) for width, deep in itertools.pairwise(widths))
        self.up = nn.ModuleList(_double_conv(2 * width, width) for width in widths[:-1])
        self.head = nn.Conv2d(widths[0], 1, 1)

    def forward(self, x: Tensor) -> Tensor:
        levels = []
        for block in self.down:
            x = block(functional.max_pool2d(x, 2) if levels else x)
            levels.append(x)
        for level in reversed(range(len(self.up))):
            x = self.up[level](torch.cat([levels[level], self.grow[level](x)], dim=1))
        return self.head(x)[:, 0].float()

    def copy_from(self, params: dict[str, Any]) -> "UNet":
        """Takes rsnet's parameters, so that both networks compute the same function."""

        def assign(target: Tensor, value: np.ndarray) -> None:
            target.data.copy_(torch.tensor(np.array(value)))

        for kind in ("down", "up"):
            for level, block in enumerate(getattr(self, kind)):
                for start, name in ((0, "first"), (3, "second")):
                    layer = params[f"{kind}{level}"][name]
                    assign(block[start].weight, layer["conv"]["kernel"].transpose(3, 2, 0, 1))
                    assign(block[start + 1].weight, layer["norm"]["scale"])
                    assign(block[start + 1].bias, layer["norm"]["bias"])
        for level, grow in enumerate(self.grow):
            layer = params[f"grow{level}"]
            assign(grow.weight, layer["kernel"][::-1, ::-1].transpose(2, 3, 0, 1))
            assign(grow.bias, layer["bias"])
        assign(self.head.weight, params["head"]["kernel"].transpose(3, 2, 0, 1))
        assign(self.head.bias, params["head"]["bias"])
        return self


def loss(logits: Tensor, label: Tensor, region: Tensor) -> Tensor:
    """BCE plus soft Dice, inside the region."""
    cross_entropy = functional.binary_cross_entropy_with_logits(logits, label, reduction="none")
    probability, label = logits.sigmoid() * region, label * region
    dice = (2 * (probability * label).mean() + 1e-5) / (probability.mean() + label.mean() + 1e-5)
    return (cross_entropy * region).mean() / region.mean().clamp(min=1e-5) + 1 - dice


def compiled(function: Callable[..., Any], mode: str) -> Callable[..., Any]:
    """Compiles `function` if `mode` asks for it. Inductor's own CUDA graphs stay off: `as_cuda_graph` covers more."""
    effort = "max-autotune-no-cudagraphs" if "max-autotune" in mode else "default"
    return torch.compile(function, dynamic=False, mode=effort) if "compile" in mode else function


def make_step(net: UNet, mode: str, rate: float | Tensor = 1e-3) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    """A training step. `mode` joins any of `channels_last`, `bf16`, `compile`, `max-autotune` and `graph` with `+`."""
    options = set(mode.split("+"))
    device = next(net.parameters()).device.type
    torch.backends.cudnn.benchmark = True
    layout = torch.channels_last if "channels_last" in options else torch.contiguous_format
    net.to(memory_format=layout)
    optimizer = torch.optim.AdamW(net.parameters(), rate, fused=mode != "eager", capturable="graph" in options)

    def objective(images: Tensor, label: Tensor, region: Tensor) -> Tensor:
        with torch.autocast(device, torch.bfloat16, enabled="bf16" in options, cache_enabled=False):
            logits = net(images.contiguous(memory_format=layout))
        return loss(logits, label, region)

    objective = compiled(objective, mode)

    def step(images: Tensor, label: Tensor, region: Tensor) -> Tensor:
        optimizer.zero_grad()
        value = objective(images, label, region)
        value.backward()
        optimizer.step()
        return value.detach()

    return as_cuda_graph(step) if "graph" in options else step


def scheduled_rate(train: Any, step: int) -> float:
    """rsnet's warm-up and cosine, from a config's `train` section."""
    warmup = train.warmup * train.steps
    falling = (1 + np.cos(np.pi * (step - warmup) / (train.steps - warmup))) / 2
    return train.learning_rate * (0.04 + 0.96 * step / warmup if step < warmup else falling)


def as_cuda_graph(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Replays all of `function`, optimiser included, as one CUDA graph from its fourth call on."""
    graph, stream, calls = torch.cuda.CUDAGraph(), torch.cuda.Stream(), 0
    inputs: list[Tensor] = []
    output = torch.empty(0)

    def replay(*arguments: Tensor) -> Tensor:
        nonlocal calls, output
        calls += 1
        if calls <= 3:
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                output = function(*arguments)
            torch.cuda.current_stream().wait_stream(stream)
            return output
        if not inputs:
            inputs.extend(arguments)
            with torch.cuda.graph(graph):
                output = function(*inputs)
        for static, argument in zip(inputs, arguments, strict=True):
            if static is not argument:
                static.copy_(argument)
        graph.replay()
        return output

    return replay


def fold_batch_norm(net: UNet) -> UNet:
    """For prediction: each BatchNorm becomes part of the convolution before it."""
    net.eval()
    for block in (*net.down, *net.up):
        for start in (0, 3):
            block[start], block[start + 1] = nn.utils.fuse_conv_bn_eval(block[start], block[start + 1]), nn.Identity()
    return net
