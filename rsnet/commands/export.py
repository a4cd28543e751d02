"""`rsnet export`."""

import rsnet
from rsnet.commands import options
from rsnet.commands.program import Arguments, Program


def _export(args: Arguments) -> None:
    """Write a model as one file: a bundle, or ONNX."""
    print(
        rsnet.export(
            args.model, args.out, **options.pick(args, "half", "int8", "threshold", "flips", "pyramid", "trust_code")
        )
    )


def add_commands(program: Program) -> None:
    export = program.add("export", _export)
    export.add_argument("model", help=options.MODEL_HELP)
    export.add_argument("--out", required=True, help="the file to write; one that ends in .onnx is ONNX")
    export.add_argument("--half", action="store_true", help="store a bundle's kernels as float16")
    export.add_argument("--int8", action="store_true", help="store a bundle's large kernels as bytes")
    options.add_model_options(export)
    options.add_pyramid_option(export)
