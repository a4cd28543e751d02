"""Starts a run in a directory, or checks that the run already there is the same one."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from ml_collections import ConfigDict

from rsnet import parallel
from rsnet.data.dataset import Dataset
from rsnet.data.splits import Split
from rsnet.errors import RsnetError
from rsnet.runtime import files, settings
from rsnet.runtime.workdir import Workdir

_NAMED_CHANGES = 5


def describe_split(dataset: Dataset, split: Split) -> dict[str, Any]:
    rows = [
        {"name": dataset.samples[i].name, "split": name, "digest": facts.digest, "label_digest": facts.label_digest}
        for name, indices in split._asdict().items()
        for i in indices
        for facts in [dataset.facts[i]]
    ]
    return {"images": rows}


@contextlib.contextmanager
def open_run(
    workdir: Workdir, config: ConfigDict, split: Mapping[str, Any], extras: Mapping[str, Any], defaults: str = "base"
) -> Iterator[None]:
    """Holds the directory. A new run records its config, `split` and `extras`; a changed one is refused."""

    def begin() -> None:
        held.enter_context(workdir.lease())
        if workdir.run.exists():
            refuse_changes(workdir, config, split, defaults)
        else:
            workdir.refuse_foreign_files()
            files.write_json(workdir.run, "run", {"config": config.to_dict(), **extras})
        if not workdir.split.exists():
            files.write_json(workdir.split, "split", split)

    with contextlib.ExitStack() as held:
        parallel.on_lead(begin)
        yield


def refuse_changes(
    workdir: Workdir, config: ConfigDict, split: Mapping[str, Any] | None, defaults: str = "base"
) -> None:
    changes = settings.differences(files.read_json(workdir.run, "run")["config"], config)
    if split and not changes and workdir.split.exists():
        before, after = (
            {row["name"]: row for row in s["images"]} for s in (files.read_json(workdir.split, "split"), split)
        )
        changes += [f"{name} is gone" for name in before if name not in after]
        changes += [f"{name} is new" for name in after if name not in before]
        for key, verb in {
            "digest": "has changed",
            "label_digest": "has a changed label",
            "split": "changed split",
        }.items():
            changes += [f"{name} {verb}" for name in after if name in before and before[name][key] != after[name][key]]
    if changes:
        more = f"; and {len(changes) - _NAMED_CHANGES} more" if len(changes) > _NAMED_CHANGES else ""
        raise RsnetError(
            f"{workdir.root} holds a different run ({'; '.join(changes[:_NAMED_CHANGES])}{more}); use a new --workdir"
        )
