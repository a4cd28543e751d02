"""Reads one sample: its photo, its field of view and its label, upright and aligned."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool

from rsnet.data import images, labels, masks
from rsnet.data.alignment import align
from rsnet.data.options import DEFAULT_OPTIONS, DataOptions
from rsnet.data.samples import Sample


class Example(NamedTuple):
    """A photo with its labels."""

    photo: images.Photo
    labels: Bool[np.ndarray, "classes h w"]  # One mask per class. Classes may overlap.
    region: masks.Mask | None = None  # The field of view; None is the whole image.
    ignored: masks.Mask | None = None  # Pixels that the network sees, but that no loss or score counts.

    @property
    def label(self) -> masks.Mask:
        """The pixels that belong to any class."""
        return labels.Labels(self.labels).any

    @property
    def valid(self) -> masks.Mask | None:
        """The pixels that losses and scores count; None is the whole image."""
        return labels.Labels(self.labels, self.ignored).valid(self.region)


class Scene(NamedTuple):
    """What can be read of a sample before the meaning of its label is known."""

    photo: images.Photo  # With the file's own channels and depth.
    region: masks.Mask | None  # The field of view, if one is given.
    orientation: int  # The EXIF orientation that made the photo upright.


def read_scene(sample: Sample) -> Scene:
    """Decodes the photo, and the field of view if one is given."""
    decoded = images.decode(sample.image)
    photo = images.to_photo(decoded, sample.image, channels=None, bits=None)
    if sample.fov is None:
        return Scene(photo, None, decoded.orientation)
    region = align(masks.read_region(sample.fov), photo.shape, sample.fov, sample.image, decoded.orientation, photo)
    return Scene(photo, region, decoded.orientation)


def fit_labels(
    found: labels.Labels, sample: Sample, shape: tuple[int, ...], orientation: int, photo: images.Photo | None
) -> labels.Labels:
    """Aligns a label's masks and ignored pixels with the photo, all in the same way. See `align` for the arguments."""
    planes = found.masks if found.ignored is None else np.concatenate([found.masks, found.ignored[None]])
    aligned = align(np.moveaxis(planes, 0, 2), shape, sample.label, sample.image, orientation, photo)
    planes = np.ascontiguousarray(np.moveaxis(aligned, 2, 0))
    return labels.Labels(planes) if found.ignored is None else labels.Labels(planes[:-1], planes[-1])


def read_example(sample: Sample, options: DataOptions = DEFAULT_OPTIONS) -> Example:
    """Reads a sample that belongs to no set, with its photo as 8-bit RGB."""
    photo, region, orientation = read_scene(sample)
    found = labels.read_one(images.decode(sample.label, is_label=True), sample.label, options)
    found = fit_labels(found, sample, photo.shape, orientation, photo)
    return Example(images.conform(photo), found.masks, region, found.ignored)
