"""The one training loop. It takes a state, a step function and batches, and knows nothing of the model."""

import collections
import contextlib
import dataclasses
import functools
import logging
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from clu import metrics as clu_metrics
from flax import serialization
from jaxtyping import Array, PyTree
from ml_collections import ConfigDict
from tqdm import tqdm

from rsnet import parallel
from rsnet.errors import InterruptedRunError, RsnetError
from rsnet.runtime import checkpoints
from rsnet.runtime.checkpoints import Checkpoint
from rsnet.runtime.workdir import Workdir
from rsnet.training.logs import Logs, draw_curves

log = logging.getLogger(__name__)
Step = Callable[[PyTree, PyTree], tuple[PyTree, dict[str, Array]]]
_CALLS_IN_FLIGHT = 2
_PROFILED_CALLS = range(2, 5)


@dataclasses.dataclass(frozen=True)
class Task:
    step: Step  # Runs on each device. Equal steps share compiled code, so make it a frozen dataclass.
    init: Callable[[], PyTree]  # The first state: a dict whose "variables" are the weights worth keeping.
    batches: Callable[[int], Iterator[PyTree]]  # From a given step on, with the axes (device, step in call, ...).
    validate: Callable[[PyTree, int], dict[str, float]]  # Scores weights at a step; the highest "dice" is kept.
    upgrade: Callable[[PyTree], PyTree] = lambda state: state  # Brings an older release's state up to date.
    upgrade_variables: Callable[[PyTree], PyTree] = lambda variables: variables  # The same, for its best weights.


def steps_per_call(settings: ConfigDict) -> int:
    """Several steps per dispatch hide the host's overhead, but a CPU runs convolutions slowly inside a loop."""
    return math.gcd(settings.steps, 10) if parallel.on_accelerator() else 1


def steps_in(batches: PyTree) -> int:
    return jax.tree.leaves(batches)[0].shape[1]


@functools.cache
def compile_steps(step: Step) -> Callable[[PyTree, PyTree], tuple[PyTree, PyTree]]:
    """Runs a call's steps on all devices, donating the state. Also gives each metric's average."""

    def run(state: PyTree, batches: PyTree) -> tuple[PyTree, PyTree]:
        if len(jax.tree.leaves(batches)[0]) == 1:
            state, values = step(state, jax.tree.map(lambda part: part[0], batches))
        else:
            state, values = jax.lax.scan(step, state, batches)
        return state, {name: clu_metrics.Average.from_model_output(value) for name, value in values.items()}

    return parallel.pmap(run, donate_argnums=0)


def fit(task: Task, settings: ConfigDict, workdir: Workdir) -> Checkpoint:
    """Trains to `settings.steps`, from the run's newest checkpoint if it has one."""
    progress = parallel.on_lead(lambda: checkpoints.restore(workdir.checkpoints))
    if progress is None:
        progress = Checkpoint(0, jax.device_get(task.init()))
    elif progress.step < settings.steps:
        log.info("resuming from step %d", progress.step)
        progress.state = serialization.from_state_dict(
            task.init(), serialization.to_state_dict(task.upgrade(progress.state))
        )
    if progress.best:
        progress.best = task.upgrade_variables(progress.best)
    if progress.step < settings.steps:
        batches = task.batches(progress.step)
        with _deferred_signals() as stop, contextlib.ExitStack() as cleanup:
            logs = (
                cleanup.enter_context(contextlib.closing(Logs(workdir, progress.step))) if parallel.is_lead() else None
            )
            _train(task, batches, settings, workdir, progress, logs, stop)
    if parallel.is_lead():
        draw_curves(workdir, progress.history)
    return progress


def _train(
    task: Task,
    batches: Iterator[PyTree],
    settings: ConfigDict,
    workdir: Workdir,
    progress: Checkpoint,
    logs: Logs | None,
    stop: threading.Event,
) -> None:
    run, state = compile_steps(task.step), parallel.replicate(progress.state)
    last = settings.steps
    pending: list[PyTree] = []
    saved_at = timed_from = time.monotonic()
    bar = tqdm(total=last, initial=progress.step, unit="step", disable=not parallel.is_lead() or None, leave=False)
    with bar, contextlib.closing(batches):  # type: ignore[type-var]
        for batch in _profiled(batches, workdir) if settings.profile else batches:
            state, averages = run(state, batch)
            pending.append(averages)
            # Waiting on an older call bounds the queue, and so the delay after a signal, without idling the device.
            jax.block_until_ready(pending[-_CALLS_IN_FLIGHT - 1 : -_CALLS_IN_FLIGHT])
            before, step = progress.step, progress.step + steps_in(batch)
            progress.step = step
            bar.update(step - before)
            must_validate = step * settings.validations // last > before * settings.validations // last
            must_log = must_validate or step // settings.log_every > before // settings.log_every
            if not (must_log or (stop.is_set() and not parallel.has_peers())):
                continue

            row = {"step": step} | _averages(pending)
            row["seconds"] = time.monotonic() - timed_from
            pending.clear()
            # Hosts get signals at different steps, so they agree on one here.
            must_stop = any(parallel.gather(stop.is_set())) and step < last
            must_save = must_stop or step == last or time.monotonic() - saved_at >= settings.save_seconds
            if must_validate or must_save:
                progress.state = parallel.unreplicate(state)
            if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves((row, progress.state if must_save else ()))):
                raise RsnetError(
                    f"the loss became NaN or infinite by step {step}; any earlier checkpoint in {workdir.root} is kept."
                    " Try a lower train.learning_rate, in a new workdir"
                )
            if must_validate:
                row |= _validate(task, progress)
                if bar.disable and parallel.is_lead():
                    log.info("step %d of %d: %s", step, last, _brief(row))
            progress.history.append(row)
            bar.set_postfix_str(_brief(row | {"best/dice": progress.best_scores.get("dice")}))
            if logs:
                logs.write(progress.history, flush=must_save)
            if logs and must_save:
                checkpoints.save(workdir.checkpoints, progress)
                saved_at = time.monotonic()
            if must_stop:
                parallel.gather(None)  # No process leaves before the lead has saved.
                raise InterruptedRunError(f"stopped and saved at step {step}; repeat the command to go on")
            timed_from = time.monotonic()


def _averages(calls: list[PyTree]) -> dict[str, float]:
    by_name = collections.defaultdict(list)
    for averages in parallel.unreplicate(calls):
        for name, average in averages.items():
            by_name[f"train/{name}"].append(average)
    merged = {name: functools.reduce(clu_metrics.Average.merge, parts) for name, parts in by_name.items()}
    return {name: float(average.compute()) for name, average in merged.items()}


def _validate(task: Task, progress: Checkpoint) -> dict[str, float]:
    """Without validation scores, the latest weights count as the best."""
    started = time.monotonic()
    scores = task.validate(progress.state["variables"], progress.step)
    if scores.get("dice", math.inf) >= progress.best_scores.get("dice", -math.inf):
        progress.best, progress.best_scores = progress.state["variables"], scores | {"step": progress.step}
    return {f"val/{name}": value for name, value in scores.items()} | {"validation_seconds": time.monotonic() - started}


def _brief(row: dict[str, Any]) -> str:
    return ", ".join(f"{name} {value:.3f}" for name, value in row.items() if "/" in name and value is not None)


def _profiled(batches: Iterator[PyTree], workdir: Workdir) -> Iterator[PyTree]:
    """Traces a few calls, after the one that compiles."""
    with contextlib.ExitStack() as trace:
        for index, batch in enumerate(batches):
            if index == _PROFILED_CALLS.start:
                trace.enter_context(jax.profiler.trace(str(workdir.events)))
            elif index == _PROFILED_CALLS.stop + _CALLS_IN_FLIGHT:
                trace.close()
            yield batch


@contextlib.contextmanager
def _deferred_signals() -> Iterator[threading.Event]:
    """Turns SIGTERM and Ctrl-C into a request to stop. A second Ctrl-C acts at once."""
    stop = threading.Event()

    def request_stop(number: int, _frame: object) -> None:
        if stop.is_set() and number == signal.SIGINT:
            raise KeyboardInterrupt
        stop.set()

    numbers = (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, request_stop) for number in numbers}
    try:
        yield stop
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    if stop.is_set() and not parallel.has_peers():  # It came during the last step; a sweep must not go on.
        raise InterruptedRunError("stopped after the last step, which is saved")
