"""Loads models from run directories, bundles and shipped names, and writes bundles.

A bundle is a NumPy `.npz` archive: one array per weight, and a JSON header. Reading one never unpickles.
"""

import dataclasses
import logging
from importlib import resources
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from etils import epath
from flax import traverse_util

from rsnet.errors import RsnetError
from rsnet.inference.model import Model
from rsnet.inference.spec import ModelSpec
from rsnet.runtime import compile_cache, files
from rsnet.runtime.workdir import Workdir

if TYPE_CHECKING:
    from rsnet.runtime.checkpoints import Checkpoint

log = logging.getLogger(__name__)
EXTENSION = ".rsnet"
ModelSource = files.PathLike | Model


def shipped_in(package: str) -> dict[str, epath.Path]:
    folder = epath.Path(str(resources.files(package))) / "shipped"
    return {path.stem: path for path in folder.glob(f"*{EXTENSION}")}


def load_model(source: ModelSource) -> Model:
    """Loads a run directory, a folder of runs (as an ensemble), a bundle, or a shipped model by name."""
    if isinstance(source, Model):
        return source
    compile_cache.enable()
    workdir, shipped = Workdir(source), shipped_in("rsnet")
    if isinstance(source, str) and source in shipped:
        if workdir.run.exists():
            raise RsnetError(f"{source} is both a shipped model and a run here; write ./{source} or {shipped[source]}")
        return _from_bundle(shipped[source])
    if workdir.root.is_file():
        return _from_bundle(workdir.root)
    if workdir.run.exists():
        return _from_run(workdir)
    if workdir.root.is_dir() and (runs := workdir.runs_below()):
        return _ensemble([_from_run(run) for run in runs], workdir.root)
    raise RsnetError(f"{source}: not a run directory, a bundle or a shipped model ({', '.join(sorted(shipped))})")


def restore_run(workdir: Workdir, kind: str) -> tuple[dict[str, Any], "Checkpoint"]:
    """A run's record and its newest checkpoint, whose `best` is the latest weights if none were validated yet."""
    from rsnet.runtime import checkpoints  # Importing orbax takes a second, which bundles need not pay.

    run = files.read_json(workdir.run, "run")
    if run["kind"] != kind:
        raise RsnetError(f"{workdir.root}: holds a {run['kind']}, not a {kind}")
    checkpoint = checkpoints.restore(workdir.checkpoints)
    if checkpoint is None:
        raise RsnetError(f"{workdir.root}: has no checkpoint yet; repeat its training command")
    if checkpoint.step < run["config"]["train"]["steps"]:
        log.warning("%s is unfinished: step %d of %d", workdir.root, checkpoint.step, run["config"]["train"]["steps"])
    checkpoint.best = checkpoint.best or checkpoint.state["variables"]
    return run, checkpoint


def _from_run(workdir: Workdir) -> Model:
    run, checkpoint = restore_run(workdir, "segmenter")
    return Model(
        ModelSpec.from_json(run["design"]),
        [checkpoint.best],
        run["config"],
        checkpoint.best_scores.get("threshold", 0.5),
        run["config"]["eval"]["flips"],
        seen_images(files.read_json(workdir.split, "split")) | {"inherited": run["inherited"]},
    )


def seen_images(split: dict[str, Any]) -> dict[str, list[str]]:
    """Digests by split, from a run's saved split. File names stay behind, since they can identify patients."""
    return {
        name: [row["digest"] for row in split["images"] if row["split"] == name] for name in ("train", "val", "test")
    }


def _ensemble(models: list[Model], folder: epath.Path) -> Model:
    if len({model.spec for model in models}) > 1:
        raise RsnetError(f"{folder}: its runs differ in architecture or input, so they cannot be an ensemble")
    used = {name: sorted({digest for model in models for digest in model.seen[name]}) for name in models[0].seen}
    held_out = [digest for digest in models[0].seen["test"] if all(digest in model.seen["test"] for model in models)]
    return dataclasses.replace(
        models[0],
        members=[member for model in models for member in model.members],
        threshold=float(np.mean([model.threshold for model in models])),
        seen=used | {"test": held_out},
    )


def save_bundle(model: Model, path: epath.Path, half: bool = False) -> None:
    """`half` stores convolution kernels as float16, which halves the size."""
    header = {
        "design": model.spec.to_json(),
        "config": model.config,
        "threshold": model.threshold,
        "flips": model.flips,
        "seen": model.seen,
    }
    write_weights(path, "bundle", header, {str(index): member for index, member in enumerate(model.members)}, half)


def _from_bundle(path: epath.Path) -> Model:
    header, members = read_weights(path, "bundle")
    spec = ModelSpec.from_json(header["design"])
    return Model(spec, list(members.values()), *(header[key] for key in ("config", "threshold", "flips", "seen")))


def write_weights(path: epath.Path, kind: str, header: dict[str, Any], weights: dict[str, Any], half: bool) -> None:
    arrays = traverse_util.flatten_dict(jax.device_get(weights), sep="/")
    halved = {name: array.astype(np.float16) for name, array in arrays.items() if half and name.endswith("kernel")}
    files.write_arrays(path, kind, header, arrays | halved)


def read_weights(path: epath.Path, kind: str) -> tuple[dict[str, Any], dict[str, Any]]:
    header, arrays = files.read_arrays(path, kind)
    return header, traverse_util.unflatten_dict(
        {name: array.astype(np.float32) for name, array in arrays.items()}, sep="/"
    )
