"""Assigns images to train, val and test, keeping each subject and its near-duplicates together."""

from typing import NamedTuple

import numpy as np
from etils import epath

from rsnet.data.dataset import Dataset
from rsnet.data.provenance import subjects
from rsnet.errors import RsnetError
from rsnet.runtime import files

_DEFAULT_FOLDS = 5


class Split(NamedTuple):
    """Indices into a data set."""

    train: list[int]
    val: list[int]
    test: list[int]


def make_split(
    dataset: Dataset,
    folds: int = 0,
    fold: int = 0,
    val_fraction: float = 0.15,
    seed: int = 0,
    fold_train_only: bool = False,
) -> Split:
    """Splits a data set, without parting the images of one subject.

    Args:
        dataset: The images.
        folds: The number of cross-validation folds over all images. 0 keeps the set's own split and fills in what
            it lacks.
        fold: The fold to hold out, counted from 0.
        val_fraction: The share of the training subjects to validate on, if the set names no validation images.
        seed: Decides which subjects go where.
        fold_train_only: Keeps the set's own test images out of the folds.
    """
    subject = subjects(dataset)
    given = [None if folds else sample.split for sample in dataset.samples]
    test, val = ([i for i, split in enumerate(given) if split == name] for name in ("test", "val"))
    free = [i for i, split in enumerate(given) if split in ("train", None)]
    if folds and fold_train_only:
        free = [i for i in free if dataset.samples[i].split != "test"]
    # Ordered by content, so that folds do not depend on how the files are named or listed.
    members: dict[int, list[int]] = {}
    for index in sorted(free, key=lambda i: dataset.facts[i].digest):
        members.setdefault(subject[index], []).append(index)
    groups = list(members.values())
    np.random.default_rng(seed).shuffle(groups)  # type: ignore[arg-type]

    if not (test or val):
        count = folds or min(_DEFAULT_FOLDS, len(groups))
        if not fold < count <= len(groups):
            raise RsnetError(f"cannot hold out fold {fold} (counted from 0) of {count}, from {len(groups)} subjects")
        parts: list[list[list[int]]] = [[] for _ in range(count)]
        for group in sorted(groups, key=len, reverse=True):
            min(parts, key=lambda part: sum(map(len, part))).append(group)
        if folds or len(groups) >= 3:
            test = [index for group in parts[fold] for index in group]
            groups = [group for part in parts[fold + 1 :] + parts[:fold] for group in part]
            np.random.default_rng([seed, fold]).shuffle(groups)  # type: ignore[arg-type]
    if not val and val_fraction and len(groups) > 1:
        count = min(max(round(val_fraction * len(groups)), 1), len(groups) - 1)
        val, groups = [index for group in groups[:count] for index in group], groups[count:]
    train = [index for group in groups for index in group]
    if not train:
        raise RsnetError(
            "there are no training images; to train on a test-only set, cross-validate with --config.data.folds=5"
        )
    return Split(train, sorted(val), sorted(test))


def keep_stored(dataset: Dataset, split: Split, record: epath.Path) -> Split:
    """The split in a version 1 run's `split.json` if it has the same images, and else `split`.

    Version 1 knew fewer copies and subjects, so it may have split the same images in another way. Its runs resume as
    they began, and the test images that this leaks are left out of their scores.
    """
    stored = files.read_json(record, "split") if record.exists() else None
    index_of = {dataset.samples[index].name: index for indices in split for index in indices}
    if not stored or stored["version"] > 1 or index_of.keys() != {row["name"] for row in stored["images"]}:
        return split
    return Split(
        *([index_of[row["name"]] for row in stored["images"] if row["split"] == name] for name in Split._fields)
    )
