"""Measures what limits training on many devices, and models the efficiency that follows from it.

    python tools/scaling.py

It counts the collectives in a compiled step of the paper's UNet, and times the host's share of a step on 1 to 8
simulated CPU devices. The efficiencies are a model: the links' speeds are assumed, and no pod was measured.
"""

import argparse
import json
import math
import os
import re
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import hosts
import jax

from rsnet.data import synthetic
from rsnet.training import loop

_WARM_UP, _TIMED = 50, 200  # Steps.
_ALL_REDUCE = re.compile(r"= (.*) all-reduce(?:-start)?\(")
_SHAPE = re.compile(r"[a-z]+(\d+)\[([\d,]*)\]")
# Assumed for each size of job: an all-reduce's latency in seconds, and each device's bandwidth in bytes per second.
_LINKS = {"8 in one host": (8, 20e-6, 200e9), "64 in 8 hosts": (64, 60e-6, 40e9)}


def all_reduce_bytes(program: str) -> list[int]:
    """The size of each all-reduce in a compiled program's text."""
    return [
        sum(int(bits) // 8 * math.prod(map(int, filter(None, sides.split(",")))) for bits, sides in _SHAPE.findall(out))
        for out in _ALL_REDUCE.findall(program)
    ]


def _answer(value: Any) -> None:
    print(json.dumps(value), flush=True)
    os._exit(0)


def _report_collectives(_host: int) -> None:
    compile_steps = loop.compile_steps

    def inspect(step: loop.Step) -> Any:
        return lambda *inputs: _answer(all_reduce_bytes(compile_steps(step).lower(*inputs).compile().as_text()))

    loop.compile_steps = inspect


def _report_host_time(_host: int) -> None:
    steps_in, times = loop.steps_in, []

    def timed(batches: Any) -> int:
        times.append(time.thread_time())  # The devices run on other threads, and waiting for them is not counted.
        if len(times) > _WARM_UP + _TIMED:
            _answer((times[-1] - times[_WARM_UP]) / _TIMED)
        return steps_in(batches)

    loop.steps_in = timed


def _measure(folder: Path, report: hosts.Setup, devices: int, *options: str) -> Any:
    words = ["rsnet", "train", "--config=vessels/paper", "--data", folder / "data", *options]
    words += ["--config.train.batch=8", "--config.train.crop=32", "--workdir", tempfile.mkdtemp(dir=folder)]
    (outcome,) = hosts.run(words, devices=devices, setup=report, timeout=900)
    if outcome.status != 0:
        sys.exit(outcome.stderr)
    return json.loads(outcome.stdout)


def efficiency(step_seconds: float, sizes: list[int], devices: int, latency: float, bandwidth: float) -> float:
    """The share of time spent computing, with a fixed batch per device and no overlap with the ring all-reduces."""
    waiting = len(sizes) * latency + 2 * (devices - 1) / devices * sum(sizes) / bandwidth
    return step_seconds / (step_seconds + waiting)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--step-ms", type=float, nargs="+", default=(2.96, 15.3), help="one accelerator's step times")
    parser.add_argument("--only", choices=("collectives", "host"))
    args = parser.parse_args()
    print(f"jax {jax.__version__}")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        synthetic.write_set(folder / "data", 10, size=96)
        if args.only != "host":
            sizes = _measure(folder, _report_collectives, 2)
            print(f"{len(sizes)} all-reduces a step, {sum(sizes):,} bytes in all: {sorted(sizes)}")
            for step_ms in args.step_ms:
                shares = [f"{efficiency(step_ms / 1e3, sizes, *link):.0%} on {job}" for job, link in _LINKS.items()]
                print(f"modelled efficiency of a {step_ms} ms step: {', '.join(shares)}")
        if args.only != "collectives":
            for devices in (1, 2, 4, 8):
                seconds = _measure(folder, _report_host_time, devices, "--config.model.widths=8,16")
                print(f"{devices} devices: {seconds * 1e3:.2f} ms of host time a dispatch")


if __name__ == "__main__":
    main()
