"""Recognises the public sets by their file names, and knows their usual labels, splits and subjects."""

import dataclasses
import re
from collections.abc import Collection, Iterable
from typing import NamedTuple

from rsnet.data import naming
from rsnet.data.samples import Sample


class PublicSet(NamedTuple):
    name: str
    stems: str  # A pattern that all its photos' stems match, in lower case.
    # Such names could be anyone's, so this pattern must also occur in the path of a photo or of a label.
    paths: str
    labels: str = ""  # What the paths of its usual labels hold, where it has several kinds.
    is_fundus: bool = False
    has_groups: bool = False  # Whether several photos share the `subject` in their stems.
    last_training_subject: int = 0  # For a set whose split goes by number.
    value: int = 0  # The foreground, in label files that number all the regions of a photo.
    has_unlabelled: bool = False  # Whether it is published with photos that have no label.


_KNOWN = (
    PublicSet("DRIVE", r"(?P<subject>\d\d)_(training|test)", r"_manual[12]\.|/drive/", "_manual1.", is_fundus=True),
    PublicSet("STARE", r"im(?P<subject>\d{4})", r"\.(ah|vk)\.", ".ah.", is_fundus=True, has_unlabelled=True),
    PublicSet(
        "CHASE_DB1",
        r"image_(?P<subject>\d\d)[lr]",
        r"_(1st|2nd)ho\.|chase",
        "_1stho.",
        is_fundus=True,
        has_groups=True,
        last_training_subject=4,
    ),
    PublicSet(
        "HRF",
        r"(?P<subject>\d\d)_(h|g|dr)",
        r"manual1/|avmanual|hrf",
        "manual1/",
        is_fundus=True,
        last_training_subject=5,
    ),
    PublicSet("FIVES", r"(?P<subject>\d{1,3})_[adgn]", "truth/", is_fundus=True),
    PublicSet("DeepCrack", r"(?P<subject>.+?)(-\d+)*", r"_lab/11\d{3}", has_groups=True),
    PublicSet(
        "CFD",
        r"(?P<subject>[0-3]\d\d)",
        r"groundtruth/\d{3}\.mat .*image/\d{3}\.jpg",
        "groundtruth/",
        value=2,
        has_unlabelled=True,
    ),
    # The frames of one section of a highway follow each other closely.
    PublicSet("Roads", r"\d+_[a-z]{2}_\d{3}_(?P<subject>\w+?)_\d+_raw", r"_(crack|pothole|lane)\.", has_groups=True),
    PublicSet("Masonry", r"(?P<subject>[a-z]_\d+)_\d+", r"crack_detection_\d+_|masonry", has_groups=True),
)
NAMES = tuple(known.name for known in _KNOWN)
FUNDUS_SETS = tuple(known.name for known in _KNOWN if known.is_fundus)


def recognise(stems: Collection[str], paths: Iterable[str]) -> PublicSet | None:
    """The public set that has photos with these stems, and these paths among its photos and labels."""
    fitting = [known for known in _KNOWN if all(re.fullmatch(known.stems, naming.fold(stem)) for stem in stems)]
    text = "\n".join(paths).lower()
    return next((known for known in fitting if re.search(known.paths, text)), None)


def complete(sample: Sample, stem: str, known: PublicSet) -> Sample:
    """Adds the set's name, and the split and subject that the photo's stem gives."""
    subject = re.fullmatch(known.stems, naming.fold(stem))["subject"]  # type: ignore[index]
    split = sample.split
    if split is None and known.last_training_subject:
        split = "train" if int(subject) <= known.last_training_subject else "test"
    group = f"{known.name}/{subject}" if known.has_groups else sample.group
    return dataclasses.replace(sample, source=known.name, split=split, group=group)
