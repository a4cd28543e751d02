"""Links each label to the photo whose name corresponds to its own.

Two names correspond if they are equal once a few tokens are taken off each: `21_manual1` and `21_training` share the
core `21`. No list says which tokens those may be. A way of corresponding, such as "`*_manual1` goes with `*_training`",
is believed because many files follow it.
"""

import collections
import functools
import re
import unicodedata
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rsnet.data import naming
from rsnet.data.pairing.entries import Entry

_TOKEN = re.compile(r"\d+|[^\d\s_.()\[\]-]+")
_MOST_BEFORE, _MOST_AFTER = 3, 5  # How many tokens may precede and follow the core.
_MOST_TIED = 4  # A core that more photos share than this, such as `img`, names none of them.
_MOST_COMPARED = 256
Folders = tuple[str, ...]


class Affixes(NamedTuple):
    """What one side of a link has that the other lacks."""

    folder_words: tuple[str, ...]
    template: str  # The stem with `*` for the core, as in `*_manual1`.


class Link(NamedTuple):
    label: Entry
    photo: Entry
    label_affixes: Affixes
    photo_affixes: Affixes
    scope: Folders  # The nearest folder above the label that holds photos.
    closeness: tuple[int, ...] = ()

    @property
    def rule(self) -> tuple[Affixes, ...]:
        return tuple(side._replace(template=side.template.lower()) for side in (self.label_affixes, self.photo_affixes))


class _Core(NamedTuple):
    removed: int  # The number of tokens taken off.
    key: str
    template: str


def match(labels: Sequence[Entry], photos: Sequence[Entry]) -> list[Link]:
    """Finds each label's photo. A label has several links if photos tie, and none if no name corresponds.

    The time taken grows linearly with the number of files.
    """
    photos_below: dict[Folders, list[Entry]] = collections.defaultdict(list)
    for photo in photos:
        for depth in range(len(photo.folders) + 1):
            photos_below[photo.folders[:depth]].append(photo)
    scope_at = functools.cache(lambda folders: _Scope(folders, photos_below[folders]))
    labels_in: dict[Folders, list[Entry]] = collections.defaultdict(list)
    for label in labels:
        labels_in[label.folders].append(label)

    def scopes_above(folders: Folders) -> list[Folders]:
        return [folders[:depth] for depth in range(len(folders), -1, -1) if folders[:depth] in photos_below]

    # A folder of labels looks for its photos nearby first, and farther up only if none of them is there.
    links: list[Link] = []
    waiting = {folders: scopes_above(folders) for folders in labels_in}
    is_nearest = True
    while waiting := {folders: scopes for folders, scopes in waiting.items() if scopes}:
        tried = [(label, scope_at(scopes[0])) for folders, scopes in waiting.items() for label in labels_in[folders]]
        found = _believed([scope.candidates(label) for label, scope in tried], labels_in, scope_at, is_nearest)
        if is_nearest:
            linked = {link.label for link in found}
            found += _by_folder_alone([(label, scope) for label, scope in tried if label not in linked])
        links += found
        settled = {link.label.folders for link in found}
        waiting = {folders: scopes[1:] for folders, scopes in waiting.items() if folders not in settled}
        is_nearest = False
    return links


class _Scope:
    """The photos below one folder, indexed by the cores of their names."""

    def __init__(self, folders: Folders, photos: list[Entry]) -> None:
        self.folders, self.photos = folders, photos
        self._by_name = collections.defaultdict(list)
        for photo in photos:
            self._by_name[next(_cores(photo.stem)).key].append((photo, "*"))
        self._by_word: dict[int, dict[str, list[tuple[Entry, str]]]] = {}

    @functools.cached_property
    def _by_core(self) -> dict[str, list[tuple[Entry, str]]]:
        """For each core, the photos that lose the fewest tokens to it, with their templates."""
        index: dict[str, list[tuple[Entry, str]]] = {}
        fewest: dict[str, int] = {}
        for photo in self.photos:
            for removed, key, template in _cores(photo.stem):
                if removed < fewest.get(key, removed + 1):
                    fewest[key], index[key] = removed, []
                if removed == fewest[key]:
                    index[key].append((photo, template))
        return index

    @functools.cached_property
    def name_words(self) -> set[str]:
        return {word for photo in self.photos for word in naming.words(photo.stem)}

    @functools.cached_property
    def folder_words(self) -> set[str]:
        return {word for photo in self.photos for word in photo.folder_words}

    def candidates(self, label: Entry) -> list[Link]:
        """The links by the whole name if there are any, or else those by the longest cores."""
        cores = _cores(label.stem)
        whole = next(cores)
        found = self._links(label, whole, self._by_name.get(whole.key, []))
        if found or label.tool:  # An annotation states its photo's name.
            return found
        for core in (whole, *cores):
            if found and core.removed > 1 - found[0].closeness[0]:
                break
            found += self._links(label, core, self._by_core.get(core.key, []))
        return found

    def _links(self, label: Entry, core: _Core, hits: list[tuple[Entry, str]]) -> list[Link]:
        if len(hits) > _MOST_TIED:
            hits = self._sharing_rarest_word(label, hits)
        if len(hits) > _MOST_COMPARED:
            return []
        hits = [hit for hit in hits if hit[0].split == label.split or not (hit[0].split and label.split)]
        shared = [len(set(label.folder_words) & set(photo.folder_words)) for photo, _ in hits]
        most = max(shared, default=0)
        hits = [hit for hit, count in zip(hits, shared, strict=True) if count == most]
        if len(hits) > _MOST_TIED:
            return []
        # Keys ignore separators and leading zeros, so the spelling decides between `01` and `1`.
        spelling = _spelling(label.stem, core.template)
        return [
            _link(label, photo, core.template, template, self.folders)._replace(
                closeness=(-core.removed, spelling == _spelling(photo.stem, template))
            )
            for photo, template in hits
        ]

    def _sharing_rarest_word(self, label: Entry, hits: list[tuple[Entry, str]]) -> list[tuple[Entry, str]]:
        """Narrows down a name that many folders use, as the frames of videos do, without comparing each."""
        if id(hits) not in self._by_word:
            by_word = self._by_word[id(hits)] = collections.defaultdict(list)
            for hit in hits:
                for word in set(hit[0].folder_words):
                    by_word[word].append(hit)
        return min(filter(None, map(self._by_word[id(hits)].get, label.folder_words)), key=len, default=hits)


def _cores(stem: str) -> Iterator[_Core]:
    """What is left of a stem without tokens at its ends, or without one word inside. The longest comes first."""
    stem = unicodedata.normalize("NFC", stem)
    spans = [token.span() for token in _TOKEN.finditer(stem)]
    for capital in reversed([found.start() for found in re.finditer(r"(?<=[a-z])[A-Z]", stem)]):
        at = next(index for index, (start, end) in enumerate(spans) if start < capital < end)
        spans[at : at + 1] = (spans[at][0], capital), (capital, spans[at][1])
    # Numbers are marked off, so that `1_11` differs from `11_1`.
    tokens = [f"<{text.lstrip('0')}>" if (text := stem[a:b]).isdigit() else text.casefold() for a, b in spans]
    count = len(tokens)
    yield _Core(0, "".join(tokens) or stem, "*")
    for removed in range(1, min(count, _MOST_BEFORE + _MOST_AFTER + 1)):
        for first in range(max(removed - _MOST_AFTER, 0), min(removed, _MOST_BEFORE) + 1):
            last = count - 1 - (removed - first)
            before, after = stem[: spans[first][0]] if first else "", stem[spans[last][1] :] if removed > first else ""
            yield _Core(removed, "".join(tokens[first : last + 1]), f"{before}*{after}")
        for inner in range(1, count - 1) if removed == 1 else ():
            if len(tokens[inner]) > 1 and tokens[inner].isalpha():
                between = stem[spans[inner - 1][1] : spans[inner + 1][0]]
                yield _Core(1, "".join(tokens[:inner] + tokens[inner + 1 :]), f"*{between}*")


def _spelling(stem: str, template: str) -> str:
    """The core as the stem spells it."""
    stem = unicodedata.normalize("NFC", stem)
    return stem[template.index("*") : len(stem) - len(template) + template.rindex("*") + 1]


def _link(label: Entry, photo: Entry, label_template: str, photo_template: str, scope: Folders) -> Link:
    def beyond(one: Entry, other: Entry) -> tuple[str, ...]:
        return tuple(word for word in one.folder_words if word not in other.folder_words)

    sides = Affixes(beyond(label, photo), label_template), Affixes(beyond(photo, label), photo_template)
    return Link(label, photo, *sides, scope)


def _believed(
    candidates: list[list[Link]],
    labels_in: dict[Folders, list[Entry]],
    scope_at: "functools._lru_cache_wrapper[_Scope]",
    is_nearest: bool,
) -> list[Link]:
    """Each label's links under the rule that most files follow, without those that look like chance."""
    support = collections.Counter(rule for links in candidates for rule in {link.rule for link in links})
    best: list[Link] = []
    for links in filter(None, candidates):
        ranks = [(support[link.rule], link.closeness) for link in links]
        top = max(ranks)
        best += {link.photo: link for link, rank in zip(links, ranks, strict=True) if rank == top}.values()
    usual: dict[Folders, int] = collections.defaultdict(int)
    for link in best:
        usual[link.label.folders] = max(usual[link.label.folders], support[link.rule])

    @functools.cache
    def label_words(folders: Folders) -> set[str]:
        return {word for label in labels_in[folders] for word in naming.words(label.stem)}

    def has_only_role_words(link: Link) -> bool:
        """A word that marks a role occurs on one side only. A number, or `left` beside `right`, is part of a name."""
        scope = scope_at(link.scope)
        ours, theirs = (set(naming.words(side.template)) for side in (link.label_affixes, link.photo_affixes))
        return (
            not any(word.strip("0").isdigit() for word in ours | theirs)
            and ours.isdisjoint(scope.name_words - naming.LABEL_WORDS)
            and theirs.isdisjoint(label_words(link.label.folders))
            and scope.folder_words.isdisjoint(link.label_affixes.folder_words)
        )

    def is_usual(link: Link) -> bool:
        count = support[link.rule]
        return is_nearest and count > 1 and 2 * count >= usual[link.label.folders]

    return [link for link in best if is_usual(link) or has_only_role_words(link)]


def _by_folder_alone(unlinked: list[tuple[Entry, _Scope]]) -> list[Link]:
    """Links for sets that give each photo a folder, as in `7/image.png` with `7/mask.png`."""
    alone = [(label, scope) for label, scope in unlinked if len(scope.photos) == 1 and scope.folders]
    if len({scope.folders for _, scope in alone}) < 2:
        return []
    return [
        _link(label, scope.photos[0], re.sub(r"(?<![^\W\d_])\d+", "*", label.stem), "*", scope.folders)
        for label, scope in alone
    ]
