"""Writes a model as one file."""

from etils import epath

from rsnet.errors import RsnetError
from rsnet.inference.bundle import ModelSource, load_model, save_bundle
from rsnet.inference.predict import configure
from rsnet.runtime import files


def export(
    model: ModelSource,
    out: files.PathLike,
    *,
    half: bool = False,
    int8: bool = False,
    threshold: float | None = None,
    flips: bool | None = None,
    pyramid: bool | None = None,
    trust_code: bool = False,
) -> epath.Path:
    """Writes a model as a bundle, or as ONNX. An existing file is never replaced.

    Args:
        model: Anything that `load_model` takes.
        out: The file to write. It is ONNX if its name ends in `.onnx`.
        half: Whether a bundle stores its kernels as float16, which halves its size.
        int8: Whether it stores the large ones as bytes, which quarters its size. Check the scores afterwards.
        threshold: Replaces the model's own.
        flips: Replaces the model's own choice of whether to average over four flips.
        pyramid: Replaces the model's own choice of whether to use several scales. An ONNX file always has one.
        trust_code: As for `load_model`. An ONNX file holds the whole network, so it needs no code afterwards.

    Returns:
        The path of the file.
    """
    path = files.to_path(out)
    if path.exists():
        raise RsnetError(f"{path} exists; choose another --out, or delete it")
    segmenter = configure(load_model(model, trust_code), threshold, flips, pyramid=pyramid)
    if path.suffix.lower() != ".onnx":
        save_bundle(segmenter, path, 8 if int8 else 16 if half else 32)
        return path
    try:
        from rsnet.inference.onnx_model import to_onnx
    except ModuleNotFoundError as error:
        raise RsnetError("ONNX export needs the onnx extra: pip install onnx onnxruntime") from error
    files.write_bytes(path, to_onnx(segmenter).SerializeToString())
    return path
