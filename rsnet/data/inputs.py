"""Expands the files, folders and patterns that a command is given. Every file is either kept or named."""

import collections
import logging
import shlex
from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple

from etils import epath

from rsnet.data import naming
from rsnet.data.options import DEFAULT_OPTIONS, DataOptions
from rsnet.data.pairing import entries, matching
from rsnet.data.pairing.contents import JPEG, Inspector, is_named_mask
from rsnet.errors import RsnetError, a_few, raise_all
from rsnet.runtime import files

log = logging.getLogger(__name__)
Kind = Literal["photos", "masks", "predictions"]  # Predictions are masks and probability maps.
_OWN_ROLES_KEPT = {"photos": (), "masks": ("prediction",), "predictions": ("prediction", "probability")}


class Inputs(NamedTuple):
    paths: list[epath.Path]
    passed_over: list[str]  # Lines that name the other files, and say why.
    problems: list[str]  # The arguments that give no file.


class Labels(NamedTuple):
    sources: dict[epath.Path, Any]  # Each label, under the path by whose name it pairs with a prediction.
    options: DataOptions  # Those to read the labels with.
    notes: list[str]


def expand(given: Sequence[files.PathLike], kind: Kind, channels: int = 1) -> Inputs:
    """Finds the images of one kind among files, folders and quoted patterns.

    Args:
        given: A command's arguments. A file that is named directly is always kept.
        kind: What the command works on. Photos and masks are told apart by their pixels.
        channels: How many a photo should have. Of a photo with a file for each, only the first file is listed.

    Returns:
        Each image once, in the order given, and what was left out.
    """
    kept: dict[epath.Path, epath.Path] = {}
    reasons: dict[epath.Path, str] = {}
    problems = []
    for argument in given:
        try:
            found = entries.find(argument)
        except RsnetError as error:
            problems.append(str(error))
            continue
        left_out = {} if found.paths == [files.to_path(argument)] else _unwanted(found, kind)
        if len(left_out) == len(found.paths):
            problems.append(f"{argument}: holds no {kind}")
        reasons |= left_out
        for path in found.paths:
            if path not in left_out:
                kept.setdefault(files.absolute(path), path)
    by_reason = collections.defaultdict(list)
    for path, reason in reasons.items():
        if files.absolute(path) not in kept:
            by_reason[reason, path.parent].append(path.name)
    lines = [f"{folder}: passed over {reason}: {', '.join(names)}" for (reason, folder), names in by_reason.items()]
    further = {other for path in kept.values() for other in channel_files(path, channels)[1:]}
    return Inputs([path for path in kept.values() if path not in further], lines, problems)


def channel_files(first: epath.Path, channels: int) -> tuple[epath.Path, ...]:
    """The files of a photo that nnU-Net stores as `x_0000`, `x_0001` and so on. For any other photo, its one file.

    There must be exactly one file for each channel. Three could also be three photos, so they count as channels only
    in a folder that is named as nnU-Net's are.
    """
    case, mark, extension = first.name.rpartition("_0000.")
    if not mark or channels == 1 or (channels == 3 and not first.parent.name.startswith(("imagesTr", "imagesTs"))):
        return (first,)
    *paths, one_more = (first.parent / f"{case}_{index:04}.{extension}" for index in range(channels + 1))
    return tuple(paths) if all(path.exists() for path in paths) and not one_more.exists() else (first,)


def _unwanted(found: entries.Found, kind: Kind) -> dict[epath.Path, str]:
    """The files to pass over, with the reasons."""
    reasons = {path: "rsnet's own output" for path, role in found.own.items() if role not in _OWN_ROLES_KEPT[kind]}
    for path in found.paths:
        if not entries.is_image(path):
            reasons.setdefault(path, "what is in no known image format")
        elif kind != "photos" and naming.ends_with(path.name, naming.PICTURE_WORDS):
            reasons.setdefault(path, "pictures")
        elif kind == "masks" and is_probability_map(path):
            reasons.setdefault(path, "probability maps")
    pictures = entries.below_common_folder([path for path in found.paths if path not in reasons])
    if kind == "photos":
        return reasons | {entry.source: "masks and pictures of other photos" for entry in _companions(pictures)}
    unsure = [entry for entry in pictures if entry.source not in found.own and not is_probability_map(entry.source)]
    masks = Inspector().masks_among(unsure)
    # Another tool's probabilities can look like a photo, so it takes more than its looks to pass over a file.
    others = [entry for entry in unsure if entry not in masks]
    photos = {link.photo for link in matching.match([one for one in pictures if one in masks], others)}
    likely = {entry for entry in others if is_named_mask(entry) is False or entry.extension in JPEG}
    if len(others) < len(pictures):
        photos |= likely
    return reasons | {entry.source: "photos" for entry in others if entry in photos}


def _companions(pictures: list[entries.Entry]) -> list[entries.Entry]:
    """The masks and overlays whose photos are there too. A folder of JPEGs with unrelated names costs no decoding."""
    stems = {naming.fold(entry.stem) for entry in pictures}
    overlays = [
        entry
        for entry in pictures
        if naming.ends_with(entry.name, naming.PICTURE_WORDS - {"vis"})
        and naming.fold(entry.stem).rpartition("_")[0] in stems
    ]
    suspects = [entry for entry in pictures if entry.extension not in JPEG or is_named_mask(entry)]
    masks = Inspector().masks_among(suspects) if len(pictures) > 1 else set()
    photos = [entry for entry in pictures if entry not in masks]
    return overlays + [link.label for link in matching.match([one for one in suspects if one in masks], photos)]


def is_probability_map(path: epath.Path) -> bool:
    """Whether the file is named as `x_prob.png` is."""
    return naming.ends_with(path.name, naming.PROBABILITY_WORDS)


def pair(
    wanted: Sequence[epath.Path], offered: Iterable[epath.Path], what: str
) -> tuple[dict[epath.Path, epath.Path], list[str]]:
    """Pairs two sets of files by how their names correspond. Between equal names, the folders decide.

    Args:
        wanted: The files that need a partner.
        offered: The possible partners.
        what: What a partner is called in messages.

    Returns:
        The partner of each wanted file that has one, and the problems with ambiguous names.
    """
    links = matching.match(entries.below_common_folder(wanted), entries.below_common_folder(list(offered)))
    for own, other in sorted({(link.label_affixes.template, link.photo_affixes.template) for link in links}):
        # A word on each side, as in `north_1` and `south_1`, may name different things as well as different roles.
        if all(set(naming.words(side)) - naming.LABEL_WORDS - naming.PREDICTION_WORDS for side in (own, other)):
            log.warning("each %s is taken to have %s as its %s", own, other, what)
    choices, claims = collections.defaultdict(list), collections.defaultdict(list)
    for link in links:
        choices[link.label.source].append(link.photo.source)
    problems = [f"{path}: its {what} could be {own[0]} or {own[1]}" for path, own in choices.items() if len(own) > 1]
    for link in links:
        if len(choices[link.label.source]) == 1:
            claims[link.photo.source].append(link.label.source)
    problems += [
        f"{one}: could be the {what} of {own[0]} or of {own[1]}" for one, own in claims.items() if len(own) > 1
    ]
    pairs = {own[0]: partner for partner, own in claims.items() if len(own) == 1}
    return {path: pairs[path] for path in wanted if path in pairs}, problems


def partners(
    wanted: Sequence[epath.Path], given: files.PathLike, what: str, kind: Kind = "masks"
) -> dict[epath.Path, epath.Path]:
    """A partner for every wanted file, from a folder or a pattern. A single file serves them all.

    Raises:
        RsnetError: If a file has no partner, or two.
    """
    if files.to_path(given).is_file():
        return dict.fromkeys(wanted, files.to_path(given))
    found = expand([given], kind)
    raise_all(found.problems)
    offered = list(set(found.paths) - set(wanted)) or found.paths
    if what == "field of view":  # The folder may hold labels too.
        offered = [path for path in offered if naming.has_word(path.stem, naming.FOV_WORDS)] or offered
    pairs, problems = pair(wanted, sorted(offered), what)
    raise_all(problems or [f"{path}: has no {what} in {given}" for path in wanted if path not in pairs])
    return pairs


def find_labels(given: files.PathLike, options: DataOptions = DEFAULT_OPTIONS) -> Labels:
    """The labels of a data set or, where there are no photos, all the masks and annotations given.

    Args:
        given: A file, a folder or a pattern.
        options: They may choose between several kinds of label.
    """
    from rsnet.data import layouts
    from rsnet.data.annotations import reading
    from rsnet.data.pairing import stock

    path, found = files.to_path(given), entries.find(given)
    is_list = path.suffix.lower() in (".csv", ".tsv")
    if is_list or (path.is_dir() and (contents := stock.of_folder(found)).photos and contents.labels):
        listing = layouts.find_samples(given, options)
        raise_all(listing.problems)
        sources = {files.to_path(str(sample.image)): sample.label for sample in listing.samples}
        return Labels(sources, listing.options or options, listing.notes)
    annotations, problems = reading.read_all(found.paths, ())
    raise_all(problems)
    if annotations and not any(map(entries.is_image, found.paths)):
        for annotation in annotations:
            annotation.line_width = options.line_width
        sources = {one.path / one.photo_names[-1] if one.is_shared else one.path: one for one in annotations}
        return Labels(sources, options, [])
    masks = expand([given], "masks")
    raise_all(masks.problems)
    # A folder of nothing but our output has been pointed at. In a folder of the user's images, it merely lies about.
    is_mixed = path.is_dir() and any(entries.is_image(one) and one not in found.own for one in found.paths)
    labels = [mask for mask in masks.paths if not (is_mixed and mask in found.own)]
    if not labels:
        pattern = shlex.quote(str(path / "*_mask.png"))
        raise RsnetError(f"{given}: its only masks are rsnet's predictions; to score against those, give {pattern}")
    own = [mask for mask in masks.paths if is_mixed and mask in found.own]
    notes = [f"{a_few(own)}: rsnet's own predictions, so no labels"] if own else []
    return Labels({label: label for label in labels}, options, masks.passed_over + notes)
