"""Expands a study's config into its runs."""

import itertools
import os
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from rsnet.data import layouts
from rsnet.data.dataset import DataSource
from rsnet.data.options import DataOptions
from rsnet.errors import RsnetError
from rsnet.runtime import files, settings
from rsnet.training.segmentation import Trainer


class Run(NamedTuple):
    set_name: str
    data: DataSource
    arm: str
    baseline: str
    config: ConfigDict
    scored: str  # The split.

    @property
    def name(self) -> str:
        """Its folder in the study. The folder of an arm holds that arm's runs, and so loads as an ensemble."""
        return f"{self.set_name}/{self.arm}/fold{self.config.data.fold}-seed{self.config.seed}"


def find_sets(data: DataSource, wanted: tuple[str, ...], options: DataOptions) -> dict[str, DataSource]:
    """The public sets in a folder of them, by name; or else `data` itself."""
    if not isinstance(data, str | os.PathLike):
        return {"data": data}
    sources = {sample.name: sample.source for sample in layouts.find_samples(data, options).samples}
    names = set(sources.values())
    if len(names) <= 1:
        own_name = str(data) if str(data).startswith("tfds:") else files.absolute(data).stem
        return {next(iter(names), "") or re.sub(r"[^\w-]", "_", own_name): data}
    folders = {name.split("/")[0]: source for name, source in sources.items()}
    is_unique = len(set(folders.values())) == len(folders)
    found = {
        (source if is_unique else "") or folder: folder
        for folder, source in folders.items()
        if source in (wanted or names)
    }
    if not found:
        raise RsnetError(f"{data}: holds none of this study's sets ({', '.join(wanted)})")
    return {name: files.to_path(data) / folder for name, folder in found.items()}


def plan(config: settings.ConfigSource, data: DataSource, overrides: Mapping[str, Any], trainer: Trainer) -> list[Run]:
    """Every run, with its config checked."""
    source = settings.parse(config)
    fields, defaults = (
        settings.read(source, overrides),
        settings.read("study") | {"run": settings.read(trainer.defaults)},
    )
    arms, per_set = fields.pop("arms", {}), fields.pop("per_set", {})
    if not arms:
        raise RsnetError(f"{config if isinstance(config, str) else 'the config'} has no arms; see configs/study.py")
    study = settings.build(defaults, fields)
    if not study.seeds or study.folds == 1:
        raise RsnetError("a study needs at least one seed, and folds of 0 or at least 2")
    runs = []
    for set_name, path in find_sets(data, study.sets, DataOptions.from_config(study.run.data)).items():
        own_arms = arms | per_set.get(set_name, {})
        kinds = [arm.split("@")[0] for arm in own_arms]
        for (arm, changes), seed, fold in itertools.product(own_arms.items(), study.seeds, range(study.folds or 1)):
            if not re.fullmatch(r"\w[\w@+= -]*", arm):
                raise RsnetError(f"the arm {arm!r} names a folder, so use letters, digits, spaces and _ @ + = -")
            place = {"seed": seed} | ({"data.folds": study.folds, "data.fold": fold} if study.folds else {})
            try:
                # Read from the source again, so that fields that it ties with `get_ref` follow the arm's changes.
                own_fields = settings.read(source, overrides, {"run": changes}, {"run": place})["run"]
                run_config = settings.build(defaults["run"], own_fields)
                trainer.check(run_config)
            except RsnetError as error:
                raise RsnetError(f"arm {arm}: {error}") from error
            baseline = "@".join([study.baseline or kinds[0], *arm.split("@")[1:]])
            runs.append(Run(set_name, path, arm, baseline, run_config, study.scored))
    return runs


def take_shard(runs: list[Run], shard: str) -> list[Run]:
    """Part i of n. Neighbours stay together, because they share data and compiled code."""
    match = re.fullmatch(r"(\d+)/(\d+)", shard)
    if not match or int(match[1]) >= int(match[2]):
        raise RsnetError(f"--shard must be i/n with i from 0 to n - 1, such as 0/4, not {shard!r}")
    index, count = int(match[1]), int(match[2])
    return runs[len(runs) * index // count : len(runs) * (index + 1) // count]
