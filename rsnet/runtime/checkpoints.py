"""Orbax checkpoints of host arrays, which restore on any backend and device count.

One checkpoint holds the latest state, the best weights so far and the log. They are saved as a unit, so a kill
can never leave them disagreeing.
"""

import dataclasses
import json
import logging
import zlib
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath
from flax import serialization, traverse_util

from rsnet.errors import RsnetError
from rsnet.runtime import files

log = logging.getLogger(__name__)
_KEPT = 2
_ENTRY_BYTES = 2000  # More than orbax's own records take for an array.


@dataclasses.dataclass
class Checkpoint:
    step: int
    state: Any
    best: Any = None  # The weights with the best validation score.
    best_scores: dict[str, float] = dataclasses.field(default_factory=dict)
    history: list[dict[str, float]] = dataclasses.field(default_factory=list)


def _checkpointer() -> ocp.Checkpointer:
    # State is the same on every host, so one process reads and writes it without waiting for the others.
    alone = ocp.options.MultiprocessingOptions(primary_host=jax.process_index(), active_processes={jax.process_index()})
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=alone)
    return ocp.Checkpointer(handler, multiprocessing_options=alone)


def _steps(folder: epath.Path) -> list[int]:
    """Newest first. Orbax gives an unfinished save another name or, in a bucket, no commit file."""
    paths = [path for path in folder.iterdir() if path.name.isdecimal()] if folder.is_dir() else []
    return sorted((int(path.name) for path in paths if ocp.utils.is_checkpoint_finalized(path)), reverse=True)


def _checksum(arrays: dict[str, np.ndarray]) -> int:
    checksum = 0
    for name in sorted(arrays):
        checksum = zlib.crc32(name.encode() + arrays[name].tobytes(), checksum)
    return checksum


def save(folder: epath.Path, checkpoint: Checkpoint) -> None:
    """Saves, and only then deletes all but the checkpoint before this one."""
    trees = serialization.to_state_dict({"state": checkpoint.state, "best": checkpoint.best or {}})
    arrays = {name: np.asarray(leaf) for name, leaf in traverse_util.flatten_dict(trees, sep=".").items()}
    notes = {"step": checkpoint.step, "best_scores": checkpoint.best_scores, "history": checkpoint.history}
    arrays["notes"] = np.frombuffer(json.dumps(files.stamp("checkpoint", notes)).encode(), np.uint8)
    arrays["checksum"] = np.asarray(_checksum(arrays), np.uint32)
    try:
        # On a full disk orbax prints a traceback per array, so the room is tried first.
        files.write_bytes(folder / ".room", bytes(sum(array.nbytes + _ENTRY_BYTES for array in arrays.values())))
        (folder / ".room").unlink()
        _checkpointer().save((folder / str(checkpoint.step)).resolve(), arrays, force=True)
    except Exception as error:  # Orbax reports a failed write as a bare Exception.
        reason = str(error).split(" [")[0].rsplit(": ", 1)[-1]
        raise RsnetError(
            f"cannot save step {checkpoint.step} in {folder}; earlier checkpoints are intact: {reason}"
        ) from error
    kept = [str(step) for step in _steps(folder) if step <= checkpoint.step][:_KEPT]
    for path in folder.iterdir():
        if path.name not in kept and path.name.split(".")[0].isdecimal():
            path.rmtree()


def restore(folder: epath.Path) -> Checkpoint | None:
    """The newest sound checkpoint, with its trees as nested dicts, or None if none was ever saved."""
    steps = _steps(folder)
    for step in steps:
        path = folder / str(step)
        try:
            arrays = dict(_checkpointer().restore(path.resolve()))
            if arrays.pop("checksum") != _checksum(arrays):
                raise ValueError("wrong checksum")
        except Exception as error:  # Orbax and TensorStore raise many kinds, by where the damage lies.
            log.warning("checkpoint %s is damaged (%s); looking for an earlier one", path, type(error).__name__)
            continue
        notes = files.check_stamp("checkpoint", json.loads(arrays.pop("notes").tobytes()), path)
        trees = traverse_util.unflatten_dict(arrays, sep=".")
        return Checkpoint(notes["step"], trees["state"], trees.get("best"), notes["best_scores"], notes["history"])
    if steps:
        raise RsnetError(f"every checkpoint in {folder} is damaged; delete that folder to train from the start")
    return None
