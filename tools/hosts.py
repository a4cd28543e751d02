"""Runs a command on simulated hosts: processes on this machine that talk over loopback, with CPU devices.

Each is forked from a server that has already imported the libraries, which saves most of a tiny run's time.
"""

import importlib
import multiprocessing
import os
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    ["rsnet.cli", "rsnet.study.sweeping", "rsnet.training.segmentation", "matplotlib.figure", "tensorboardX"]
)
Setup = Callable[[int], object]  # Runs in each host, with its number, before the command. It must be picklable.


class Outcome(NamedTuple):
    status: int | None  # Minus the number of a fatal signal, or None if the host hung and had to be killed.
    stdout: str
    stderr: str


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def run(
    words: Sequence[object],
    hosts: int = 1,
    devices: int = 1,
    setup: Setup | None = None,
    slurm: bool = False,
    timeout: float = 300,
) -> list[Outcome]:
    """Runs `words`, such as `["rsnet", "train", ...]`, on every host, and waits for them all.

    The hosts find each other through `--coordinator` or, with `slurm`, through the variables that `srun` sets.
    """
    port = free_port()
    with tempfile.TemporaryDirectory() as folder:
        processes = []
        for host in range(hosts):
            command, environment = [str(word) for word in words], dict(os.environ)
            if slurm:
                command.append("--distributed")
                environment |= _slurm_variables(host, hosts, port)
            elif hosts > 1:
                command += [f"--coordinator=127.0.0.1:{port}", f"--processes={hosts}", f"--process={host}"]
            arguments = (command, environment, host, devices, setup, folder)
            processes.append(_CONTEXT.Process(target=_be_host, args=arguments))
            for stream in ("out", "err"):
                Path(folder, f"{host}.{stream}").touch()
            processes[-1].start()
        deadline = time.monotonic() + timeout
        for process in processes:
            process.join(max(deadline - time.monotonic(), 0))
        statuses = [process.exitcode for process in processes]
        for process in processes:
            process.kill()
            process.join()
        return [
            Outcome(status, *(Path(folder, f"{host}.{stream}").read_text() for stream in ("out", "err")))
            for host, status in enumerate(statuses)
        ]


def _slurm_variables(host: int, hosts: int, port: int) -> dict[str, str]:
    return {
        "SLURM_JOB_ID": "1",
        "SLURM_STEP_NODELIST": "127.0.0.1",
        "SLURM_NTASKS": str(hosts),
        "SLURM_PROCID": str(host),
        "SLURM_LOCALID": "0",
        # These two only keep the coordinator on a free port of the loopback interface.
        "JAX_COORDINATOR_PORT": str(port),
        "JAX_COORDINATOR_BIND_ADDRESS": f"127.0.0.1:{port}",
    }


def _be_host(
    command: list[str], environment: Mapping[str, str], host: int, devices: int, setup: Setup | None, folder: str
) -> None:
    import fsspec.config
    import jax

    for descriptor, stream in enumerate(("out", "err"), 1):
        os.dup2(os.open(Path(folder, f"{host}.{stream}"), os.O_WRONLY), descriptor)
    sys.addaudithook(refuse_other_machines)
    os.environ.clear()
    os.environ.update(environment)
    fsspec.config.set_conf_env(fsspec.config.conf)  # It may have read its variables when the server imported it.
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", devices)
    if setup:
        setup(host)
    status = importlib.import_module(f"{command[0]}.cli").main(command[1:])
    jax.distributed.shutdown()  # A forked process does not run the exit handler that would do this.
    sys.exit(status)


def refuse_other_machines(event: str, arguments: tuple) -> None:
    """An audit hook that stops Python code from reaching anything but loopback."""
    if event == "socket.getaddrinfo":
        host = arguments[0]
    elif event == "socket.connect" and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    if host not in ("127.0.0.1", "::1", "localhost"):
        raise PermissionError(f"a simulated host tried to reach {host}")
