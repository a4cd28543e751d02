"""What the names of files and folders say: their words, their split and their subject."""

import collections
import functools
import re
import unicodedata
from collections.abc import Iterable, Sequence

from etils import epath

from rsnet.data.images import EXTENSIONS
from rsnet.data.samples import SPLIT_WORDS
from rsnet.errors import RsnetError, raise_all
from rsnet.runtime import files

# Files are paired by evidence. These words only settle what content cannot, such as the role of a damaged file.
PHOTO_WORDS = frozenset({"image", "img", "photo", "original", "rgb", "raw"})
LABEL_WORDS = frozenset({"label", "lab", "mask", "gt", "truth", "groundtruth", "manual", "ann", "annotation", "seg"})
FOV_WORDS = frozenset({"fov", "fovmask", "roi"})
PROBABILITY_WORDS = frozenset({"prob", "probability"})
PICTURE_WORDS = frozenset({"overlay", "errors", "widths", "vis", "viz", "visualization", "visualisation"})
PREDICTION_WORDS = frozenset({"pred", "prediction"})

_FILLERS = "|".join(sorted(PHOTO_WORDS | LABEL_WORDS | FOV_WORDS)) + "|data|set|split|crop|segmentation|target"
_SPLITS = "|".join(sorted(SPLIT_WORDS, key=len, reverse=True))
_SPLIT_FOLDER = re.compile(f"((?:(?:{_FILLERS})s?)*)({_SPLITS})((?:(?:{_FILLERS})s?)*)")
_SPLIT_INSIDE = re.compile(r"(train(?:ing|val)?|val(?:id|idation)?|test(?:ing)?|holdout)(?:data|set)?\d*")
_ROBOFLOW = re.compile(r"(.+?)(?:_(?:jpe?g|png|bmp|tiff?|webp|heic))?\.rf\.[0-9a-z]{16,}", re.IGNORECASE)
_SUBJECT = re.compile(r"(?<![a-z])(?:patient|subject|participant|sub(?=-))[-_ ]?0*(\d+)", re.IGNORECASE)


def stem(name: str) -> str:
    """A file name without its extension, and without `.gz`."""
    return re.sub(r"\.[^./]+(\.gz)?$", "", name, flags=re.IGNORECASE)


def fold(text: str) -> str:
    """The form in which names are compared. macOS stores accents as separate characters, and Windows ignores case."""
    return unicodedata.normalize("NFC", text).casefold()


def squeeze(text: str) -> str:
    """Only the letters and digits, so that `Ground truth`, `groundTruth` and `ground_truth` are equal."""
    return re.sub(r"[\W_]", "", fold(text))


def words(name: str) -> list[str]:
    """The words of a name, in lower case: `labelsTr` has two, and `manual1` is one."""
    return re.findall(r"[^\W_]+", fold(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)))


def has_word(name: str, among: frozenset[str]) -> bool:
    """Whether the name holds one of the words, perhaps as a plural or with a number."""
    return any(word in among or word.rstrip("0123456789").removesuffix("s") in among for word in words(name))


def ends_with(name: str, among: frozenset[str]) -> bool:
    """Whether a file's stem is a name followed by one of the words, as in `x_overlay`."""
    found = words(stem(name))
    return len(found) > 1 and found[-1] in among


@functools.lru_cache(4096)
def folder_split(name: str) -> str | None:
    """The split that a folder's name is all about, as in `val`, `testdata`, `train_img` and `labelsTr`."""
    match = _SPLIT_FOLDER.fullmatch(squeeze(name))
    return SPLIT_WORDS[match[2]] if match else None


@functools.lru_cache(4096)
def mentioned_split(name: str) -> str | None:
    """The split that a longer name mentions. `crack_test` may be a split, and `load_test` may not."""
    found = {SPLIT_WORDS[match[1]] for word in words(name) if (match := _SPLIT_INSIDE.fullmatch(word))}
    return found.pop() if len(found) == 1 else None


@functools.lru_cache(4096)
def folder_words(name: str) -> tuple[str, ...]:
    """The words of a folder's name, but for its split."""
    if match := _SPLIT_FOLDER.fullmatch(squeeze(name)):
        return tuple(filter(None, (match[1], match[3])))
    return tuple(word for word in words(name) if not _SPLIT_INSIDE.fullmatch(word))


def group_of(name: str) -> str | None:
    """The subject or the source photo that a sample's path names, as `patient_07/left.png` and Roboflow's copies do."""
    if match := _SUBJECT.search(name):
        return f"subject {match[1]}"
    match = _ROBOFLOW.match(name.rpartition("/")[2])
    return fold(match[1]) if match else None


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
        folded = [fold(name) for name in chosen]
        counts = collections.Counter(folded)
        if len(counts) == len(chosen):
            return chosen
        levels = [min(level + (counts[name] > 1), 3) for level, name in zip(levels, folded, strict=True)]


# The rest serves callers that have not yet moved to `inputs`.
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
