"""What a data set's files are, before any is decoded."""

import dataclasses

from rsnet.data import formats
from rsnet.data.options import DataOptions

SPLITS = ("train", "val", "test")
SPLIT_WORDS = {
    **dict.fromkeys(("train", "training", "trainval", "tr"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing", "ts", "holdout", "heldout", "eval", "evaluation"), "test"),
}


@dataclasses.dataclass(frozen=True)
class Sample:
    name: str  # Unique in its set.
    image: formats.Source
    label: formats.Source
    fov: formats.Source | None = None
    split: str | None = None  # As published.
    group: str | None = None  # The subject or source photo, where several samples share one.
    source: str = ""  # The public set that it belongs to, if recognised.


@dataclasses.dataclass
class Listing:
    samples: list[Sample] = dataclasses.field(default_factory=list)
    problems: list[str] = dataclasses.field(default_factory=list)  # These stop training.
    unlabelled: list[str] = dataclasses.field(default_factory=list)  # So do these, unless the user allows them.
    notes: list[str] = dataclasses.field(default_factory=list)
    rule: list[str] = dataclasses.field(default_factory=list)  # How the files were paired, in words.
    options: DataOptions | None = None  # What is left of the options for reading pixels, if some chose between files.
