"""`rsnet check`."""

import sys
from typing import Any

import rsnet
from rsnet.commands import options
from rsnet.commands.printing import print_json, print_table
from rsnet.commands.program import Arguments, Program
from rsnet.errors import raise_all

_SIZES_SHOWN = 6


def _check(args: Arguments) -> None:
    """Read a data set, and report how it is read, its problems, its widths and what resizing would cost."""
    data = options.data_source(args)
    found = rsnet.check(data, sheet=args.sheet, fundus=args.fundus, **options.reading_options(args))
    if args.json:
        print_json(found)
    elif found["images"]:
        _print_contents(found, " + ".join(found["sets"]) or str(data))
        _print_widths(found)
        if args.sheet:
            print(f"Contact sheet: {args.sheet}")
    for note in found["notes"]:
        print(f"note: {note}", file=sys.stderr)
    raise_all(found["problems"])


def _print_contents(found: dict[str, Any], name: str) -> None:
    has_region = found["fundus"] or found["given_fovs"]
    region = f"the FOV ({found['given_fovs']} given)" if has_region else "the whole image"
    print(f"{name}: {found['images']} images of {found['subjects']} subjects, scored in {region}")
    for line in found["rule"]:
        print(f"  {line}")
    print("splits:", ", ".join(f"{count} {split}" for split, count in found["splits"].items()))
    sizes = [f"{count} of {size}" for size, count in found["sizes"].items()]
    more = f" and {len(sizes) - _SIZES_SHOWN} more" if len(sizes) > _SIZES_SHOWN else ""
    print(f"sizes: {', '.join(sizes[:_SIZES_SHOWN])}{more}; channels: {found['channels']}, of {found['bits']} bits")
    print(f"label values: {found['meaning']}")
    ignored = f", {found['ignored_share']:.1%} ignored" if found["ignored_share"] else ""
    print(f"labels: {found['foreground_share']:.1%} foreground{ignored}, {found['empty_labels']} empty")
    for class_name, own in found["classes"].items():
        print(f"  {class_name}: {own['share']:.2%}, in {own['images']} images")
    if worst := found["worst_fits"][:3]:
        print("worst fits to the photo (1 is typical):", ", ".join(f"{row['image']} {row['fit']:.2f}" for row in worst))
    print(f"near-duplicate pairs: {len(found['near_duplicates'])}; test images of seen subjects: {found['overlaps']}")


def _print_widths(found: dict[str, Any]) -> None:
    print(f"\nShare of length by width, in {found['sampled_images']} labels:")
    print("  ".join(f"{row['from_px']}+ px: {row['length_share']:.0%}" for row in found["width_histogram"]))
    print("\nWhat survives when those labels are shrunk and grown back:")
    print_table(found["ceiling"])
    print(f"Suggested smallest scale: {found['suggested_scale']:g}")
    print(
        "Suggested input, which input.mode=auto takes: scale {scale:g}, fold {fold}".format(**found["suggested_input"])
    )
    print(f"The training images then take {found['resident_mb']:,} MB. Above data.resident_mb, they stream from disk.")


def add_commands(program: Program) -> None:
    check = program.add("check", _check)
    options.add_data_options(check, positional=True)
    check.add_argument("--sheet", metavar="PNG", help="write a contact sheet of the images as they are read")
    check.add_argument("--fundus", default="auto", choices=("auto", "yes", "no"), help="whether photos have a FOV")
    options.add_json_option(check)
    options.add_reading_options(check)
