"""The one check of where images come from: which belong to one subject, and which a model has learnt from.

A model remembers its images by marks, which are short strings that hold no name and no picture:

- the digest of a photo's pixels, which is all that version 1 models have;
- `group:<hash>`, for the subject or source photo that the data set names;
- `code:<base64>`, which also matches recompressed, resized, flipped and turned copies (see `duplicates`).
"""

import base64
import collections
import hashlib
import logging
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from rsnet.data import duplicates
from rsnet.errors import RsnetError, unknown

if TYPE_CHECKING:
    from rsnet.data.dataset import Dataset
    from rsnet.data.splits import Split

log = logging.getLogger(__name__)
# A model's record. "train", "val", "test" and "unused" hold the digests of its data. "marks" holds the other marks of
# the images that it was trained or validated on, and "inherited" all marks of a model that it was fine-tuned from.
Seen = Mapping[str, Sequence[str]]
SPLITS = ("test", "val", "train", "all")
_HELD_OUT = ("test", "unused")
_CODE, _GROUP, _COPY_OF = "code:", "group:", "photo:"
_NAMED = 3


def group_for_copies(dataset: "Dataset", index: int) -> str:
    """The group to give an image that is made from this one, so that the two count as one subject anywhere."""
    return dataset.samples[index].group or _COPY_OF + dataset.facts[index].digest


def _exact_marks(dataset: "Dataset", index: int) -> list[str]:
    """The image's digest, then its group's mark if it has a group."""
    digest, group = dataset.facts[index].digest, dataset.samples[index].group
    if not group:
        return [digest]
    if group.startswith(_COPY_OF):
        return [digest, group.removeprefix(_COPY_OF)]
    return [digest, _GROUP + hashlib.sha256(group.encode(errors="surrogateescape")).hexdigest()[:16]]


def subjects(dataset: "Dataset") -> list[int]:
    """For each image, the lowest index among those of its subject: its group, its copies, and theirs in turn."""
    from scipy.cluster.hierarchy import DisjointSet

    joined = DisjointSet(range(len(dataset)))
    first: dict[str, int] = {}
    for index in range(len(dataset)):
        for mark in _exact_marks(dataset, index):
            joined.merge(index, first.setdefault(mark, index))
    for a, b in dataset.near_duplicates:
        joined.merge(a, b)
    lowest: dict[int, int] = {}
    return [lowest.setdefault(joined[index], index) for index in range(len(dataset))]


def subjects_of(dataset: "Dataset", names: Iterable[str]) -> list[int]:
    """The subject of each named image."""
    by_name = {sample.name: subject for sample, subject in zip(dataset.samples, subjects(dataset), strict=True)}
    return [by_name[name] for name in names]


def relatives(dataset: "Dataset", indices: Collection[int]) -> set[int]:
    """The images that share a subject with any of the given ones, which are among them."""
    subject = subjects(dataset)
    wanted = {subject[index] for index in indices}
    return {index for index in range(len(dataset)) if subject[index] in wanted}


def recognise(dataset: "Dataset", marks: Collection[str]) -> set[int]:
    """The images of every subject that one of the marks points to."""
    known = set(marks)
    found = {index for index in range(len(dataset)) if not known.isdisjoint(_exact_marks(dataset, index))}
    codes = b"".join(base64.b64decode(mark.removeprefix(_CODE)) for mark in sorted(known) if mark.startswith(_CODE))
    others = [index for index in range(len(dataset)) if index not in found]
    if codes and others:
        words = np.frombuffer(codes, "<u4").reshape(-1, duplicates.CODE_WORDS)
        found |= {others[row] for row, _ in duplicates.matches([dataset.facts[i].signature for i in others], words)}
    return relatives(dataset, found) if found else found


def describe_split(dataset: "Dataset", split: "Split") -> dict[str, Any]:
    """What a run stores in `split.json`: each image's name, split, digests and marks."""

    def describe(index: int, name: str) -> dict[str, Any]:
        facts = dataset.facts[index]
        codes = [_CODE + base64.b64encode(code.tobytes()).decode() for code in duplicates.codes(facts.signature)]
        return {
            "name": dataset.samples[index].name,
            "split": name,
            "digest": facts.digest,
            "label_digest": facts.label_digest,
            "marks": _exact_marks(dataset, index)[1:] + codes,
        }

    used = {index for indices in split for index in indices}
    return {
        "images": [describe(index, name) for name, indices in split._asdict().items() for index in indices],
        "unused": [facts.digest for index, facts in enumerate(dataset.facts) if index not in used],
    }


def seen_images(described: Mapping[str, Any], inherited: Sequence[str] = ()) -> dict[str, list[str]]:
    """A model's record, from its run's `split.json`. File names stay behind, since they can identify patients.

    Args:
        described: What `describe_split` gave, in any version.
        inherited: What `learnt_from` gave for the models that this one was fine-tuned or distilled from.
    """
    rows = described["images"]
    seen = {name: [row["digest"] for row in rows if row["split"] == name] for name in ("train", "val", "test")}
    marks = {mark for row in rows if row["split"] != "test" for mark in row.get("marks", ())}
    return seen | {"unused": list(described.get("unused", ())), "marks": sorted(marks), "inherited": list(inherited)}


def learnt_from(seen: Seen) -> list[str]:
    """The marks of all that a model, or one that it was fine-tuned from, was trained or validated on."""
    return sorted({mark for name, marks in seen.items() if name not in _HELD_OUT for mark in marks})


def combine(records: Sequence[Seen]) -> dict[str, list[str]]:
    """An ensemble's record. It has learnt from what any member has, and holds out what all members do."""
    names = dict.fromkeys(name for seen in records for name in seen)
    combined = {name: sorted({mark for seen in records for mark in seen.get(name, ())}) for name in names}
    held_out = set.intersection(*(set(seen.get("test", ())) for seen in records))
    return combined | {"test": [digest for digest in records[0].get("test", ()) if digest in held_out]}


class Selection(NamedTuple):
    """Indices into a data set."""

    scored: list[int]
    left_out: list[int]  # Test images of subjects that the model has learnt from.
    overlaps: list[int]  # Scored images of subjects that it has learnt from.

    def counts(self) -> dict[str, int]:
        return {"left_out": len(self.left_out), "overlaps": len(self.overlaps)}


def hold_out(dataset: "Dataset", indices: Sequence[int], seen: Seen) -> Selection:
    """Leaves out the test images whose subject a model has learnt from.

    A set's published split stays as it is, so that scores can be set beside published ones: where the publisher put
    one subject on both sides, its test images are scored, and counted as overlaps.
    """
    marks = set(learnt_from(seen))
    learnt = recognise(dataset, marks).intersection(indices)
    if not learnt:
        return Selection(list(indices), [], [])
    published = [index for index, sample in enumerate(dataset.samples) if sample.split in ("train", "val")]
    # A test photo that the model has itself been trained on is the publisher's overlap only if it is on both sides.
    trained_on = marks - {dataset.facts[index].digest for index in published}
    overlaps = {
        index
        for index in learnt & relatives(dataset, published)
        if dataset.samples[index].split == "test" and dataset.facts[index].digest not in trained_on
    }
    left_out = learnt - overlaps
    return Selection([index for index in indices if index not in left_out], sorted(left_out), sorted(overlaps))


def select(dataset: "Dataset", seen: Seen, split: str) -> Selection:
    """The images to score a model on.

    On the model's own data a split is the one that it was trained with, and the test split gains the images that were
    added since. On other data it is the set's own, and a set without splits is all test images.

    Args:
        dataset: The data.
        seen: The model's record.
        split: test, val, train or all. Only the test split leaves out what the model has learnt from.
    """
    if split not in SPLITS:
        raise unknown("split", split, SPLITS)
    indices = list(range(len(dataset))) if split == "all" else _own_split(dataset, seen, split)
    if not indices:
        is_unsplit = split == "test" and not any(sample.split for sample in dataset.samples)
        indices = [index for index, sample in enumerate(dataset.samples) if is_unsplit or sample.split == split]
    if not indices:
        raise RsnetError(f"the data has no {split} images; choose another --split")
    if split != "test":
        return Selection(indices, [], sorted(recognise(dataset, learnt_from(seen)).intersection(indices)))
    return hold_out(dataset, indices, seen)


def _own_split(dataset: "Dataset", seen: Seen, split: str) -> list[int]:
    """The images of the model's own split, or none if this is not its data."""
    wanted, chosen = collections.Counter(seen.get(split, ())), []
    # Of a photo that is in the set twice, the one that is published in this split comes first.
    for index in sorted(range(len(dataset)), key=lambda index: dataset.samples[index].split != split):
        if wanted[dataset.facts[index].digest] > 0:
            wanted[dataset.facts[index].digest] -= 1
            chosen.append(index)
    if not chosen:
        return []
    if missing := wanted.total():
        log.warning("%d of the model's %d %s images are not in this data", missing, missing + len(chosen), split)
    recorded = {digest for name in ("train", "val", *_HELD_OUT) for digest in seen.get(name, ())}
    added = [index for index, facts in enumerate(dataset.facts) if facts.digest not in recorded]
    joining = {index for index in added if split == "test" and dataset.samples[index].split in ("test", None)}
    _warn(dataset, sorted(joining), "are new since training, and are scored as test images")
    others = [index for index in added if index not in joining]
    _warn(dataset, others, f"are new since training, but no {split} images; --split all scores them too")
    return sorted([*chosen, *joining])


def announce(dataset: "Dataset", selection: Selection, models: str = "the model") -> None:
    """Names the images that are left out or overlap, and refuses a selection that is empty."""
    learnt = f"are photos, copies or subjects that {models} was trained or validated on"
    if not selection.scored:
        raise RsnetError(
            f"the data has no test images that {models} has not seen: all {len(selection.left_out)} {learnt}."
            " Use other data, or --split all to score them anyway"
        )
    _warn(dataset, selection.left_out, f"{learnt}, and are left out")
    _warn(dataset, selection.overlaps, f"{learnt}; they are scored, and counted as overlaps")


def warn_of_overlaps(dataset: "Dataset", split: "Split", inherited: Collection[str] = ()) -> None:
    """Before training, names the held-out images that are not new to the model."""
    held_out = {*split.val, *split.test}
    shared = relatives(dataset, split.train) & held_out
    _warn(dataset, sorted(shared), "are held out by the set's own split, but share a subject with training images")
    learnt = recognise(dataset, inherited) & held_out - shared
    _warn(dataset, sorted(learnt), "are held out, but known to the model that is fine-tuned; no test score counts them")


def _warn(dataset: "Dataset", indices: Sequence[int], finding: str) -> None:
    if indices:
        names = [dataset.samples[index].name for index in indices[:_NAMED]] + ["..."] * (len(indices) > _NAMED)
        log.warning("%d of the images (%s) %s", len(indices), ", ".join(names), finding)
