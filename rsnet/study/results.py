"""Reads a study's result files, finished or not, and groups them by arm."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from rsnet.errors import RsnetError
from rsnet.evaluation import metrics
from rsnet.evaluation.counts import Counts
from rsnet.runtime import files
from rsnet.runtime.workdir import Workdir


def counts_of(image: dict[str, Any]) -> Counts:
    """An image's counts, from its record in a result file. Version 1 did not count the matches within a tolerance."""
    return Counts(**{field: np.array(image[field]) for field in Counts._fields if field in image})


@dataclasses.dataclass
class Arm:
    """The finished runs of one arm on one set."""

    set_name: str
    name: str
    runs: list[dict[str, Any]]
    folders: list[Workdir]

    @functools.cached_property
    def images(self) -> dict[tuple[int, str], dict[str, Any]]:
        """Each held-out image's record, by seed and name."""
        return {(run["config"]["seed"], image["name"]): image for run in self.runs for image in run["images"]}

    @functools.cached_property
    def totals(self) -> list[Counts]:
        """Each run's pooled counts."""
        return [metrics.total(map(counts_of, run["images"])) for run in self.runs]

    @functools.cached_property
    def pooled(self) -> Counts:
        """The counts of all runs together."""
        return metrics.total(self.totals)

    @property
    def processed_width(self) -> int:
        return round(np.mean([image["processed_width"] for image in self.images.values()]))

    @property
    def mode(self) -> str:
        return self.runs[0]["config"]["input"]["mode"]

    def only(self, keep: Callable[[dict[str, Any]], bool]) -> "Arm":
        """The same arm, with just the images for which `keep` holds."""
        runs = [run | {"images": list(filter(keep, run["images"]))} for run in self.runs]
        return dataclasses.replace(self, runs=[run for run in runs if run["images"]])

    def per_run(self, name: str, definition: str = "disc") -> list[float]:
        """A score of each run, where it is defined."""
        values = [metrics.scores(counts, definition=definition)[name] for counts in self.totals]
        return [value for value in values if value is not None]


def _by_class(run: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """A run of one class as it is. A run of several gives one for each, as if every class were a set of its own."""
    if "classes" not in run["images"][0]:
        yield run
    for name in run["images"][0].get("classes", ()):
        yield run | {"set": f"{run['set']}: {name}", "images": [own | own["classes"][name] for own in run["images"]]}


def read_study(directory: files.PathLike) -> dict[str, dict[str, Arm]]:
    """Arms by set and name."""
    study: dict[str, dict[str, Arm]] = {}
    for folder in Workdir(directory).runs_below(3):
        for run in _by_class(files.read_json(folder.result, "result")) if folder.result.exists() else ():
            arm = study.setdefault(run["set"], {}).setdefault(run["arm"], Arm(run["set"], run["arm"], [], []))
            arm.runs.append(run)
            arm.folders.append(folder)
    if not study:
        raise RsnetError(f"{directory}: holds no finished run of a sweep")
    # Arms that share a baseline, by the part of their names after an @, stand together.
    return {name: dict(sorted(arms.items(), key=lambda item: item[0].split("@")[1:])) for name, arms in study.items()}
