"""A run's checkpoints, kept by orbax's `CheckpointManager`. They hold host arrays, so they restore on any devices.

Each has three items: the latest `state`, the `best` weights so far, and JSON `notes` with the log and a checksum.
They are saved as a unit, so a kill can never leave them disagreeing.
"""

import dataclasses
import json
import logging
import shutil
import tempfile
import zlib
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath
from flax import traverse_util
from jaxtyping import PyTree

from rsnet import parallel
from rsnet.errors import RsnetError
from rsnet.runtime import files, staging

log = logging.getLogger(__name__)
_KEPT = 2
_ENTRY_BYTES = 2000  # More than orbax's own records take for an array.
_TREES = ("state", "best")
Arrays = dict[tuple[str, ...], np.ndarray]


@dataclasses.dataclass
class Checkpoint:
    """A run's progress. When restored, its trees are nested dicts; `fill` gives them their types back."""

    step: int
    state: PyTree
    best: PyTree = None  # The weights with the best validation score.
    best_scores: dict[str, float] = dataclasses.field(default_factory=dict)
    history: list[dict[str, float]] = dataclasses.field(default_factory=list)
    is_validation_due: bool = False  # The run stopped before it had validated this step.


def save(folder: epath.Path, checkpoint: Checkpoint) -> None:
    """Saves, and only then deletes all but the checkpoint before this one. One process calls this, alone."""
    notes = {name: value for name, value in vars(checkpoint).items() if name not in _TREES}
    # Before the first validation, the latest weights stand in for the best.
    arrays = _flatten({"state": checkpoint.state, "best": checkpoint.best or checkpoint.state["variables"]})
    notes = files.stamp("checkpoint", notes | {"checksum": _checksum(arrays, notes)})
    trees = {name: ocp.args.PyTreeSave(tree) for name, tree in traverse_util.unflatten_dict(arrays).items()}
    try:
        with staging.for_saving(folder) as local, _manager(local, cleanup_tmp_directories=True) as manager:
            # On a full disk orbax prints a traceback per array, so the room is tried first.
            with tempfile.TemporaryFile(dir=local) as trial:
                trial.write(bytes(sum(array.nbytes + _ENTRY_BYTES for array in arrays.values())))
            for step in manager.all_steps():
                if step >= checkpoint.step:  # It is damaged, or it lacks its validation.
                    manager.delete(step)
            manager.save(checkpoint.step, args=ocp.args.Composite(**trees, notes=ocp.args.JsonSave(notes)), force=True)
    except Exception as error:  # Orbax reports a failed write as a bare Exception.
        raise RsnetError(
            f"cannot save step {checkpoint.step} in {folder}; earlier checkpoints are intact: {_reason(error)}"
        ) from error


def restore(folder: epath.Path) -> Checkpoint | None:
    """The newest sound checkpoint, or None if none was ever saved."""
    steps = staging.steps(folder)
    for step in reversed(steps):
        try:
            with staging.for_reading(folder / str(step)) as local:
                is_version_1 = (local / "_METADATA").exists()
                arrays, notes = (_read_version_1 if is_version_1 else _read)(local, folder / str(step))
        except (RsnetError, PermissionError, MemoryError):
            raise  # None of these says that the checkpoint is damaged.
        except Exception as error:  # Orbax and TensorStore raise many kinds, by where the damage lies.
            log.warning("checkpoint %s is damaged (%s); looking for an earlier one", folder / str(step), _reason(error))
            continue
        trees = traverse_util.unflatten_dict(arrays)
        return Checkpoint(state=trees["state"], best=trees["best"] if notes["best_scores"] else None, **notes)
    if steps:
        raise RsnetError(f"every checkpoint in {folder} is damaged; move that folder away to train from the start")
    return None


def fill(template: PyTree, stored: PyTree) -> PyTree:
    """Puts the arrays of a restored tree into the structure of `template`, such as an optax state."""
    arrays = _flatten(stored)

    def find(path: jax.tree_util.KeyPath, fresh: Any) -> Any:
        if not np.size(fresh):
            return fresh
        array = arrays.get(_names(path))
        if array is None or array.shape != _to_numpy(fresh).shape:
            raise RsnetError(
                f"the checkpoint does not fit this network and optimiser, at {'/'.join(_names(path))};"
                " if their code has changed, use a new --workdir"
            )
        if parallel.is_random_key(fresh):
            return jax.random.wrap_key_data(jax.device_put(array), impl=jax.random.key_impl(fresh))
        return array

    return jax.tree.map_with_path(find, template)


def _names(path: jax.tree_util.KeyPath) -> tuple[str, ...]:
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in path)


def _to_numpy(leaf: Any) -> np.ndarray:
    return np.asarray(jax.random.key_data(leaf) if parallel.is_random_key(leaf) else leaf)


def _flatten(tree: PyTree) -> Arrays:
    """A tree's arrays by their paths. Empty ones are left out, since orbax refuses them."""
    return {_names(path): _to_numpy(leaf) for path, leaf in jax.tree.leaves_with_path(tree) if np.size(leaf)}


def _checksum(arrays: Arrays, notes: dict[str, Any]) -> int:
    named = {".".join(path): array for path, array in arrays.items()}
    return zlib.crc32(json.dumps(notes, sort_keys=True).encode(), _crc(named))


def _crc(arrays: dict[str, np.ndarray]) -> int:
    checksum = 0
    for name in sorted(arrays):
        checksum = zlib.crc32(name.encode() + arrays[name].tobytes(), checksum)
    return checksum


def _reason(error: Exception) -> str:
    """The cause in an error's text, without the pages of context that TensorStore adds."""
    return str(error).split(" [")[0].rsplit(": ", 1)[-1].partition("\n")[0] or type(error).__name__


def _alone() -> ocp.options.MultiprocessingOptions:
    """State is the same on every host, so one process reads and writes it without waiting for the others."""
    return ocp.options.MultiprocessingOptions(primary_host=jax.process_index(), active_processes={jax.process_index()})


def _handler() -> ocp.PyTreeCheckpointHandler:
    return ocp.PyTreeCheckpointHandler(multiprocessing_options=_alone())


def _manager(folder: Path, cleanup_tmp_directories: bool = False) -> ocp.CheckpointManager:
    options = ocp.CheckpointManagerOptions(
        max_to_keep=_KEPT,
        create=False,
        cleanup_tmp_directories=cleanup_tmp_directories,
        enable_async_checkpointing=False,
        multiprocessing_options=_alone(),
        lightweight_initialize=True,  # Opening the folder must not read checkpoints, which may be damaged.
    )
    handlers = {name: _handler() for name in _TREES}
    handlers["notes"] = ocp.JsonCheckpointHandler(multiprocessing_options=_alone())
    return ocp.CheckpointManager(folder, options=options, item_handlers=handlers)


def _unstamped(notes: Any, origin: epath.Path) -> dict[str, Any]:
    if notes["format"] != "rsnet.checkpoint" or type(notes["version"]) is not int:
        raise ValueError("wrong format")
    files.check_stamp("checkpoint", notes, origin)
    return {name: value for name, value in notes.items() if name not in ("format", "version")}


def _read(local: Path, origin: epath.Path) -> tuple[Arrays, dict[str, Any]]:
    step = int(local.name)
    with _manager(local.parent) as manager:
        notes = _unstamped(manager.restore(step, args=ocp.args.Composite(notes=ocp.args.JsonRestore())).notes, origin)
        trees = manager.restore(step, args=ocp.args.Composite(**{name: ocp.args.PyTreeRestore() for name in _TREES}))
    arrays = _flatten(dict(trees))
    if notes.pop("checksum") != _checksum(arrays, notes):
        raise ValueError("wrong checksum")
    return arrays, notes


def _read_version_1(local: Path, origin: epath.Path) -> tuple[Arrays, dict[str, Any]]:
    """Version 1 is one flat tree with dotted names, which holds the notes and the checksum as arrays."""
    with tempfile.TemporaryDirectory() as copy:
        # Under a path with `[`, orbax never wrote the top manifest. That of the only process serves as well.
        shutil.copytree(local / "ocdbt.process_0", copy, dirs_exist_ok=True)
        shutil.copy(local / "_METADATA", copy)
        arrays = dict(_handler().restore(files.to_path(copy)))
    if arrays.pop("checksum") != _crc(arrays):
        raise ValueError("wrong checksum")
    notes = _unstamped(json.loads(arrays.pop("notes").tobytes()), origin)
    return {tuple(name.split(".")): array for name, array in arrays.items()}, notes
