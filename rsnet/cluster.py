"""Joins the processes of a multi-host run, and ends them all when one of them fails."""

import atexit
import contextlib
import importlib.util
import json
import os
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

import jax
from jax._src import distributed

from rsnet import exits
from rsnet.errors import InterruptedRunError, RsnetError

_FAILURE_KEY = "rsnet/failure"
_POLL_SECONDS = 0.25
_HEARTBEAT_SECONDS = 30  # A host that is silent for this long has died without a word.
_FAREWELL_SECONDS = 10
_BARRIER_MILLISECONDS = 7 * 24 * 3600 * 1000  # Hosts may finish their shares hours apart.
_LOOPBACK_NAMES = ("localhost", "127.0.0.1", "[::1]")
_leaving = threading.Lock()
_finished = threading.Event()


def join(coordinator: str = "", processes: int | None = None, process: int | None = None) -> None:
    """Joins a multi-host run. Call this before anything else uses JAX.

    From then on, an uncaught exception in any process ends all of them, with its message and a failing status.

    Args:
        coordinator: Process 0's address, as `host:port`. Without it, the cluster is read from Slurm, Open MPI or
            Cloud TPU.
        processes: With `coordinator`, how many processes there are.
        process: With `coordinator`, this one's number, from 0.
    """
    options = _explicit(coordinator, processes, process) if coordinator else {"cluster_detection_method": _detect()}
    # JAX's pre-emption service would take SIGTERM for itself.
    jax.config.update("jax_enable_preemption_service", False)
    # Hosts that share the tuning of a program wait for each other, even for one that found the program in its cache.
    os.environ["XLA_FLAGS"] = f"--xla_gpu_shard_autotuning=false {os.environ.get('XLA_FLAGS', '')}"
    try:
        jax.distributed.initialize(heartbeat_timeout_seconds=_HEARTBEAT_SECONDS, **options)
    except ValueError as error:
        raise RsnetError(f"cannot join the cluster: {error}") from error
    sys.excepthook = lambda _kind, error, _trace: _end_on(error)
    atexit.register(finish)
    threading.Thread(target=_watch, daemon=True).start()


def _explicit(coordinator: str, processes: int | None, process: int | None) -> dict[str, Any]:
    host, _, port = coordinator.rpartition(":")
    if not (host and port.isdecimal()):
        raise RsnetError(f"--coordinator must be HOST:PORT, not {coordinator!r}")
    if processes is None or process is None or not 0 <= process < processes:
        raise RsnetError("--coordinator needs --processes N, and a --process from 0 to N - 1")
    return {
        "coordinator_address": coordinator,
        # A host's own name often resolves to loopback, where no other host could reach it. So unless loopback was
        # asked for, JAX chooses: every interface, or JAX_COORDINATOR_BIND_ADDRESS.
        "coordinator_bind_address": coordinator if host in _LOOPBACK_NAMES else None,
        "num_processes": processes,
        "process_id": process,
        "cluster_detection_method": "deactivate",
    }


def _detect() -> str:
    """JAX's name for the cluster that this process is in. Left to itself, JAX would probe for each kind."""
    if "SLURM_STEP_NODELIST" in os.environ:
        return "slurm"
    if "OMPI_MCA_orte_hnp_uri" in os.environ:
        return "ompi"
    if importlib.util.find_spec("libtpu"):
        return "gketpu" if {"TPU_WORKER_HOSTNAMES", "TPU_PROCESS_ADDRESSES"} & set(os.environ) else "gcetpu"
    raise RsnetError(
        "this process was not started by srun or mpirun, nor on a Cloud TPU;"
        " give --coordinator, --processes and --process in place of --distributed"
    )


def _client() -> Any:
    """The connection to the coordinator, or None. JAX has no public way to its key-value store."""
    return distributed.global_state.client


def barrier() -> None:
    """Waits, however long it takes, until every process has called this. A device collective would time out."""
    if _client():
        _client().wait_at_barrier("rsnet", _BARRIER_MILLISECONDS)


def finish() -> None:
    """Waits for the other processes to finish too, so that none reports success for a run that failed."""
    if not _finished.is_set():
        barrier()
        _finished.set()


def _first_failure() -> dict[str, Any] | None:
    try:
        return json.loads(_client().key_value_try_get(_FAILURE_KEY))
    except Exception:  # There is none yet, or the coordinator is gone, which JAX acts on by itself.
        return None


def _watch() -> None:
    while not _finished.wait(_POLL_SECONDS):
        if failure := _first_failure():
            end_all(failure["status"], failure["message"])


def _end_on(error: BaseException) -> NoReturn:
    status = exits.TRY_AGAIN if isinstance(error, InterruptedRunError) else 1
    end_all(status, "".join(traceback.format_exception(error)).rstrip())


def end_all(status: int, message: str) -> NoReturn:
    """Ends every process. All of them print the message, and exit with the status, of the first that called this."""
    _leaving.acquire()  # It is never released, so a second caller waits here for the end.
    own: dict[str, Any] = {"process": distributed.global_state.process_id, "status": status, "message": message}
    reports = [own]

    def announce() -> None:
        with contextlib.suppress(Exception):  # The key can be set only once.
            _client().key_value_set(_FAILURE_KEY, json.dumps(own))
        reports.append(_first_failure() or own)

    _try_briefly(announce)
    first = reports[-1]
    origin = "" if first["process"] == own["process"] else f"process {first['process']}: "
    # The connection closes last, since JAX aborts a process whose coordinator has gone.
    exits.exit_now(first["status"], origin + first["message"], lambda: _try_briefly(jax.distributed.shutdown))


def _try_briefly(call: Callable[[], object]) -> None:
    """Makes a call that needs other processes, without waiting long for any that are gone."""

    def attempt() -> None:
        with contextlib.suppress(Exception):
            call()

    thread = threading.Thread(target=attempt, daemon=True)
    thread.start()
    thread.join(_FAREWELL_SECONDS)
