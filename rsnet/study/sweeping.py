"""Runs a study, and leaves one result file per run."""

import logging
import time
from collections.abc import Mapping
from typing import Any

import numpy as np
from clu import parameter_overview
from etils import epath
from jaxtyping import Array
from ml_collections import ConfigDict

from rsnet import parallel
from rsnet.data import images, splits
from rsnet.data.dataset import Cache, Dataset, Example, open_dataset
from rsnet.data.options import DataOptions
from rsnet.errors import InterruptedRunError, RsnetError, raise_all
from rsnet.evaluation import pictures
from rsnet.evaluation.evaluate import DEFAULT_WIDTHS, tally_model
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
    data: files.PathLike,
    workdir: files.PathLike,
    overrides: Mapping[str, Any] | None = None,
    *,
    shard: str = "0/1",
    dry_run: bool = False,
    trainer: segmentation.Trainer | None = None,
) -> dict[str, str]:
    """Trains and scores each run that is not yet finished. Returns each run's state: finished, started or new.

    A failed run does not stop the rest: an error names all of them at the end.
    """
    trainer = trainer or segmentation.Trainer()
    everything = plan(config, data, overrides or {}, trainer)
    folders = {run.name: Workdir(epath.Path(workdir) / run.name) for run in everything}
    for run in everything:
        parallel.batch_slots(run.config.train.batch)
        if folders[run.name].run.exists():
            run_records.refuse_changes(folders[run.name], run.config, None, trainer.defaults)
        if folders[run.name].result.exists():
            before = files.read_json(folders[run.name].result, "result").get("scored", "test")
            if before != run.scored:
                raise RsnetError(f"{folders[run.name].root} was scored on its {before} images; use a new --workdir")
    runs, failures, shared = take_shard(everything, shard), [], _Shared()
    for number, run in enumerate(() if dry_run else runs, 1):
        try:
            dataset, cache = shared.open(run)
            split, folder = trainer.split(dataset, run.config), folders[run.name]
            if parallel.on_lead(folder.result.exists):
                run_records.refuse_changes(
                    folder, run.config, run_records.describe_split(dataset, split), trainer.defaults
                )
                continue
            scored = getattr(split, run.scored)
            if not scored:
                raise RsnetError(f"there are no {run.scored} images to score; set folds, or run.data.val_fraction")
            log.info("run %d of %d: %s", number, len(runs), run.name)
            started = time.monotonic()
            model, progress = segmentation.run_training(trainer, run.config, dataset, split, folder, cache)
            groups = {index: trainer.group(dataset, index) for index in scored}
            _score(run, model, progress, dataset, groups, folder, started)
        except InterruptedRunError:
            raise
        except (RsnetError, RuntimeError, MemoryError) as error:  # XLA reports a full device as a RuntimeError.
            failures.append(f"{run.name}: {error}")
            log.warning("%s", failures[-1])
    raise_all(failures)
    states = {run.name: folders[run.name] for run in runs}
    return {
        name: "finished" if w.result.exists() else "started" if w.run.exists() else "new" for name, w in states.items()
    }


class _Shared:
    """The decoded data of the current set, and the prepared images of the current input settings."""

    def __init__(self) -> None:
        self._data_key: tuple = ()
        self._input: ConfigDict | None = None
        self._dataset: Dataset | RsnetError = RsnetError()
        self._cache = Cache()

    def open(self, run: Run) -> tuple[Dataset, Cache]:
        options = DataOptions.from_config(run.config.data)
        key = run.set_name, options
        if key != self._data_key or run.config.input != self._input:
            self._input, self._cache = run.config.input, Cache()
        if key != self._data_key:
            self._data_key, self._dataset = key, RsnetError(f"{run.data} has the problems named above")
            self._dataset = open_dataset(run.data, options)
        if isinstance(self._dataset, RsnetError):
            raise self._dataset
        return self._dataset, self._cache


def _score(
    run: Run,
    model: Model,
    progress: Checkpoint,
    dataset: Dataset,
    groups: dict[int, str | None],
    folder: Workdir,
    started: float,
) -> None:
    """`groups` has the images to score."""
    scored = list(groups)

    def save_close_up(index: int, example: Example, probability: Array) -> None:
        if index == scored[0]:
            mask = np.asarray(probability >= model.threshold)[: len(example.label), : example.label.shape[1]]
            images.write_image(folder.close_up, pictures.close_up(example, mask, DEFAULT_WIDTHS))

    scoring_from = time.monotonic()
    tally = tally_model(model, dataset, scored, inspect=save_close_up)
    subject, inputs = splits.subjects(dataset), model.spec.preprocessing
    steps = np.diff([0, *(row["step"] for row in progress.history)])
    rows = [
        {
            "name": sample.name,
            "subject": subject[i],
            "group": groups[i],
            "published_split": sample.split,
            "processed_width": inputs.scaled_size(dataset.facts[i][:2], dataset.diameter(i))[1],
            "auc": tally.areas[sample.name],
            **{field: counts.tolist() for field, counts in tally.images[sample.name]._asdict().items()},
        }
        for i in scored
        for sample in [dataset.samples[i]]
    ]
    result = {
        "set": run.set_name,
        "arm": run.arm,
        "baseline": run.baseline,
        "scored": run.scored,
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
        "images": rows,
    }
    if parallel.is_lead():
        files.write_json(folder.result, "result", result, indent=None)
