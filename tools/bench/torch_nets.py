"""The PyTorch twin's training step and prediction."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader, TensorDataset

from bench import torch_twin
from bench.timing import Rows, first_weights, host_peak_mb, hrf_photo, median_ms, once, random_batch, train_name

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_TOLERANCE = 0.01


def make_net() -> torch_twin.UNet:
    return torch_twin.UNet().copy_from(first_weights()["params"]).to(DEVICE)


def wait(result: torch.Tensor) -> float:
    return result.ravel()[0].item()


def warm_up(work: Callable[[], torch.Tensor]) -> dict[str, Any]:
    """The first call compiles, and the fourth captures any CUDA graph."""
    if DEVICE == "cuda":
        torch.cuda.empty_cache()
    first, seconds = once(lambda: work().float().mean().item())
    for _ in range(4 if DEVICE == "cuda" else 0):
        wait(work())
    if DEVICE == "cuda":
        torch.cuda.empty_cache()
    peak = torch.cuda.max_memory_allocated() / 1e6 if DEVICE == "cuda" else host_peak_mb()
    return {"first_s": seconds, "peak_mb": peak, "check": first, "tolerance": _TOLERANCE}


def train(_data: Path, shape: list[int], modes: list[str]) -> Rows:
    images, labels = map(torch.from_numpy, random_batch(shape))
    batch = [images.permute(0, 3, 1, 2), labels, torch.ones_like(labels)]

    def contender(mode: str) -> Callable[[], torch.Tensor]:
        step = torch_twin.make_step(make_net(), mode)
        if mode != "eager":
            resident = [part.to(DEVICE) for part in batch]
            return lambda: step(*resident)
        # As most people write it: float32, with each batch coming through a DataLoader.
        workers = min(4, (os.cpu_count() or 1) // 4)
        order = [list(range(shape[0]))] * 10**5
        loader = iter(
            DataLoader(TensorDataset(*batch), batch_sampler=order, num_workers=workers, pin_memory=DEVICE == "cuda")
        )
        return lambda: step(*(part.to(DEVICE, non_blocking=True) for part in next(loader)))

    contenders = {mode: contender(mode) for mode in modes}
    warmed = {mode: warm_up(work) for mode, work in contenders.items()}
    yield None
    for mode, work in contenders.items():
        yield {"work": train_name(shape), "who": f"PyTorch {mode}", "ms": median_ms(work, wait), **warmed[mode]}


def predict(data: Path, modes: list[str]) -> Rows:
    """The photo goes through whole, without rsnet's tiles, which favours PyTorch."""
    torch.backends.cudnn.benchmark = True
    torch.set_grad_enabled(False)
    photo = torch.from_numpy(hrf_photo(data))
    tile = torch.from_numpy(random_batch([1, 1280, 1280])[0]).to(DEVICE).permute(0, 3, 1, 2)

    def contenders(mode: str) -> dict[str, tuple[Callable[[], torch.Tensor], Callable[[], torch.Tensor]]]:
        dtype = torch.bfloat16 if "bf16" in mode else torch.float32
        net = torch_twin.fold_batch_norm(make_net()).to(dtype, memory_format=torch.channels_last)

        def probabilities(pixels: torch.Tensor) -> torch.Tensor:
            x = pixels.float()
            x = (x - x.mean((0, 1))) / x.std((0, 1))
            return net(x.to(dtype)[None].permute(0, 3, 1, 2))[0].sigmoid()

        whole, part = (torch.compile(f, dynamic=False) if "compile" in mode else f for f in (probabilities, net))
        whole, part = (torch_twin.as_cuda_graph(f) if "graph" in mode else f for f in (whole, part))
        typed = tile.to(dtype)
        return {
            "Forward pass, 1280×1280": (lambda: part(typed), lambda: part(typed)),
            "Predict an HRF photo, array to mask": (
                lambda: whole(photo.to(DEVICE)),
                lambda: (whole(photo.to(DEVICE)) >= 0.5).cpu(),
            ),
        }

    cases = [
        (name, mode, timed, warm_up(checked)) for mode in modes for name, (checked, timed) in contenders(mode).items()
    ]
    yield None
    for name, mode, timed, warmed in cases:
        yield {"work": name, "who": f"PyTorch {mode}", "ms": median_ms(timed, wait), **warmed}
