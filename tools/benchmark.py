"""Times rsnet beside its peers on the hardware at hand, and checks that they compute the same thing.

    python tools/benchmark.py --data DATA --out DIR [--only train,ops] [--jobs 8]

DATA holds HRF, CHASE_DB1 and DeepCrack. Each group of contenders lives in its own process, so that peak memory is
its own. Up to `--jobs` of them compile at once; they are then timed one at a time, with the others waiting.
"""

import argparse
import importlib
import json
import os
import platform
import subprocess
import sys
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

from rsnet.commands import tune_process

Row = dict[str, Any]
Worker = tuple[Any, ...]


def plan(on_gpu: bool) -> dict[str, list[Worker]]:
    """For each group of rows, its workers: a function in tools/bench and its arguments."""
    shapes = [(4, 512, 512), (32, 512, 512), (1, 2336, 3504)] if on_gpu else [(4, 256, 256)]
    expert = ["channels_last+bf16+compile+graph"] if on_gpu else ["channels_last", "channels_last+bf16"]
    sweep = (4000, 32) if on_gpu else (150, 4)  # Steps and batch.
    train: list[Worker] = []
    for shape in shapes:
        train += [("jax_nets.train", shape), ("torch_nets.train", shape, expert + ["eager"] * (shape == shapes[0]))]
    return {
        "train": train,
        "predict": [("jax_nets.predict",), ("torch_nets.predict", expert)],
        "generator": [("generator.ours",), ("generator.pytorch", expert)],
        "sweep": [("sweeps.ours", *sweep), ("sweeps.pytorch", *sweep, expert[-1])],
        "ops": [("image_ops.all_ops",)],
        "walk": [("walks.both",)],
        "pipeline": [("jax_nets.pipeline", shapes[0])],
        "ceilings": [("jax_nets.ceilings",)],
        "race": [("race.folded",), ("race.paper", expert[-1])],
        "commands": [("commands.everyday",)],
    }


def work(worker: Worker, data: Path) -> None:
    """A worker yields once when it has compiled, and its rows after that."""
    tune_process()  # As the command line does. The allocator setting helps PyTorch too.
    module, function = worker[0].split(".")
    steps = getattr(importlib.import_module(f"bench.{module}"), function)(data, *worker[1:])
    next(steps)
    print("ready", flush=True)
    sys.stdin.readline()
    for row in steps:
        print(json.dumps(row), flush=True)


def run(workers: list[Worker], data: Path, jobs: int) -> Iterator[Row]:
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    for first in range(0, len(workers), jobs):
        commands = [
            [sys.executable, __file__, "--data", str(data), "--worker", json.dumps(w)]
            for w in workers[first : first + jobs]
        ]
        processes = [
            subprocess.Popen(c, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment)
            for c in commands
        ]
        ready = [any(line == "ready\n" for line in process.stdout) for process in processes]
        for command, process, is_ready in zip(commands, processes, ready, strict=True):
            output = process.communicate("go\n" if is_ready else None)[0]
            yield from (json.loads(line) for line in output.splitlines() if line.startswith("{"))
            if process.returncode:
                print(f"failed: {command[-1]}", file=sys.stderr)


def table(rows: list[Row]) -> str:
    """Each contender against the first rsnet row of the same work."""
    import numpy as np  # Not at the top: a worker must tune its process before any library starts threads.

    lines = [
        "| Work | Contender | ms | Times rsnet's | First call, s | Peak MB | Same result | Note |",
        "|---" * 8 + "|",
    ]
    for name in dict.fromkeys(row["work"] for row in rows):
        own = [row for row in rows if row["work"] == name]
        ours = next((row for row in own if row["who"].startswith("rsnet")), own[0])
        for row in own:
            same = ""
            if row is not ours and "check" in row and "check" in ours:
                same = "yes" if np.allclose(row["check"], ours["check"], rtol=row.get("tolerance", 0), atol=0) else "NO"
            ratio = f"{row['ms'] / ours['ms']:.2f}" if len(own) > 1 else ""
            first, peak = (
                f"{row[key]:.{digits}f}" if key in row else "" for key, digits in (("first_s", 1), ("peak_mb", 0))
            )
            cells = (name, row["who"], f"{row['ms']:.4g}", ratio, first, peak, same, row.get("note", ""))
            lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--out", type=Path, default=Path("runs/benchmark"))
    parser.add_argument("--only", help=f"some of {','.join(plan(False))}")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        work(json.loads(args.worker), args.data)
        return
    probe = "import jax; print(jax.default_backend(), jax.devices()[0].device_kind)"
    backend, device = subprocess.check_output([sys.executable, "-c", probe], text=True).strip().split(" ", 1)
    groups = plan(backend == "gpu")
    workers = [worker for name in (args.only.split(",") if args.only else groups) for worker in groups[name]]
    versions = {
        package.name: package.version for package in metadata.distributions() if package.name in ("jax", "torch")
    }
    result: Row = {"device": device, "cores": os.cpu_count(), "machine": platform.machine(), **versions, "rows": []}
    args.out.mkdir(parents=True, exist_ok=True)
    for row in run(workers, args.data, args.jobs):
        result["rows"].append(row)
        (args.out / "benchmark.json").write_text(json.dumps(result, indent=1) + "\n")
        (args.out / "benchmark.md").write_text(table(result["rows"]))
    print(table(result["rows"]))


if __name__ == "__main__":
    main()
