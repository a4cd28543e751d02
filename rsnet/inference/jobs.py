"""Chooses the names of each photo's outputs, so that they never take the place of another photo's."""

import bisect
import dataclasses
import itertools
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from etils import epath

from rsnet.data import naming
from rsnet.errors import RsnetError
from rsnet.runtime import files, outputs

log = logging.getLogger(__name__)
_NOT_IN_FILE_NAMES = re.compile(r'[\x00-\x1f/\\:*?"<>|%]')


class Output(NamedTuple):
    ending: str  # What follows the photo's stem in the file's name.
    role: str


OVERLAY, LABELME = Output("_overlay.jpg", "picture"), Output(".json", "prediction")


def for_classes(classes: Sequence[str], word: str, role: str) -> list[Output]:
    """An output for each class, such as `_artery_mask.png`. A single class goes unnamed."""
    if len(classes) < 2:
        return [Output(f"_{word}.png", role)]
    safe = (_NOT_IN_FILE_NAMES.sub(lambda match: f"%{ord(match[0]):02X}", name) for name in classes)
    return [Output(f"_{name}_{word}.png", role) for name in safe]


class Job(NamedTuple):
    photo: epath.Path
    fov: epath.Path | None
    stem: str
    earlier: Mapping[str, str]  # The role of each file that an earlier run wrote for this photo under this stem.


def source_of(photo: epath.Path, content: bytes) -> tuple[str, ...]:
    """A photo is the same one if it has been edited in place, and also if it has been moved."""
    return str(files.absolute(photo)), outputs.digest(content)


@dataclasses.dataclass
class _Folder:
    path: epath.Path
    names: list[str]  # Sorted.
    wanted: Sequence[Output]

    def earlier(self, photo: epath.Path, stem: str) -> dict[str, str] | None:
        """The roles of the photo's outputs under this stem, or None if some of them were made from another source."""
        span = slice(*(bisect.bisect_left(self.names, stem + mark) for mark in (".", "`")))  # This holds "." and "_".
        candidates = [name for name in self.names[span] if name[len(stem)] in "._"]
        planned = {stem + output.ending for output in self.wanted}
        records = {
            name: record
            for name in candidates
            if (record := outputs.record_of(self.path / name))
            and (name in planned or record.details.get("stem") == stem)
        }
        # The photo is read only if its path does not settle the matter.
        unsure = [record for record in records.values() if not record.is_from([str(files.absolute(photo))])]
        source = source_of(photo, files.read_bytes(photo)) if unsure else ()
        is_own = all(record.is_from(source) for record in unsure)
        return {name: record.role for name, record in records.items()} if is_own else None


def _other_stems(photo: epath.Path) -> Iterator[str]:
    folder, stem = files.absolute(photo.parent).name, naming.stem(photo.name)
    return itertools.chain([f"{folder}_{stem}"], (f"{folder}-{number}_{stem}" for number in itertools.count(2)))


def plan(
    photos: Sequence[epath.Path], fovs: Mapping[epath.Path, epath.Path], out: epath.Path, wanted: Sequence[Output]
) -> tuple[list[Job], list[str]]:
    """Gives each photo its own stem or, if another photo has that one in `out`, a stem with its folder's name in front.

    Args:
        photos: The photos.
        fovs: The field of view's file, for those that have one.
        out: The folder for the outputs.
        wanted: The outputs that each photo is to get.

    Returns:
        The jobs, and the problems with the photos that get none.
    """
    folder = _Folder(out, sorted(files.names_in(out)), wanted)
    stems = naming.output_stems([str(photo) for photo in photos])
    looks = files.map_ahead(lambda item: folder.earlier(*item), zip(photos, stems, strict=True))
    jobs, problems, claimed = [], [], set[str]()
    first_choices = {naming.fold(stem) for stem in stems}

    def names(stem: str) -> set[str]:
        return {naming.fold(stem + output.ending) for output in wanted}

    for photo, first_choice, earlier in zip(photos, stems, looks, strict=True):
        if isinstance(earlier, RsnetError):
            problems.append(str(earlier))
            continue
        stem, others = first_choice, (other for other in _other_stems(photo) if naming.fold(other) not in first_choices)
        while earlier is None or names(stem) & claimed:
            stem = next(others)
            earlier = folder.earlier(photo, stem)
        if stem != first_choice:
            log.warning(
                "%s: another photo's outputs are called %s, so this one's are called %s", photo, first_choice, stem
            )
        claimed |= names(stem)
        jobs.append(Job(photo, fovs.get(photo), stem, earlier))
    return jobs, problems
