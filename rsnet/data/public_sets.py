"""Recognises the public sets by their file names, and adds their usual splits and subjects."""

import dataclasses
import re

from etils import epath

from rsnet.data import naming
from rsnet.data.samples import Sample

_STEMS = {
    "DRIVE": r"(?P<subject>\d\d)_(training|test)",
    "STARE": r"im(?P<subject>\d{4})",
    "CHASE_DB1": r"image_(?P<subject>\d\d)[lr]",
    "HRF": r"(?P<subject>\d\d)_(h|g|dr)",
    "FIVES": r"(?P<subject>\d{1,3})_[adgn]",
    "DeepCrack": r"(?P<subject>.+?)(-\d+)*",
}
NAMES = tuple(_STEMS)
FUNDUS_SETS = NAMES[:-1]
_LAST_TRAINING_SUBJECT = {"CHASE_DB1": 4, "HRF": 5}
# Each set's names alone could be anyone's; its label files or folders settle it.
_LABEL_PATHS = {
    "DRIVE": "_manual1.",
    "STARE": ".ah.",
    "CHASE_DB1": "_1stho.",
    "HRF": "manual1/",
    "FIVES": "truth/",
    "DeepCrack": "_lab/",
}


def recognise(samples: list[Sample]) -> list[Sample]:
    """The samples of one folder, completed if they are a public set."""
    stems = [naming.keys(epath.Path(sample.name))[0] for sample in samples]
    for name, pattern in _STEMS.items():
        matches = [match for stem in stems if (match := re.fullmatch(pattern, stem))]
        is_match = len(matches) == len(samples) and all(_LABEL_PATHS[name] in str(s.label).lower() for s in samples)
        if is_match and (name != "DeepCrack" or any(re.match(r"11\d{3}", stem) for stem in stems)):
            return [_complete(sample, name, match["subject"]) for sample, match in zip(samples, matches, strict=True)]
    return samples


def _complete(sample: Sample, name: str, subject: str) -> Sample:
    split = sample.split
    if split is None and name in _LAST_TRAINING_SUBJECT:
        split = "train" if int(subject) <= _LAST_TRAINING_SUBJECT[name] else "test"
    group = f"{name}/{subject}" if name in ("CHASE_DB1", "DeepCrack") else None
    return dataclasses.replace(sample, source=name, split=split, group=group)
