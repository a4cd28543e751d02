"""Trains CrackForward's networks, in rsnet's loop."""

import dataclasses
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree
from ml_collections import ConfigDict

from cracks.gan import examples
from cracks.gan.layers import STRIDE
from cracks.gan.renderer import DEVIATION
from cracks.gan.step import GanStep, upgrade_state
from cracks.grower import Grower, load_from_config
from cracks.render import looks, sheets
from cracks.severity import STAGES, Stages, measure_set, training_indices, typical_pixels
from rsnet import parallel
from rsnet.data import images, provenance
from rsnet.data.dataset import Dataset, DataSource, open_dataset
from rsnet.data.options import DataOptions
from rsnet.data.splits import Split
from rsnet.errors import RsnetError
from rsnet.inference.model import compute_dtype
from rsnet.models.resnet import Encoder
from rsnet.models.weights import initialise
from rsnet.pipeline.augment import Augmentation, Crop
from rsnet.pipeline.batches import CropSpec, Pipeline
from rsnet.pipeline.preprocessing import Preprocessing
from rsnet.runtime import compile_cache, files, settings
from rsnet.runtime.workdir import Workdir
from rsnet.training import loop, runs, specs

log = logging.getLogger(__name__)
DEFAULTS = "cracks/generator"
_SHEET_ROWS = 4
_MOST_BLOCKS = 4
_DISCRIMINATOR_RATE = 4  # At the generators' rate, they learn too slowly to tell flat paint from a crack.


def train(
    config: settings.ConfigSource,
    data: DataSource,
    workdir: files.PathLike,
    overrides: Mapping[str, Any] | None = None,
) -> Grower:
    """Trains a crack generator, or resumes its training, on the images that the set does not hold out.

    Args:
        config: `cracks/generator`, or a file or `ConfigDict` that changes it.
        data: Photos with crack labels, in any form that `rsnet.train` takes.
        workdir: Where the run is kept.
        overrides: Changes to the config's fields, by dotted name.

    Returns:
        The generator after its last step.
    """
    checked = settings.load(config, overrides, DEFAULTS)
    check(checked)
    dataset = open_dataset(data, DataOptions.from_config(checked.data, fundus="no"))
    return run_training(checked, dataset, training_indices(dataset), Workdir(workdir))


def check(config: ConfigDict) -> None:
    """The checks across a generator config's fields."""
    if config.train.crop < 2 * STRIDE or config.train.crop % STRIDE:
        raise RsnetError(f"train.crop must be a multiple of {STRIDE} from {2 * STRIDE}, not {config.train.crop}")
    if parallel.batch_slots(config.train.batch).shape[1] % 2:
        raise RsnetError("crops are paired, so train.batch must be an even number on each device")
    if not 0 <= config.model.renderer_blocks <= _MOST_BLOCKS:
        raise RsnetError(f"model.renderer_blocks must be from 0 to {_MOST_BLOCKS}, not {config.model.renderer_blocks}")
    for name, widths in config.model.items():
        if name.endswith("_widths") and (
            not 2 <= len(widths) <= 4 or not all(type(width) is int and width > 0 for width in widths)
        ):
            raise RsnetError(f"model.{name} must be two to four channel counts, not {widths}")


def run_training(config: ConfigDict, dataset: Dataset, indices: Sequence[int], workdir: Workdir) -> Grower:
    """Trains on the images at `indices`, with a checked config."""
    compile_cache.enable()
    config = _with_parents_networks(config, workdir)
    severities = measure_set(dataset, indices)
    stages = Stages.fit(severities, typical_pixels(dataset, indices))
    stage_of = dict(zip(indices, map(stages.stage, severities), strict=True))
    cracked = [index for index in indices if stage_of[index]]
    styles = np.array(files.map_all(lambda index: looks.style_of(dataset[index]), cracked))
    untrained = Grower(config.to_dict(), {}, stages, np.column_stack([stages.cracks[:, 1], styles]))
    dtype, call = compute_dtype(config.train.precision), loop.steps_per_call(config.train)
    step = GanStep.from_config(config, dtype)
    spec = CropSpec(config.train.crop, STRIDE, Augmentation(flips=True, label_bias=1.0), "float32", call, DEVIATION)
    # Wide cracks have the most to teach, so those of the last stage are drawn twice as often.
    wide = [index for index in cracked if stage_of[index] == STAGES[-1]]
    pipeline = Pipeline(dataset, cracked + wide, Preprocessing(), config, spec)
    slots = parallel.shard(parallel.batch_slots(config.train.batch).astype(np.int32))
    mild = [index for index in cracked if stage_of[index] == STAGES[0]]

    def batches(start: int) -> Iterator[examples.Example]:
        for crops in pipeline.batches(start):
            yield examples.on_devices(crops, slots, config.seed, start)
            start += loop.steps_in(crops)

    def draw_samples(variables: PyTree, number: int) -> dict[str, float]:
        if parallel.is_lead():
            grower = dataclasses.replace(untrained, variables=variables)
            shown = [dataset[index] for index in mild[:: max(len(mild) // _SHEET_ROWS, 1)][:_SHEET_ROWS]]
            images.write_image(workdir.samples / f"{number:06}.jpg", sheets.sample_sheet(grower, shown))
        return {}

    record = {"kind": "crack generator"} | untrained.fitted() | runs.describe_reading(dataset)
    described = provenance.describe_split(dataset, Split(list(indices), [], []))
    with runs.open_run(workdir, config, described, record):
        log.info("%d cracks; %s, %s", len(cracked), parallel.describe_devices(), dtype)
        task = loop.Task(step, lambda: first_state(step, config), batches, draw_samples, upgrade_state)
        result = loop.fit(task, config.train, workdir)
    return dataclasses.replace(untrained, variables=result.best)


def _with_parents_networks(config: ConfigDict, workdir: Workdir) -> ConfigDict:
    """A config that leaves `model` at its defaults takes that of `train.init_from`, so that all of its weights fit."""
    if not config.train.init_from or config.model.to_dict() != settings.read(DEFAULTS)["model"]:
        return config
    # A run keeps the networks that it began with, even if its parent has been replaced since.
    if parallel.on_lead(lambda: workdir.run.exists() and workdir.checkpoints.exists()):
        source = files.read_json(workdir.run, "run")["config"]
    else:
        source = load_from_config(config.train.init_from).config
    return settings.load(config, {"model": source["model"]}, DEFAULTS)


@parallel.default_numerics()
def first_state(step: GanStep, config: ConfigDict) -> PyTree:
    """The state before the first step. The networks' input shapes come from tracing a small blank batch."""
    plane = np.zeros((1, 2, 2 * STRIDE, 2 * STRIDE, 1), np.float32)
    crops = Crop(np.zeros((*plane.shape[:-1], 3), np.float32), *[plane] * 4)  # type: ignore[arg-type]
    shapes = jax.eval_shape(examples.make_examples, crops, np.arange(2), 0, 0)
    batch = jax.tree.map(lambda shape: np.zeros(shape.shape[1:], shape.dtype), shapes)
    seeds, networks = iter(np.random.default_rng(config.seed).integers(2**31, size=5)), step.networks
    generators = {
        "generator": initialise(networks.generator, next(seeds), batch.growth),
        "renderer": initialise(networks.renderer, next(seeds), batch.canvas),
    }
    if parent := config.train.init_from:
        generators = specs.transfer_weights(load_from_config(parent).variables, generators)
    frozen = {}
    if config.train.init_encoder:
        frozen["encoder"] = specs.load_encoder(config.train.init_encoder, initialise(Encoder(), 0, batch.image))
    views = jax.eval_shape(step.views, frozen.get("encoder"), batch, batch.canvas.mask, batch.image)
    discriminators = {
        name: initialise(networks.discriminators[name], next(seeds), *inputs)
        for name, (inputs, _) in jax.tree.map(lambda shape: np.zeros(shape.shape, shape.dtype), views).items()
    }
    return frozen | {
        "variables": generators,
        "optimizer": step.optimizer.init(generators, config.train),
        "discriminators": discriminators,
        "discriminator_optimizer": step.optimizer.init(discriminators, config.train, _DISCRIMINATOR_RATE),
    }
