"""The `cracks` command: parsing and printing only."""

import collections
from collections.abc import Sequence
from typing import Any

import cracks
from rsnet.commands import options, train
from rsnet.commands.printing import print_json, print_table
from rsnet.commands.program import Arguments, Program, add_cluster_options


def _demo(args: Arguments) -> None:
    """Grow a drawn crack through its stages."""
    from cracks.demo import demo

    _print_stages(demo(args.out))


def _stages(args: Arguments) -> None:
    """Give each image's severity, and the stage table."""
    found = cracks.stages(options.data_source(args), **options.reading_options(args))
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
    given = options.pick(args, "model", "seed", "foreground", "ignore", "surface", "animate")
    given |= options.pick(args, "width", "length", "pixel_size")
    _print_stages(cracks.grow_file(args.image, args.mask, args.stage, args.out, **given))


def _synthesize(args: Arguments) -> None:
    """Grow every crack of a data set into a new data set."""
    given = options.pick(args, "model", "split", "copies", "seed") | options.reading_options(args)
    statuses = collections.Counter(
        row["status"] for row in cracks.synthesize(options.data_source(args), args.stage, args.out, **given)
    )
    print(f"{args.out}: " + ", ".join(f"{count} {status}" for status, count in statuses.items()))


def _quality(args: Arguments) -> None:
    """Compare grown cracks with real ones and with dilation."""
    given = options.pick(args, "model", "split", "seed", "encoder") | options.reading_options(args)
    found = cracks.quality(options.data_source(args), **given)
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
    given = options.pick(args, "trust_code") | options.reading_options(args)
    found = cracks.evaluate(args.model, options.data_source(args), args.split, **given)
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
    options.add_data_options(evaluate)
    options.add_reading_options(evaluate)
    options.add_trust_option(evaluate)
    train.add_sweep_options(program.add("study", _study), "studies/augmentation")
    grow.add_argument("image")
    grow.add_argument("mask")
    text = "a mask that is bright where the crack may grow (default: the material that it lies on)"
    grow.add_argument("--surface", metavar="MASK", help=text)
    grow.add_argument("--width", help="a mean width to grow to in place of a stage, such as 12px or 3mm")
    grow.add_argument("--length", help="a total length to grow to, in the same way")
    grow.add_argument("--pixel-size", help="a pixel's side, such as 0.2mm")
    grow.add_argument("--animate", action="store_true", help="also write the growth as a GIF")
    quality.add_argument("--encoder", metavar="FILE", help="a ResNet-18's safetensors, for a second classifier")
    for parser in (stages, synthesize, quality):
        options.add_data_options(parser, positional=True)
        parser.add_argument("--line-width", type=float, metavar="PX", help="the width of an annotation's polylines")
        parser.add_argument("--skip-unlabelled", action="store_true", help="leave out unlabelled images")
    add_cluster_options(synthesize)
    for parser in (grow, synthesize):
        parser.add_argument("--stage", type=float, default=3, help="the stage to grow to, such as 2.5 (default: 3)")
        parser.add_argument("--ignore", default="", metavar="VALUES", help="label values that cracks must avoid")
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
