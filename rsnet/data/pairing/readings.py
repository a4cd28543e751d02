"""Decides which of the masks that correspond to a photo is its label, and which its field of view (FOV).

Masks that follow one naming rule form a series: an observer's labels, one class's files, or the FOVs. Where several
series could be the labels, the user names one. Only a public set has a choice that goes without saying.
"""

import collections
import dataclasses
import re
import shlex
from collections.abc import Iterable, Sequence
from typing import Any

from rsnet.data import naming, public_sets
from rsnet.data.options import DataOptions
from rsnet.data.pairing import entries, sources
from rsnet.data.pairing.contents import Inspector, few
from rsnet.data.pairing.entries import Entry
from rsnet.data.pairing.matching import Affixes, Link
from rsnet.data.samples import Listing

_MOST_LISTED = 12
_TRUTH_WORDS = naming.LABEL_WORDS - {"mask"} | {"segmentation", "target", "1st"}
_RESERVED = ("dark", "bright", "nonzero")  # These say how to read pixels, so they cannot name a series.


@dataclasses.dataclass(eq=False)
class Series:
    """The masks in one place that follow one naming rule."""

    affixes: Affixes
    kind: str  # The annotation format, or the extension where two series differ in nothing else.
    public_set: public_sets.PublicSet | None
    links: list[Link]

    @property
    def names(self) -> list[str]:
        """The words by which an option can pick it, the most telling first."""
        affix = "_".join(filter(None, (part.strip(" ._-") for part in self.affixes.template.split("*"))))
        folders = self.affixes.folder_words
        extension = self.links[0].label.extension.strip(".")
        found = [affix, *reversed(folders), "_".join(folders), *affix.split("_"), self.kind.strip("."), extension]
        # A bare number would be taken for a pixel value.
        return [f"_{name}" if name.isdigit() else name for name in found if name and name.lower() not in _RESERVED]

    @property
    def key(self) -> tuple[Affixes, str]:
        """What the series of one rule have in common, wherever they are."""
        return self.links[0].rule[0], self.kind

    def is_called(self, word: str) -> bool:
        return not word.isdigit() and naming.squeeze(word) in map(naming.squeeze, self.names)

    def has_word(self, among: frozenset[str]) -> bool:
        return naming.has_word(" ".join((*self.affixes.folder_words, self.affixes.template)), among)


@dataclasses.dataclass
class Reading:
    """One way to read a set's files."""

    labels: dict[Entry, Any] = dataclasses.field(default_factory=dict)  # Each photo's label.
    fovs: dict[Entry, Any] = dataclasses.field(default_factory=dict)
    known_sets: dict[Entry, public_sets.PublicSet] = dataclasses.field(default_factory=dict)
    label_splits: dict[Entry, str | None] = dataclasses.field(default_factory=dict)
    disputed: set[Entry] = dataclasses.field(default_factory=set)  # The photos that a problem is about.


def choose(
    links: list[Link],
    extras: set[Entry],
    options: DataOptions,
    inspector: Inspector,
    listing: Listing,
    is_explicit: bool,
) -> Reading:
    """Settles every photo's label and FOV.

    Args:
        links: Every mask's link to its photo.
        extras: The masks that were merely found near the given ones, and so may be FOVs but not labels.
        options: Its `foreground`, `classes` and `ignore` may name series.
        inspector: Looks at pixels.
        listing: Receives the rule, the problems, and the options that are left for reading pixels.
        is_explicit: Whether the user pointed at the labels, which then count as such whatever they look like.
    """
    reading = Reading()
    wanted = _words(options.foreground) + [word for name, values in options.classes for word in _words(values or name)]
    places = _places(_without_ties(links, inspector, listing, reading), extras, reading)
    given, candidates, fovs = [], [], []
    for place in places:
        own = [series for series in place if series.links[0].label not in extras]
        regions = [series for series in place if not _called(series, wanted) and _is_fov(series, place, inspector)]
        if is_explicit and all(series in regions for series in own):
            regions = [series for series in regions if series not in own]
        rivals = [series for series in own if series not in regions]
        if regions and not rivals:
            listing.notes.append(f"{_pattern(regions[0].links, 'label')}: these are fields of view, not labels")
        given += rivals
        is_chosen = any(_called(series, wanted) for series in rivals)
        candidates += rivals if is_chosen else _usual(rivals) or _of_right_size(rivals, inspector)
        fovs += sorted(regions, key=lambda series: series.has_word(naming.FOV_WORDS))

    contested = _contested(candidates)
    named = _named(candidates, contested, wanted, _words(options.ignore))
    for rivals in _unsettled(contested, named):
        listing.problems.append(_list_readings(rivals))
        reading.disputed |= {link.photo for series in rivals for link in series.links}
    outvoted = {series for place in places if not named.keys().isdisjoint(place) for series in place} | set(contested)
    taken = dict.fromkeys(series for series in candidates if series in named or series not in outvoted)

    is_layered = bool(named) and (bool(options.classes) or len(set(named.values())) > 1)
    if named and not is_layered:
        rest = [word for word in _words(options.foreground) if word not in named.values()]
        listing.options = options = dataclasses.replace(options, foreground=",".join(rest))
    _assign(list(taken), named if is_layered else {}, options, inspector, reading, listing)
    reading.fovs = {link.photo: link.label.source for series in fovs for link in series.links}
    listing.rule += _describe(taken, "labels") + _describe(fovs, "fields of view")
    everything = _merged(given)
    for series in _merged(one for one in given if one not in taken)[:_MOST_LISTED]:
        if series.links[0].photo not in reading.disputed:
            listing.rule.append(
                f"not used: {_pattern(series.links, 'label')}, which {_option(series, everything)} picks"
            )
    return reading


def _named(
    candidates: list[Series], contested: dict[Series, int], wanted: list[str], ignored: list[str]
) -> dict[Series, str]:
    """The series that the options name, each with its word."""
    # The words may be the class names inside an annotation, unless a choice between files is needed.
    eligible = [series for series in candidates if series in contested or not series.links[0].label.tool]
    found = {series: word for series in eligible for word in wanted if series.is_called(word)}
    return found and {series: word for series in eligible for word in ignored if series.is_called(word)} | found


def _words(values: str) -> list[str]:
    return [word.strip() for word in values.split(",") if word.strip()]


def _called(series: Series, words: list[str]) -> bool:
    return any(map(series.is_called, words))


def _fits(link: Link, inspector: Inspector) -> bool:
    return len({look.sides for look in inspector.look([link.label, link.photo])}) < 2


def _without_ties(links: list[Link], inspector: Inspector, listing: Listing, reading: Reading) -> list[Link]:
    """Where a mask corresponds to several photos, as with thumbnails, keeps the one of its size or reports them."""
    links_of = collections.defaultdict(list)
    for link in links:
        links_of[link.label].append(link)
    kept: list[Link] = []
    tied: list[Link] = []
    for own in links_of.values():
        own = own if len(own) == 1 else [link for link in own if _fits(link, inspector)] or own
        (kept if len(own) == 1 else tied).extend(own)
    if tied:
        kinds = collections.defaultdict(list)
        for link in tied:
            kinds[link.photo_affixes, link.photo.extension].append(link)
        labels = shlex.quote(_pattern(tied, "label"))
        rivals = " or of ".join(str(link.photo) for link in tied if link.label is tied[0].label)
        lines = [f"--images {shlex.quote(_pattern(own, 'photo'))} --labels {labels}" for own in kinds.values()]
        head = f"{tied[0].label}: could be the label of {rivals}. Remove the copies, or say which are the photos:"
        listing.problems.append("\n    ".join([head, *lines[:8]]))
        reading.disputed |= {link.photo for link in tied}
    return kept


def _places(links: list[Link], extras: set[Entry], reading: Reading) -> list[list[Series]]:
    """The series of each place: a data set among several, with all its splits."""
    nearest: dict[Entry, tuple[str, ...]] = {}
    for link in links:
        nearest[link.photo] = max(link.scope, nearest.get(link.photo, ()), key=len)
    photos_in = collections.Counter(nearest.values())
    links_in = collections.defaultdict(list)
    for link in links:
        folders = nearest[link.photo]
        folders = folders[:-1] if photos_in[folders] == 1 else folders  # The folder is only this photo's own.
        links_in[tuple(folder for folder in folders if not naming.folder_split(folder))].append(link)
    places = []
    for own in links_in.values():
        known = public_sets.recognise({link.photo.stem for link in own}, (f"{a} {b}" for a, b, *_ in own))
        reading.known_sets |= {link.photo: known for link in own if known}
        by_rule = collections.defaultdict(list)
        for link in own:
            by_rule[link.label.tool, link.rule[0], link.label in extras].append(link)
        places.append(
            [
                Series(same[0].label_affixes, kind, known, same)
                for (tool, *_), followers in by_rule.items()
                for kind, same in _by_extension(followers, tool).items()
            ]
        )
    return places


def _by_extension(links: list[Link], tool: str) -> dict[str, list[Link]]:
    """Splits a series if most of its photos have a mask in two formats. A few such photos are a mistake."""
    if tool or len(links) < 1.5 * len({link.photo for link in links}):
        return {tool: links}
    found = collections.defaultdict(list)
    for link in links:
        found[link.label.extension].append(link)
    return found


def _is_fov(series: Series, place: list[Series], inspector: Inspector) -> bool:
    """Whether a series holds fields of view. `place` is all the series that its photos have."""
    if series.links[0].label.tool:
        return False
    if series.has_word(naming.FOV_WORDS if len(place) > 1 else naming.FOV_WORDS - {"roi"}):  # Alone, ROIs are labels.
        return True
    looks = inspector.look([link.label for link in few(series.links)])
    if looks and all(look.is_disc for look in looks):
        return True
    # Beside files that are called labels, as in DRIVE and HRF, a "mask" over much of the frame marks where to look.
    is_wide_mask = series.has_word(frozenset({"mask"})) and bool(looks) and all(look.share > 0.3 for look in looks)
    return is_wide_mask and any(other.has_word(_TRUTH_WORDS) for other in place if other is not series)


def _of_right_size(rivals: list[Series], inspector: Inspector) -> list[Series]:
    """Leaves out shrunken copies of the labels. If nothing fits, opening the set says so for each file."""
    if not _contested(rivals):
        return rivals
    return [series for series in rivals if any(_fits(link, inspector) for link in few(series.links))] or rivals


def _usual(rivals: list[Series]) -> list[Series]:
    """The series that a public set or Pascal VOC is known by."""
    markers = [known.labels for series in rivals if (known := series.public_set) and known.labels]
    marker = markers[0] if markers else "segmentationclass/"
    return [series for series in rivals if marker in str(series.links[0].label).lower()]


def _contested(candidates: list[Series]) -> dict[Series, int]:
    """The series that compete for a photo, each with a number that its rivals share.

    A rule that competes in one place does so everywhere. Otherwise a folder with only `x_pothole.png` would have its
    potholes taken for the cracks that the other folders give.
    """

    def rule(series: Series) -> tuple[Any, ...]:
        return series.key, series.public_set

    rules_of = collections.defaultdict(set)
    for series in candidates:
        for link in series.links:
            rules_of[link.photo].add(rule(series))
    contests: list[set[Any]] = []
    for rules in dict.fromkeys(frozenset(rules) for rules in rules_of.values() if len(rules) > 1):
        joined = set(rules).union(*(contest for contest in contests if contest & rules))
        contests = [contest for contest in contests if not contest & rules] + [joined]
    number = {one: index for index, contest in enumerate(contests) for one in contest}
    return {series: number[rule(series)] for series in candidates if rule(series) in number}


def _unsettled(contested: dict[Series, int], named: dict[Series, str]) -> list[list[Series]]:
    contests = collections.defaultdict(list)
    for series, number in contested.items():
        contests[number].append(series)
    return [rivals for rivals in contests.values() if not any(series in named for series in rivals)]


def _assign(
    taken: list[Series],
    layer_names: dict[Series, str],
    options: DataOptions,
    inspector: Inspector,
    reading: Reading,
    listing: Listing,
) -> None:
    """Gives each photo its label: one file, or a layer from each of the series in `layer_names`."""
    claims: dict[Entry, dict[str, list[tuple[Entry, Series]]]] = {}
    for series in taken:
        for link in series.links:
            claims.setdefault(link.photo, {}).setdefault(layer_names.get(series, ""), []).append((link.label, series))
    sides = {series: _foreground_side(series, inspector) for series in layer_names}
    for photo, layers in claims.items():
        if doubled := next((labels for labels in layers.values() if len(labels) > 1), None):
            listing.problems.append(f"{photo}: its label could be {doubled[0][0]} or {doubled[1][0]}")
            reading.disputed.add(photo)
            continue
        label, series = next(iter(layers.values()))[0]
        reading.labels[photo], reading.label_splits[photo] = label.source, label.split
        if series in layer_names:
            stacked = ((name, one.source, sides[own]) for name, [(one, own)] in layers.items() if name)
            reading.labels[photo] = sources.Layers(tuple(stacked))
        elif (known := series.public_set) and known.value and not (options.foreground or options.classes):
            reading.labels[photo] = sources.Selection(label.source, known.value)


def _foreground_side(series: Series, inspector: Inspector) -> str:
    looks = inspector.look([link.label for link in few(series.links)])
    return "dark" if looks and all(look.share > 0.8 for look in looks) else "bright"


def _pattern(links: Sequence[Link], side: str) -> str:
    """A pattern that shows where the labels or the photos of these links are."""
    found: list[Entry] = [getattr(link, side) for link in links]
    template = "*" if found[0].tool else getattr(links[0], f"{side}_affixes").template
    paths = [str(getattr(entry.source, "path", entry.source)).split("/") for entry in found]
    if found[0].tool and len(set(map(tuple, paths))) == 1:
        return "/".join(paths[0])
    if len(set(map(len, paths))) == 1:
        folders = [_wildcard(set(column)) for column in list(zip(*paths, strict=True))[:-1]]
    else:
        folders = [*entries.common_parts(path[:-1] for path in paths), "**"]
    extensions = {path[-1][len(naming.stem(path[-1])) :] for path in paths}
    return "/".join([*folders, template + (extensions.pop() if len(extensions) == 1 else ".*")])


def _wildcard(names: set[str]) -> str:
    """`*_img` for `train_img` and `test_img`."""
    if len(names) == 1:
        return names.pop()
    parts = [re.split(r"(?=[_ -]|(?<=[a-z])[A-Z])", name) for name in names]
    start = entries.common_parts(own[:-1] for own in parts)
    end = entries.common_parts(own[: len(start) : -1] for own in parts)
    return "".join([*start, "*", *reversed(end)])


def _name(series: Series, rivals: Iterable[Series]) -> str | None:
    others = [rival for rival in rivals if rival.key != series.key]
    return next((name for name in series.names if not any(other.is_called(name) for other in others)), None)


def _option(series: Series, rivals: Iterable[Series]) -> str:
    if name := _name(series, rivals):
        return f"--foreground {shlex.quote(name)}"
    photos, labels = (shlex.quote(_pattern(series.links, side)) for side in ("photo", "label"))
    return f"--images {photos} --labels {labels}"


def _merged(all_series: Iterable[Series]) -> list[Series]:
    """One series for each rule, whatever the place."""
    merged: dict[Any, Series] = {}
    for series in all_series:
        key = series.key, series.public_set
        merged.setdefault(key, dataclasses.replace(series, links=[])).links += series.links
    return list(merged.values())


def _list_readings(rivals: list[Series]) -> str:
    rivals = _merged(rivals)
    lines = [
        f"{_option(series, rivals)}   takes {_pattern(series.links, 'label')} ({len(series.links)})"
        for series in rivals[:_MOST_LISTED]
    ]
    names = [_name(series, rivals) for series in rivals[:_MOST_LISTED]]
    if all(names) and len(names) == len(rivals) and not any(series.kind for series in rivals):
        classes = " ".join(f"--class {shlex.quote(f'{str(name).lower()}={name}')}" for name in names)
        lines.append(f"{classes}   takes each as a class")
    head = (
        f"{rivals[0].links[0].photo} and others have {len(rivals)} kinds of mask. Say which are the labels"
        " (in a config, with data.foreground or data.classes):"
    )
    return "\n    ".join([head, *lines])


def _describe(all_series: Iterable[Series], role: str) -> list[str]:
    lines = []
    for series in _merged(all_series):
        by_photos = collections.defaultdict(list)
        for link in series.links:
            by_photos[link.photo_affixes.template.lower()].append(link)
        for links in by_photos.values():
            tool = f"{series.kind} " if links[0].label.tool else ""
            lines.append(f"{_pattern(links, 'label')}: {tool}{role} of {_pattern(links, 'photo')} ({len(links)})")
    more = [f"and {len(lines) - _MOST_LISTED} more rules for {role}"] if len(lines) > _MOST_LISTED else []
    return lines[:_MOST_LISTED] + more
