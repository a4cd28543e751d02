"""Breaks training at random moments, and checks that repeating the command ends with the same bits.

    python tools/faults.py --trials 100 --hosts 2 --folder faults

Each trial repeats the command with one fault: SIGKILL, SIGTERM or an error; in start-up, a step, a save or a
validation; in one host or in all. Every host must then end soon, with the right status and message. Whenever the
run gets to its end, its weights must equal those of an undisturbed run, and a new run begins.

The folder keeps the run and a line per trial, so the same command goes on after a stop.
"""

import argparse
import collections
import dataclasses
import json
import os
import random
import shutil
import signal
import sys
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import hosts
import jax
import numpy as np

from rsnet.data import synthetic
from rsnet.errors import RsnetError
from rsnet.runtime import checkpoints, compile_cache
from rsnet.runtime.workdir import Workdir
from rsnet.training import loop

# For each phase: the function whose call begins it, the one whose return ends it, and about how long it takes.
PHASES = {
    "start-up": ((compile_cache, "enable"), (loop, "compile_steps"), 0.5),
    "step": ((loop, "steps_in"), (loop, "_merge"), 0.02),
    "save": ((checkpoints, "save"), (checkpoints, "save"), 0.2),
    "validation": ((loop._Run, "_validate"), (loop._Run, "_validate"), 0.2),
}
KINDS = ("SIGKILL", "SIGTERM", "error")
ERROR = "an injected fault"
_STEPS = 120
_CONFIG = {
    "model.widths": "8,16",
    "train.crop": 32,
    "train.batch": 4,
    "train.steps": _STEPS,
    "train.log_every": 5,
    "train.validations": 12,
    "train.save_seconds": 0,
}


@dataclasses.dataclass(frozen=True)
class Fault:
    """Something that happens to a host, a `share` of the way through the first time that it enters a phase."""

    kind: str
    phase: str
    host: int | None = 0  # None is every host.
    share: float = 0.0

    def __call__(self, host: int) -> None:
        """Arms the fault, in the process of `host`."""
        if self.host not in (host, None):
            return
        beginning, end, seconds = PHASES[self.phase]
        begun, ended = threading.Event(), threading.Event()

        def strike() -> None:
            ended.wait(self.share * seconds)
            os.kill(os.getpid(), getattr(signal, self.kind))

        striker = threading.Thread(target=strike, daemon=True)

        def begin() -> None:
            if self.kind == "error":
                raise RsnetError(ERROR)
            if not begun.is_set():
                begun.set()
                striker.start()

        def strike_at_the_latest() -> None:
            if begun.is_set():
                ended.set()
                striker.join()

        _wrap(*beginning, before=begin)
        _wrap(*end, after=strike_at_the_latest)

    def problem(self, outcomes: list[hosts.Outcome]) -> str | None:
        """What is wrong with the way in which the hosts ended, if anything."""
        statuses = [outcome.status for outcome in outcomes]
        if None in statuses:
            return "a host hung"
        if self.kind == "SIGKILL":
            return "a host reported success" if 0 in statuses else None
        if set(statuses) != {75 if self.kind == "SIGTERM" else 1}:
            return f"the statuses were {statuses}"
        message = "repeat the command" if self.kind == "SIGTERM" else ERROR
        return None if all(message in outcome.stderr for outcome in outcomes) else "a host did not give the reason"


def _wrap(
    owner: Any, name: str, before: Callable[[], None] | None = None, after: Callable[[], None] | None = None
) -> None:
    original = getattr(owner, name)

    def wrapped(*args: Any, **options: Any) -> Any:
        if before:
            before()
        result = original(*args, **options)
        if after:
            after()
        return result

    setattr(owner, name, wrapped)


def _draw_fault(chance: random.Random, host_count: int) -> Fault:
    phase = chance.choice(list(PHASES))
    host = (
        0 if phase == "save" else chance.choice([*range(host_count), *range(host_count), None])
    )  # Only the lead saves.
    return Fault(chance.choice(KINDS), phase, host, chance.random())


def _train(folder: Path, run: str, host_count: int, fault: Fault | None = None) -> list[hosts.Outcome]:
    options = [f"--config.{name}={value}" for name, value in _CONFIG.items()]
    words = ["rsnet", "train", "--data", folder / "data", "--workdir", folder / run, *options]
    return hosts.run(words, host_count, setup=fault)


def _finish(folder: Path, run: str, host_count: int) -> Any:
    """Trains to the end without a fault, and gives the last state and the best weights."""
    for outcome in _train(folder, run, host_count):
        if outcome.status != 0:
            sys.exit(f"the run was lost:\n{outcome.stderr}")
    result = checkpoints.restore(Workdir(folder / run).checkpoints)
    return result.state, result.best


def _saved_step(run: Path) -> int:
    checkpoint = checkpoints.restore(Workdir(run).checkpoints)
    return checkpoint.step if checkpoint else 0


def run_trials(folder: Path, trials: int, host_count: int, seed: int) -> list[dict[str, Any]]:
    """Runs the trials that `folder` has no record of, and returns all records. Exits at the first problem."""
    if not (folder / "data").exists():
        synthetic.write_set(folder / "data", 10, size=96)
    expected, record = _finish(folder, "undisturbed", host_count), folder / "trials.jsonl"
    done = [json.loads(line) for line in record.read_text().splitlines()] if record.exists() else []
    for number in range(len(done), trials):
        fault = _draw_fault(random.Random(f"{seed}/{number}"), host_count)
        before = _saved_step(folder / "broken")
        outcomes = _train(folder, "broken", host_count, fault)
        after = _saved_step(folder / "broken")
        if problem := fault.problem(outcomes) or (after < before and "saved steps were lost"):
            sys.exit("\n".join([f"trial {number}, {fault}: {problem}", *(outcome.stderr for outcome in outcomes)]))
        if after >= _STEPS - 25 or number == trials - 1:  # A run that is nearly over might not reach the next fault.
            jax.tree.map(np.testing.assert_array_equal, _finish(folder, "broken", host_count), expected)
            shutil.rmtree(folder / "broken")
        done.append(dataclasses.asdict(fault) | {"step": after, "statuses": [outcome.status for outcome in outcomes]})
        with record.open("a") as file:
            print(json.dumps(done[-1]), file=file)
    return done


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--trials", type=int, default=100)
    parser.add_argument("--hosts", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--folder", type=Path, help="where to keep the trials, so that they can be resumed")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        done = run_trials(args.folder or Path(scratch), args.trials, args.hosts, args.seed)
    for (phase, kind), count in sorted(collections.Counter((row["phase"], row["kind"]) for row in done).items()):
        print(f"{count:4}  {kind} in {phase}")
    print(f"{len(done)} faults on {args.hosts} hosts: no run was lost, changed or hung")


if __name__ == "__main__":
    main()
