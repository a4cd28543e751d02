"""Runs a study, and leaves one result file per run."""

import logging
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from clu import parameter_overview

from rsnet import parallel
from rsnet.data import images, provenance, splits
from rsnet.data.dataset import Dataset, DataSource, open_dataset
from rsnet.data.examples import Example
from rsnet.data.options import DataOptions
from rsnet.errors import InterruptedRunError, RsnetError, raise_all
from rsnet.evaluation import pictures
from rsnet.evaluation.confusion import ImageCounts
from rsnet.evaluation.counting import count_model, load_metrics
from rsnet.evaluation.counts import DEFAULT_WIDTHS
from rsnet.inference.model import Model
from rsnet.runtime import files, settings
from rsnet.runtime.checkpoints import Checkpoint
from rsnet.runtime.workdir import Workdir
from rsnet.study.plan import Run, plan, take_shard
from rsnet.training import runs as run_records
from rsnet.training import segmentation

log = logging.getLogger(__name__)


def sweep(
    config: settings.ConfigSource,
    data: DataSource,
    workdir: files.PathLike,
    overrides: Mapping[str, Any] | None = None,
    *,
    shard: str = "0/1",
    dry_run: bool = False,
    trainer: segmentation.Trainer | None = None,
) -> dict[str, str]:
    """Trains and scores each run of a study that is not yet finished.

    A failed run does not stop the rest: an error names all of them at the end.

    Args:
        config: A study's shipped name, file or `ConfigDict`.
        data: A data set, or a folder of public sets.
        workdir: Gets a folder for each run.
        overrides: Changes to the config, by dotted name.
        shard: `i/n` takes part i of n of the runs, counted from 0.
        dry_run: Checks the study and gives the states, without training.
        trainer: What a package adds to each run.

    Returns:
        Each run's state by name: finished, started or new.
    """
    trainer = trainer or segmentation.Trainer()
    everything = plan(config, data, overrides or {}, trainer)
    folders = {run.name: Workdir(files.to_path(workdir) / run.name) for run in everything}
    for run in everything:
        parallel.batch_slots(run.config.train.batch)
        if folders[run.name].run.exists():
            run_records.refuse_changes(folders[run.name], run.config, None)
        if folders[run.name].result.exists():
            before = files.read_json(folders[run.name].result, "result").get("scored", "test")
            if before != run.scored:
                raise RsnetError(f"{folders[run.name].root} was scored on its {before} images; use a new --workdir")
    runs, failures, shared = take_shard(everything, shard), [], _OpenSet()
    for set_name in dict.fromkeys(run.set_name for run in runs):
        on_set = [run for run in everything if run.set_name == set_name]
        _refuse_other_labels(on_set, Workdir(files.to_path(workdir) / set_name), shared)
    for number, run in enumerate(() if dry_run else runs, 1):
        try:
            dataset = shared.open(run)
            folder = folders[run.name]
            split = splits.keep_stored(dataset, trainer.split(dataset, run.config), folder.split)
            if parallel.on_lead(folder.result.exists):
                run_records.refuse_changes(folder, run.config, provenance.describe_split(dataset, split))
                continue
            scored = getattr(split, run.scored)
            if not scored:
                raise RsnetError(f"there are no {run.scored} images to score; set folds, or run.data.val_fraction")
            log.info("run %d of %d: %s", number, len(runs), run.name)
            started = time.monotonic()
            model, progress = segmentation.run_training(trainer, run.config, dataset, split, folder)
            _score(run, model, progress, dataset, scored, trainer, folder, started)
        except InterruptedRunError:
            raise
        except (RsnetError, RuntimeError, MemoryError) as error:  # XLA reports a full device as a RuntimeError.
            if parallel.has_peers():  # A host that went on alone would wait for the others forever.
                raise
            failures.append(f"{run.name}: {error}")
            log.warning("%s", failures[-1])
    raise_all(failures)
    states = {run.name: folders[run.name] for run in runs}
    return {
        name: "finished" if w.result.exists() else "started" if w.run.exists() else "new" for name, w in states.items()
    }


class _OpenSet:
    """The data set that was opened last, which the next run is likely to use too."""

    def __init__(self) -> None:
        self._key: tuple = ()
        self._dataset: Dataset | RsnetError = RsnetError()

    def open(self, run: Run) -> Dataset:
        options = DataOptions.from_config(run.config.data)
        if (run.set_name, options) != self._key:
            # If opening fails, the set's other runs get this short error instead of trying again.
            self._key, self._dataset = (
                (run.set_name, options),
                RsnetError(f"{run.set_name} has the problems named above"),
            )
            self._dataset = open_dataset(run.data, options)
        if isinstance(self._dataset, RsnetError):
            raise self._dataset
        return self._dataset


def _refuse_other_labels(runs: Sequence[Run], folder: Workdir, shared: _OpenSet) -> None:
    """Scores can be compared only if all arms on a set, also those of earlier sweeps in its folder, share labels."""
    readers = {DataOptions.from_config(run.config.data): run for run in reversed(runs)}
    stored = {run.root.parent.name: run.split for run in folder.runs_below(2) if run.split.exists()}
    if len(readers) == 1 and (not stored or stored.keys() == {run.arm for run in runs}):
        return  # Each run is checked against its own record anyway.
    digests = {
        arm: {row["name"]: row["label_digest"] for row in files.read_json(path, "split")["images"]}
        for arm, path in stored.items()
    }
    is_fundus: dict[str, bool] = {}
    for run in reversed(readers.values()):
        dataset = shared.open(run)
        own = {sample.name: facts.label_digest for sample, facts in zip(dataset.samples, dataset.facts, strict=True)}
        for arm, other in digests.items():
            changed = [name for name in own.keys() & other.keys() if own[name] != other[name]]
            if arm != run.arm and (changed or is_fundus.get(arm, dataset.is_fundus) != dataset.is_fundus):
                cause = f"have different labels, as for {min(changed)}" if changed else "differ in data.fundus"
                raise RsnetError(
                    f"on {run.set_name}, the arms {arm} and {run.arm} {cause}, so their scores cannot be compared;"
                    " read the labels one way in each study, and give each study its own --workdir"
                )
        digests[run.arm], is_fundus[run.arm] = own, dataset.is_fundus


def _counts_record(image: ImageCounts, classes: Sequence[str]) -> dict[str, Any]:
    records = [
        {"auc": auc} | {field: values.tolist() for field, values in counts._asdict().items()}
        for counts, auc in zip(image.counts, image.aucs, strict=True)
    ]
    return ({"classes": dict(zip(classes, records, strict=True))} if classes else records[0]) | {"extra": image.extra}


def _score(
    run: Run,
    model: Model,
    progress: Checkpoint,
    dataset: Dataset,
    held_out: list[int],
    trainer: segmentation.Trainer,
    folder: Workdir,
    started: float,
) -> None:
    """Scores a finished run, and writes its result file."""
    selection = provenance.Selection(held_out, [], [])
    if run.scored == "test":
        selection = provenance.hold_out(dataset, held_out, model.seen)
        provenance.announce(dataset, selection)

    def save_close_up(index: int, example: Example, masks: np.ndarray) -> None:
        if index == selection.scored[0]:
            close_up = pictures.close_up(example, np.logical_or.reduce(masks), DEFAULT_WIDTHS)
            files.write_bytes(folder.close_up, images.encode(close_up))

    scoring_from = time.monotonic()
    counted = count_model(model, dataset, selection.scored, extra=load_metrics(model.config), inspect=save_close_up)
    subject, inputs = provenance.subjects(dataset), model.spec.preprocessing
    steps = np.diff([0, *(row["step"] for row in progress.history)])

    def describe(index: int) -> dict[str, Any]:
        sample, facts = dataset.samples[index], dataset.facts[index]
        return {
            "name": sample.name,
            "subject": subject[index],
            "group": trainer.group(dataset, index),
            "published_split": sample.split,
            "processed_width": inputs.scaled_size((facts.height, facts.width), dataset.diameter(index))[1],
        } | _counts_record(counted.images[sample.name], dataset.classes)

    result = {
        "set": run.set_name,
        "arm": run.arm,
        "baseline": run.baseline,
        "scored": run.scored,
        **selection.counts(),
        "config": run.config.to_dict(),
        "design": model.spec.to_json(),
        "threshold": model.threshold,
        "parameters": int(parameter_overview.count_parameters(model.members[0]["params"])),
        "devices": parallel.describe_devices(),
        "seconds": {
            "per_step": float(np.median([row["seconds"] for row in progress.history] / steps)),
            "steps": sum(row["seconds"] for row in progress.history),
            "validation": sum(row.get("validation_seconds", 0) for row in progress.history),
            "test": time.monotonic() - scoring_from,
            "total": time.monotonic() - started,
        },
        "images": [describe(index) for index in selection.scored],
    }
    parallel.on_lead(lambda: files.write_json(folder.result, "result", result, indent=None))
