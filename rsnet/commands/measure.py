"""`rsnet measure`."""

import re

import rsnet
from rsnet.commands import options
from rsnet.commands.printing import print_json, print_table
from rsnet.commands.program import Arguments, Program

_PASSED_ON = (
    *("out", "pixel_size", "fov", "photos", "widths_from", "regions", "rings", "centre", "min_length", "bridge"),
    *("model", "threshold", "flips", "trust_code"),
)
# A terminal has room for these. The JSON and the CSV have all columns.
_PRINTED = re.compile(
    r"image|class|region|(length|area|(mean|p95|max)_width|(thin|medium|thick|bin\d+)_length)_(?![xy]$)[a-z]+2?|density"
    r"|width_basis|branch_points|end_points|pieces|tortuosity|fractal_dimension"
)


def _measure(args: Arguments) -> None:
    """Measure the lengths, widths and shapes of the lines in masks or, with a model, in photos."""
    from rsnet.morphometry.results import IncompleteError

    definition, limits = (args.bins, "") if args.bins.isalpha() else ("disc", args.bins)
    settings = options.pick(args, *_PASSED_ON) | options.reading_options(args)
    widths, failure = rsnet.Widths(definition, args.thin, args.thick), None
    try:
        rows = rsnet.measure_files(args.inputs, widths=widths, bins=limits, **settings)
    except IncompleteError as error:
        rows, failure = error.results, error
    if args.json:
        print_json({"images": rows.images, "measures": rows})
    else:
        print_table(
            [{name: cell for name, cell in row.items() if _PRINTED.fullmatch(name) and cell != ""} for row in rows]
        )
    if failure:
        raise failure


def add_commands(program: Program) -> None:
    parser = program.add("measure", _measure)
    add = parser.add_argument
    add("inputs", nargs="+", help="masks or, with --model, photos: files, folders or quoted patterns")
    add("--out", help="a folder for the tables, the GeoJSON, the pictures and index.html")
    options.add_json_option(parser)
    add(
        "--pixel-size", help="such as 0.1mm, or a CSV of image and pixel_size (default: DICOM's or GeoTIFF's, else 1px)"
    )
    add("--fov", help=f"{options.FOV_HELP} (default: as predict found it)")
    add("--photos", help="the masks' photos, to take widths from")
    add(
        "--widths-from",
        default="photo",
        choices=("photo", "linear-photo", "mask"),
        help="linear-photo is for photos without sRGB's gamma (default: the photo, if there is one)",
    )
    add("--min-length", default=0, metavar="LENGTH", help="leave out shorter pieces, such as 5mm or 20px")
    add("--bridge", default=0, metavar="LENGTH", help="close gaps up to this long ahead of a line's tip")
    add("--regions", metavar="LABELS", help="label images, each value of which is a zone with its own row")
    add("--rings", default="", metavar="RADII", help="or rings around --centre, such as 1mm,2mm")
    add("--centre", "--center", metavar="X,Y", help="in pixels, or a CSV of image, x and y")
    add("--bins", default="disc", help="limits on the width, such as 0.1mm,0.3mm, or score's bins: disc or pixel")
    add("--thin", type=float, default=3, help="for score's bins, the half-width below which is thin (default: 3 px)")
    add("--thick", type=float, default=7, help="and above which is thick (default: 7 px)")
    options.add_label_options(parser)
    add("--model", help=options.MODEL_HELP)
    options.add_model_options(parser)
