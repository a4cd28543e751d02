"""`rsnet evaluate`, `compare`, `score` and `report`."""

import logging
from typing import Any

import rsnet
from rsnet.commands import options
from rsnet.commands.printing import print_json, print_table
from rsnet.commands.program import Arguments, Parser, Program, add_cluster_options

log = logging.getLogger(__name__)


def _model_arguments(args: Arguments) -> dict[str, Any]:
    given = options.pick(args, "split", "tolerance", "threshold", "flips", "trust_code", "fundus")
    return given | options.reading_options(args) | {"data": options.data_source(args), "widths": options.widths(args)}


def _evaluate(args: Arguments) -> None:
    """Score a model on a data set, at native size."""
    from rsnet.evaluation.evaluate import default_out

    out = args.out or default_out(args.model, options.data_source(args), args.split)
    _print_scores(rsnet.evaluate(args.model, out=out, **_model_arguments(args)), args, out)


def _compare(args: Arguments) -> None:
    """Give the differences between two models on the same images, with intervals."""
    from rsnet.evaluation.comparing import compare, rows_of

    found = compare(args.a, args.b, out=args.out, **_model_arguments(args))
    if args.json:
        print_json(found)
        return
    print(f"{found['images']} images of {found['subjects']} subjects, {found['region']}")
    for key in "ab":
        print(f"{key}: {getattr(args, key)}, threshold {found[key]['threshold']:.3f}")
    print_table(rows_of(found))
    print("The difference is b less a. From low to high is its 95% interval over subjects.")


def _score(args: Arguments) -> None:
    """Score any tool's masks or probability maps against labels."""
    given = options.pick(args, "out", "threshold", "tolerance", "predicted_foreground", "subset")
    given |= options.reading_options(args) | {"widths": options.widths(args)}
    _print_scores(rsnet.score_files(args.predictions, args.labels, args.fov, **given), args, args.out)


def _print_scores(scores: dict[str, Any], args: Arguments, out: object) -> None:
    if args.json:
        print_json(scores)
    else:
        print(f"{scores['images']} images, {scores['region']}, threshold {scores['threshold']:.3f}")
        columns = {"pooled": scores["pooled"], "mean": scores["mean"]}
        columns |= {f"{name} (pooled)": own["pooled"] for name, own in scores.get("classes", {}).items()}
        print_table([{"score": name} | {key: own.get(name) for key, own in columns.items()} for name in scores["mean"]])
        if scores["false_alarm_rate"] is not None:
            print(f"False alarms in {scores['false_alarm_rate']:.1%} of the images whose label is empty")
    if out:
        log.info("Per-image scores and error maps are in %s", out)


def _report(args: Arguments) -> None:
    """Write a study's page and tables."""
    print(rsnet.report(args.directory, args.out))


def _add_scoring_options(parser: Parser) -> None:
    options.add_reading_options(parser)
    options.add_json_option(parser)
    options.add_width_options(parser)
    text = "the distance within which tolerant_f1 counts a match (default: 2 px)"
    parser.add_argument("--tolerance", type=float, default=2.0, metavar="PX", help=text)


def _add_model_options(parser: Parser) -> None:
    options.add_data_options(parser)
    parser.add_argument("--split", default="test", choices=("test", "val", "train", "all"))
    text = "whether to score inside a field of view (default: auto, from the photos)"
    parser.add_argument("--fundus", default="auto", choices=("auto", "yes", "no"), help=text)
    options.add_model_options(parser)
    _add_scoring_options(parser)
    add_cluster_options(parser)


def add_commands(program: Program) -> None:
    evaluate = program.add("evaluate", _evaluate)
    evaluate.add_argument("model", help=options.MODEL_HELP)
    _add_model_options(evaluate)

    compare = program.add("compare", _compare)
    compare.add_argument("a", help=options.MODEL_HELP)
    compare.add_argument("b", help="the model to set against it")
    _add_model_options(compare)

    score = program.add("score", _score)
    score.add_argument("predictions", help="a file, a folder, or a quoted pattern")
    score.add_argument("labels", help="the same, or a data set's folder")
    score.add_argument("--fov", help=f"{options.FOV_HELP} (default: score the whole image)")
    score.add_argument("--threshold", type=float, default=0.5, help="for probability maps (default: 0.5)")
    score.add_argument("--predicted-foreground", default="", help="as --foreground, for the predictions")
    score.add_argument("--subset", action="store_true", help="allow labels that have no prediction")
    _add_scoring_options(score)

    report = program.add("report", _report)
    report.add_argument("directory", help="a sweep's workdir")
    report.add_argument("--out", help="the folder to write to (default: DIRECTORY/report)")
