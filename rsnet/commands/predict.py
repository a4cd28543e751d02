"""`rsnet predict`."""

import sys

import rsnet
from rsnet.commands import options
from rsnet.commands.program import Arguments, Program, add_cluster_options


def _predict(args: Arguments) -> None:
    """Write a mask and an overlay for each photo, and a table of them all."""
    given = options.pick(
        args, "fov", "probabilities", "overlays", "format", "threshold", "flips", "pyramid", "trust_code"
    )
    count = len(rsnet.predict_files(args.images, args.model, args.out, **given))
    print(f"{count} mask{'s' * (count != 1)} in {args.out}", file=sys.stderr)


def add_commands(program: Program) -> None:
    predict = program.add("predict", _predict)
    predict.add_argument("images", nargs="+", help="files, folders or quoted patterns")
    predict.add_argument("--model", required=True, help=options.MODEL_HELP)
    predict.add_argument("--out", required=True, help="the folder to write to")
    predict.add_argument("--fov", help=f"{options.FOV_HELP} (default: fundus models estimate it)")
    predict.add_argument("--probabilities", action="store_true", help="also write 16-bit probability maps")
    predict.add_argument("--no-overlays", dest="overlays", action="store_false", help="write no overlays")
    predict.add_argument(
        "--format",
        default="png",
        choices=("png", "labelme", "coco"),
        help="labelme and coco also write the masks as polygons, to correct in a labelling tool (default: png)",
    )
    options.add_model_options(predict)
    options.add_pyramid_option(predict)
    add_cluster_options(predict)
