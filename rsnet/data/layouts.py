"""Turns a folder, a list or a pair of patterns into samples: each photo with its label, its split and its subject."""

import collections
import dataclasses
import shlex
from collections.abc import Sequence

from etils import epath

from rsnet.data import lists, naming, public_sets
from rsnet.data.options import DEFAULT_OPTIONS, DataOptions, Patterns
from rsnet.data.pairing import entries, matching, readings, sources, split_lists, stock
from rsnet.data.pairing.entries import Entry
from rsnet.data.pairing.stock import Stock
from rsnet.data.samples import Listing, Sample
from rsnet.errors import RsnetError, a_few
from rsnet.runtime import files

_FOLDERS_SHOWN = 12


def find_samples(data: files.PathLike | Patterns, options: DataOptions = DEFAULT_OPTIONS) -> Listing:
    """Lists a data set without decoding more than a few of its files.

    Args:
        data: A folder in any layout, a CSV list, `tfds:NAME`, or the photos and the labels as two patterns.
        options: How to read it.

    Returns:
        The samples, the rule that paired them, and what is wrong.

    Raises:
        RsnetError: If the data does not exist, or no photo in it has a label.
    """
    if isinstance(data, Patterns):
        return _pair(stock.of_patterns(data), options, is_explicit=True)
    if str(data).startswith("tfds:"):
        from rsnet.data import tfds_records

        return tfds_records.list_prepared(str(data).removeprefix("tfds:"), options)
    root = files.to_path(data)
    if root.is_dir():
        found = entries.find(root)
        listing = lists.find_list(root, found.paths, options)
        if listing is None:
            return _pair(stock.of_folder(found), options, is_explicit=False)
        split_lists.apply(listing, [path for path in found.paths if not lists.is_list_in(root, path)])
    elif not root.exists():
        raise RsnetError(f"{root}: no such file or folder")
    elif root.suffix.lower() in (".json", ".xml"):
        raise RsnetError(f"{root}: give the folder of its photos too, as in --images PHOTOS --labels {root}")
    else:
        listing, root = lists.read_list(root, options), root.parent
    negatives = _find_negatives(options, root)
    _add_negatives(listing, negatives, root)
    named = {sample.name for sample in listing.samples}
    listing.unlabelled = [
        line for line in listing.unlabelled if line.partition(": ")[2].removesuffix(" has no label") not in named
    ]
    if not (listing.samples or listing.problems):
        raise RsnetError(f"{data}: found no image with a label in the list")
    return listing


def _pair(found: Stock, options: DataOptions, is_explicit: bool) -> Listing:
    listing = Listing(problems=found.problems, notes=found.notes)
    links = matching.match(found.labels, found.photos)
    for link in links:
        if link.label.tool:
            link.label.source.photo, link.label.source.line_width = link.photo.source, options.line_width
    reading = readings.choose(links, found.extras, options, found.inspector, listing, is_explicit)

    negatives = _find_negatives(options, found.root)
    without = [photo for photo in found.photos if photo not in reading.labels and photo not in reading.disputed]
    blank = _backgrounds(without, found, reading, listing)
    blank |= {photo for photo in without if negatives and files.absolute(str(photo)) in negatives}
    for photo in found.photos:
        if photo in reading.labels or photo in blank:
            label = reading.labels[photo] if photo in reading.labels else sources.Empty(photo.source)
            split = photo.split or reading.label_splits.get(photo)
            sample = Sample(
                photo.relative, photo.source, label, reading.fovs.get(photo), split, naming.group_of(photo.relative)
            )
            known = reading.known_sets.get(photo)
            listing.samples.append(public_sets.complete(sample, photo.stem, known) if known else sample)
    _add_negatives(listing, negatives, found.root)
    if not (listing.samples or listing.problems):
        raise RsnetError(_nothing_pairs(found, listing))

    listed = split_lists.apply(listing, found.others)
    _split_by_file_name(listing)
    without = [photo for photo in without if photo not in blank]
    _report_unlabelled(without, reading, listed, options, listing)
    linked = {link.label for link in links} | found.extras
    listing.notes += [f"{label}: has no image" for label in found.labels if label not in linked]
    return listing


def _backgrounds(without: list[Entry], found: Stock, reading: readings.Reading, listing: Listing) -> set[Entry]:
    """In a folder that YOLO labels, a photo without a text file shows nothing. That is YOLO's own rule."""
    folders = {photo.folders for photo, label in reading.labels.items() if getattr(label, "tool", "") == "YOLO"}
    texts = {naming.fold(path.stem) for path in found.others if path.suffix.lower() == ".txt"} if folders else set()
    blank = [photo for photo in without if photo.folders in folders and naming.fold(photo.stem) not in texts]
    if blank:
        listing.notes.append(f"{a_few(blank)}: no text file, which in YOLO means an empty label")
    return set(blank)


def _find_negatives(options: DataOptions, root: epath.Path) -> dict[epath.Path, epath.Path]:
    """The photos that `negatives` names, by their absolute paths. It is looked for in the set first."""
    if not options.negatives:
        return {}
    try:
        found = entries.find(options.negatives if files.is_remote(options.negatives) else root / options.negatives)
    except RsnetError:
        found = entries.find(options.negatives)
    photos = stock.of_folder(found).photos
    if not photos:
        raise RsnetError(f"{options.negatives}: holds no photos to take as negatives")
    return {files.absolute(str(photo)): files.to_path(str(photo)) for photo in photos}


def _add_negatives(listing: Listing, negatives: dict[epath.Path, epath.Path], root: epath.Path) -> None:
    """Adds those that are not samples yet. A photo that has a label keeps it."""
    if not negatives:
        return
    taken = {files.absolute(str(sample.image)) for sample in listing.samples}
    depth = len(entries.common_parts(path.parts[:-1] for path in negatives))
    inside = files.absolute(root)
    for real, path in negatives.items():
        if real not in taken:
            parts = (
                real.relative_to(inside).parts if real.is_relative_to(inside) else ("negatives", *real.parts[depth:])
            )
            entry = Entry.at(path, parts)
            listing.samples.append(Sample(entry.relative, path, sources.Empty(path), split=entry.split))
    count = sum(isinstance(sample.label, sources.Empty) for sample in listing.samples)
    listing.rule.append(f"negatives, whose labels are empty ({count})")


def _split_by_file_name(listing: Listing) -> None:
    """Honours names such as `train_01.png` beside `test_01.png`, if every photo has one."""
    if any(sample.split for sample in listing.samples):
        return
    splits = [naming.mentioned_split(naming.stem(sample.name.rpartition("/")[2])) for sample in listing.samples]
    if all(splits) and len(set(splits)) > 1:
        listing.samples = [
            dataclasses.replace(s, split=split) for s, split in zip(listing.samples, splits, strict=True)
        ]
        listing.rule.append("splits from the names of the files")


def _report_unlabelled(
    without: list[Entry], reading: readings.Reading, listed: set[str], options: DataOptions, listing: Listing
) -> None:
    """A photo without a label stops training, unless the set is meant to have it."""
    labelled = {photo.folders for photo in (*reading.labels, *reading.disputed)}
    partial = {photo.folders: known.name for photo, known in reading.known_sets.items() if known.has_unlabelled}
    expected = collections.defaultdict(list)
    for photo in without:
        if photo.split == "test" and photo.folders not in labelled:
            expected["these test images have no labels"].append(photo)
        elif photo.folders in partial:
            expected[f"{partial[photo.folders]} publishes no labels for these"].append(photo)
        elif listed and naming.fold(photo.stem) not in listed:
            expected["these have no labels and are in no list of a split"].append(photo)
        else:
            listing.unlabelled.append(f"{photo}: has no label")
    listing.notes += [f"{a_few(photos)}: {why}, and are left out" for why, photos in expected.items()]
    if listing.unlabelled and not options.skip_unlabelled:
        listing.unlabelled[-1] += (
            ". Leave such photos out with --skip-unlabelled (in a config, data.skip_unlabelled) or, if they show"
            " nothing, name them with --negatives"
        )


def _nothing_pairs(found: Stock, listing: Listing) -> str:
    """Says what each folder holds, and what to try."""
    contents = collections.defaultdict(list)
    for kind, members in (("photos", found.photos), ("masks", found.labels)):
        for entry in members:
            contents["/".join(entry.folders), f"{entry.tool} labels" if entry.tool else kind].append(entry.name)
    for path in found.others:
        folder = "/".join(path.parts[len(found.root.parts) : -1])
        contents[folder, "other files"].append(path.name)
    largest = sorted(contents.items(), key=lambda item: -len(item[1]))[:_FOLDERS_SHOWN]
    lines = [
        f"{folder or '.'}/: {len(names)} {kind}, such as {', '.join(names[:2])}" for (folder, kind), names in largest
    ]
    lines += [f"and {len(contents) - len(largest)} more"] if len(contents) > len(largest) else []
    photos, labels = (_main_folder(found.root, members) for members in (found.photos, found.labels))
    if found.photos and found.labels and not listing.notes:
        advice = (
            "The names of the photos and the masks do not correspond. Rename them, or write a CSV list with the columns"
            " image and mask, and try: rsnet check list.csv"
        )
    else:
        advice = f"Say where they are, as folders or quoted patterns: rsnet check --images {photos or 'PHOTOS'}"
        advice += f" --labels {labels if labels and not listing.notes else 'LABELS'}"
    head = f"{found.root}: found no image with a label. " + ("It holds:" if lines else "It is empty.")
    return "\n  ".join([head, *sorted(lines), *listing.notes[:5], advice])


def _main_folder(root: epath.Path, members: Sequence[Entry]) -> str:
    return shlex.quote(str(root.joinpath(*entries.common_parts(one.folders for one in members)))) if members else ""
