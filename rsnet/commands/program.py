"""A command-line program: its sub-commands, its process settings and its exit status."""

import argparse
import ctypes
import glob
import logging
import os
import platform
import sys
from collections.abc import Callable, Sequence
from importlib import metadata

from rsnet.errors import InterruptedRunError, RsnetError

Parser = argparse.ArgumentParser
Arguments = argparse.Namespace
_GRAPH_FLAGS = "--xla_gpu_enable_command_buffer=+CONVOLUTION --xla_gpu_command_buffer_scheduling_mode=CONCURRENT"
_TRY_AGAIN = 75  # EX_TEMPFAIL: schedulers can requeue on it.


class Program:
    def __init__(self, name: str, description: str) -> None:
        self._parser = Parser(prog=name, description=description, allow_abbrev=False)
        self._parser.add_argument("--version", action="version", version=f"{name} {metadata.version('rsnet')}")
        self._commands = self._parser.add_subparsers(required=True, metavar="COMMAND")

    def add(self, name: str, action: Callable[[Arguments], None]) -> Parser:
        """A command, described by its action's docstring."""
        parser = self._commands.add_parser(name, help=action.__doc__, description=action.__doc__, allow_abbrev=False)
        parser.set_defaults(action=action)
        return parser

    def run(self, argv: Sequence[str] | None) -> int:
        words, overrides = _take_overrides(sys.argv[1:] if argv is None else argv)
        arguments = self._parser.parse_args(words)
        if overrides and "config" not in arguments:
            self._parser.error("this command takes no --config.* options")
        arguments.overrides = overrides
        _log_to_stderr()
        is_cluster = getattr(arguments, "distributed", False) or getattr(arguments, "coordinator", "")
        tune_process(is_one_host=not is_cluster)
        try:
            if is_cluster:
                from rsnet import parallel

                parallel.join_cluster(arguments.coordinator, arguments.processes, arguments.process)
            arguments.action(arguments)
        except InterruptedRunError as error:
            print(error, file=sys.stderr)
            return _TRY_AGAIN
        except (RsnetError, OSError) as error:
            print(f"{self._parser.prog}: error: {error}", file=sys.stderr)
            return 1
        except KeyboardInterrupt:
            return 130
        return 0


def add_cluster_options(parser: Parser) -> None:
    """Lets a command run on several hosts. `Program.run` joins them before the command starts."""
    hosts = parser.add_argument_group("several hosts")
    hosts.add_argument("--distributed", action="store_true", help="join the Slurm, Open MPI or Cloud TPU cluster")
    hosts.add_argument("--coordinator", default="", metavar="HOST:PORT", help="or name process 0's address")
    hosts.add_argument("--processes", type=int, help="with --coordinator: how many there are")
    hosts.add_argument("--process", type=int, help="with --coordinator: this one's number, from 0")


def _take_overrides(words: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    rest, overrides, remaining = [], {}, iter(words)
    for word in remaining:
        if word.startswith("--config."):
            name, has_value, value = word.removeprefix("--config.").partition("=")
            overrides[name] = value if has_value else next(remaining, "")
        else:
            rest.append(word)
    return rest, overrides


def _log_to_stderr() -> None:
    for name in ("rsnet", "cracks"):
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [logging.StreamHandler()], False
        logger.setLevel(logging.INFO)
    logging.getLogger("absl").setLevel(logging.CRITICAL)  # Orbax logs tracebacks for what is reported in a line.


def tune_process(is_one_host: bool = True) -> None:
    """Process-wide settings for speed, which only a program may choose. Call this before JAX starts."""
    # A GPU then replays a whole step as one CUDA graph, with independent kernels side by side. With several GPUs
    # that is untried.
    if is_one_host and len(glob.glob("/dev/nvidia[0-9]*")) == 1:
        os.environ["XLA_FLAGS"] = f"{_GRAPH_FLAGS} {os.environ.get('XLA_FLAGS', '')}"
    # glibc unmaps XLA's scratch memory after each call, and faulting it back in takes a seventh of a CPU step.
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max, arena_max = -1, -4, -8  # From <malloc.h>.
        for option, value in ((trim_threshold, 2**30), (mmap_max, 0), (arena_max, 1)):
            ctypes.CDLL(None).mallopt(option, value)
