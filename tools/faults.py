"""Kills training at random moments, and checks that repeating the command ends with the same bits.

    python tools/faults.py --kills 25 --hosts 1
    python tools/faults.py --kills 25 --hosts 2

The run saves at every log line, so most of its time, and so most kills, fall inside a save. One kill in five comes
during start-up. With several hosts, one is killed first and the others a moment later, as a scheduler would.
"""

import argparse
import os
import random
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np

from rsnet.data import synthetic
from rsnet.runtime import checkpoints
from rsnet.runtime.workdir import Workdir

Processes = list[subprocess.Popen[str]]
_STEPS_PER_KILL = 25


def launch(words: list[str], hosts: int = 1, devices: int = 1) -> Processes:
    """Starts `python -m <words>` once per host, on loopback, each with simulated CPU devices."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        cluster = ["--coordinator", f"127.0.0.1:{probe.getsockname()[1]}", "--processes", str(hosts)]
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
    commands = [
        [sys.executable, "-m", *words, *([*cluster, "--process", str(host)] if hosts > 1 else [])]
        for host in range(hosts)
    ]
    return [
        subprocess.Popen(c, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
        for c in commands
    ]


def wait_for_checkpoint(workdir: Path, processes: Processes) -> None:
    """Returns when there is a new checkpoint, or the run has ended."""

    def saved() -> set[str]:
        return {path.name for path in workdir.glob("checkpoints/*") if path.name.isdecimal()}

    before = saved()
    while saved() <= before and all(process.poll() is None for process in processes):
        time.sleep(0.01)


def _run_to_end(words: list[str], hosts: int) -> None:
    for process in launch(words, hosts):
        error = process.communicate()[1]
        if process.returncode:
            sys.exit(f"the run was lost:\n{error}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=25)
    parser.add_argument("--hosts", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    chance = random.Random(args.seed)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        synthetic.write_set(folder / "data", 10, size=96)
        tiny = {
            "model.widths": "8,16",
            "train.crop": 32,
            "train.batch": 4,
            "train.log_every": 5,
            "train.save_seconds": 0,
        }
        options = [
            f"--config.{key}={value}"
            for key, value in (tiny | {"train.steps": _STEPS_PER_KILL * (args.kills + 1)}).items()
        ]
        straight, killed = (
            ["rsnet", "train", "--data", str(folder / "data"), "--workdir", str(folder / run), *options]
            for run in ("straight", "killed")
        )
        _run_to_end(straight, args.hosts)
        in_save = 0
        for _ in range(args.kills):
            processes = launch(killed, args.hosts)
            if chance.random() < 0.2:
                time.sleep(chance.uniform(0, 4))
            else:
                wait_for_checkpoint(folder / "killed", processes)
            for process in chance.sample(processes, len(processes)):
                time.sleep(chance.uniform(0, 0.25))
                if process is processes[0] and process.poll() is not None and args.hosts == 1:
                    sys.exit(f"the run ended before its kill:\n{process.communicate()[1]}")
                process.kill()
                process.communicate()
            in_save += any(not path.name.isdecimal() for path in folder.glob("killed/checkpoints/*"))
        _run_to_end(killed, args.hosts)
        results = [checkpoints.restore(Workdir(folder / run).checkpoints) for run in ("straight", "killed")]
        jax.tree.map(np.testing.assert_array_equal, *((result.state, result.best) for result in results))
        print(f"{args.kills} kills on {args.hosts} hosts, {in_save} leaving half a save: the weights are identical")


if __name__ == "__main__":
    main()
