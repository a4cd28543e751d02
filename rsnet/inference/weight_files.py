"""Files of named arrays under a JSON header, as bundles and crack growers are stored."""

import contextlib
import functools
import re
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import jax
import numpy as np
from etils import epath
from jaxtyping import PyTree

from rsnet.errors import RsnetError
from rsnet.runtime import files

Bits = Literal[8, 16, 32]
_STEP = ":step"  # After an 8-bit kernel's name, it names the size of one step in each output channel.
_SMALL = 10_000  # Kernels with fewer values take little room, and their rounding would matter most.
_PATH_FIELDS = (
    *("data.images", "data.labels", "data.negatives"),
    *("train.init_from", "train.init_encoder", "train.teacher", "grow.model"),
    *("generator.train.init_from", "generator.train.init_encoder"),
)
_LIKE_A_PATH = re.compile(r"[/\\]|^[^:]*\.[A-Za-z]\w{1,4}$")


@contextlib.contextmanager
def reading(path: epath.Path) -> Iterator[None]:
    """Reports content of the wrong form as a damaged file."""
    try:
        yield
    except (RsnetError, LookupError, TypeError, ValueError, AttributeError, OverflowError, RecursionError) as error:
        reason = f"it has no {error}" if isinstance(error, KeyError) else error
        raise RsnetError(f"{path}: damaged: {reason}") from error


def write_weights(path: epath.Path, kind: str, header: dict[str, Any], weights: PyTree, bits: Bits) -> None:
    """Writes nested dicts of arrays, with a header whose `config` loses its paths."""
    arrays: dict[str, np.ndarray] = {}
    for name, array in flatten(jax.device_get(weights)).items():
        array = array.astype(np.float32) if array.dtype == jax.dtypes.bfloat16 else array  # NumPy's format has none.
        arrays |= _narrowed(name, array, bits) if name.endswith("kernel") else {name: array}
    files.write_arrays(path, kind, header | {"config": _without_paths(header["config"])}, arrays)


def _narrowed(name: str, kernel: np.ndarray, bits: Bits) -> dict[str, np.ndarray]:
    """The arrays that store a kernel. One beyond the range of float16 stays as it is."""
    if bits == 32 or not np.abs(kernel).max(initial=0) <= np.finfo(np.float16).max:
        return {name: kernel}
    if bits == 16 or kernel.size < _SMALL:
        return {name: kernel.astype(np.float16)}
    step = np.maximum(np.abs(kernel).reshape(-1, kernel.shape[-1]).max(axis=0) / 127, np.finfo(np.float32).tiny)
    return {name: np.round(kernel / step).astype(np.int8), name + _STEP: step}


def read_weights(path: epath.Path, kind: str) -> tuple[dict[str, Any], PyTree]:
    """The header and the nested dicts that `write_weights` wrote, with float32 in place of narrower kernels."""
    header, arrays = files.read_arrays(path, kind)
    weights: dict[str, Any] = {}
    with reading(path):
        for name in [name.removesuffix(_STEP) for name in arrays if name.endswith(_STEP)]:
            arrays[name] = arrays[name] * arrays.pop(name + _STEP).reshape(arrays[name].shape[-1:])
        for name, array in arrays.items():
            if array.dtype.kind not in "biuf":
                raise RsnetError(f"{name} does not hold numbers")
            *parents, last = name.split("/")
            branch = functools.reduce(lambda tree, key: tree.setdefault(key, {}), parents, weights)
            branch[last] = array.astype(np.float32 if array.dtype.kind == "f" else array.dtype.newbyteorder("="))
    return header, weights


def flatten(tree: PyTree) -> dict[str, Any]:
    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): leaf for path, leaf in jax.tree.leaves_with_path(tree)
    }


def _without_paths(value: Any, field: str = "") -> Any:
    """A config without the names of files and folders, which can identify patients, sites and users."""
    if isinstance(value, Mapping):
        return {key: _without_paths(part, f"{field}.{key}".lstrip(".")) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [_without_paths(part, field) for part in value]
    # A plug-in's arguments may hold a path under any name, so text that looks like one goes too.
    is_path = field in _PATH_FIELDS or ("args." in field and _LIKE_A_PATH.search(str(value)))
    return "" if isinstance(value, str) and is_path else value
