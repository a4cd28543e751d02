"""Options that several commands share."""

import argparse
from typing import Any

import rsnet
from rsnet.commands.program import Arguments, Parser
from rsnet.data.options import Patterns
from rsnet.errors import RsnetError

DATA_HELP = "a folder of images and masks, a CSV list, or tfds:NAME"
MODEL_HELP = "a run directory, a folder of runs (an ensemble), a bundle, or a shipped model: vessels, cracks"
FOV_HELP = "field-of-view masks: a folder, or one file for all images"


def add_json_option(parser: Parser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def add_foreground_option(parser: Parser, default: str | None = "") -> None:
    text = "for ambiguous labels: dark, bright, nonzero, or values such as 2, '#ff0000' or a class's name"
    parser.add_argument("--foreground", default=default, help=text)


def pick(args: Arguments, *names: str) -> dict[str, Any]:
    return {name: getattr(args, name) for name in names}


def widths(args: Arguments) -> Any:
    return rsnet.Widths(args.bins, args.thin, args.thick)


def add_trust_option(parser: Parser) -> None:
    text = "import the outside code that the model names, which can do anything that you can"
    parser.add_argument("--trust-code", action="store_true", help=text)


def add_model_options(parser: Parser) -> None:
    add_trust_option(parser)
    parser.add_argument("--threshold", type=float, help="in place of the model's own")
    parser.add_argument(
        "--flips", action=argparse.BooleanOptionalAction, help="average four flips (default: as the model)"
    )


def add_pyramid_option(parser: Parser) -> None:
    text = "choose a large photo's scales from its content (default: as the model)"
    parser.add_argument("--pyramid", action=argparse.BooleanOptionalAction, help=text)


def add_width_options(parser: Parser) -> None:
    """Adds the options of a table by width. `widths` reads the bins."""
    parser.add_argument("--out", help="a folder for the CSV and the pictures")
    parser.add_argument(
        "--bins", default="disc", choices=("disc", "pixel"), help="the width definition (default: disc)"
    )
    parser.add_argument("--thin", type=float, default=3, help="the half-width below which is thin (default: 3 px)")
    parser.add_argument("--thick", type=float, default=7, help="the half-width above which is thick (default: 7 px)")


def add_data_options(parser: Parser, positional: bool = False) -> None:
    """Adds the two ways to name a data set. `data_source` reads them."""
    if positional:
        parser.add_argument("data", nargs="?", help=DATA_HELP)
    else:
        parser.add_argument("--data", help=DATA_HELP)
    parser.add_argument("--images", metavar="PATTERN", help="or the photos, as a folder or a quoted pattern")
    parser.add_argument("--labels", metavar="PATTERN", help="and their labels, in the same way")


def data_source(args: Arguments) -> str | Patterns:
    if args.data and not (args.images or args.labels):
        return args.data
    if args.images and args.labels and not args.data:
        return Patterns(args.images, args.labels)
    raise RsnetError("give either the data set, or both --images and --labels")


def add_label_options(parser: Parser) -> None:
    """Adds the options that say what label values mean. `reading_options` reads them."""
    add_foreground_option(parser, None)
    parser.add_argument("--ignore", metavar="VALUES", help="label values, such as 255, whose pixels are not counted")
    parser.add_argument(
        "--class",
        dest="classes",
        action="append",
        type=lambda text: text.partition("=")[::2],
        metavar="NAME=VALUES",
        help="one of several classes, such as artery='#ff0000,#00ff00'; repeat it for each",
    )


def add_reading_options(parser: Parser) -> None:
    """Adds the options that say how a data set is read. `reading_options` reads them."""
    add_label_options(parser)
    parser.add_argument("--line-width", type=float, metavar="PX", help="the width of an annotation's polylines")
    parser.add_argument("--negatives", metavar="PATTERN", help="photos that show no structure, and have no label")
    parser.add_argument("--skip-unlabelled", action="store_true", default=None, help="leave out unlabelled images")


def reading_options(args: Arguments) -> dict[str, Any]:
    """The reading options that were given, by the names of `DataOptions`."""
    names = "foreground", "ignore", "classes", "line_width", "negatives", "skip_unlabelled"
    return {name: value for name in names if (value := getattr(args, name, None)) is not None}
