"""Trains a segmenter."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from clu import parameter_overview
from jaxtyping import Array, PyTree
from ml_collections import ConfigDict

from rsnet import parallel
from rsnet.data.dataset import Cache, Dataset, open_dataset
from rsnet.data.options import DataOptions
from rsnet.data.splits import Split, make_split
from rsnet.errors import RsnetError
from rsnet.evaluation import metrics, threshold
from rsnet.evaluation.evaluate import tally_model
from rsnet.inference.bundle import load_model, seen_images
from rsnet.inference.model import Model, compute_dtype
from rsnet.models import Architecture
from rsnet.pipeline.augment import Augmentation, Crop, Editor
from rsnet.pipeline.batches import CropSpec, Pipeline
from rsnet.runtime import compile_cache, files, settings
from rsnet.runtime.checkpoints import Checkpoint
from rsnet.runtime.workdir import Workdir
from rsnet.training import loop, optimizers, runs, specs
from rsnet.training.losses import LossWeights, segmentation_loss

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class SegmentationStep:
    architecture: Architecture
    weights: LossWeights

    def __call__(self, state: PyTree, batch: Crop) -> tuple[PyTree, dict[str, Array]]:
        def objective(params: PyTree) -> tuple[Array, tuple[Array, PyTree]]:
            variables = state["variables"] | {"params": params}
            outputs, updated = self.architecture.training_logits(variables, batch.image, jax.random.key(0))
            planes = jax.tree.map(lambda part: part[..., 0], batch)
            losses = [segmentation_loss(logits[..., 0], planes, self.weights) for logits in outputs]
            sides = sum(loss for loss, _ in losses[1:]) / max(len(losses) - 1, 1)
            return losses[0][0] + sides, (losses[0][1], updated)

        params = state["variables"]["params"]
        (loss, (dice, updated)), gradients = jax.value_and_grad(objective, has_aux=True)(params)
        params, optimizer = optimizers.update(params, gradients, state["optimizer"])
        return {"variables": {"params": params, **updated}, "optimizer": optimizer}, {"loss": loss, "soft_dice": dice}


def first_state(variables: PyTree, config: ConfigDict) -> PyTree:
    return {"variables": variables, "optimizer": optimizers.start(variables["params"], config.train)}


class Trainer:
    """What a package can add to a segmenter's run: config fields, a narrower split, edited crops, groups to score."""

    defaults = "base"  # The config that has every field.

    def check(self, config: ConfigDict) -> None:
        specs.check_config(config)

    def split(self, dataset: Dataset, config: ConfigDict) -> Split:
        options = config.data
        return make_split(
            dataset, options.folds, options.fold, options.val_fraction, options.split_seed, options.fold_train_only
        )

    def editor(self, dataset: Dataset, config: ConfigDict, split: Split) -> Editor | None:
        return None

    def group(self, dataset: Dataset, index: int) -> str | None:
        return None

    def train(
        self,
        config: settings.ConfigSource,
        data: files.PathLike | Dataset,
        workdir: files.PathLike,
        overrides: Mapping[str, Any] | None,
    ) -> Model:
        checked = settings.load(config, overrides, self.defaults)
        self.check(checked)
        parallel.batch_slots(checked.train.batch)
        dataset = open_dataset(data, DataOptions.from_config(checked.data))
        return run_training(self, checked, dataset, self.split(dataset, checked), Workdir(workdir))[0]


def train(
    config: settings.ConfigSource,
    data: files.PathLike | Dataset,
    workdir: files.PathLike,
    overrides: Mapping[str, Any] | None = None,
) -> Model:
    """Trains, or resumes, and returns the model that was best on validation.

    `config` is a shipped name, a file or a `ConfigDict`; `overrides` changes its fields by dotted name.
    """
    return Trainer().train(config, data, workdir, overrides)


def run_training(
    trainer: Trainer, config: ConfigDict, dataset: Dataset, split: Split, workdir: Workdir, cache: Cache | None = None
) -> tuple[Model, Checkpoint]:
    """`cache` shares prepared images between runs on one data set."""
    compile_cache.enable()
    parent = load_model(config.train.init_from) if config.train.init_from else None
    if parent and len(parent.members) > 1:
        raise RsnetError(f"{config.train.init_from} is an ensemble; fine-tune one of its runs")
    spec = specs.make_spec(config, dataset, split.train)
    if parent:
        inputs = dataclasses.replace(parent.spec.preprocessing, fundus=dataset.is_fundus)
        spec = dataclasses.replace(parent.spec, preprocessing=inputs)
    architecture = spec.architecture
    crop = config.train.crop * (architecture.fold if config.input.mode == "auto" else 1)
    architecture.check_crop(crop)
    inherited = sorted(parent.learnt_from) if parent else []
    described = runs.describe_split(dataset, split)
    untrained = Model(
        spec, [], config.to_dict(), flips=config.eval.flips, seen=seen_images(described) | {"inherited": inherited}
    )

    step = SegmentationStep(architecture, LossWeights(**config.loss))
    dtype = compute_dtype(config.train.precision)
    crops = CropSpec(
        crop, architecture.stride, Augmentation(**config.augment), dtype, loop.steps_per_call(config.train)
    )
    mark_thin = bool(config.augment.thin_bias or config.loss.thin_weight != 1 or config.loss.skeleton_recall)
    pipeline = Pipeline(dataset, split.train, spec.preprocessing, config, crops, mark_thin, cache)
    task = loop.Task(
        step,
        lambda: first_state(parent.members[0] if parent else architecture.initialise(config.seed), config),
        lambda start: pipeline.batches(start, trainer.editor(dataset, config, split)),
        lambda variables, _: _validate(dataclasses.replace(untrained, members=[variables]), dataset, split.val),
    )
    record = {"kind": "segmenter", "design": spec.to_json(), "inherited": inherited}
    with runs.open_run(workdir, config, described, record, trainer.defaults):
        sizes = ", ".join(f"{len(indices)} {name}" for name, indices in split._asdict().items())
        log.info(
            "%s images, %s; %s, %s",
            sizes,
            "resident" if pipeline.is_resident else "streamed",
            parallel.describe_devices(),
            dtype,
        )
        result = loop.fit(task, config.train, workdir)
    log.info(
        "kept step %d of a %s-parameter %s",
        result.best_scores["step"],
        f"{parameter_overview.count_parameters(result.best['params']):,}",
        architecture.name,
    )
    return dataclasses.replace(
        untrained, members=[result.best], threshold=result.best_scores.get("threshold", 0.5)
    ), result


def _validate(model: Model, dataset: Dataset, indices: Sequence[int]) -> dict[str, float]:
    if not indices:
        return {}
    curve = metrics.total(tally_model(model, dataset, indices, with_centrelines=False).images.values()).curve
    cut = threshold.best_threshold(curve) if model.config["eval"]["tune_threshold"] and curve[1:].any() else 0.5
    scores = metrics.pixel_scores(threshold.confusion_at(curve, cut))
    names = ("dice", "precision", "thin_sensitivity")
    return {name: scores[name] for name in names if scores[name] is not None} | {"threshold": cut}
