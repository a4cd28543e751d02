"""`rsnet predict`."""

import sys

import rsnet
from rsnet.commands import options
from rsnet.commands.program import Arguments, Program


def _predict(args: Arguments) -> None:
    """Write a mask and an overlay for each photo."""
    given = options.pick(args, "fov", "probabilities", "overlays", "threshold", "flips")
    print(
        f"{len(rsnet.predict_files(args.images, args.model, args.out, **given))} masks in {args.out}", file=sys.stderr
    )


def add_commands(program: Program) -> None:
    predict = program.add("predict", _predict)
    predict.add_argument("images", nargs="+", help="files or folders")
    predict.add_argument("--model", required=True, help=options.MODEL_HELP)
    predict.add_argument("--out", required=True, help="the folder to write to")
    predict.add_argument("--fov", help=f"{options.FOV_HELP} (default: fundus models estimate it)")
    predict.add_argument("--probabilities", action="store_true", help="also write 16-bit probability maps")
    predict.add_argument("--no-overlays", dest="overlays", action="store_false", help="write no overlays")
    options.add_model_options(predict)
