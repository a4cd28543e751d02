"""What the `rsnet` and `cracks` command lines share: common options, printing, and the handling of errors."""

import argparse
import ctypes
import glob
import json
import logging
import os
import platform
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rsnet.errors import InterruptedRunError, RsnetError

Parser = argparse.ArgumentParser
Arguments = argparse.Namespace
DATA_HELP = "a folder of images and masks, a CSV list, or tfds:NAME"
_GRAPH_FLAGS = "--xla_gpu_enable_command_buffer=+CONVOLUTION --xla_gpu_command_buffer_scheduling_mode=CONCURRENT"
_TRY_AGAIN = 75  # EX_TEMPFAIL: schedulers can requeue on it.


class Program:
    def __init__(self, name: str, description: str) -> None:
        self._parser = Parser(prog=name, description=description, allow_abbrev=False)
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


def add_run_options(parser: Parser, config: str) -> None:
    parser.add_argument("--config", default=config, help=f"a shipped name or a file (default: {config})")
    parser.add_argument("--data", required=True, help=DATA_HELP)
    parser.add_argument("--workdir", required=True, help="where the run is kept; repeat the command to resume")
    parser.epilog = "Change any config field with --config.NAME=VALUE."
    hosts = parser.add_argument_group("several hosts")
    hosts.add_argument("--distributed", action="store_true", help="join the Slurm, Open MPI or Cloud TPU cluster")
    hosts.add_argument("--coordinator", default="", metavar="HOST:PORT", help="or name process 0's address")
    hosts.add_argument("--processes", type=int, help="with --coordinator: how many there are")
    hosts.add_argument("--process", type=int, help="with --coordinator: this one's number, from 0")


def add_sweep_options(parser: Parser, config: str) -> None:
    add_run_options(parser, config)
    parser.add_argument("--shard", default="0/1", metavar="I/N", help="run part I of N, counted from 0")
    parser.add_argument("--dry-run", action="store_true", help="list the runs and their state")


def run_sweep(sweep: Callable[..., Mapping[str, str]], args: Arguments) -> None:
    states = sweep(args.config, args.data, args.workdir, args.overrides, shard=args.shard, dry_run=args.dry_run)
    print_table([{"run": name, "state": state} for name, state in states.items()])


def add_json_option(parser: Parser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def add_foreground_option(parser: Parser, default: str | None = "") -> None:
    text = "for ambiguous masks: dark, bright, nonzero, or values such as 2 or '#ff0000'"
    parser.add_argument("--foreground", default=default, help=text)


def print_json(content: Mapping[str, Any]) -> None:
    print(json.dumps(content, indent=1, allow_nan=False))


def print_table(rows: Sequence[Mapping[str, Any]]) -> None:
    def as_text(cell: Any) -> str:
        return (
            "n/a"
            if cell is None
            else f"{cell:.{4 if abs(cell) < 10 else 1}f}"
            if isinstance(cell, float)
            else str(cell)
        )

    lines = [[as_text(cell) for cell in line] for line in [*rows[:1], *(row.values() for row in rows)]]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip())
