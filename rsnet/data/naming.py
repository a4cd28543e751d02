"""Finds image files, and pairs them by name."""

import collections
import re
import unicodedata
from collections.abc import Iterable, Sequence

from etils import epath

from rsnet.data.images import EXTENSIONS
from rsnet.errors import RsnetError, raise_all
from rsnet.runtime import files

_SUFFIXES = {
    "label": "label|labels|lab|gt|seg|segmentation|manual1|manual|1stho|ah",
    "second": "manual2|2ndho|vk",
    "mask": "mask|masks",
    "fov": "fov|roi",
    "prediction": "pred|prediction",
    "probability": "prob|probability",
    "picture": "overlay|errors|widths",
    "image": "image|img|training|test|0000",
}
_SUFFIX = re.compile(r"(.+)[-_. ](?:" + "|".join(f"(?P<{role}>{words})" for role, words in _SUFFIXES.items()) + ")")


def is_image(path: epath.Path) -> bool:
    return not path.name.startswith(".") and path.name.lower().removesuffix(".gz").endswith(EXTENSIONS)


def walk(folder: epath.Path, above: frozenset[epath.Path] = frozenset()) -> list[epath.Path]:
    """The images in and below a folder, sorted. Links are followed; hidden files and archive debris are not."""
    real = folder.resolve()
    found = []
    for path in sorted(folder.iterdir()) if real not in above else ():
        if is_image(path):
            found.append(path)
        elif not path.name.startswith((".", "__MACOSX")) and path.is_dir():
            found += walk(path, above | {real})
    return found


def expand(given: files.PathLike) -> list[epath.Path]:
    """The images that a file, a folder or a quoted pattern such as `data/*_2ndHO.png` stands for."""
    path = epath.Path(given)
    if path.is_dir():
        found = walk(path)
    elif path.exists():
        return [path]
    else:
        found = sorted(filter(is_image, path.parent.glob(path.name))) if "*" in path.name else []
    if not found:
        raise RsnetError(f"{path}: " + ("holds no images" if path.is_dir() else "no such file or folder"))
    return found


def stem(name: str) -> str:
    """A file name without its extension, and without `.gz`."""
    return re.sub(r"\.[^./]+(\.gz)?$", "", name, flags=re.IGNORECASE)


def keys(path: epath.Path) -> list[str]:
    """The file's stem, then the stem with one role suffix after another removed."""
    found = [unicodedata.normalize("NFC", stem(path.name)).casefold()]
    while match := _SUFFIX.fullmatch(found[-1]):
        found.append(match[1])
    return found


def suffix_role(path: epath.Path) -> str | None:
    match = _SUFFIX.fullmatch(keys(path)[0])
    return match.lastgroup if match else None


def _shared_folders(a: epath.Path, b: epath.Path) -> int:
    return len(set(a.parts[:-1]) & set(b.parts[:-1]))


def pair(
    wanted: Sequence[epath.Path], offered: Iterable[epath.Path], what: str
) -> tuple[dict[epath.Path, epath.Path], list[str]]:
    """Each wanted file's partner, where it has one, and the problems with ambiguous names.

    The closest name wins. Between equal names, as in `train/1.png` and `test/1.png`, the folders decide.
    """
    by_key = collections.defaultdict(list)
    for path in offered:
        for depth, key in enumerate(keys(path)):
            by_key[key].append((depth, path))
    claims, problems = collections.defaultdict(list), []
    for path in wanted:
        ranked = sorted(
            ((own_depth, depth, -_shared_folders(path, partner)), partner)
            for own_depth, key in enumerate(keys(path))
            for depth, partner in by_key.get(key, ())
        )
        if len(ranked) > 1 and ranked[0][0] == ranked[1][0]:
            problems.append(f"{path}: its {what} could be {ranked[0][1]} or {ranked[1][1]}")
        elif ranked:
            claims[ranked[0][1]].append((ranked[0][0], path))
    pairs = {}
    for partner, claimants in claims.items():
        claimants.sort()
        if len(claimants) > 1 and claimants[0][0] == claimants[1][0]:
            problems.append(f"{partner}: could be the {what} of {claimants[0][1]} or of {claimants[1][1]}")
        else:
            pairs[claimants[0][1]] = partner
    return pairs, problems


def output_stems(names: Sequence[str]) -> list[str]:
    """A distinct stem for each file's outputs: its own or, where those clash, its folders and extension too."""
    paths = [epath.Path(name) for name in names]
    choices = [
        [
            stem(path.name),
            f"{path.parent.name}_{stem(path.name)}",
            f"{path.parent.name}_{path.name}",
            f"{i}_{path.name}",
        ]
        for i, path in enumerate(paths)
    ]
    levels = [0] * len(paths)
    while True:
        chosen = [options[level] for options, level in zip(choices, levels, strict=True)]
        folded = [unicodedata.normalize("NFC", name).casefold() for name in chosen]
        counts = collections.Counter(folded)
        if len(counts) == len(chosen):
            return chosen
        levels = [min(level + (counts[name] > 1), 3) for level, name in zip(levels, folded, strict=True)]


def expand_all(inputs: Sequence[files.PathLike]) -> tuple[list[epath.Path], list[str]]:
    """Each image once, and the problems with inputs that give none."""
    found: dict[epath.Path, epath.Path] = {}
    problems = []
    for given in inputs:
        try:
            found |= {path.resolve(): path for path in expand(given)}
        except RsnetError as error:
            problems.append(str(error))
    return list(found.values()), problems


def partners(wanted: Sequence[epath.Path], given: files.PathLike, what: str) -> dict[epath.Path, epath.Path]:
    """A partner for every wanted file, from a folder. A single file serves them all."""
    if epath.Path(given).is_file():
        return dict.fromkeys(wanted, epath.Path(given))
    pairs, problems = pair(wanted, expand(given), what)
    raise_all(problems or [f"{path}: has no {what} in {given}" for path in wanted if path not in pairs])
    return pairs
