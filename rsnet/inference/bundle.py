"""Loads models from run directories, bundles and shipped names, and writes bundles.

A bundle is a NumPy `.npz` archive: one array per weight, and a JSON header. Reading one never unpickles.
"""

import dataclasses
import logging
from importlib import resources
from typing import TYPE_CHECKING, Any

import numpy as np
from etils import epath
from jaxtyping import PyTree

from rsnet.data import fact_cache, provenance
from rsnet.data.meaning import Meaning
from rsnet.errors import RsnetError
from rsnet.inference.model import Model
from rsnet.inference.spec import ModelSpec
from rsnet.inference.weight_files import Bits, flatten, read_weights, reading, write_weights
from rsnet.models import Architecture, migration
from rsnet.runtime import compile_cache, files, plugins
from rsnet.runtime.workdir import Workdir

if TYPE_CHECKING:
    from rsnet.runtime.checkpoints import Checkpoint

log = logging.getLogger(__name__)
EXTENSION = ".rsnet"
ModelSource = files.PathLike | Model
_PRECISIONS = "auto", "float32", "bfloat16"


def shipped_in(package: str) -> dict[str, epath.Path]:
    """The bundles that are installed with a package, by name."""
    folder = files.to_path(str(resources.files(package))) / "shipped"
    return {path.stem: path for path in files.glob(folder, f"*{EXTENSION}")}


def load_model(source: ModelSource, trust_code: bool | str = False) -> Model:
    """Loads a model.

    Args:
        source: A run directory, a folder of runs (as an ensemble), a bundle, a shipped model's name, or a `Model`.
        trust_code: Whether a network from outside rsnet may be imported, which runs its code. Without this, such a
            model is refused before anything is imported. A `module:attribute` trusts that one network.

    Raises:
        RsnetError: If the model is missing, damaged, or names code that is not trusted.
    """
    if isinstance(source, Model):
        return source
    compile_cache.enable()
    workdir, shipped = Workdir(source), shipped_in("rsnet")
    if isinstance(source, str) and source in shipped:
        if workdir.run.exists():
            raise RsnetError(f"{source} is both a shipped model and a run here; write ./{source} or {shipped[source]}")
        # Checking the weights traces the network, which would slow every start. Tests check the shipped ones.
        return _from_bundle(shipped[source], trust_code)
    if workdir.root.is_file():
        return _checked(_from_bundle(workdir.root, trust_code), workdir.root)
    if workdir.run.exists():
        return _checked(_from_run(workdir, trust_code), workdir.root)
    if workdir.root.is_dir() and (runs := workdir.runs_below()):
        return _checked(_ensemble([_from_run(run, trust_code) for run in runs], workdir.root), workdir.root)
    raise RsnetError(f"{source}: not a run directory, a bundle or a shipped model ({', '.join(sorted(shipped))})")


def _assemble(record: dict[str, Any], members: list[PyTree], path: epath.Path, trust_code: bool | str) -> Model:
    """Makes a model from what a bundle's header holds, and from weights of any version. It imports no network."""
    with reading(path):
        spec, config, threshold = ModelSpec.from_json(record["design"]), record["config"], record["threshold"]
        sections = [config[name] for name in ("data", "train", "eval")]
        sound = {
            "threshold": isinstance(threshold, int | float) and 0 <= threshold <= 1,
            "flips": isinstance(record["flips"], bool),
            "pyramid": isinstance(pyramid := record.get("pyramid", False), bool),
            "config": all(isinstance(section, dict) for section in sections)
            and sections[1]["precision"] in _PRECISIONS,
            "list of images": all(isinstance(item, str) for items in record["seen"].values() for item in items),
            "weights": bool(members),
        }
        if wrong := [name for name, is_sound in sound.items() if not is_sound]:
            raise RsnetError(f"its {wrong[0]} cannot be read")
        if record.get("meaning"):
            Meaning.from_json(record["meaning"])  # A malformed one is refused now, and not in the middle of a command.
        if spec.architecture.is_built_in:
            members = [migration.upgrade(member) for member in members]
    name = spec.architecture.name
    if not spec.architecture.is_built_in and trust_code not in (True, name):
        raise RsnetError(
            f"{path}: its network is outside code, {name!r}, and loading it would run that code. If you trust it, pass "
            "--trust-code (in Python, trust_code=True); to fine-tune it, set model.name to that name"
        )
    return Model(spec, members, config, threshold, record["flips"], record["seen"], record.get("meaning"), pyramid)


def _checked(model: Model, path: epath.Path) -> Model:
    """Refuses weights that do not fit the network, without allocating anything of the sizes that it claims."""
    architecture = model.spec.architecture
    try:
        expected = _weight_shapes(architecture)
    except Exception as error:  # The user's own network may have been edited since, and can raise anything.
        cause = error if isinstance(error, RsnetError) else plugins.failure(architecture.name, error)
        raise RsnetError(f"{path}: {cause}") from error
    for arrays in map(flatten, model.members):
        for name in sorted(expected.keys() | arrays.keys()):
            found, needed = arrays[name].shape if name in arrays else "absent", expected.get(name, "absent")
            if found != needed:
                raise RsnetError(
                    f"{path}: its weights do not fit {architecture.name}: {name} is {found} in the file, "
                    f"and {needed} in the network"
                )
            if not np.isfinite(arrays[name]).all():
                raise RsnetError(f"{path}: damaged, or its training diverged: {name} is not finite")
    return model


def _weight_shapes(architecture: Architecture) -> dict[str, tuple[int, ...]]:
    """Finding them imports Flax and traces the network, so those of a built-in network are remembered."""

    def find() -> dict[str, tuple[int, ...]]:
        return {name: leaf.shape for name, leaf in flatten(architecture.shapes()).items()}

    shapes = fact_cache.remember(repr(architecture), find) if architecture.is_built_in else find()
    return {name: tuple(shape) for name, shape in shapes.items()}


def restore_run(workdir: Workdir, kind: str) -> tuple[dict[str, Any], "Checkpoint"]:
    """A run's record and its newest checkpoint, whose `best` is the latest weights if none were validated yet."""
    from rsnet.runtime import checkpoints  # Importing orbax takes a second, which bundles need not pay.

    run = files.read_json(workdir.run, "run")
    with reading(workdir.run):
        found, steps = run["kind"], int(run["config"]["train"]["steps"])
    if found != kind:
        raise RsnetError(f"{workdir.root}: holds a {found}, not a {kind}")
    checkpoint = checkpoints.restore(workdir.checkpoints)
    if checkpoint is None:
        raise RsnetError(f"{workdir.root}: has no checkpoint yet; repeat its training command")
    if checkpoint.step < steps:
        log.warning("%s is unfinished: step %d of %d", workdir.root, checkpoint.step, steps)
    checkpoint.best = checkpoint.best or checkpoint.state["variables"]
    return run, checkpoint


def _from_run(workdir: Workdir, trust_code: bool | str) -> Model:
    run, checkpoint = restore_run(workdir, "segmenter")
    split = files.read_json(workdir.split, "split")
    with reading(workdir.root):
        record = run | {
            "threshold": checkpoint.best_scores.get("threshold", 0.5),
            "flips": run["config"]["eval"]["flips"],
            "pyramid": run["config"]["eval"].get("pyramid", False),
            "seen": provenance.seen_images(split, run["inherited"]),
        }
    return _assemble(record, [checkpoint.best], workdir.root, trust_code)


def _ensemble(models: list[Model], folder: epath.Path) -> Model:
    if len({model.spec for model in models}) > 1:
        raise RsnetError(f"{folder}: its runs differ in architecture or input, so they cannot be an ensemble")
    return dataclasses.replace(
        models[0],
        members=[member for model in models for member in model.members],
        threshold=float(np.mean([model.threshold for model in models])),
        seen=provenance.combine([model.seen for model in models]),
    )


def save_bundle(model: Model, path: epath.Path, bits: Bits = 32) -> None:
    """Writes a model as one file. `bits` is the precision of its kernels."""
    header = {
        "design": model.spec.to_json(),
        "config": model.config,
        "threshold": model.threshold,
        "flips": model.flips,
        "pyramid": model.pyramid,
        "seen": model.seen,
        "meaning": model.meaning,
    }
    write_weights(path, "bundle", header, {str(index): member for index, member in enumerate(model.members)}, bits)


def _from_bundle(path: epath.Path, trust_code: bool | str) -> Model:
    header, members = read_weights(path, "bundle")
    return _assemble(header, list(members.values()), path, trust_code)
