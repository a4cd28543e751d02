"""Trains a segmenter."""

import copy
import dataclasses
import logging
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from clu import parameter_overview
from jaxtyping import PyTree
from ml_collections import ConfigDict

from rsnet import parallel
from rsnet.data import provenance
from rsnet.data.dataset import Dataset, DataSource, open_dataset
from rsnet.data.options import DataOptions
from rsnet.data.splits import Split, keep_stored, make_split
from rsnet.errors import RsnetError
from rsnet.evaluation.counting import load_metrics
from rsnet.evaluation.validation import validate
from rsnet.inference.bundle import load_model
from rsnet.inference.model import Model, compute_dtype
from rsnet.inference.spec import ModelSpec
from rsnet.pipeline.augment import Augmentation, Crop, Editor
from rsnet.pipeline.batches import CropSpec, Pipeline
from rsnet.runtime import compile_cache, files, settings
from rsnet.runtime.checkpoints import Checkpoint
from rsnet.runtime.workdir import Workdir
from rsnet.training import distillation, loop, runs, specs
from rsnet.training.losses import Objective
from rsnet.training.optimizers import Optimizer
from rsnet.training.step import SegmentationStep

log = logging.getLogger(__name__)


class Trainer:
    """The hooks by which another package adds to a segmenter's runs and sweeps."""

    defaults = "base"  # The config that has every field.

    def check(self, config: ConfigDict) -> None:
        """Raises for all that is wrong with a config and can be seen without the data."""
        specs.check_input(config.input)
        parallel.batch_slots(config.train.batch)
        if not config.train.init_from:
            specs.check_network(config)
        # Making these finds the plug-ins and checks their arguments.
        Objective.from_config(config.loss)
        Optimizer.from_config(config.train)
        Augmentation(**config.augment)
        load_metrics(config.to_dict())

    def split(self, dataset: Dataset, config: ConfigDict) -> Split:
        """The run's training, validation and test images."""
        data = config.data
        return make_split(dataset, data.folds, data.fold, data.val_fraction, data.split_seed, data.fold_train_only)

    def editor(self, dataset: Dataset, config: ConfigDict, split: Split, spec: ModelSpec) -> Editor | None:
        """Something that changes a share of each batch's crops."""
        return None

    def group(self, dataset: Dataset, index: int) -> str | None:
        """The group under which a sweep's report also scores an image."""
        return None


def train(
    config: settings.ConfigSource,
    data: DataSource,
    workdir: files.PathLike,
    overrides: Mapping[str, Any] | None = None,
    *,
    trainer: Trainer | None = None,
) -> Model:
    """Trains a segmenter, or resumes the run in `workdir`.

    Args:
        config: A shipped config's name, a file that defines `get_config()`, or a `ConfigDict`.
        data: A folder, a CSV list, `tfds:NAME`, `Patterns`, a pair of arrays `(photos, labels)`, or any indexable
            source of `(photo, label)` pairs, such as grain's.
        workdir: Where the run is kept.
        overrides: Changes to the config's fields by dotted name, such as `{"train.steps": 2000}`.
        trainer: Another package's hooks.

    Returns:
        The model that was best on validation.
    """
    trainer = trainer or Trainer()
    checked = settings.load(config, overrides, trainer.defaults)
    trainer.check(checked)
    dataset = open_dataset(data, DataOptions.from_config(checked.data))
    folder = Workdir(workdir)
    split = keep_stored(dataset, trainer.split(dataset, checked), folder.split)
    return run_training(trainer, checked, dataset, split, folder)[0]


def run_training(
    trainer: Trainer, config: ConfigDict, dataset: Dataset, split: Split, workdir: Workdir
) -> tuple[Model, Checkpoint]:
    """Trains with a checked config, and returns the best model and the last checkpoint."""
    compile_cache.enable()
    _check_labels(dataset, split)
    if config.train.epochs:
        config = copy.deepcopy(config)
        config.train.steps = math.ceil(config.train.epochs * len(split.train) / config.train.batch)
    parent, teacher = _load_named(config, "init_from"), _load_named(config, "teacher")
    if parent and len(parent.members) > 1:
        raise RsnetError(f"{config.train.init_from} is an ensemble; fine-tune one of its runs")
    spec = specs.make_spec(config, dataset, split.train, parent.spec if parent else None)
    spec.architecture.check_crop(_crop_side(config, spec))
    if teacher:
        distillation.check(teacher.spec, spec)
    described = provenance.describe_split(dataset, split)
    inherited = sorted({mark for model in (parent, teacher) if model for mark in provenance.learnt_from(model.seen)})
    provenance.warn_of_overlaps(dataset, split, inherited)
    record = {"kind": "segmenter", "design": spec.to_json(), "inherited": inherited} | runs.describe_reading(dataset)

    with runs.open_run(workdir, config, described, record) as run:
        # A resumed run keeps the spec that it began with, even if today's defaults would give another.
        spec = ModelSpec.from_json(run["design"])
        if not spec.architecture.is_built_in and spec.architecture.name != config.model.name:
            raise RsnetError(f"{workdir.run} names the network {spec.architecture.name}, but the config does not")
        seen = provenance.seen_images(described, run["inherited"])
        untrained = Model(
            spec, [], run["config"], 0.5, config.eval.flips, seen, run.get("meaning"), config.eval.pyramid
        )
        step = SegmentationStep.from_config(spec.architecture, config)
        pipeline = _make_pipeline(config, dataset, split, spec, step)

        def first_state() -> PyTree:
            fresh = spec.architecture.initialise(config.seed)
            if parent:
                fresh = specs.transfer_weights(parent.members[0], fresh)
            elif config.train.init_encoder:
                fresh = specs.load_encoder(config.train.init_encoder, fresh)
            return step.first_state(fresh, config)

        def batches(start: int) -> Iterator[Crop]:
            crops = pipeline.batches(start, trainer.editor(dataset, config, split, spec))
            return distillation.with_soft_labels(crops, teacher, config.train.teacher_share) if teacher else crops

        task = loop.Task(
            step,
            first_state,
            batches,
            lambda variables, _: validate(dataclasses.replace(untrained, members=[variables]), dataset, split.val),
            step.upgrade_state,
            step.upgrade_variables,
        )
        result = loop.fit(task, config.train, workdir)

    parameters = parameter_overview.count_parameters(result.best["params"])
    log.info("kept step %d of a %s-parameter %s", result.best_scores["step"], f"{parameters:,}", spec.architecture.name)
    chosen = result.best_scores.get("threshold", 0.5)
    return dataclasses.replace(untrained, members=[result.best], threshold=chosen), result


def _check_labels(dataset: Dataset, split: Split) -> None:
    if not any(dataset.facts[index].label_pixels for index in split.train):
        raise RsnetError(
            f"all {len(split.train)} training labels are empty, so there is nothing to learn."
            " `rsnet check` shows how they are read"
        )
    class_pixels = np.sum([dataset.facts[index].class_pixels for index in split.train], axis=0)
    if absent := [name for name, pixels in zip(dataset.classes, class_pixels, strict=False) if not pixels]:
        raise RsnetError(
            f"no training image shows {' or '.join(absent)}; leave it out of data.classes, or change data.split_seed"
        )
    if split.val and not any(dataset.facts[index].label_pixels for index in split.val):
        log.warning("the validation labels are all empty, so the last step is kept, with a threshold of 0.5")


def _load_named(config: ConfigDict, field: str) -> Model | None:
    """The model that a field of `train` names. If its network is outside code, the config must name that too."""
    source = config.train[field].replace("{fold}", str(config.data.fold))
    return load_model(source, trust_code=config.model.name) if source else None


def _crop_side(config: ConfigDict, spec: ModelSpec) -> int:
    """In `auto` mode, `train.crop` counts the network's positions and not pixels."""
    return config.train.crop * (spec.architecture.fold if config.input.mode == "auto" else 1)


def _make_pipeline(
    config: ConfigDict, dataset: Dataset, split: Split, spec: ModelSpec, step: SegmentationStep
) -> Pipeline:
    dtype, call = compute_dtype(config.train.precision), loop.steps_per_call(config.train)
    crops = CropSpec(_crop_side(config, spec), spec.architecture.stride, Augmentation(**config.augment), dtype, call)
    mark_thin = bool(config.augment.thin_bias) or step.objective.needs_marks
    pipeline = Pipeline(dataset, split.train, spec.preprocessing, config, crops, mark_thin)
    sizes = ", ".join(f"{len(indices)} {name}" for name, indices in split._asdict().items())
    storage = "resident" if pipeline.is_resident else "streamed"
    log.info("%s images, %s; %s, %s", sizes, storage, parallel.describe_devices(), dtype)
    return pipeline
