"""Training time to a Dice of 0.80 on CHASE_DB1's validation images: `vessels/fast` against the paper's UNet in PyTorch.

Both draw the same crops and use the same schedule. The schedule depends on a run's length, so each side trains anew
with more steps until it gets there, and the number of steps is interpolated between the last two runs. The time is that
number times a step's time in one more run, on an idle machine. It leaves out compiling, and for PyTorch the crops too.
"""

import json
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import rsnet
from bench import turns
from bench.timing import Rows
from rsnet.data.dataset import Dataset
from rsnet.pipeline.augment import Augmentation
from rsnet.pipeline.batches import CropSpec, Pipeline
from rsnet.pipeline.preprocessing import Preprocessing, prepare, standardise, upload
from rsnet.runtime import settings
from rsnet.runtime.workdir import Workdir
from rsnet.training.segmentation import Trainer

_BUDGETS = (400, 600, 900, 1350, 2000, 3000)
_GOAL, _LOG_EVERY, _SEEDS = 0.80, 10, 3
# Trains from the start for so many steps with this seed, and gives the Dice and the seconds for each step.
Attempt = Callable[[int, int], tuple[float, float]]


def _steps_needed(attempt: Attempt, seed: int) -> tuple[float, str]:
    """The number of steps, and a note of the runs that it comes from."""
    runs = []
    for steps in _BUDGETS:
        runs.append((attempt(steps, seed)[0], steps))
        if runs[-1][0] >= _GOAL:
            break
    note = "Dice " + ", ".join(f"{dice:.3f} after {steps} steps" for dice, steps in runs[-2:])
    if runs[-1][0] < _GOAL:
        return steps, f"not reached: {note}"
    return float(np.interp(_GOAL, *np.transpose(runs[-2:]))), note


def _climb(who: str, attempt: Attempt) -> Rows:
    needed = [_steps_needed(attempt, seed) for seed in range(_SEEDS)]
    turns.take()
    ms = 1000 * attempt(_BUDGETS[0], 0)[1]
    for seed, (steps, note) in enumerate(needed):
        yield {"work": f"Training to Dice 0.80, CHASE_DB1, seed {seed}", "who": who, "ms": ms * steps, "note": note}


def folded(data: Path) -> Rows:
    def attempt(steps: int, seed: int) -> tuple[float, float]:
        changes = {"seed": seed, "train.steps": steps, "train.validations": 1, "train.log_every": _LOG_EVERY}
        with tempfile.TemporaryDirectory() as folder:
            rsnet.train("vessels/fast", data / "CHASE_DB1", folder, changes)
            log = [json.loads(line) for line in Workdir(folder).metrics.read_text().splitlines()]
        return log[-1]["val/dice"], np.mean([row["seconds"] for row in log[1:]]) / _LOG_EVERY

    return _climb("rsnet vessels/fast", attempt)


def paper(data: Path, mode: str) -> Rows:
    import torch

    from bench import torch_nets, torch_twin

    dataset, device = Dataset(data / "CHASE_DB1"), torch_nets.DEVICE

    def dice(net: torch.nn.Module, indices: list[int], contrast: str) -> float:
        overlap = total = 0
        for example in map(dataset.__getitem__, indices):
            pixels, inside, statistics = prepare(upload(example.photo, example.region), contrast)
            x = standardise(pixels.astype(float), inside[..., None].astype(float), statistics, contrast)
            with torch.no_grad():
                logits = net.eval()(torch.tensor(np.asarray(x), device=device)[None].permute(0, 3, 1, 2))[0]
            label = example.label & example.valid
            mask = (logits >= 0).cpu().numpy()[: label.shape[0], : label.shape[1]] & example.valid
            overlap, total = overlap + (mask & label).sum(), total + mask.sum() + label.sum()
        return 2 * overlap / total

    def attempt(steps: int, seed: int) -> tuple[float, float]:
        config = settings.load("vessels/fast", {"seed": seed, "train.steps": steps})
        split, inputs = Trainer().split(dataset, config), Preprocessing(contrast=config.input.contrast)
        spec = CropSpec(config.train.crop, 16, Augmentation(**config.augment), "float32", 1)
        torch.manual_seed(seed)
        net, rate = torch_twin.UNet().to(device), torch.tensor(0.0, device=device)
        step, seconds = torch_twin.make_step(net, mode, rate), []
        for number, crop in enumerate(Pipeline(dataset, split.train, inputs, config, spec, True).batches()):
            image, label, valid = (torch.tensor(np.asarray(part)[0, 0], device=device) for part in crop[:3])
            rate.fill_(torch_twin.scheduled_rate(config.train, number))
            started = time.perf_counter()
            step(image.permute(0, 3, 1, 2), label[..., 0], valid[..., 0]).item()
            seconds.append(time.perf_counter() - started)
        return dice(net, split.val, inputs.contrast), np.mean(seconds[_LOG_EVERY:])

    return _climb(f"PyTorch {mode}, paper's UNet", attempt)
