"""Applies the files that give photos' splits and subjects: `ImageSets/*.txt`, `splits.json` and tables of metadata."""

import collections
import dataclasses
import json
import re
from collections.abc import Iterator, Sequence

from etils import epath

from rsnet.data import lists, naming
from rsnet.data.samples import Listing, Sample
from rsnet.errors import RsnetError, a_few
from rsnet.runtime import files

_Claim = tuple[str, str | None, str | None]  # A photo's name, its split and its group.


def apply(listing: Listing, paths: Sequence[epath.Path]) -> set[str]:
    """Gives the samples the splits and groups that any of these files state.

    Returns:
        The folded stems of all the photos that the lists of splits name.
    """
    candidates = _lists_among(paths)
    index = _Index(listing.samples if candidates else [])
    stated: dict[int, tuple[str, epath.Path]] = {}
    listed = set()
    for path in candidates:
        if naming.fold(path.stem) in index.stems:
            continue  # It is that photo's label, or a note on it.
        claims, problems = _read(path)
        used = 0
        for name, split, group in claims:
            stem, matches = index.look_up(name, path)
            listed |= {stem} if split else set()
            if len(matches) > 1:
                problems.append(f"{path}: {name} could be {a_few([listing.samples[i].name for i in matches])}")
            for at in matches[:1]:
                if split and stated.setdefault(at, (split, path))[0] != split:
                    problems.append(f"{path}: puts {name} in {split}, but {stated[at][1]} puts it in {stated[at][0]}")
                listing.samples[at] = _with(listing.samples[at], split, group)
                used += 1
        if used:
            what = [word for word, column in (("splits", 1), ("groups", 2)) if any(claim[column] for claim in claims)]
            listing.problems += problems[:10]
            listing.rule += [f"{path}: {' and '.join(what)} ({used})"] if what else []
        elif any(split or group for _, split, group in claims):
            listing.notes.append(f"{path}: names none of the labelled photos, so it gives no splits or groups")
    if stated and (missing := [sample.name for sample in listing.samples if not sample.split]):
        listing.notes.append(f"{a_few(missing)}: in no list of a split, so free to train on")
    return listed if stated else set()


def _with(sample: Sample, split: str | None, group: str | None) -> Sample:
    # A list may take validation photos from a `train` folder, but those in a `test` folder are never trained on.
    split = "test" if sample.split == "test" and split == "train" else split
    return dataclasses.replace(sample, split=split or sample.split, group=group or sample.group)


def _lists_among(paths: Sequence[epath.Path]) -> list[epath.Path]:
    found = [path for path in paths if path.name.lower().endswith((".csv", ".tsv"))]
    found += [path for path in paths if re.fullmatch(r".*splits?.*\.json", path.name.lower())]
    texts = [path for path in paths if path.name.lower().endswith((".txt", ".lst")) and _split_of(path)]
    # Pascal VOC keeps lists for other tasks beside those for segmentation, and `trainval` repeats two others.
    texts = [path for path in texts if path.parent.name.lower() == "segmentation"] or texts
    with_val = {path.parent for path in texts if _split_of(path) == "val"}
    return found + [
        path for path in texts if "trainval" not in naming.squeeze(path.stem) or path.parent not in with_val
    ]


def _split_of(path: epath.Path) -> str | None:
    if re.search(r"\d$", path.stem) and not re.search(r"[a-z]\d{4}$", path.stem):
        return None  # `train_7.txt` is a YOLO label or one fold of several, whereas `train2017.txt` is a list.
    return naming.folder_split(path.stem) or naming.mentioned_split(path.stem)


def _read(path: epath.Path) -> tuple[list[_Claim], list[str]]:
    """What a file states, and what is wrong with it. That matters only if it turns out to be about the photos."""
    try:
        if path.suffix.lower() == ".json":
            return list(_from_json(json.loads(files.read_bytes(path)))), []
        if path.suffix.lower() in (".csv", ".tsv") and (table := lists.read_table(path)):
            return [(row.image, row.split or _split_of(path), row.group) for row in table.rows], table.problems
        split = _split_of(path)
        lines = files.read_bytes(path).decode("utf-8-sig", errors="replace").splitlines() if split else []
        return [(line.strip(), split, None) for line in lines if line.strip()], []
    except (RsnetError, ValueError, RecursionError):
        return [("", _split_of(path), None)], []


def _from_json(content: object) -> Iterator[_Claim]:
    for key, names in content.items() if isinstance(content, dict) else ():
        if isinstance(names, list) and (split := naming.folder_split(key) or naming.mentioned_split(key)):
            yield from ((str(name), split, None) for name in names if isinstance(name, str | int))


class _Index:
    """Finds the samples that a line of a list names."""

    def __init__(self, samples: Sequence[Sample]) -> None:
        self._paths = [naming.fold(str(sample.image)).split("/") for sample in samples]
        self._folders = {tuple(path[:depth]) for path in self._paths for depth in range(len(path))}
        self._by_key = collections.defaultdict(list)
        for at, (*folders, name) in enumerate(self._paths):
            for folder in {"", *folders[-2:]}:
                self._by_key[folder, naming.stem(name)].append(at)
        self.stems = {stem for _, stem in self._by_key}

    def look_up(self, line: str, origin: epath.Path) -> tuple[str, list[int]]:
        """The stem and the samples for a line that holds a stem, a path, or one of them and further fields."""
        # Among several sets, a list speaks only for the nearest.
        home = tuple(naming.fold(str(origin)).split("/"))
        while home not in self._folders and home:
            home = home[:-1]
        for text in (line, re.split(r"[\s,;]", line)[0]):
            *folders, name = naming.fold(text).replace("\\", "/").split("/")
            stem = name if name in self.stems else naming.stem(name)
            options = filter(None, (self._by_key.get((folder, stem)) for folder in ("", *folders[-2:])))
            found = [at for at in min(options, key=len, default=[]) if tuple(self._paths[at][: len(home)]) == home]
            if found:
                shared = [len(set(folders).intersection(self._paths[at])) for at in found]
                most = max(shared)
                return stem, [at for at, count in zip(found, shared, strict=True) if count == most]
        return stem, []
