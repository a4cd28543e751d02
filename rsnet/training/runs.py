"""Starts a run in a directory, or checks that the run already there is the same one."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from ml_collections import ConfigDict

from rsnet import parallel
from rsnet.data.dataset import Dataset
from rsnet.errors import RsnetError
from rsnet.runtime import files, settings
from rsnet.runtime.workdir import Workdir

_NAMED_CHANGES = 5
_IMAGE_CHANGES = {"digest": "has changed", "label_digest": "has a changed label", "split": "changed split"}


def describe_reading(dataset: Dataset) -> dict[str, Any]:
    """The fields of `run.json` that say how the files were paired, and what their labels' values meant."""
    return {"pairing": dataset.rule, "meaning": dataset.meaning and dataset.meaning.to_json()}


@contextlib.contextmanager
def open_run(
    workdir: Workdir, config: ConfigDict, split: Mapping[str, Any], record: Mapping[str, Any]
) -> Iterator[dict[str, Any]]:
    """Holds a run's directory. A new run is recorded there, and a changed one is refused.

    Args:
        workdir: The directory.
        config: The run's checked config.
        split: The content of `split.json`.
        record: What `run.json` holds beside the config.

    Yields:
        The content of `run.json`. For a resumed run, that is what was recorded when it began.
    """

    def begin() -> dict[str, Any]:
        held.enter_context(workdir.lease())
        workdir.refuse_foreign_files()
        refuse_changes(workdir, config, split)
        is_new = not _has_begun(workdir)
        if is_new:
            files.write_json(workdir.run, "run", {"config": config.to_dict(), **record})
        if is_new or not workdir.split.exists():
            files.write_json(workdir.split, "split", split)
        return files.read_json(workdir.run, "run")

    with contextlib.ExitStack() as held:
        yield parallel.on_lead(begin)


def _has_begun(workdir: Workdir) -> bool:
    """A run that failed before its first step left nothing to lose, so a corrected one can take its place."""
    if not workdir.run.exists():
        return False
    files.read_json(workdir.run, "run")  # This raises for a file that is not ours, which must not be replaced.
    return any(path.exists() for path in (workdir.checkpoints, workdir.metrics, workdir.result))


def refuse_changes(workdir: Workdir, config: ConfigDict, split: Mapping[str, Any] | None) -> None:
    """Raises if `workdir` holds a run with another config or, where `split` is given, other images."""
    changes = find_changes(workdir, config, split) if _has_begun(workdir) else []
    if changes:
        more = f"; and {len(changes) - _NAMED_CHANGES} more" if len(changes) > _NAMED_CHANGES else ""
        raise RsnetError(
            f"{workdir.root} holds a different run ({'; '.join(changes[:_NAMED_CHANGES])}{more}); "
            "resume it with what it had, or use a new --workdir"
        )


def find_changes(workdir: Workdir, config: ConfigDict, split: Mapping[str, Any] | None) -> list[str]:
    """How the config, or else the images, differ from those of the run in `workdir`."""
    stored = files.read_json(workdir.run, "run")["config"]
    # The default contrast of release 0.3.0 and earlier, which had no `train.optimizer`, was "spread".
    is_old_default = "optimizer" not in stored["train"] and stored.get("input", {}).get("contrast") == "spread"
    # A run behaves as the default in each field that is newer than it. Only the contrast's default has changed.
    defaults = settings.flatten(settings.read("base"))
    del defaults["input.contrast"]
    fields = {name: value for name, value in defaults.items() if value != {}} | settings.flatten(stored)
    if is_old_default and config.input.contrast == "auto":
        del fields["input.contrast"]
    changes = settings.differences(fields, config)
    if changes or not split or not workdir.split.exists():
        return changes
    before, after = (
        {row["name"]: row for row in own["images"]} for own in (files.read_json(workdir.split, "split"), split)
    )
    changes += [f"{name} is gone" for name in before if name not in after]
    changes += [f"{name} is new" for name in after if name not in before]
    for key, verb in _IMAGE_CHANGES.items():
        changes += [f"{name} {verb}" for name in after if name in before and before[name][key] != after[name][key]]
    return changes
