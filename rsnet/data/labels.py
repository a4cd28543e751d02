"""Decides once, for a whole set, what its labels mean. What is ambiguous is refused, with advice."""

import collections
import dataclasses
import shlex
from collections.abc import Collection, Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import ArrayLike, Shaped

from rsnet.data import formats, images
from rsnet.data.images import Decoded
from rsnet.data.label_values import TRANSPARENT, Contents, Runs, brightness, parse, respell, summarise
from rsnet.data.label_values import survey as survey
from rsnet.data.meaning import BACKGROUND_NAME, IGNORED_NAME, Labels, Meaning, shorten
from rsnet.data.options import DEFAULT_OPTIONS, DataOptions
from rsnet.errors import RsnetError, a_few
from rsnet.runtime import files

_RULES = ("", "bright", "dark", "nonzero")
_NEARLY = 16  # DRIVE's palettes store black as (3, 3, 3) and white as (252, 252, 252).
_INVERTED_FROM = 0.75  # A patch of a wide crack can be half foreground. An inverted label is far more.
_STORED_VALUES = 64
_KEPT_RUNS = 16_000_000  # Of 16 bytes each.
_IN_A_CONFIG = "in a config, these options are data.foreground, data.classes and data.ignore"


class Decision(NamedTuple):
    """What `decide` found."""

    meaning: Meaning
    problems: dict[Any, str]  # The files that cannot be read by this meaning, each with its message.
    notes: list[str]


class LabelSet:
    """Label files without photos, as `score` and `measure` take them, read by one decision.

    Args:
        sources: The files.
        options: What the user said about their values.
        option: The name of the foreground's option, for advice.

    Raises:
        RsnetError: The files are ambiguous as a whole. A single bad file raises only when it is read.
    """

    def __init__(
        self, sources: Iterable[formats.Source], options: DataOptions = DEFAULT_OPTIONS, option: str = "--foreground"
    ) -> None:
        sources = list(sources)
        self._kept: dict[formats.Source, Runs] = {}

        def look_at(source: formats.Source) -> Contents:
            parsed = parse(images.decode(source, is_label=True), source)
            if isinstance(parsed, Runs) and len(parsed.lengths) * len(sources) < _KEPT_RUNS:
                self._kept[source] = parsed  # Runs are small, and save decoding the file again.
            return summarise(parsed)

        surveyed = dict(zip(sources, files.map_ahead(look_at, sources), strict=True))
        sound = {source: found for source, found in surveyed.items() if isinstance(found, Contents)}
        self.meaning, problems, self.notes = decide(sound, options, option)
        self._problems = problems | {source: str(found) for source, found in surveyed.items() if source not in sound}

    def read(self, source: formats.Source, decoded: Decoded | None = None) -> Labels:
        """One file's masks (classes, height, width) and ignored pixels. `decoded` saves decoding it again."""
        if source in self._problems:
            raise RsnetError(self._problems[source])
        if source in self._kept:
            return self.meaning.apply(self._kept[source])
        return self.meaning.read(decoded or images.decode(source, is_label=True), source)


def read_one(decoded: Decoded, name: object, options: DataOptions, option: str = "--foreground") -> Labels:
    """Reads a label whose set is unknown. It may lack a value that the options name, as any label in a set may."""
    parsed = parse(decoded, name)
    decision = decide({name: summarise(parsed)}, options, option, is_whole_set=False)
    if decision.problems:
        raise RsnetError(decision.problems[name])
    return decision.meaning.apply(parsed)


def read_array(array: ArrayLike, options: DataOptions = DEFAULT_OPTIONS, name: str = "label") -> Labels:
    """Reads a caller's label. Unless the options say otherwise, the higher of two values is the foreground."""
    decoded = images.from_array(array, name)
    is_channels_first = decoded.pixels.ndim == 3 and np.shape(array)[:2] != decoded.pixels.shape[:2]
    if is_channels_first and not (options.foreground or options.classes or _is_one_picture(decoded.pixels)):
        raise RsnetError(
            f"{name}: the shape {np.shape(array)} holds several masks; pass one at a time, or name its classes"
        )
    return read_one(decoded, name, for_arrays(decoded, options), option="")


def _is_one_picture(pixels: Shaped[np.ndarray, "h w channels"]) -> bool:
    """Whether the channels are those of a picture in two colours, and not a batch of masks.

    In a picture, every channel is either flat or has the same outline. Transparency may stand for one of the colours.
    """
    outlines = [plane != plane[0, 0] for plane in np.moveaxis(pixels, 2, 0) if np.ptp(plane.astype(np.float32))]
    return all(np.array_equal(outline, outlines[0]) for outline in outlines[1:])


def for_arrays(example: images.Decoded, options: DataOptions) -> DataOptions:
    """The options for arrays, which no drawing program has saved as black on white. One with a palette is a file's."""
    is_settled = options.foreground or options.classes or example.palette is not None
    return options if is_settled else dataclasses.replace(options, foreground="bright")


def decide(
    surveyed: Mapping[Any, Contents],
    options: DataOptions = DEFAULT_OPTIONS,
    option: str = "--foreground",
    *,
    is_whole_set: bool = True,
    remembered: Meaning | None = None,
) -> Decision:
    """Decides what the values of a set of label files mean.

    Args:
        surveyed: Each file's contents, by a key whose `str()` names it.
        options: What the user said about the values.
        option: The name of the foreground's option, for advice. It is empty for a caller's array.
        is_whole_set: Whether values that the options name must occur in these files.
        remembered: An earlier decision on this set. It holds, whatever the foreground option, if no value is new.

    Raises:
        RsnetError: The set is ambiguous, or the options do not fit it. The one message says what to do.
    """
    flaws = {key: f"{key}: {contents.flaw}" for key, contents in surveyed.items() if contents.flaw}
    sound = {key: contents for key, contents in surveyed.items() if not contents.flaw}
    decider = _Decider(sound, options, option, is_whole_set)
    if remembered and decider.agrees_with(remembered):
        meaning = dataclasses.replace(remembered, ignore=_ordered({*remembered.ignore, *decider.ignore}))
    else:
        meaning = decider.decide()
    return Decision(meaning, flaws | decider.problems, decider.notes)


class _Decider:
    """The evidence of a set's sound files, and the rules that draw a meaning from it."""

    def __init__(self, found: dict[Any, Contents], options: DataOptions, option: str, is_whole_set: bool) -> None:
        self.options, self.option, self.is_whole_set = options, option, is_whole_set
        self.is_truth = option == "--foreground"  # Predictions have no classes or ignored pixels to ask about.
        self.problems: dict[Hashable, str] = {}
        self.notes: list[str] = []
        self.pictures = {key: contents for key, contents in found.items() if not contents.is_named}
        self.names = {name for contents in found.values() if contents.is_named for name in contents.values}
        self.pixels = collections.Counter[str]()
        self.indices = collections.defaultdict[str, set[str]](set)
        for contents in self.pictures.values():
            self.pixels.update(contents.values)
            for index, value in contents.indices.items():
                self.indices[index].add(value)
        self.subject = str(next(iter(found))) if len(found) == 1 else f"the labels, such as {next(iter(found), '')}"
        self.ignore = self._resolve(options.ignore, "--ignore")

    def decide(self) -> Meaning:
        foreground = self.options.foreground
        if self.options.classes or foreground not in _RULES:
            return self._by_values(self.options.classes or (("", foreground),))
        names = _ordered(self.names - {*self.ignore, IGNORED_NAME, BACKGROUND_NAME})
        if len({name.casefold() for name in names}) > 1 and foreground != "nonzero":
            choices = self._choices(names, names[0], "nonzero")
            raise self._refusal(self.subject, f"several classes ({shorten(names, 20)})", choices)
        meaning = self._by_nonzero() if foreground == "nonzero" else self._by_brightness()
        if foreground != "nonzero":
            meaning = dataclasses.replace(meaning, classes=(("", meaning.foreground + names),))
        is_empty = not (names or meaning.levels or self.pixels.keys() - {*meaning.background, *self.ignore})
        if is_empty and self.is_whole_set and self.pixels.keys() & self.ignore:
            raise RsnetError(f"{self.subject}: --ignore {self.options.ignore} leaves no foreground; leave it out")
        return meaning

    def agrees_with(self, meaning: Meaning) -> bool:
        """Whether an earlier decision covers every value, and still has the foreground as the smaller part."""
        known = {*meaning.foreground, *meaning.background, *meaning.ignore, IGNORED_NAME}
        if meaning.rule == "nonzero":
            return not self.pixels or self.pixels.most_common(1)[0][0] in known
        unknown = [contents for contents in self.pictures.values() if not contents.values.keys() <= known]
        is_covered = self.names <= known and all(meaning.levels and contents.levels for contents in unknown)
        shares = [contents.share for contents in self.pictures.values() if contents.share]
        is_inverted = 2 * sum((share > 0.5) != (meaning.rule == "dark") for share in shares) > len(shares)
        return is_covered and (meaning.rule == "values" or not is_inverted)

    def _resolve(self, text: str, option: str) -> tuple[str, ...]:
        """The values that a list of grey levels, colours, palette indices or class names stands for."""
        found: set[str] = set()
        for word in filter(None, map(str.strip, text.split(","))):
            names, value = {name for name in self.names if name.casefold() == word.casefold()}, respell(word)
            if value is None and self.pictures and not self.names:
                valid = "dark, bright, nonzero, or values" if option == self.option else "values"
                raise RsnetError(f"{option} must be {valid} such as 2, 1,2 or '#ff0000', not {text!r}")
            found |= names or self._colours_of(value or word)
        if found and (lossy := [key for key, contents in self.pictures.items() if contents.is_lossy]):
            advice = "save the labels as PNG" + f", or say {option} dark or {option} bright" * (option == self.option)
            raise RsnetError(f"{a_few(lossy)}: JPEG compression changes values, so none can be picked; {advice}")
        return _ordered(found)

    def _colours_of(self, value: str) -> set[str]:
        """The value itself and, if it is a palette index, the colours that it has."""
        colours = self.indices.get(value, set())
        if not colours or any(value in others for others in self.indices.values()):
            return {value}
        if any(colours & others for index, others in self.indices.items() if index != value):
            example = shlex.quote(min(colours))
            raise RsnetError(f"{self.subject}: their palettes differ, so give a colour such as {example}, not {value}")
        return colours | ({value} & self.pixels.keys())

    def _by_values(self, classes: Iterable[tuple[str, str]]) -> Meaning:
        present = self.pixels.keys() | self.names
        resolved = []
        for name, text in classes:
            option = "--class" if name else self.option
            values = self._resolve(text or name, option)
            if both := set(values) & set(self.ignore):
                raise RsnetError(f"{shorten(_ordered(both))}: is given to both {option} and --ignore; choose one")
            if absent := [value for value in values if value not in present]:
                message = f"{self.subject}: {shorten(absent)} occurs in no label, which hold {self._listed(present)}"
                # Labels that are all blank say nothing about the option: they may be photos without a structure.
                if len(absent) == len(values) and self.is_whole_set and (len(present) > 1 or self.names):
                    raise RsnetError(f"{message}; give {option} some of these")
                self.notes.append(message)
            resolved.append((name, values))
        rest = present - {*self.ignore, *(value for _, values in resolved for value in values)}
        commonest = sorted(_ordered(rest), key=lambda value: -self.pixels[value])[:_STORED_VALUES]
        return Meaning("values", tuple(resolved), _ordered(commonest), self.ignore)

    def _by_nonzero(self) -> Meaning:
        zeros = self._colours_of("0")
        if TRANSPARENT in self.pixels:  # Black is then a drawing's colour, unless some label has it as its ground.
            zeros = {TRANSPARENT} | (zeros & {next(iter(contents.values)) for contents in self.pictures.values()})
        lossy = [contents for contents in self.pictures.values() if contents.is_lossy]
        if self.is_whole_set and len(self.pixels) > 1 and not lossy and not zeros & self.pixels.keys():
            found = self._listed(self.pixels)
            raise RsnetError(
                f"{self.subject}: 0 occurs in no label, which hold {found}; give {self.option} some of these"
            )
        levels = _widest([contents.levels or (0, 255) for contents in lossy])
        return Meaning("nonzero", (("", ()),), _ordered(zeros), self.ignore, levels)

    def _by_brightness(self) -> Meaning:
        """For labels of two levels, which each file may spell in its own way: as 0 and 1, 0 and 255, or shades."""
        rule = self.options.foreground or "bright"
        kept = {key: _ordered(contents.values.keys() - self.ignore) for key, contents in self.pictures.items()}
        shaded = {key: contents for key, contents in self.pictures.items() if contents.is_shaded and len(kept[key]) > 2}
        levels = _widest([contents.levels for contents in shaded.values() if contents.levels])
        if any(not contents.is_lossy for contents in shaded.values()):
            # Among soft labels, one with a very small structure has only a few shades, or only a faint one.
            shaded |= {key: contents for key, contents in self.pictures.items() if _may_be_blends(contents)}
        exact = {key: values for key, values in kept.items() if key not in shaded}
        self._refuse_several_classes(exact)
        pairs = {tuple(sorted(values, key=brightness)) for values in exact.values() if len(values) == 2}
        darks, brights = {dark for dark, _ in pairs}, {bright for _, bright in pairs}
        two_valued = [key for key, values in exact.items() if len(values) == 2]
        if darks & brights:
            raise self._several_values(two_valued, darks | brights)
        if len(set(map(_plain_pair, pairs))) > 1 and not self.options.foreground:
            raise self._differing_pairs(two_valued, darks, brights)
        for value in {values[0] for values in exact.values() if len(values) == 1} - darks - brights:
            # A file of one value that no other explains is blank, unless the value is plainly the foreground's.
            is_plain = _plain_pair(("0", value))[1] == "255" if rule == "bright" else brightness(value) < _NEARLY
            (brights if is_plain == (rule == "bright") else darks).add(value)
        shares = {key: contents.share for key, contents in shaded.items()}
        shares |= {key: _share(self.pictures[key], values, brights) for key, values in exact.items() if values}
        self._refuse_fields_of_view()
        self._check_polarity(shares, rule)
        foreground, background = (brights, darks) if rule == "bright" else (darks, brights)
        return Meaning(rule, (("", _ordered(foreground)),), _ordered(background), self.ignore, levels)

    def _refuse_several_classes(self, exact: dict[Any, tuple[str, ...]]) -> None:
        """Raises if files have more than two values. One such file among many is only that file's problem."""
        if odd := [key for key, values in exact.items() if len(values) > 2]:
            error = self._several_values(odd, {value for values in exact.values() for value in values})
            if len(odd) > 1 or len(exact) < 3:
                raise error
            self.problems[odd[0]] = str(error)

    def _refuse_fields_of_view(self) -> None:
        discs = [key for key, contents in self.pictures.items() if contents.is_disc]
        if self.is_truth and len(discs) > 1 and 2 * len(discs) > len(self.pictures):
            raise RsnetError(
                f"{a_few(discs)}: each is one large disc, so these are fields of view, not labels; name the labels"
                f" with --images and --labels, or give the disc's value to {self.option} if it is what you segment"
            )

    def _check_polarity(self, shares: dict[Any, float], rule: str) -> None:
        """Finds labels that seem to be drawn the other way round than `rule` says. `shares` are of bright pixels."""
        shares = {key: share if rule == "bright" else 1 - share for key, share in shares.items()}
        drawn = [share for share in shares.values() if 0 < share < 1] or list(shares.values())
        inverted = [key for key, share in shares.items() if share > _INVERTED_FROM]
        is_mixed = bool(inverted) and any(0 < share < 1 - _INVERTED_FROM for share in drawn)
        said = self.options.foreground
        if not said and not is_mixed and 2 * sum(share > 0.5 for share in drawn) > len(drawn):
            choices = [f"{self.option} dark for dark on white", f"{self.option} bright if the bright part is meant"]
            raise self._refusal(self.subject, f"mostly bright ({self._listed(self.pixels)})", choices)
        if not inverted or (said and not self.is_whole_set):
            return
        if said == "bright":  # This is how a user says that large foregrounds are meant.
            self.notes.append(f"{a_few(inverted)}: mostly foreground; look whether they are inverted")
        else:
            advice = f"invert these files or, if the bright part of every label is meant, say {self.option} bright"
            cause = f"mostly {rule}" + ", unlike the other labels" * is_mixed
            self.problems |= dict.fromkeys(inverted, f"{a_few(inverted, 20)}: {cause}; {advice}")

    def _differing_pairs(self, keys: list[Any], darks: set[str], brights: set[str]) -> RsnetError:
        """The refusal of files that have two values each, but not the same two. They may be different classes."""
        is_bright = sum(self.pixels[value] for value in brights) < sum(self.pixels[value] for value in darks)
        side, drawn = ("bright", _ordered(brights)) if is_bright else ("dark", _ordered(darks))
        choices = [f"{self.option} {side} for the {side}er value of each file", *self._choices(drawn, drawn[-1], "")]
        return self._refusal(a_few(keys), f"several classes ({self._listed(darks | brights)})", choices)

    def _several_values(self, keys: list[Any], values: Collection[str]) -> RsnetError:
        """The refusal of a set with more than two values. Its first choice is the likeliest."""
        rim = self._rim_among(values) if self.is_truth else None
        ground = max(_ordered(set(values) - {rim}), key=lambda value: self.pixels[value])
        others = _ordered(set(values) - {ground, rim})
        is_zero = ground in self.indices.get("0", ()) or ground in ("0", TRANSPARENT)
        everything = "nonzero" if is_zero else ",".join(others[:_STORED_VALUES])
        # Where the background has no value of its own, the structure is the value that the most files have.
        files_with = collections.Counter(value for contents in self.pictures.values() for value in contents.values)
        likeliest = max(others, key=lambda value: (files_with[value], -self.pixels[value]))
        choices = self._choices(others, likeliest, "" if rim else everything)
        if rim:
            taken = f"{self.option} {shlex.quote(everything)} " * (len(others) > 1)
            choices.insert(0, f"{taken}--ignore {rim if rim[0] != '#' else 255} if that marks pixels that do not count")
        elif not is_zero:
            choices.insert(0, choices.pop(1))
        elif len(others) == 2 and self.is_truth:
            choices.append(
                f"--ignore {shlex.quote(min(others, key=brightness))} if that marks pixels that do not count"
            )
        return self._refusal(a_few(keys), f"several classes ({self._listed(values)})", choices)

    def _rim_among(self, values: Collection[str]) -> str | None:
        """The value that probably means "ignore": a type's largest, or -1, far from the classes' numbers."""
        number_of = {value: index for index, colours in self.indices.items() for value in colours if value[0] == "#"}
        numbers = {number_of.get(value, value): value for value in values}
        for rim in numbers.keys() & {"255", "65535", "-1"}:
            rest = numbers.keys() - {rim}
            if all(number.isdigit() and int(number) < max(64, 2 * len(rest)) for number in rest) and "254" not in rest:
                return numbers[rim]
        return None

    def _choices(self, values: tuple[str, ...] | list[str], one: str, everything: str) -> list[str]:
        choices = [f"{self.option} {shlex.quote(everything)} for all but the background"] if everything else []
        choices.append(f"{self.option} {shlex.quote(one)} for that one alone")
        if 1 < len(values) <= 8 and self.is_truth:
            pairs = [
                f"{value}={value}" if value in self.names else f"class{n + 1}={value}" for n, value in enumerate(values)
            ]
            choices.append(" ".join(f"--class {shlex.quote(pair)}" for pair in pairs) + " to keep them apart")
        return choices

    def _refusal(self, subject: str, cause: str, choices: list[str]) -> RsnetError:
        if not self.option:
            return RsnetError(f"{subject}: {cause}; pass a boolean array, or say which values are the foreground")
        return RsnetError(f"{subject}: {cause}. Say {', or '.join(choices)}" + f" ({_IN_A_CONFIG})" * self.is_truth)

    def _listed(self, values: Collection[str]) -> str:
        index_of = {value: index for index, colours in self.indices.items() for value in colours if value[0] == "#"}
        spelled = [f"{index_of[value]} = {value}" if value in index_of else value for value in _ordered(values)]
        return f"values {shorten(spelled, 12)}"


def _ordered(values: Iterable[str]) -> tuple[str, ...]:
    """Numbers by size, and then colours and names."""
    return tuple(sorted(values, key=lambda value: (len(value) if value.isdigit() else 99, value)))


def _widest(levels: list[tuple[float, float]]) -> tuple[float, ...]:
    return (min(low for low, _ in levels), max(high for _, high in levels)) if levels else ()


def _may_be_blends(contents: Contents) -> bool:
    """Whether a file with few values could belong among soft labels. One of 0 and 1 is a mask of its own."""
    if len(contents.values) > 2:
        return contents.levels is not None or min(contents.values.values()) < 4
    return len(contents.values) == 2 and all(value.isdigit() and value != "1" for value in contents.values)


def _plain_pair(pair: tuple[str, ...]) -> tuple[str, str]:
    """A dark and a bright value, with the usual spellings of black and of white made equal."""
    dark, bright = pair
    is_white = 255 - _NEARLY < brightness(bright) <= 255 or bright == "65535"
    is_black = dark == TRANSPARENT or (is_white and 0 <= brightness(dark) < _NEARLY)
    return "0" if is_black else dark, "255" if is_white or bright == "1" else bright


def _share(contents: Contents, values: Collection[str], among: Collection[str]) -> float:
    pixels = {value: contents.values[value] for value in values}
    return sum(count for value, count in pixels.items() if value in among) / sum(pixels.values())
