"""A small resolution study on CHASE_DB1, from files to a table: two arms by two folds, with the paper's UNet.

Each side runs it twice. The first time includes compiling, and the second is the one compared. Both find files, folds
and fields of view with rsnet's `Dataset`, so the peer differs in sampling, training, prediction and scoring.
"""

import csv
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict

import rsnet
from bench import turns
from bench.timing import Rows, once
from rsnet.data.dataset import Dataset
from rsnet.data.splits import make_split
from rsnet.runtime import settings

_SCALES, _FOLDS, _CROP = {"half": 0.5, "quarter": 0.25}, 2, 128


def _config(steps: int, batch: int) -> ConfigDict:
    changes = {"train": {"steps": steps, "batch": batch, "crop": _CROP, "validations": 1}, "data.val_fraction": 0}
    arms = {name: {"input": {"mode": "resize", "scale": scale}} for name, scale in _SCALES.items()}
    return ConfigDict({"run": settings.load("vessels/paper", changes), "arms": arms, "folds": _FOLDS})


def _twice(who: str, steps: int, sweep: Callable[[Path], Path]) -> Rows:
    def mean_dice() -> float:
        with tempfile.TemporaryDirectory() as folder, sweep(Path(folder)).open(encoding="utf-8") as table:
            return float(np.mean([float(row["Dice"]) for row in csv.DictReader(table)]))

    first = once(mean_dice)[1]
    turns.take()
    dice, seconds = once(mean_dice)
    work = f"A sweep of {len(_SCALES) * _FOLDS} runs of {steps} steps, files to table"
    yield {"work": work, "who": who, "ms": 1000 * seconds, "first_s": first, "check": dice, "tolerance": 0.05}


def ours(data: Path, steps: int, batch: int) -> Rows:
    def sweep(folder: Path) -> Path:
        rsnet.sweep(_config(steps, batch), data / "CHASE_DB1", folder)
        return Path(rsnet.report(folder)).with_name("scores.csv")

    return _twice("rsnet", steps, sweep)


def pytorch(data: Path, steps: int, batch: int, mode: str) -> Rows:
    import torch
    from torch.nn import functional

    from bench import image_ops, torch_nets, torch_twin

    device, train = torch_nets.DEVICE, _config(steps, batch).run.train

    def prepare(example: Any, scale: float) -> Any:
        """The standardised photo, the label and the region, as five channels."""
        planes = (
            torch.from_numpy(np.dstack([example.photo, example.label, example.valid]))
            .to(device)
            .permute(2, 0, 1)[None]
            .float()
        )
        size = [round(side * scale) for side in planes.shape[2:]]
        small = functional.interpolate(planes, size, mode="bilinear", antialias=True)[0]
        region = small[4] > 0.5
        deviation, mean = torch.std_mean(small[:3, region], 1)
        return torch.cat(
            [(small[:3] - mean[:, None, None]) / deviation[:, None, None] * region, small[3:4], region[None]]
        )

    def crops(pool: Any) -> tuple[Any, ...]:
        """Flipped and turned crops with a random gain, by one gather on the device."""
        draws, offsets = torch.rand(7, batch, 1, 1, device=device), torch.arange(_CROP, device=device)
        down, across = (
            torch.where(draw < 0.5, _CROP - 1 - axis, axis)
            for draw, axis in zip(draws, (offsets[:, None], offsets), strict=False)
        )
        down, across = torch.where(draws[2] < 0.5, across, down), torch.where(draws[2] < 0.5, down, across)
        image, top, left = (
            (draw * room).long()
            for draw, room in zip(draws[3:], np.subtract(pool.shape[:3], (0, _CROP, _CROP)), strict=False)
        )
        cut = pool[image, top + down, left + across]
        return (cut[..., :3] * (0.7 + 0.6 * draws[6, ..., None])).permute(0, 3, 1, 2), cut[..., 3], cut[..., 4]

    def run(dataset: Dataset, prepared: list[Any], fold: int) -> float:
        split, net, rate = make_split(dataset, _FOLDS, fold, 0), torch_nets.make_net(), torch.tensor(0.0, device=device)
        step = torch_twin.make_step(net, mode, rate)
        pool = torch.stack([prepared[index] for index in split.train]).permute(0, 2, 3, 1).contiguous()
        for number in range(steps):
            rate.fill_(torch_twin.scheduled_rate(train, number))
            step(*crops(pool))
        net, dices = torch_twin.fold_batch_norm(net), []
        for index in split.test:
            example, x = dataset[index], prepared[index][None, :3]
            label, region = example.label, example.valid
            with torch.no_grad(), torch.autocast(device, torch.bfloat16, enabled="bf16" in mode):
                small = net(functional.pad(x, (0, -x.shape[3] % 16, 0, -x.shape[2] % 16))).sigmoid()
            small = small[None, :, : x.shape[2], : x.shape[3]]
            probability = functional.interpolate(small, label.shape, mode="bilinear")[0, 0].cpu().numpy()
            dices.append(image_ops.reference_scores(probability * region, label & region, image_ops.opencv_bins)[0])
        return float(np.mean(dices))

    def sweep(folder: Path) -> Path:
        dataset, lines = Dataset(data / "CHASE_DB1"), ["arm,Dice"]
        for name, scale in _SCALES.items():
            prepared = [prepare(dataset[index], scale) for index in range(len(dataset))]
            lines.append(f"{name},{np.mean([run(dataset, prepared, fold) for fold in range(_FOLDS)])}")
        (folder / "scores.csv").write_text("\n".join(lines), encoding="utf-8")
        return folder / "scores.csv"

    return _twice(f"PyTorch {mode}", steps, sweep)
