"""Trains segmenters on grown cracks, one at a time or as a study."""

import functools
import hashlib
import json
import logging
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from cracks.augment.grown import CropGrower
from cracks.gan import training as gan
from cracks.gan.layers import STRIDE
from cracks.grower import Grower, load_from_config
from cracks.severity import Severity, Stages, measure_set, training_indices
from rsnet.data import provenance
from rsnet.data.dataset import Dataset, DataSource
from rsnet.data.splits import Split
from rsnet.errors import InUseError, RsnetError, unknown
from rsnet.inference.model import Model
from rsnet.inference.spec import ModelSpec
from rsnet.runtime import files, settings
from rsnet.runtime.workdir import Workdir
from rsnet.study.sweeping import sweep
from rsnet.training import runs
from rsnet.training.segmentation import Trainer, train

log = logging.getLogger(__name__)
_CHOICES = {
    "grow.method": ("none", "dilate", "walk", "full"),
    "grow.targets": ("model", "subset", "all"),
    "subset.stage": (0, 1, 2, 3),
}
_WAIT_SECONDS = 10


class CrackTrainer(Trainer):
    """Trains on a subset of the images, grows the cracks in their crops, and scores by severity stage."""

    defaults = "cracks/grown"

    def __init__(self, workdir: files.PathLike) -> None:
        self._workdir = Workdir(workdir)
        self._severities = functools.lru_cache(1)(lambda dataset: measure_set(dataset, range(len(dataset))))
        self._stages = functools.lru_cache(1)(lambda dataset: self._fit(dataset, training_indices(dataset)))

    def check(self, config: ConfigDict) -> None:
        super().check(config)
        fields = settings.flatten(config.to_dict())
        for name, choices in _CHOICES.items():
            if fields[name] not in choices:
                raise unknown(name, fields[name], choices)
        if config.grow.method == "none":
            return
        if not 0.01 <= config.grow.share <= 1:
            raise RsnetError(f"grow.share must be from 0.01 to 1, not {config.grow.share}")
        if not config.train.crop or config.train.crop % (2 * STRIDE):
            raise RsnetError(f"to grow cracks, train.crop must be a multiple of {2 * STRIDE}, not {config.train.crop}")
        inputs = config.input
        if inputs.mode not in ("native", "fold") or inputs.scale != 1 or inputs.size or inputs.diameter:
            raise RsnetError("cracks grow at native size, so input.mode must be native or fold, without resizing")
        if config.grow.model:
            load_from_config(config.grow.model)
        else:
            gan.check(_generator_config(config))

    def split(self, dataset: Dataset, config: ConfigDict) -> Split:
        whole, subset = super().split(dataset, config), config.subset
        kept = whole.train
        if subset.stage:
            kept = [index for index in kept if self._stage(dataset, index) == subset.stage]
        if len(kept) < max(subset.images, 1):
            of_stage = f" of stage {subset.stage}" if subset.stage else ""
            raise RsnetError(
                f"the subset needs {max(subset.images, 1)} training images{of_stage}; there are {len(kept)}"
            )
        if subset.images:
            drawn = set(np.random.default_rng(config.data.split_seed).permutation(kept)[: subset.images])
            kept = [index for index in kept if index in drawn]
        rest = set(whole.train) - set(kept) if subset.validate_on_rest else ()
        return Split(kept, sorted([*whole.val, *rest]), whole.test)

    def editor(self, dataset: Dataset, config: ConfigDict, split: Split, spec: ModelSpec) -> CropGrower | None:
        grow = config.grow
        if grow.method == "none":
            return None
        if spec.architecture.num_classes > 1 or (spec.preprocessing.channels, spec.preprocessing.bits) != (3, 8):
            raise RsnetError("cracks grow only in 8-bit RGB photos with one class; set grow.method to none")
        if grow.model:
            grower = load_from_config(grow.model)
        else:
            grower = self._train_grower(dataset, _generator_config(config), split.train)
        stages = grower.stages
        if grow.targets != "model":
            targets = split.train if grow.targets == "subset" else super().split(dataset, config).train
            stages = self._fit(dataset, targets)
        return CropGrower.make(grower, stages, grow.method, grow.share, spec.preprocessing.contrast)

    def group(self, dataset: Dataset, index: int) -> str:
        stage = self._stage(dataset, index)
        return f"stage {stage}" if stage else "no crack"

    def _stage(self, dataset: Dataset, index: int) -> int:
        return self._stages(dataset).stage(self._severities(dataset)[index])

    def _fit(self, dataset: Dataset, indices: Sequence[int]) -> Stages:
        severities: list[Severity] = self._severities(dataset)
        return Stages.fit([severities[index] for index in indices])

    def _train_grower(self, dataset: Dataset, config: ConfigDict, indices: Sequence[int]) -> Grower:
        """Runs with the same training images and generator config share one generator, and wait for it."""
        folder = self._generator_folder(dataset, config, indices)
        while True:
            try:
                return gan.run_training(config, dataset, indices, folder)
            except InUseError as error:
                log.info("waiting for the generator: %s", error)
                time.sleep(_WAIT_SECONDS)

    def _generator_folder(self, dataset: Dataset, config: ConfigDict, indices: Sequence[int]) -> Workdir:
        """A new folder is named by a digest. An older release's has another digest, so its content is compared."""
        described = provenance.describe_split(dataset, Split(list(indices), [], []))
        for path in files.glob(self._workdir.generators, f"{len(indices)}-images-*/{self._workdir.split.name}"):
            if not runs.find_changes(Workdir(path.parent), config, described):
                return Workdir(path.parent)
        seen = [(dataset.facts[index].digest, dataset.facts[index].label_digest) for index in indices]
        digest = hashlib.sha256(json.dumps([config.to_dict(), seen], sort_keys=True).encode()).hexdigest()
        return Workdir(self._workdir.generators / f"{len(indices)}-images-{digest[:8]}")


def _generator_config(config: ConfigDict) -> ConfigDict:
    """The run's `generator` section, with the run's own budgets for holding images."""
    data = {name: config.data[name] for name in ("resident_mb", "cache_gb", "reuse")}
    return settings.load(config.generator, {"data": data}, gan.DEFAULTS)


def segment(
    config: settings.ConfigSource,
    data: DataSource,
    workdir: files.PathLike,
    overrides: Mapping[str, Any] | None = None,
) -> Model:
    """Like `rsnet.train`, with the `grow`, `subset` and `generator` fields of `cracks/grown`."""
    return train(config, data, workdir, overrides, trainer=CrackTrainer(workdir))


def study(
    config: settings.ConfigSource,
    data: DataSource,
    workdir: files.PathLike,
    overrides: Mapping[str, Any] | None = None,
    *,
    shard: str = "0/1",
    dry_run: bool = False,
) -> dict[str, str]:
    """Like `rsnet.sweep`, with runs as in `segment`. The report then also gives scores by stage."""
    return sweep(config, data, workdir, overrides, shard=shard, dry_run=dry_run, trainer=CrackTrainer(workdir))
