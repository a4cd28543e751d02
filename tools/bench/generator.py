"""One training step of CrackForward's networks, on a batch of examples that is already on the device."""

from pathlib import Path
from typing import Any

import jax
import numpy as np

from bench.timing import Rows, median_ms, once
from cracks.demo import draw_crack
from cracks.gan import examples, training
from cracks.gan.step import GanStep
from rsnet import parallel
from rsnet.inference.model import compute_dtype
from rsnet.pipeline.augment import Crop
from rsnet.runtime import settings
from rsnet.training import loop

_CONFIG = settings.load(training.DEFAULTS, defaults=training.DEFAULTS)
_WORK = f"Generator step, {_CONFIG.train.batch} × {_CONFIG.train.crop}×{_CONFIG.train.crop}"


def _start() -> tuple[GanStep, Any, examples.Example]:
    """The step, its first state, and one batch with a leading step axis."""
    step = GanStep.from_config(_CONFIG, compute_dtype("auto"))
    drawn = [draw_crack(seed, (_CONFIG.train.crop,) * 2) for seed in range(_CONFIG.train.batch)]
    photos, masks = (np.stack(part)[None].astype(np.float32) for part in zip(*drawn, strict=True))
    crops = Crop(
        (photos - photos.mean()) / 48, *(plane[..., None] for plane in (masks, np.ones_like(masks), masks, masks))
    )
    with jax.default_device(jax.devices("cpu")[0]):
        batch = jax.jit(examples.make_examples)(crops, np.arange(len(drawn)), 0, 0)
        return step, *jax.device_get((training.first_state(step, _CONFIG), batch))


def ours(_data: Path) -> Rows:
    step, first, batch = _start()
    run, state, resident = loop.compile_steps(step), parallel.replicate(first), parallel.replicate(batch)

    def work() -> Any:
        nonlocal state
        state, averages = run(state, resident)
        return averages

    averages, seconds = once(lambda: parallel.unreplicate(work()))
    total = sum(float(average.compute()) * _CONFIG.loss.get(name, 1) for name, average in averages.items())
    yield {
        "work": _WORK,
        "who": "rsnet",
        "ms": median_ms(work, jax.block_until_ready),
        "first_s": seconds,
        "check": total,
    }


def pytorch(_data: Path, mode: str) -> Rows:
    import torch

    from bench import torch_gan, torch_nets

    _, state, batch = _start()
    resident = jax.tree.map(lambda part: torch.tensor(part[0], device=torch_nets.DEVICE), batch)
    step = torch_gan.make_step(state, resident, _CONFIG.loss.to_dict(), mode, torch_nets.DEVICE)
    warmed = torch_nets.warm_up(lambda: step().sum())
    yield {"work": _WORK, "who": f"PyTorch {mode}", "ms": median_ms(step, torch_nets.wait), **warmed}
