"""Works out which files in a folder are images, labels and fields of view, and which split each is in."""

import collections
import re

from etils import epath

from rsnet.data import lists, naming, public_sets
from rsnet.data.options import DEFAULT_OPTIONS, DataOptions, Patterns
from rsnet.data.samples import SPLIT_WORDS, Listing, Sample
from rsnet.errors import RsnetError
from rsnet.runtime import files

_FOLDERS = {
    "image": "image|img|original|photo|rgb|stareimage|jpegimage",
    "label": "label|lab|gt|groundtruth|manual|manual1|1stmanual|labelsah|annotation|segmentation|seg|target",
    "second": "2ndmanual|manual2|labelsvk",
    "mask": "mask",
    "fov": "fov|fovmask|roi",
}
Roles = dict[str, list[epath.Path]]


def find_samples(data: files.PathLike | Patterns, options: DataOptions = DEFAULT_OPTIONS) -> Listing:
    """Lists a folder in any supported layout, a CSV list, or `tfds:NAME`."""
    if str(data).startswith("tfds:"):
        from rsnet.data import tfds

        return tfds.list_prepared(str(data).removeprefix("tfds:"))
    root = epath.Path(str(data))
    if not root.exists():
        raise RsnetError(f"{root}: no such file or folder")
    listing = (lists.find_list(root) or list_folder(root)) if root.is_dir() else lists.read_list(root)
    if not (listing.samples or listing.problems):
        raise RsnetError(
            f"{root}: found no image with a label; put photos in images/ and masks of the same names in masks/"
        )
    return listing


def folder_role(name: str) -> tuple[str | None, str | None]:
    """The role and the split that a folder's name gives, as in `train_img` or `labelsTr`."""
    words = re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(Tr|Ts)$", r" \1", name).lower())
    split = next((SPLIT_WORDS[word] for word in words if word in SPLIT_WORDS), None)
    rest = "".join(word for word in words if word not in SPLIT_WORDS)
    role = next((role for role, pattern in _FOLDERS.items() if re.fullmatch(f"({pattern})s?", rest)), None)
    return role, split if role or rest in ("", "set", "data", "dataset") else None


def list_folder(root: epath.Path) -> Listing:
    paths = naming.walk(root)
    stems = {(path.parent, naming.keys(path)[0]) for path in paths}
    places: dict[tuple[str, ...], dict[str | None, Roles]] = {}
    for path in paths:
        place, role, split = [], None, None
        for folder in path.relative_to(root).parts[:-1]:
            named_role, named_split = folder_role(folder)
            role, split = named_role or role, named_split or split
            place += [] if named_role or named_split else [folder]
        if role in (None, "image"):
            has_sibling = any((path.parent, key) in stems for key in naming.keys(path)[1:])
            role = (naming.suffix_role(path) if role is None or has_sibling else None) or "image"
        elif naming.suffix_role(path) == "second" and role == "label":
            role = "second"
        places.setdefault(tuple(place), {}).setdefault(split, collections.defaultdict(list))[role].append(path)
    listing = Listing()
    for splits in places.values():
        found = [sample for split, roles in splits.items() for sample in _pair_up(root, roles, split, listing)]
        listing.samples += public_sets.recognise(found)
    return listing


def _pair_up(root: epath.Path, roles: Roles, split: str | None, listing: Listing) -> list[Sample]:
    """The samples of one split in one place. What is wrong goes into `listing`."""
    images = roles["image"]
    # Beside real labels, as in DRIVE and HRF, "mask" means the field of view.
    is_drive = any(re.fullmatch(r"\d\d_(training|test)_mask", naming.keys(path)[0]) for path in roles["mask"])
    if roles["label"] or is_drive:
        labels, fovs = roles["label"], roles["fov"] or roles["mask"]
    else:
        labels, fovs = roles["mask"], roles["fov"]
    if images and not labels and split == "test":
        listing.notes.append(f"{images[0].parent}: its {len(images)} test images have no labels and are left out")
        return []
    label_of, problems = naming.pair(images, labels, "label")
    fov_of, fov_problems = naming.pair(images, fovs, "field of view")
    listing.problems += problems + fov_problems
    named = "\n".join(problems)
    listing.unlabelled += [
        f"{path}: has no label" for path in images if path not in label_of and str(path) not in named
    ]
    unused = set(labels) - set(label_of.values())
    listing.notes += [f"{path}: has no image" for path in sorted(unused) if str(path) not in named]
    return [
        Sample(path.relative_to(root).as_posix(), path, label_of[path], fov_of.get(path), split)
        for path in images
        if path in label_of
    ]
