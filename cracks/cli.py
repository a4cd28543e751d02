"""The `cracks` command: parsing and printing only."""

import collections
from collections.abc import Sequence
from typing import Any

import cracks
from rsnet.commands import options, train
from rsnet.commands.printing import print_json, print_table
from rsnet.commands.program import Arguments, Program


def _demo(args: Arguments) -> None:
    """Grow a drawn crack through its stages."""
    from cracks.demo import demo

    _print_stages(demo(args.out))


def _stages(args: Arguments) -> None:
    """Give each image's severity, and the stage table."""
    found = cracks.stages(args.data, args.foreground)
    if args.json:
        print_json(found)
    else:
        print_table(found["images"])
        print()
        print_table(found["stages"])


def _train(args: Arguments) -> None:
    """Train the generator and the renderer, or resume their training."""
    cracks.train(args.config, options.data_source(args), args.workdir, args.overrides)


def _grow(args: Arguments) -> None:
    """Show one crack through its stages."""
    given = {"model": args.model, "seed": args.seed, "foreground": args.foreground}
    _print_stages(cracks.grow_file(args.image, args.mask, args.stage, args.out, **given))


def _synthesize(args: Arguments) -> None:
    """Grow every crack of a data set into a new data set."""
    given = {name: getattr(args, name) for name in ("model", "split", "copies", "seed", "foreground")}
    statuses = collections.Counter(row["status"] for row in cracks.synthesize(args.data, args.stage, args.out, **given))
    print(f"{args.out}: " + ", ".join(f"{count} {status}" for status, count in statuses.items()))


def _quality(args: Arguments) -> None:
    """Compare grown cracks with real ones and with dilation."""
    found = cracks.quality(args.data, model=args.model, split=args.split, seed=args.seed, foreground=args.foreground)
    if args.json:
        print_json(found)
    else:
        print_table(found["masks"])
        print()
        print_table(found["photos"])


def _segment(args: Arguments) -> None:
    """Train a segmenter, with cracks grown in its batches."""
    cracks.segment(args.config, options.data_source(args), args.workdir, args.overrides)


def _evaluate(args: Arguments) -> None:
    """Score a segmenter by severity stage."""
    found = cracks.evaluate(args.model, args.data, args.split, args.foreground)
    if args.json:
        print_json(found)
    else:
        print_table(found["stages"])


def _study(args: Arguments) -> None:
    """Run a study of segmenters trained with and without grown cracks. `rsnet report` writes its tables."""
    train.run_sweep(cracks.study, args)


def _print_stages(rows: list[dict[str, Any]]) -> None:
    names = ("image", "status", "achieved_stage", "achieved_saturation", "achieved_half_thickness")
    print_table([{name.removeprefix("achieved_"): row[name] for name in names} for row in rows])


def main(argv: Sequence[str] | None = None) -> int:
    program = Program("cracks", "Grow labelled cracks to later severity stages, photo and mask.")
    program.add("demo", _demo).add_argument("--out", default="cracks-demo", help="the folder for its files")
    stages = program.add("stages", _stages)
    train.add_run_options(program.add("train", _train), "cracks/generator")
    grow, synthesize, quality = (
        program.add("grow", _grow),
        program.add("synthesize", _synthesize),
        program.add("quality", _quality),
    )
    train.add_run_options(program.add("segment", _segment), "cracks/grown")
    evaluate = program.add("evaluate", _evaluate)
    evaluate.add_argument("model", help="a run directory, a bundle or a shipped name")
    evaluate.add_argument("--data", required=True, help=options.DATA_HELP)
    options.add_foreground_option(evaluate, None)
    train.add_sweep_options(program.add("study", _study), "studies/augmentation")
    grow.add_argument("image")
    grow.add_argument("mask")
    for parser in (stages, synthesize, quality):
        parser.add_argument("data", help=options.DATA_HELP)
    for parser in (grow, synthesize):
        parser.add_argument("--stage", type=int, default=3, choices=(2, 3), help="the stage to grow to (default: 3)")
        parser.add_argument("--out", required=True, help="the folder to write to")
    for parser in (grow, synthesize, quality):
        parser.add_argument("--model", help="a run directory or a saved model (default: the shipped one)")
        parser.add_argument("--seed", type=int, default=0)
    for parser, default in ((synthesize, "train"), (quality, "test"), (evaluate, "test")):
        parser.add_argument(
            "--split",
            default=default,
            choices=("train", "val", "test", "all"),
            help=f"the images to use (default: {default})",
        )
    synthesize.add_argument("--copies", type=int, default=1, help="different cracks per source (default: 1)")
    for parser in (stages, grow, synthesize, quality):
        options.add_foreground_option(parser)
    for parser in (stages, quality, evaluate):
        options.add_json_option(parser)
    return program.run(argv)
