"""The `rsnet` command: parsing and printing only."""

import argparse
import sys
from collections.abc import Sequence
from typing import Any

import rsnet
from rsnet import commands
from rsnet.commands import Arguments, Parser, print_json, print_table
from rsnet.errors import raise_all

_MODEL_HELP = "a run directory, a folder of runs (an ensemble), a bundle, or a shipped model: vessels, cracks"
_FOV_HELP = "field-of-view masks: a folder, or one file for all images"


def _demo(args: Arguments) -> None:
    """Train on drawn vessels with and without resizing, and compare."""
    from rsnet.demo import demo

    print_table(demo(args.out))
    print(f"These vessels are synthetic. Pictures are in {args.out}")


def _check(args: Arguments) -> None:
    """Read a data set, and report its problems, its widths and what resizing would cost."""
    found = rsnet.check(args.data, **_pick(args, "sheet", "fundus", "foreground", "skip_unlabelled"))
    if args.json:
        print_json(found)
    elif found["images"]:
        region = (
            "the whole image"
            if not (found["fundus"] or found["given_fovs"])
            else f"the FOV ({found['given_fovs']} given)"
        )
        print(f"{' + '.join(found['sets']) or args.data}: {found['images']} images, scored in {region}")
        print("splits:", ", ".join(f"{count} {name}" for name, count in found["splits"].items()))
        print("sizes:", ", ".join(f"{count} of {size}" for size, count in list(found["sizes"].items())[:6]))
        print(f"labels: {found['foreground_share']:.1%} foreground, {found['empty_labels']} empty")
        print(f"near-duplicate pairs: {len(found['near_duplicates'])}")
        print(f"\nShare of length by width, in {found['sampled_images']} labels:")
        print("  ".join(f"{row['from_px']}+ px: {row['length_share']:.0%}" for row in found["width_histogram"]))
        print("\nWhat survives when those labels are shrunk and grown back:")
        print_table(found["ceiling"])
        print(f"Suggested smallest scale: {found['suggested_scale']:g}")
        if args.sheet:
            print(f"Contact sheet: {args.sheet}")
    for note in found["notes"]:
        print(f"note: {note}", file=sys.stderr)
    raise_all(found["problems"])


def _train(args: Arguments) -> None:
    """Train a segmenter, or resume its training."""
    rsnet.train(args.config, args.data, args.workdir, args.overrides)


def _evaluate(args: Arguments) -> None:
    """Score a model on a data set, at native size."""
    from rsnet.evaluation.evaluate import default_out

    out = args.out or default_out(args.model, args.data, args.split)
    options = _pick(args, "threshold", "flips", "foreground", "skip_unlabelled")
    _print_scores(
        rsnet.evaluate(args.model, args.data, args.split, out=out, widths=_widths(args), **options), args, out
    )


def _score(args: Arguments) -> None:
    """Score any tool's masks or probability maps against labels."""
    options = _pick(args, "out", "threshold", "foreground", "predicted_foreground", "subset")
    _print_scores(
        rsnet.score_files(args.predictions, args.labels, args.fov, widths=_widths(args), **options), args, args.out
    )


def _predict(args: Arguments) -> None:
    """Write a mask and an overlay for each photo."""
    options = _pick(args, "fov", "probabilities", "overlays", "threshold", "flips")
    print(
        f"{len(rsnet.predict_files(args.images, args.model, args.out, **options))} masks in {args.out}", file=sys.stderr
    )


def _measure(args: Arguments) -> None:
    """Measure lengths, widths, branches and pieces in masks."""
    rows = rsnet.measure_files(
        args.masks, widths=_widths(args), **_pick(args, "pixel_size", "out", "fov", "foreground")
    )
    if args.json:
        print_json({"images": len(rows), "measures": rows})
    else:
        print_table(rows)


def _sweep(args: Arguments) -> None:
    """Run a study: named arms, crossed with folds and seeds."""
    commands.run_sweep(rsnet.sweep, args)


def _report(args: Arguments) -> None:
    """Write a study's page and tables."""
    print(rsnet.report(args.directory, args.out))


def _export(args: Arguments) -> None:
    """Write a model as one file: a bundle, or ONNX."""
    print(rsnet.export(args.model, args.out, **_pick(args, "half", "threshold", "flips")))


def _pick(args: Arguments, *names: str) -> dict[str, Any]:
    return {name: getattr(args, name) for name in names}


def _widths(args: Arguments) -> Any:
    return rsnet.Widths(args.bins, args.thin, args.thick)


def _print_scores(scores: dict[str, Any], args: Arguments, out: object) -> None:
    if args.json:
        print_json(scores)
    else:
        print(f"{scores['images']} images, {scores['region']}, threshold {scores['threshold']:.3f}")
        print_table(
            [{"score": name, "pooled": scores["pooled"][name], "mean": mean} for name, mean in scores["mean"].items()]
        )
    if out:
        print(f"Per-image scores and error maps are in {out}", file=sys.stderr)


def _add_model_options(parser: Parser) -> None:
    parser.add_argument("--threshold", type=float, help="in place of the model's own")
    parser.add_argument(
        "--flips", action=argparse.BooleanOptionalAction, help="average four flips (default: as the model)"
    )


def _add_table_options(parser: Parser, foreground: str | None = "") -> None:
    commands.add_json_option(parser)
    commands.add_foreground_option(parser, foreground)
    parser.add_argument("--out", help="a folder for the CSV and the pictures")
    parser.add_argument(
        "--bins", default="disc", choices=("disc", "pixel"), help="the width definition (default: disc)"
    )
    parser.add_argument("--thin", type=float, default=3, help="the half-width below which is thin (default: 3 px)")
    parser.add_argument("--thick", type=float, default=7, help="the half-width above which is thick (default: 7 px)")


def main(argv: Sequence[str] | None = None) -> int:
    program = commands.Program("rsnet", "Segment thin structures, and score the result by width.")
    program.add("demo", _demo).add_argument("--out", default="rsnet-demo", help="the folder for its files")

    check = program.add("check", _check)
    check.add_argument("data", help=commands.DATA_HELP)
    check.add_argument("--sheet", metavar="PNG", help="write a contact sheet of the images as they are read")
    check.add_argument("--fundus", default="auto", choices=("auto", "yes", "no"), help="whether photos have a FOV")
    commands.add_json_option(check)
    commands.add_foreground_option(check)

    commands.add_run_options(program.add("train", _train), "vessels/fast")

    evaluate = program.add("evaluate", _evaluate)
    evaluate.add_argument("model", help=_MODEL_HELP)
    evaluate.add_argument("--data", required=True, help=commands.DATA_HELP)
    evaluate.add_argument("--split", default="test", choices=("test", "val", "train", "all"))
    _add_table_options(evaluate, foreground=None)
    _add_model_options(evaluate)
    for parser in (check, evaluate):
        parser.add_argument("--skip-unlabelled", action="store_true", help="leave out images that have no label")

    score = program.add("score", _score)
    score.add_argument("predictions", help="a file, a folder, or a quoted pattern")
    score.add_argument("labels", help="the same, or a data set's folder")
    score.add_argument("--fov", help=f"{_FOV_HELP} (default: score the whole image)")
    score.add_argument("--threshold", type=float, default=0.5, help="for probability maps (default: 0.5)")
    score.add_argument("--predicted-foreground", default="", help="as --foreground, for the predictions")
    score.add_argument("--subset", action="store_true", help="allow labels that have no prediction")
    _add_table_options(score)

    predict = program.add("predict", _predict)
    predict.add_argument("images", nargs="+", help="files or folders")
    predict.add_argument("--model", required=True, help=_MODEL_HELP)
    predict.add_argument("--out", required=True, help="the folder to write to")
    predict.add_argument("--fov", help=f"{_FOV_HELP} (default: fundus models estimate it)")
    predict.add_argument("--probabilities", action="store_true", help="also write 16-bit probability maps")
    predict.add_argument("--no-overlays", dest="overlays", action="store_false", help="write no overlays")
    _add_model_options(predict)

    measure = program.add("measure", _measure)
    measure.add_argument("masks", nargs="+", help="files or folders")
    measure.add_argument("--pixel-size", help="such as 0.1mm (default: measure in pixels)")
    measure.add_argument("--fov", help=_FOV_HELP)
    _add_table_options(measure)

    commands.add_sweep_options(program.add("sweep", _sweep), "studies/resolution")

    report = program.add("report", _report)
    report.add_argument("directory", help="a sweep's workdir")
    report.add_argument("--out", help="the folder to write to (default: DIRECTORY/report)")

    export = program.add("export", _export)
    export.add_argument("model", help=_MODEL_HELP)
    export.add_argument("--out", required=True, help="the file to write; one that ends in .onnx is ONNX")
    export.add_argument("--half", action="store_true", help="store a bundle's kernels as float16")
    _add_model_options(export)
    return program.run(argv)
