"""What is known of a sample without its pixels. It is found once, and then comes from the cache on disk."""

import dataclasses
import hashlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from rsnet.data import duplicates, fact_cache, formats, fov, images, labels, masks
from rsnet.data.examples import Scene
from rsnet.data.samples import Sample
from rsnet.runtime import files
from rsnet.runtime.code_version import code_version


class Facts(NamedTuple):
    """What is kept of every image, however large the set."""

    height: int
    width: int
    diameter: int
    digest: str  # Of the photo's pixels as 8-bit RGB, or as they are if they are other bands.
    label_digest: str  # Of each class, the ignored pixels and the given field of view.
    label_pixels: int  # Of any class.
    label_edge: float  # The length of the label's outline.
    outline: fov.Outline | None
    signature: duplicates.Signature
    class_pixels: tuple[int, ...]
    ignored_pixels: int
    channels: int
    bits: int
    files_digest: str  # Of the sample's files and the labels' meaning, which together decide all of the above.


class Survey(NamedTuple):
    """What a sample holds, whatever its label means."""

    photo_facts: dict[str, Any]  # The fields of `Facts` that do not depend on the label.
    orientation: int
    contents: labels.Contents
    key: str  # A digest of each file.


def survey(sample: Sample, read_scene: Callable[[Sample], Scene]) -> Survey:
    """Reads a sample's files, but decodes them only if the cache does not know their content."""
    image, label = _Loaded.of(sample.image, is_label=False), _Loaded.of(sample.label, is_label=True)
    key = f"{image.digest} {label.digest} {None if sample.fov is None else _Loaded.of(sample.fov, True).digest}"

    def make() -> tuple[dict[str, Any], int, labels.Contents]:
        scene = read_scene(dataclasses.replace(sample, image=image))
        return _photo_facts(scene), scene.orientation, labels.survey(label.decode(), label)

    photo_facts, orientation, contents = fact_cache.remember(key, make)
    if outline := photo_facts["outline"]:
        photo_facts["outline"] = fov.Outline(tuple(outline[0]), outline[1])
    return Survey(photo_facts, orientation, labels.Contents(*contents), key)


def complete(
    surveyed: Survey, meaning: labels.Meaning, read: Callable[[], tuple[labels.Labels, masks.Mask | None]]
) -> Facts:
    """Adds the facts of the label. `read` gives it and the given field of view, if the cache lacks them."""
    key = f"{surveyed.key} {meaning}"
    found = fact_cache.remember(key, lambda: _label_facts(*read()))
    found["class_pixels"] = tuple(found["class_pixels"])
    files_digest = digest(f"{key} {code_version('rsnet')}".encode())
    return Facts(**surveyed.photo_facts, **found, files_digest=files_digest)


@dataclasses.dataclass(frozen=True)
class _Loaded:
    """A source that has been read into memory, with a digest of its content. It is decoded only on demand."""

    name: str
    digest: str
    decode: Callable[[], images.Decoded]

    @classmethod
    def of(cls, source: formats.Source, is_label: bool) -> "_Loaded":
        if hasattr(source, "decode"):
            decoded = source.decode()
            pixels, palette, *tags = decoded
            described = repr((pixels.shape, pixels.dtype, None if palette is None else palette.tolist(), tags))
            return cls(str(source), digest(described.encode(), pixels), lambda: decoded)
        content = files.read_bytes(source)
        return cls(str(source), digest(content), lambda: formats.decode_bytes(content, source, is_label))

    def __str__(self) -> str:
        return self.name


def _photo_facts(scene: Scene) -> dict[str, Any]:
    photo, rgb = scene.photo, images.conform(scene.photo)
    outline = fov.find_outline(rgb)
    region = fov.fill(outline, photo.shape) if scene.region is None else scene.region
    return {
        "height": photo.shape[0],
        "width": photo.shape[1],
        "channels": photo.shape[2],
        "bits": 8 * photo.itemsize,
        "diameter": fov.diameter(region),
        "digest": digest(rgb if photo.shape[2] in (1, 3) else photo),
        "outline": outline,
        "signature": duplicates.signature(rgb),
    }


def _label_facts(found: labels.Labels, region: masks.Mask | None) -> dict[str, Any]:
    label = found.any
    planes = [*found.masks, *([] if region is None else [region])]
    ignored: list[bytes | np.ndarray] = [] if found.ignored is None else [b"ignored", np.packbits(found.ignored)]
    return {
        "label_digest": digest(np.packbits(planes), *ignored),
        "label_pixels": int(np.count_nonzero(label)),
        "label_edge": masks.outline_length(label),
        "ignored_pixels": 0 if found.ignored is None else int(np.count_nonzero(found.ignored)),
        "class_pixels": [int(np.count_nonzero(mask)) for mask in found.masks],
    }


def digest(*parts: bytes | np.ndarray) -> str:
    """A short digest of bytes and of arrays' content."""
    hashed = hashlib.sha256()
    for part in parts:
        hashed.update(part if isinstance(part, bytes) else np.ascontiguousarray(part).data)
    return hashed.hexdigest()[:16]
