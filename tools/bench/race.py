"""Training time to a Dice of 0.80 on CHASE_DB1's validation images: `vessels/fast` against the paper's UNet in PyTorch.

Both draw the same crops and use the same schedule. Each trains anew with half as many steps again until it gets
there; the time is that of the last run's steps, without compiling.
"""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from bench.timing import Rows
from rsnet.data.dataset import Dataset
from rsnet.pipeline.augment import Augmentation
from rsnet.pipeline.batches import CropSpec, Pipeline
from rsnet.pipeline.preprocessing import Preprocessing, prepare, standardise
from rsnet.runtime import settings
from rsnet.runtime.workdir import Workdir
from rsnet.training import segmentation

_BUDGETS = (500, 750, 1120, 1690, 2530, 3800)
_GOAL = 0.80


def _climb(who: str, attempt: Callable[[int], tuple[float, float]]) -> Rows:
    yield None
    for steps in _BUDGETS:
        dice, seconds = attempt(steps)
        if dice >= _GOAL:
            break
    yield {
        "work": "Training to Dice 0.80, CHASE_DB1",
        "who": who,
        "ms": 1000 * seconds,
        "note": f"Dice {dice:.3f} after {steps} steps",
    }


def folded(data: Path) -> Rows:
    dataset = Dataset(data / "CHASE_DB1")

    def attempt(steps: int) -> tuple[float, float]:
        config = settings.load("vessels/fast", {"train.steps": steps, "train.validations": 1, "train.log_every": 10})
        with tempfile.TemporaryDirectory() as folder:
            _, result = segmentation.run_training(
                segmentation.Trainer(), config, dataset, segmentation.Trainer().split(dataset, config), Workdir(folder)
            )
        return result.best_scores["dice"], np.mean([row["seconds"] for row in result.history[1:]]) * steps / 10

    return _climb("rsnet vessels/fast", attempt)


def paper(data: Path, mode: str) -> Rows:
    import torch

    from bench import torch_nets, torch_twin

    dataset, device = Dataset(data / "CHASE_DB1"), torch_nets.DEVICE

    def attempt(steps: int) -> tuple[float, float]:
        config = settings.load("vessels/fast", {"train.steps": steps})
        split, net, rate = (
            segmentation.Trainer().split(dataset, config),
            torch_nets.make_net(),
            torch.tensor(0.0, device=device),
        )
        spec = CropSpec(config.train.crop, 16, Augmentation(**config.augment), "float32", 1)
        step, seconds = torch_twin.make_step(net, mode, rate), []
        for number, crop in enumerate(Pipeline(dataset, split.train, Preprocessing(), config, spec, True).batches()):
            image, label, region = (torch.tensor(np.asarray(part)[0, 0], device=device) for part in crop[:3])
            rate.fill_(torch_twin.scheduled_rate(config.train, number))
            started = time.perf_counter()
            step(image.permute(0, 3, 1, 2), label, region).item()
            seconds.append(time.perf_counter() - started)
        overlap = total = 0
        for photo, label, region in map(dataset.__getitem__, split.val):
            x = torch.tensor(np.asarray(standardise(*prepare(Preprocessing(), photo, region)[:2])), device=device)
            with torch.no_grad():
                mask = (net.eval()(x[None].permute(0, 3, 1, 2))[0] >= 0).cpu().numpy()[
                    : len(label), : label.shape[1]
                ] & region
            overlap, total = overlap + (mask & label).sum(), total + mask.sum() + (label & region).sum()
        return 2 * overlap / total, np.mean(seconds[10:]) * steps

    return _climb(f"PyTorch {mode}, paper's UNet", attempt)
