"""`rsnet train` and `rsnet sweep`, and the options of every command that trains."""

from collections.abc import Callable, Mapping

import rsnet
from rsnet.commands import options
from rsnet.commands.printing import print_table
from rsnet.commands.program import Arguments, Parser, Program, add_cluster_options


def add_run_options(parser: Parser, config: str) -> None:
    parser.add_argument("--config", default=config, help=f"a shipped name or a file (default: {config})")
    options.add_data_options(parser)
    parser.add_argument("--workdir", required=True, help="where the run is kept; repeat the command to resume")
    parser.epilog = "Change any config field with --config.NAME=VALUE."
    add_cluster_options(parser)


def add_sweep_options(parser: Parser, config: str) -> None:
    add_run_options(parser, config)
    parser.add_argument("--shard", default="0/1", metavar="I/N", help="run part I of N, counted from 0")
    parser.add_argument("--dry-run", action="store_true", help="list the runs and their state")


def run_sweep(sweep: Callable[..., Mapping[str, str]], args: Arguments) -> None:
    data = options.data_source(args)
    states = sweep(args.config, data, args.workdir, args.overrides, shard=args.shard, dry_run=args.dry_run)
    print_table([{"run": name, "state": state} for name, state in states.items()])


def _train(args: Arguments) -> None:
    """Train a segmenter, or resume its training."""
    rsnet.train(args.config, options.data_source(args), args.workdir, args.overrides)


def _sweep(args: Arguments) -> None:
    """Run a study: named arms, crossed with folds and seeds."""
    run_sweep(rsnet.sweep, args)


def add_commands(program: Program) -> None:
    add_run_options(program.add("train", _train), "vessels/fast")

    add_sweep_options(program.add("sweep", _sweep), "studies/resolution")
