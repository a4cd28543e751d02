"""What the names of files and folders say: their words, their split and their subject."""

import collections
import functools
import re
import unicodedata
from collections.abc import Sequence

from rsnet.data.samples import SPLIT_WORDS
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
    paths = [files.to_path(name) for name in names]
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
