"""Takes stock of a set's files before they are paired: which are photos, which labels, and which neither."""

import collections
import dataclasses
import itertools
import re
from collections.abc import Iterable, Sequence

import numpy as np
from etils import epath

from rsnet.data import images, naming
from rsnet.data.annotations import reading
from rsnet.data.options import Patterns
from rsnet.data.pairing import entries, matching, sources
from rsnet.data.pairing.contents import Inspector, few, is_named_mask
from rsnet.data.pairing.entries import Entry, Found
from rsnet.errors import RsnetError, a_few
from rsnet.runtime import files

_REGION_WORDS = naming.FOV_WORDS | {"mask"}
_OUTPUT_WORDS = naming.PICTURE_WORDS | naming.PROBABILITY_WORDS | naming.PREDICTION_WORDS
_CHANNEL = re.compile(r"(.+)_(00\d\d)")


@dataclasses.dataclass
class Stock:
    root: epath.Path
    photos: list[Entry] = dataclasses.field(default_factory=list)
    labels: list[Entry] = dataclasses.field(default_factory=list)  # Masks of any kind, and annotations.
    extras: set[Entry] = dataclasses.field(default_factory=set)  # Those of `labels` that can only be fields of view.
    others: list[epath.Path] = dataclasses.field(default_factory=list)  # The files that hold no pixels.
    problems: list[str] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)
    inspector: Inspector = dataclasses.field(default_factory=Inspector)


def of_folder(found: Found) -> Stock:
    stock = Stock(found.base)
    if found.own:
        examples = a_few(list(found.own))
        stock.notes.append(f"{examples}: rsnet's own unedited output, which is no label unless --labels names it")
    paths = [path for path in found.paths if path not in found.own]
    pictures = _without_outputs([Entry.at(p, _parts(p, stock.root)) for p in paths if entries.is_image(p)], stock)
    stock.photos, stock.labels = tell_apart(pictures, stock.inspector)
    stock.others = [path for path in paths if not entries.is_image(path)]
    return _completed(stock, stock.others)


def of_patterns(patterns: Patterns) -> Stock:
    """The user's word counts for which files are labels, also if rsnet wrote them. Content sorts out mixed folders."""
    photos, labels = entries.find(patterns.images), entries.find(patterns.labels)
    stock = Stock(_shared_root(photos.base, labels.base))
    known: dict[tuple[str, ...], Entry] = {}

    def as_entries(paths: Iterable[epath.Path], base: epath.Path) -> list[Entry]:
        """The same file is the same entry, also if one argument is absolute and the other is not."""
        # Folders far above an argument, such as `/home/dev`, say nothing about splits.
        above = max(len(_parts(base / "_", stock.root)) - 3, 0)
        found = []
        for path in filter(entries.is_image, paths):
            parts = _parts(path, stock.root)
            entry = dataclasses.replace(Entry.at(path, parts), split=Entry.at(path, parts[above:] or parts).split)
            found.append(known.setdefault(parts, entry))
        return found

    label_paths = [path for path in labels.paths if labels.own.get(path, "prediction") == "prediction"]
    given = dict.fromkeys(as_entries(label_paths, labels.base))
    photo_paths = [path for path in photos.paths if path not in photos.own]
    pictures = _without_outputs(as_entries(photo_paths, photos.base), stock)
    # A narrower pattern among the photos names the labels, whatever its files look like.
    pictures = [entry for entry in pictures if entry not in given] if set(pictures) - set(given) else pictures
    stock.photos = tell_apart(pictures, stock.inspector)[0] or pictures
    taken = set(stock.photos)
    offered = [entry for entry in given if entry not in taken]
    stock.labels = tell_apart(offered, stock.inspector)[1] or offered

    beside = _beside(photo_paths, photos.base)
    nearby = pictures + as_entries([path for path in beside.paths if path not in beside.own], photos.base)
    extras = [entry for entry in dict.fromkeys(nearby) if entry not in given and entry not in taken]
    stock.extras, stock.labels = set(extras), stock.labels + extras
    documents = [path for path in label_paths if not entries.is_image(path)]
    stock.others = [
        path for path in dict.fromkeys(documents + photo_paths + beside.paths) if not entries.is_image(path)
    ]
    return _completed(stock, documents)


def tell_apart(pictures: Sequence[Entry], inspector: Inspector) -> tuple[list[Entry], list[Entry]]:
    """The photos and the masks."""
    masks = inspector.masks_among(pictures)
    # Drawn or very dark photos can look like masks, and soft masks like photos. Names then settle it.
    with_photos = {entry.folders for entry in pictures if entry not in masks}
    masks -= {entry for entry in masks if entry.folders not in with_photos and is_named_mask(entry) is False}
    named = {entry for entry in pictures if is_named_mask(entry)}
    if len(masks) in (0, len(pictures)) and 0 < len(named) < len(pictures):
        rest = [entry for entry in pictures if entry not in named]
        if matching.match([entry for entry in pictures if entry in named], rest):
            masks = named
    return [entry for entry in pictures if entry not in masks], [entry for entry in pictures if entry in masks]


def _parts(path: epath.Path, root: epath.Path) -> tuple[str, ...]:
    if path.parts[: len(root.parts)] != root.parts or (not root.parts and path.is_absolute()):
        path, root = files.absolute(path.parent) / path.name, files.absolute(root)
    return path.parts[len(entries.common_parts([path.parts, root.parts])) :]


def _shared_root(first: epath.Path, second: epath.Path) -> epath.Path:
    """The folder that `--data` would name, so that the samples get the same names and keep their splits."""
    if first.is_absolute() != second.is_absolute() or ".." in first.parts + second.parts:
        first, second = files.absolute(first), files.absolute(second)
    depth = len(entries.common_parts([first.parts, second.parts]))
    root = [first, *first.parents][min(len(first.parts) - depth, len(first.parents))]
    if naming.folder_split(root.name):  # A lone folder called `test` is more likely someone's trial than a split.
        splits = {naming.folder_split(path.name) for path in files.glob(root.parent, "*")}
        return root.parent if len(splits - {None}) > 1 else root
    return root


def _beside(photo_paths: list[epath.Path], base: epath.Path) -> Found:
    """The files near the photos that may be their fields of view or the lists of their splits."""
    folders = dict.fromkeys([base, *(path.parent for path in photo_paths)])
    above = [folder.parent for folder in folders]
    above += [folder.parent.parent for folder in folders if any(map(naming.folder_split, folder.parts[-2:]))]
    paths = []
    for folder in dict.fromkeys([*folders, *above]):
        for path in files.glob(folder, "*"):
            is_region = naming.has_word(path.name, _REGION_WORDS)
            if entries.is_image(path):
                paths += [path] if is_region and folder in folders else []
            elif path.suffix:
                paths.append(path)
            elif is_region or naming.squeeze(path.name) in ("imagesets", "splits"):
                paths += files.walk(path)
    return entries.among(base, paths)


def _without_outputs(pictures: list[Entry], stock: Stock) -> list[Entry]:
    """Leaves out files such as `x_overlay.jpg`, `x_pred.png` and `predictions/x.png`, if there is an `x`."""

    def is_suspect(entry: Entry) -> bool:
        last_words = [word for name in entry.folders[-2:] for word in naming.folder_words(name)[-1:]]
        return naming.ends_with(entry.name, _OUTPUT_WORDS) or naming.has_word(" ".join(last_words), _OUTPUT_WORDS)

    suspects = dict.fromkeys(filter(is_suspect, pictures))
    rest = [entry for entry in pictures if entry not in suspects]
    stems = [naming.fold(entry.stem) for entry in rest] if suspects else []
    starts = {stem[: found.start()] for stem in stems for found in re.finditer(r"[\W_]|$", stem)}

    def has_source(entry: Entry) -> bool:
        stem = naming.fold(entry.stem)
        if stem in starts:  # `x_vis.png` with a mask of its own, `x_vis_gt.png`, is a photo after all.
            return not naming.ends_with(entry.name, _OUTPUT_WORDS)
        return re.sub(r"[\W_]+[^\W_]+$", "", stem) in starts

    outputs = list(filter(has_source, suspects))
    if outputs:
        stock.notes.append(f"{a_few(outputs)}: left out, being named as predictions or pictures")
    left_out = set(outputs)
    return [entry for entry in pictures if entry not in left_out]


def _completed(stock: Stock, documents: list[epath.Path]) -> Stock:
    _add_annotations(stock, documents)
    if not stock.labels and stock.photos and all(map(_holds_its_label, few(stock.photos))):
        stock.labels = [dataclasses.replace(photo) for photo in stock.photos]
    stock.photos = _with_channels_stacked(stock.photos, stock.labels)
    _add_mentioned_splits(stock)
    return stock


def _holds_its_label(photo: Entry) -> bool:
    """Whether the file is an archive of arrays with both a photo and a label."""
    if photo.extension not in (".npz", ".mat"):
        return False
    try:
        as_photo, as_label = (images.decode(photo.source, is_label).pixels for is_label in (False, True))
        return not np.array_equal(as_photo, as_label)
    except RsnetError:
        return False


def _add_annotations(stock: Stock, documents: list[epath.Path]) -> None:
    """An annotation stands where a mask of its photo's name would. A file of many acts as a folder of them."""
    stems = {naming.fold(photo.stem) for photo in stock.photos}
    found, problems = reading.read_all(documents, stems, stock.others)
    stock.problems += problems
    outlined = {annotation.tool for annotation in found if not annotation.has_only_boxes}
    has_other_labels = bool(outlined) or len(stock.labels) > len(stock.extras)
    boxes = [annotation for annotation in found if has_other_labels and annotation.tool not in outlined]
    if boxes:
        stock.notes.append(f"{a_few(list(dict.fromkeys(one.path for one in boxes)))}: no outlines, so not used")
    for annotation in found:
        if has_other_labels and annotation.tool not in outlined:
            continue
        names = [name.replace("\\", "/").split("/") for name in annotation.photo_names if name]
        stem_of = {name[-1]: _known_stem(name[-1], stems) for name in names}
        name = next((name for name in names if naming.fold(stem_of[name[-1]]) in stems), names[0] if names else [""])
        *folders, own_name = _parts(annotation.path, stock.root)
        parts = [*folders, naming.stem(own_name), *name] if annotation.is_shared else [*folders, own_name]
        entry = Entry.at(annotation, parts, annotation.tool)
        entry.stem = stem_of.get(name[-1], "")
        entry.split = naming.folder_split(annotation.subset) or entry.split
        stock.labels.append(entry)
        if annotation.photo is not None and naming.fold(entry.stem) not in stems:
            stock.photos.append(Entry.at(annotation.photo, parts))


def _known_stem(name: str, stems: set[str]) -> str:
    """The stem in `x.json`, `x.jpg.json`, or a name without any extension."""
    tried = [naming.stem(name), naming.stem(naming.stem(name)), name]
    return next((stem for stem in tried if naming.fold(stem) in stems), tried[0])


def _with_channels_stacked(photos: list[Entry], labels: list[Entry]) -> list[Entry]:
    """Joins nnU-Net's `x_0000.png`, `x_0001.png` and so on into one photo, unless they have labels of their own."""
    label_stems = {label.stem for label in labels}
    channels = collections.defaultdict(list)
    for photo in photos:
        if match := _CHANNEL.fullmatch(photo.stem):
            channels[photo.folders, match[1]].append(photo)
    if label_stems.isdisjoint(case for _, case in channels):
        return photos
    joined = set()
    for (_, case), own in channels.items():
        if all(photo.stem == f"{case}_{i:04}" and photo.stem not in label_stems for i, photo in enumerate(own)):
            own[0].stem = case
            if len(own) > 1:
                own[0].source = sources.Channels(tuple(photo.source for photo in own))
                joined.update(own[1:])
    return [photo for photo in photos if photo not in joined]


def _add_mentioned_splits(stock: Stock) -> None:
    """Names such as `crack_train` and `instances_val2017` give splits if the set shows more than one."""
    everything = list(itertools.chain(stock.photos, stock.labels))
    mentioned = {
        entry: next(filter(None, map(naming.mentioned_split, reversed(entry.folders))), None)
        for entry in everything
        if not entry.split
    }
    if len({entry.split or mentioned[entry] for entry in everything} - {None}) > 1:
        for entry, split in mentioned.items():
            entry.split = split
        return
    held_out = {"/".join(entry.folders) for entry in stock.photos if mentioned.get(entry) in ("val", "test")}
    stock.notes += [
        f"{stock.root / folder}: not taken as a split; call the folder `val` or `test` if it is one"
        for folder in sorted(held_out)[:3]
    ]
