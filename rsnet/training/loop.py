"""The one training loop. It takes a state, a step function and batches, and knows nothing of the model."""

import collections
import contextlib
import dataclasses
import functools
import logging
import math
import threading
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from clu import metrics as clu_metrics
from jaxtyping import Array, PyTree
from ml_collections import ConfigDict
from tqdm import tqdm

from rsnet import exits, parallel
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
    """What the loop needs to train a model.

    Attributes:
        step: Takes a state and one device's batch, and gives the next state and scalar metrics. Equal steps share
            their compiled code, so make it a frozen dataclass.
        init: Gives the first state, a dict whose "variables" are the weights worth keeping.
        batches: Gives the batches from a step on, with the leading axes (local device, step in call).
        validate: Scores the weights of a step. Those with the highest "dice" are kept.
        upgrade: Brings a state that an older release saved up to date.
        upgrade_variables: Does the same for its best weights.
    """

    step: Step
    init: Callable[[], PyTree]
    batches: Callable[[int], Iterator[PyTree]]
    validate: Callable[[PyTree, int], Mapping[str, float | None]]
    upgrade: Callable[[PyTree], PyTree] = lambda state: state
    upgrade_variables: Callable[[PyTree], PyTree] = lambda variables: variables


def steps_per_call(settings: ConfigDict) -> int:
    """Several steps per dispatch hide the host's overhead, but a CPU runs convolutions slowly inside a loop."""
    return math.gcd(settings.steps, 10) if parallel.on_accelerator() else 1


def steps_in(batches: PyTree) -> int:
    """The number of steps in one call's batches."""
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
    """Trains to `settings.steps`, from the run's newest checkpoint if it has one.

    Args:
        task: The model's side of training.
        settings: A config's `train` section.
        workdir: Where the checkpoints and logs go.

    Returns:
        The last checkpoint, which also holds the best weights.

    Raises:
        InterruptedRunError: A signal stopped the run, and its state is saved.
    """
    progress = _start(task, workdir)
    if progress.step < settings.steps or progress.is_validation_due:
        if progress.step:
            log.info("resuming from step %d", progress.step)
        progress = _Run(task, settings, workdir, progress).train()
    parallel.on_lead(lambda: draw_curves(workdir, progress.history))
    return progress


def _start(task: Task, workdir: Workdir) -> Checkpoint:
    stored = parallel.on_lead(lambda: checkpoints.restore(workdir.checkpoints))
    if stored is None:
        return Checkpoint(0, task.init())
    state = checkpoints.fill(task.init(), task.upgrade(stored.state))
    return dataclasses.replace(stored, state=state, best=stored.best and task.upgrade_variables(stored.best))


class _Run:
    """One stretch of training, until the last step or a signal.

    Every process takes the same branches, since each waits for the others in its collectives. Whatever depends on
    one process's signals or clock therefore goes through `parallel.any_process`.
    """

    def __init__(self, task: Task, settings: ConfigDict, workdir: Workdir, progress: Checkpoint) -> None:
        self._task, self._settings, self._workdir = task, settings, workdir
        # The latest state that was copied to the host. It is replaced and never changed, so any thread may save it.
        self._progress = self._saved = progress
        self._saving = threading.Lock()
        self._saved_at = time.monotonic()
        self._history = list(progress.history)
        self._stop = threading.Event()
        # A row that still lacks its validation is logged again once it has it.
        logged = progress.history[:-1] if progress.is_validation_due else progress.history
        self._logs = Logs(workdir, logged) if parallel.is_lead() else None

    def train(self) -> Checkpoint:
        """Takes the remaining steps, and saves however the stretch ends, unless it is by an error."""
        with contextlib.ExitStack() as cleanup:
            if self._logs:
                cleanup.callback(self._logs.close)
                cleanup.enter_context(exits.before_exit(self._save))
            if self._progress.is_validation_due:
                self._validate()
            if self._progress.step < self._settings.steps:
                self._take_steps(cleanup)
            parallel.on_lead(self._save)
            must_stop = self._progress.step < self._settings.steps or parallel.any_process(self._stop.is_set())
        # A signal during the last step counts too, so that a sweep does not go on to its next run.
        if must_stop or self._stop.is_set():
            raise InterruptedRunError(f"stopped and saved at step {self._progress.step}; repeat the command to go on")
        return self._progress

    def _take_steps(self, cleanup: contextlib.ExitStack) -> None:
        settings, step = self._settings, self._progress.step
        bar = tqdm(total=settings.steps, initial=step, unit="step", disable=None if self._logs else True, leave=False)
        cleanup.enter_context(bar)
        unlogged, timed_from = [], time.monotonic()
        for state, averages, count, must_stop in self._calls(cleanup):
            before, step = step, step + count
            bar.update(count)
            unlogged.append(averages)
            must_end = must_stop or step == settings.steps
            must_validate = _crosses(before, step, settings.validations, settings.steps)
            if not (must_end or must_validate or _crosses(before, step, 1, settings.log_every)):
                continue

            row = {"step": step} | _merge(unlogged) | {"seconds": time.monotonic() - timed_from}
            self._refuse_divergence(row, step)
            self._history.append(row)
            is_save_due = parallel.is_lead() and time.monotonic() - self._saved_at >= settings.save_seconds
            must_save = bool(parallel.any_process(is_save_due))
            if must_end or must_validate or must_save:
                self._copy_to_host(state, step, must_validate)

            if must_validate:
                # This vote also tells each process that the lead holds a copy to save, should a signal end them all.
                if parallel.any_process(self._stop.is_set()):
                    return
                with exits.prompt_signals():
                    self._validate()
                if bar.disable:
                    log.info("step %d of %d: %s", step, settings.steps, _brief(self._history[-1]))
            if must_end:
                return

            bar.set_postfix_str(_brief(self._history[-1] | {"best/dice": self._progress.best_scores.get("dice")}))
            if must_save:
                parallel.on_lead(self._save)
            elif self._logs:
                with self._saving:
                    self._logs.update(self._history)
            unlogged, timed_from = [], time.monotonic()

    def _calls(self, cleanup: contextlib.ExitStack) -> Iterator[tuple[PyTree, PyTree, int, bool]]:
        """Keeps the devices busy. Yields each call's state, metrics and number of steps, and whether to stop."""
        run, state = compile_steps(self._task.step), parallel.replicate(self._progress.state)
        batches = self._task.batches(self._progress.step)
        cleanup.enter_context(contextlib.closing(batches))  # type: ignore[type-var]
        if self._settings.profile and self._logs:
            batches = cleanup.enter_context(contextlib.closing(_profiled(batches, str(self._logs.events))))
        in_flight: collections.deque[tuple[PyTree, Any]] = collections.deque()
        for number, batch in enumerate(batches):
            if not parallel.on_accelerator():
                jax.block_until_ready(state)  # A queued call would get scratch memory of its own, and not reuse this.
            state, averages = run(state, batch)
            if number == 0:  # Until the first call has compiled there is nothing to save, so no signal need wait.
                cleanup.enter_context(exits.deferred_signals(self._stop))
            # Hosts get signals at different steps, so they vote, and all read the same vote a few calls later.
            in_flight.append((averages, parallel.any_process(self._stop.is_set())))
            # Waiting on an older call bounds the queue, and so the delay after a signal, without idling the device.
            _, vote = jax.block_until_ready(in_flight.popleft()) if number >= _CALLS_IN_FLIGHT else (None, False)
            yield state, averages, steps_in(batch), bool(vote if parallel.has_peers() else self._stop.is_set())

    def _copy_to_host(self, state: PyTree, step: int, is_validation_due: bool) -> None:
        state = parallel.unreplicate(state)
        self._refuse_divergence(state["variables"], step)
        self._progress = dataclasses.replace(
            self._progress, step=step, state=state, history=list(self._history), is_validation_due=is_validation_due
        )

    def _refuse_divergence(self, values: PyTree, step: int) -> None:
        if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(values)):
            raise RsnetError(
                f"the loss became NaN or infinite by step {step}; any earlier checkpoint in {self._workdir.root} is"
                " kept. Try a lower train.learning_rate, in a new workdir"
            )

    def _validate(self) -> None:
        progress, started = self._progress, time.monotonic()
        variables = progress.state["variables"]
        given = self._task.validate(variables, progress.step)
        scores = {name: float(value) for name, value in given.items() if value is not None and not math.isnan(value)}
        # Weights without a Dice never displace weights with one. If there never is one, the latest are kept.
        if scores.get("dice", -math.inf) >= progress.best_scores.get("dice", -math.inf):
            progress = dataclasses.replace(progress, best=variables, best_scores=scores | {"step": progress.step})
        row = {f"val/{name}": value for name, value in scores.items()}
        self._history[-1] = self._history[-1] | row | {"validation_seconds": time.monotonic() - started}
        self._progress = dataclasses.replace(progress, history=list(self._history), is_validation_due=False)

    def _save(self) -> None:
        """Saves the host's copy, if it is new. Only the lead calls this."""
        with self._saving:
            progress = self._progress
            if self._logs and progress is not self._saved:
                self._logs.flush(progress.history)
                checkpoints.save(self._workdir.checkpoints, progress)
                self._saved, self._saved_at = progress, time.monotonic()


def _crosses(before: int, after: int, times: int, period: int) -> bool:
    """Whether something that happens `times` times in every `period` steps falls after `before`, up to `after`."""
    return after * times // period > before * times // period


def _merge(calls: list[PyTree]) -> dict[str, float]:
    """Each metric's mean over several calls."""
    calls = parallel.unreplicate(calls)
    merged = {name: functools.reduce(clu_metrics.Average.merge, [call[name] for call in calls]) for name in calls[0]}
    return {f"train/{name}": float(average.compute()) for name, average in merged.items()}


def _brief(row: dict[str, Any]) -> str:
    return ", ".join(f"{name} {value:.3f}" for name, value in row.items() if "/" in name and value is not None)


def _profiled(batches: Iterator[PyTree], folder: str) -> Generator[PyTree]:
    """Yields the batches, and traces a few calls after the one that compiles."""
    with contextlib.ExitStack() as trace:
        for index, batch in enumerate(batches):
            if index == _PROFILED_CALLS.start:
                trace.enter_context(jax.profiler.trace(folder))
            elif index == _PROFILED_CALLS.stop + _CALLS_IN_FLIGHT:
                trace.close()
            yield batch
