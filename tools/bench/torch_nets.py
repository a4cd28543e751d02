"""The PyTorch twin's training step and prediction."""

import itertools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader, TensorDataset

from bench import torch_twin
from bench.timing import (
    FORWARD,
    PREDICT,
    Rows,
    first_weights,
    host_peak_mb,
    hrf_photo,
    median_ms,
    once,
    random_batch,
    train_name,
)

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_TOLERANCE = 0.01


def make_net() -> torch_twin.UNet:
    return torch_twin.UNet().copy_from(first_weights()["params"]).to(DEVICE)


def wait(result: torch.Tensor) -> float:
    return result.ravel()[0].item()


def warm_up(work: Callable[[], torch.Tensor]) -> dict[str, Any]:
    """The first call compiles, and the fourth captures any CUDA graph."""
    first, seconds = once(lambda: work().float().mean().item())
    for _ in range(4 if DEVICE == "cuda" else 0):
        wait(work())
    return {"first_s": seconds, "check": first, "tolerance": _TOLERANCE}


def peak() -> dict[str, float]:
    return {"peak_mb": torch.cuda.max_memory_allocated() / 1e6 if DEVICE == "cuda" else host_peak_mb()}


def train(_data: Path, shape: list[int], mode: str) -> Rows:
    images, labels = map(torch.from_numpy, random_batch(shape))
    batch = [images.permute(0, 3, 1, 2), labels, torch.ones_like(labels)]
    step = torch_twin.make_step(make_net(), mode)
    batches = itertools.repeat([part.to(DEVICE) for part in batch])
    if mode == "eager":
        # As most people write it: float32, with each batch coming through a DataLoader.
        options = {"num_workers": min(4, (os.cpu_count() or 1) // 4), "pin_memory": DEVICE == "cuda"}
        batches = iter(DataLoader(TensorDataset(*batch), batch_sampler=[list(range(shape[0]))] * 10**5, **options))

    def work() -> torch.Tensor:
        return step(*(part.to(DEVICE, non_blocking=True) for part in next(batches)))

    warmed = warm_up(work)
    yield {"work": train_name(shape), "who": f"PyTorch {mode}", "ms": median_ms(work, wait), **warmed, **peak()}


def predict(data: Path, mode: str) -> Rows:
    """The photo goes through whole, without rsnet's tiles, which favours PyTorch."""
    torch.backends.cudnn.benchmark = True
    torch.set_grad_enabled(False)
    dtype, who = torch.bfloat16 if "bf16" in mode else torch.float32, f"PyTorch {mode}"
    net = torch_twin.fold_batch_norm(make_net()).to(dtype, memory_format=torch.channels_last)
    photo = torch.from_numpy(hrf_photo(data))
    tile = torch.from_numpy(random_batch([1, 1280, 1280])[0]).to(DEVICE, dtype).permute(0, 3, 1, 2)

    def probabilities(pixels: torch.Tensor) -> torch.Tensor:
        x = pixels.float()
        x = (x - x.mean((0, 1))) / x.std((0, 1))
        return net(x.to(dtype)[None].permute(0, 3, 1, 2))[0].sigmoid()

    whole, part = (torch_twin.compiled(function, mode) for function in (probabilities, net))
    if "graph" in mode:
        whole, part = torch_twin.as_cuda_graph(whole), torch_twin.as_cuda_graph(part)
    warmed_part, warmed_whole = warm_up(lambda: part(tile)), warm_up(lambda: whole(photo.to(DEVICE)))
    yield {"work": FORWARD, "who": who, "ms": median_ms(lambda: part(tile), wait), **warmed_part}
    ms = median_ms(lambda: (whole(photo.to(DEVICE)) >= 0.5).cpu())
    yield {"work": PREDICT, "who": who, "ms": ms, **warmed_whole, **peak()}
