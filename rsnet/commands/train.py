"""`rsnet train` and `rsnet sweep`, and the options of every command that trains."""

from collections.abc import Callable, Mapping

import rsnet
from rsnet.commands import options
from rsnet.commands.printing import print_table
from rsnet.commands.program import Arguments, Parser, Program


def add_run_options(parser: Parser, config: str) -> None:
    parser.add_argument("--config", default=config, help=f"a shipped name or a file (default: {config})")
    parser.add_argument("--data", required=True, help=options.DATA_HELP)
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


def _train(args: Arguments) -> None:
    """Train a segmenter, or resume its training."""
    rsnet.train(args.config, args.data, args.workdir, args.overrides)


def _sweep(args: Arguments) -> None:
    """Run a study: named arms, crossed with folds and seeds."""
    run_sweep(rsnet.sweep, args)


def add_commands(program: Program) -> None:
    add_run_options(program.add("train", _train), "vessels/fast")

    add_sweep_options(program.add("sweep", _sweep), "studies/resolution")
