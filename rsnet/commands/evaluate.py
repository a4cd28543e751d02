"""`rsnet evaluate`, `score` and `report`."""

import sys
from typing import Any

import rsnet
from rsnet.commands import options
from rsnet.commands.printing import print_json, print_table
from rsnet.commands.program import Arguments, Program


def _evaluate(args: Arguments) -> None:
    """Score a model on a data set, at native size."""
    from rsnet.evaluation.evaluate import default_out

    out = args.out or default_out(args.model, args.data, args.split)
    given = options.pick(args, "threshold", "flips", "foreground", "skip_unlabelled")
    _print_scores(
        rsnet.evaluate(args.model, args.data, args.split, out=out, widths=options.widths(args), **given), args, out
    )


def _score(args: Arguments) -> None:
    """Score any tool's masks or probability maps against labels."""
    given = options.pick(args, "out", "threshold", "foreground", "predicted_foreground", "subset")
    _print_scores(
        rsnet.score_files(args.predictions, args.labels, args.fov, widths=options.widths(args), **given), args, args.out
    )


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


def _report(args: Arguments) -> None:
    """Write a study's page and tables."""
    print(rsnet.report(args.directory, args.out))


def add_commands(program: Program) -> None:
    evaluate = program.add("evaluate", _evaluate)
    evaluate.add_argument("model", help=options.MODEL_HELP)
    evaluate.add_argument("--data", required=True, help=options.DATA_HELP)
    evaluate.add_argument("--split", default="test", choices=("test", "val", "train", "all"))
    options.add_table_options(evaluate, foreground=None)
    options.add_model_options(evaluate)
    evaluate.add_argument("--skip-unlabelled", action="store_true", help="leave out images that have no label")

    score = program.add("score", _score)
    score.add_argument("predictions", help="a file, a folder, or a quoted pattern")
    score.add_argument("labels", help="the same, or a data set's folder")
    score.add_argument("--fov", help=f"{options.FOV_HELP} (default: score the whole image)")
    score.add_argument("--threshold", type=float, default=0.5, help="for probability maps (default: 0.5)")
    score.add_argument("--predicted-foreground", default="", help="as --foreground, for the predictions")
    score.add_argument("--subset", action="store_true", help="allow labels that have no prediction")
    options.add_table_options(score)

    report = program.add("report", _report)
    report.add_argument("directory", help="a sweep's workdir")
    report.add_argument("--out", help="the folder to write to (default: DIRECTORY/report)")
