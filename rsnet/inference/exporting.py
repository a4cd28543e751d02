"""Writes a model as one file."""

from etils import epath

from rsnet.errors import RsnetError
from rsnet.inference.bundle import ModelSource, save_bundle
from rsnet.inference.predict import configure
from rsnet.runtime import files


def export(
    model: ModelSource,
    out: files.PathLike,
    *,
    half: bool = False,
    threshold: float | None = None,
    flips: bool | None = None,
) -> epath.Path:
    """Writes ONNX if `out` ends in `.onnx`, and else a bundle. An existing file is never replaced."""
    path = epath.Path(out)
    if path.exists():
        raise RsnetError(f"{path} exists; choose another --out, or delete it")
    segmenter = configure(model, threshold, flips)
    if path.suffix.lower() != ".onnx":
        save_bundle(segmenter, path, half)
        return path
    try:
        from rsnet.inference.onnx_model import to_onnx
    except ModuleNotFoundError as error:
        raise RsnetError("ONNX export needs the onnx extra: pip install onnx") from error
    files.write_bytes(path, to_onnx(segmenter).SerializeToString())
    return path
