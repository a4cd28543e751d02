"""A command-line program: its sub-commands, its process settings and its exit status."""

import argparse
import atexit
import contextlib
import gc
import glob
import io
import logging
import os
import re
import sys
import traceback
from collections.abc import Callable, Sequence
from importlib import metadata

from rsnet import exits
from rsnet.errors import InterruptedRunError, RsnetError
from rsnet.runtime import heap

Parser = argparse.ArgumentParser
Arguments = argparse.Namespace
_GRAPH_FLAGS = "--xla_gpu_enable_command_buffer=+CONVOLUTION --xla_gpu_command_buffer_scheduling_mode=CONCURRENT"
_OWN_PACKAGES = {"rsnet", "cracks", "etils", *sys.stdlib_module_names}


class Program:
    """A program with sub-commands, such as `rsnet` or `cracks`."""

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
        """Runs the command that `argv` names, and returns its exit status."""
        words, overrides = _take_overrides([_with_home(word) for word in (sys.argv[1:] if argv is None else argv)])
        arguments = self._parser.parse_args(words)
        if overrides and "config" not in arguments:
            self._parser.error("this command takes no --config.* options")
        arguments.overrides = overrides
        _set_up_output()
        is_cluster = getattr(arguments, "distributed", False) or getattr(arguments, "coordinator", "")
        if not is_cluster and {getattr(arguments, name, None) for name in ("processes", "process")} != {None}:
            self._parser.error("--processes and --process need --coordinator")
        tune_process(is_one_host=not is_cluster)
        atexit.register(gc.freeze)  # Collecting all of JAX's objects at the exit would take a quarter of a second.
        try:
            with exits.on_sigterm(exits.exit_now):
                if is_cluster:
                    self._run_in_cluster(arguments)
                else:
                    arguments.action(arguments)
        except BaseException as error:
            if not _is_expected(error):
                raise
            status, message = self._describe(error)
            print(message, file=sys.stderr)
            return status
        return 0

    def _run_in_cluster(self, arguments: Arguments) -> None:
        from rsnet import cluster, parallel

        with exits.on_sigterm(cluster.end_all), open(os.dup(1), "w", errors="backslashreplace") as results:
            os.dup2(2, 1)  # The libraries behind the collectives print their notes to stdout, where JSON may go.
            cluster.join(arguments.coordinator, arguments.processes, arguments.process)
            try:
                _set_up_output(logging.INFO if parallel.is_lead() else logging.WARNING)
                with contextlib.redirect_stdout(results if parallel.is_lead() else io.StringIO()):
                    arguments.action(arguments)
                results.flush()
                cluster.finish()
            except BaseException as error:
                cluster.end_all(*self._describe(error))

    def _describe(self, error: BaseException) -> tuple[int, str]:
        """The exit status and the message for an error."""
        if isinstance(error, InterruptedRunError):
            return exits.TRY_AGAIN, str(error)
        if isinstance(error, KeyboardInterrupt):
            return 130, "interrupted"
        if _is_expected(error):
            return 1, f"{self._parser.prog}: error: {error}"
        return 1, "".join(traceback.format_exception(error)).rstrip()


def _is_expected(error: BaseException) -> bool:
    """Whether a message says enough. An error from other code, such as a user's plug-in, needs its traceback."""
    if isinstance(error, OSError):
        modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
        return all(module.partition(".")[0] in _OWN_PACKAGES for module in modules)
    return isinstance(error, RsnetError | KeyboardInterrupt)


def add_cluster_options(parser: Parser) -> None:
    """Lets a command run on several hosts. `Program.run` joins them before the command starts."""
    hosts = parser.add_argument_group("several hosts")
    hosts.add_argument("--distributed", action="store_true", help="join the Slurm, Open MPI or Cloud TPU cluster")
    hosts.add_argument("--coordinator", default="", metavar="HOST:PORT", help="or name process 0's address")
    hosts.add_argument("--processes", type=int, help="with --coordinator: how many there are")
    hosts.add_argument("--process", type=int, help="with --coordinator: this one's number, from 0")


def _with_home(word: str) -> str:
    """A shell leaves the `~` in `--out=~/masks` and in a quoted pattern, which would then name a folder called `~`."""
    return re.sub(r"^(--[\w.-]+=)?~(?=/|$)", lambda match: (match[1] or "") + os.path.expanduser("~"), word)


def _take_overrides(words: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """Separates the `--config.NAME=VALUE` options, which argparse cannot declare, from the other words."""
    rest, overrides, remaining = [], {}, iter(words)
    for word in remaining:
        if word.startswith("--config."):
            name, has_value, value = word.removeprefix("--config.").partition("=")
            overrides[name] = value if has_value else next(remaining, "")
        else:
            rest.append(word)
    return rest, overrides


def _set_up_output(level: int = logging.INFO) -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # A file's name need not be valid in the terminal's encoding.
    for name in ("rsnet", "cracks"):
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [logging.StreamHandler()], False
        logger.setLevel(level)
    logging.getLogger("absl").setLevel(logging.CRITICAL)  # Orbax logs tracebacks for what is reported in a line.


def tune_process(is_one_host: bool = True) -> None:
    """Process-wide settings for speed, which only a program may choose. Call this before JAX starts."""
    # A GPU then replays a whole step as one CUDA graph, with independent kernels side by side. With several GPUs
    # that is untried.
    if is_one_host and len(glob.glob("/dev/nvidia[0-9]*")) == 1:
        os.environ["XLA_FLAGS"] = f"{_GRAPH_FLAGS} {os.environ.get('XLA_FLAGS', '')}"
    # Importing JAX makes many objects and little garbage, and looking for that garbage takes a tenth of the time.
    gc.set_threshold(50_000)
    heap.tune()
