"""Times rsnet beside its peers on the hardware at hand, and checks that they compute the same thing.

    python tools/benchmark.py --data DATA --out DIR [--only train,ops] [--minutes 9] [--jobs 16]

DATA holds HRF, CHASE_DB1 and DeepCrack. Each contender has its own process, with empty compile caches, and is timed
while no other runs. With --jobs, so many compile side by side first. Results are saved after each one.
Repeat the command until it exits with status 0: it goes on where it stopped. Status 3 means that time ran out, and 1
that a contender failed.
"""

import argparse
import concurrent.futures
import importlib
import json
import os
import platform
import shutil
import signal
import subprocess
import sys
import time
from importlib import metadata
from pathlib import Path
from typing import Any

from bench import turns

from rsnet.commands import tune_process

Row = dict[str, Any]
Worker = tuple[Any, ...]  # A function in tools/bench, and its arguments after DATA. It yields rows.
_OUT_OF_TIME = 3
_running: set[int] = set()  # The workers' process groups, which a terminal's Ctrl-C does not reach.


def plan(on_gpu: bool, has_bfloat16: bool = True) -> dict[str, list[Worker]]:
    """The workers of each group of rows."""
    shapes = [(4, 512, 512), (32, 512, 512), (1, 2336, 3504)] if on_gpu else [(4, 256, 256)]
    # A CPU without instructions for bfloat16 is many times slower in it.
    on_cpu = ["channels_last", "channels_last+bf16"] if has_bfloat16 else ["channels_last"]
    fastest = "channels_last+bf16+compile+graph" if on_gpu else on_cpu[-1]
    modes = [fastest, f"{fastest}+max-autotune"] if on_gpu else on_cpu
    sweep = (1000, 32) if on_gpu else (150, 4)  # Steps and batch.
    train: list[Worker] = []
    for shape in shapes:
        train += [("jax_nets.train", shape), *(("torch_nets.train", shape, mode) for mode in modes)]
    return {
        "train": [*train, ("torch_nets.train", shapes[0], "eager")],
        "predict": [("jax_nets.predict",), *(("torch_nets.predict", mode) for mode in modes)],
        "generator": [("generator.ours",), *(("generator.pytorch", mode) for mode in modes)],
        "ops": [("image_ops.all_ops",)],
        "measure": [("morphometry.compare",)],
        "walk": [("walks.both",)],
        "pipeline": [("jax_nets.pipeline", shapes[0])],
        "host": [(f"free_network.{name}",) for name in ("predict_folder", "predict_start", "streaming")],
        "ceilings": [("jax_nets.ceilings",)],
        "commands": [("commands.everyday",)],
        "folders": [("folders.compare", name) for name in ("predict", "score", "measure", "check", "synthesize")],
        "sweep": [("sweeps.ours", *sweep), ("sweeps.pytorch", *sweep, fastest)],
        "race": [("race.folded",), ("race.paper", fastest)],
    }


def work(worker: Worker, data: Path, out: Path) -> None:
    """Runs a worker in this process, and prints its rows."""
    turns.join(out / "turns.lock")
    tune_process()  # As the command line does. The allocator setting helps PyTorch too.
    module, function = worker[0].split(".")
    for row in getattr(importlib.import_module(f"bench.{module}"), function)(data, *worker[1:]):
        print(json.dumps(row), flush=True)


def run(worker: Worker, data: Path, out: Path, cache: Path, seconds: float | None) -> list[Row]:
    """Runs a worker in a new process. Raises `TimeoutExpired` or `CalledProcessError` if it does not finish."""
    environment = os.environ | {
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        "XDG_CACHE_HOME": str(cache),
        "JAX_COMPILATION_CACHE_DIR": str(cache / "jax"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",  # As rsnet sets it for its own folder.
        "TORCHINDUCTOR_CACHE_DIR": str(cache / "torch"),
        "TRITON_CACHE_DIR": str(cache / "triton"),
    }
    command = [sys.executable, __file__, "--data", str(data), "--out", str(out), "--worker", json.dumps(worker)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment, process_group=0) as process:
        _running.add(process.pid)
        try:
            output = process.communicate(timeout=seconds)[0]
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)  # Its compilers and data loaders go with it.
            raise
        finally:
            _running.discard(process.pid)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return [json.loads(line) for line in output.splitlines() if line.startswith("{")]


def _interrupt(*_: object) -> None:
    for group in list(_running):
        os.killpg(group, signal.SIGKILL)
    raise KeyboardInterrupt


def fill(result: Row, workers: list[Worker], data: Path, out: Path, minutes: float | None, jobs: int) -> int:
    """Runs the workers that `result` lacks, `jobs` at a time, saves it after each, and returns the exit status.

    A worker that is cut off keeps its compile caches, so that one whose compiling takes longer than a call still
    finishes. Its time for the first call is then not a cold one, and is left out.
    """
    deadline, status = None if minutes is None else time.monotonic() + 60 * minutes, 0
    pending = [worker for worker in workers if json.dumps(worker) not in result["finished"]]

    def attempt(worker: Worker) -> list[Row]:
        cache = out.absolute() / "caches" / "".join(letter for letter in json.dumps(worker) if letter.isalnum())
        is_cold = not cache.exists()
        try:
            rows = run(worker, data, out, cache, None if deadline is None else deadline - time.monotonic())
        except subprocess.CalledProcessError:
            shutil.rmtree(cache, ignore_errors=True)
            raise
        shutil.rmtree(cache, ignore_errors=True)
        return [{key: row[key] for key in row if is_cold or key != "first_s"} for row in rows]

    # A whole group ends before the next starts. A newcomer would otherwise compile alone while the others wait.
    for first in range(0, len(pending), jobs):
        with concurrent.futures.ThreadPoolExecutor(jobs) as pool:
            names = {pool.submit(attempt, worker): json.dumps(worker) for worker in pending[first : first + jobs]}
            for future in concurrent.futures.as_completed(names):
                try:
                    result["rows"] += future.result()
                except subprocess.TimeoutExpired:
                    status = _OUT_OF_TIME
                except subprocess.CalledProcessError:
                    print(f"failed: {names[future]}", file=sys.stderr)
                    status = status or 1
                else:
                    print(f"finished: {names[future]}", file=sys.stderr)
                    result["finished"].append(names[future])
                    (out / "benchmark.json").write_text(json.dumps(result, indent=1) + "\n")
                    (out / "benchmark.md").write_text(table(result["rows"]), encoding="utf-8")
        if status == _OUT_OF_TIME:
            print("out of time; repeat the command", file=sys.stderr)
            break
    return status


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


def describe_machine() -> Row:
    """The device and the libraries' versions. Another process asks JAX, so that this one holds no GPU memory."""
    probe = (
        "import jax, torch; "
        "print(torch.cpu._is_avx512_bf16_supported(), jax.default_backend(), jax.devices()[0].device_kind)"
    )
    bfloat16, backend, device = subprocess.check_output([sys.executable, "-c", probe], text=True).strip().split(" ", 2)
    host = {"cores": os.cpu_count(), "machine": platform.machine(), "cpu_bfloat16": bfloat16 == "True"}
    versions = {name: metadata.version(name) for name in ("rsnet", "jax", "torch")}
    return {"backend": backend, "device": device, **host, **versions}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--out", type=Path, default=Path("runs/benchmark"))
    parser.add_argument("--only", help=f"some of {','.join(plan(False))}")
    parser.add_argument("--minutes", type=float, help="stop after this long; the default is no limit")
    parser.add_argument("--jobs", type=int, default=1, help="how many contenders compile at once")
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        work(json.loads(args.worker), args.data, args.out)
        return 0
    machine, saved = describe_machine(), args.out / "benchmark.json"
    groups = plan(machine["backend"] == "gpu", machine["cpu_bfloat16"])
    names = args.only.split(",") if args.only else list(groups)
    if unknown := [name for name in names if name not in groups]:
        parser.error(f"--only takes some of {','.join(groups)}, not {unknown[0]}")
    result = json.loads(saved.read_text()) if saved.exists() else machine | {"finished": [], "rows": []}
    if any(result.get(key) != value for key, value in machine.items()):
        parser.error(f"{saved} is from another machine or version; choose another --out")
    args.out.mkdir(parents=True, exist_ok=True)
    signal.signal(signal.SIGINT, _interrupt)
    workers = [worker for name in names for worker in groups[name]]
    status = fill(result, workers, args.data, args.out, args.minutes, args.jobs)
    print(table(result["rows"]))
    return status


if __name__ == "__main__":
    sys.exit(main())
