"""`rsnet measure`."""

import rsnet
from rsnet.commands import options
from rsnet.commands.printing import print_json, print_table
from rsnet.commands.program import Arguments, Program


def _measure(args: Arguments) -> None:
    """Measure lengths, widths, branches and pieces in masks."""
    rows = rsnet.measure_files(
        args.masks, widths=options.widths(args), **options.pick(args, "pixel_size", "out", "fov", "foreground")
    )
    if args.json:
        print_json({"images": len(rows), "measures": rows})
    else:
        print_table(rows)


def add_commands(program: Program) -> None:
    measure = program.add("measure", _measure)
    measure.add_argument("masks", nargs="+", help="files or folders")
    measure.add_argument("--pixel-size", help="such as 0.1mm (default: measure in pixels)")
    measure.add_argument("--fov", help=options.FOV_HELP)
    options.add_table_options(measure)
