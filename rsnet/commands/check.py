"""`rsnet check`."""

import sys

import rsnet
from rsnet.commands import options
from rsnet.commands.printing import print_json, print_table
from rsnet.commands.program import Arguments, Program
from rsnet.errors import raise_all


def _check(args: Arguments) -> None:
    """Read a data set, and report its problems, its widths and what resizing would cost."""
    found = rsnet.check(args.data, **options.pick(args, "sheet", "fundus", "foreground", "skip_unlabelled"))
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


def add_commands(program: Program) -> None:
    check = program.add("check", _check)
    check.add_argument("data", help=options.DATA_HELP)
    check.add_argument("--sheet", metavar="PNG", help="write a contact sheet of the images as they are read")
    check.add_argument("--fundus", default="auto", choices=("auto", "yes", "no"), help="whether photos have a FOV")
    options.add_json_option(check)
    options.add_foreground_option(check)

    check.add_argument("--skip-unlabelled", action="store_true", help="leave out images that have no label")
