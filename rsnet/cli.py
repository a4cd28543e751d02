"""The `rsnet` command: parsing and printing only."""

from collections.abc import Sequence

from rsnet.commands import check, evaluate, export, measure, predict, train
from rsnet.commands.printing import print_table
from rsnet.commands.program import Arguments, Program


def _demo(args: Arguments) -> None:
    """Train on drawn vessels with and without resizing, and compare."""
    from rsnet.demo import demo

    print_table(demo(args.out))
    print(f"These vessels are synthetic. Pictures are in {args.out}")


def main(argv: Sequence[str] | None = None) -> int:
    program = Program("rsnet", "Segment thin structures, and score the result by width.")
    program.add("demo", _demo).add_argument("--out", default="rsnet-demo", help="the folder for its files")

    for group in (check, train, evaluate, predict, measure, export):
        group.add_commands(program)
    return program.run(argv)
