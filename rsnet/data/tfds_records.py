"""Lists the records of a set that TensorFlow Datasets has prepared, without TensorFlow or the network."""

import dataclasses
import json
from typing import Any

import numpy as np
import tensorflow_datasets as tfds
from tensorflow_datasets.proto import tf_example_pb2

from rsnet.data import formats, images, in_memory, public_sets
from rsnet.data.meaning import IGNORED_NAME
from rsnet.data.options import DEFAULT_OPTIONS, DataOptions
from rsnet.data.samples import SPLIT_WORDS, Listing, Sample
from rsnet.errors import RsnetError

tfds.core.utils.gcs_utils._is_gcs_disabled = True  # Or TFDS asks Google Cloud Storage about every set.


@dataclasses.dataclass(frozen=True)
class _Field:
    """One encoded feature of one record, read as if it were a file."""

    records: Any = dataclasses.field(compare=False)
    index: int
    origin: str
    feature: str

    def read_bytes(self) -> bytes:
        record = tf_example_pb2.Example.FromString(self.records[self.index])
        return record.features.feature[self.feature].bytes_list.value[0]

    def __str__(self) -> str:
        return f"{self.origin}/{self.feature}"


class _Bands(_Field):
    """A photo with its own channels, of which none is transparency."""

    def decode(self) -> images.Decoded:
        return formats.decode_bytes(self.read_bytes(), self)._replace(has_bands=True)


@dataclasses.dataclass(frozen=True)
class _Classes:
    """A label that is stored as one mask for each class, and one for the ignored pixels."""

    names: tuple[str, ...]
    fields: tuple[_Field, ...]

    def decode(self) -> images.Decoded:
        masks = [images.decode(field).pixels > 0 for field in self.fields]
        return images.Decoded(np.stack(masks, axis=2), class_names=self.names)

    def __str__(self) -> str:
        return str(self.fields[0])


def list_prepared(name: str, options: DataOptions = DEFAULT_OPTIONS) -> Listing:
    """`name` is a prepared set's name in `TFDS_DATA_DIR`, or its folder. Nothing is downloaded."""
    try:
        is_folder = (tfds.core.Path(name) / "dataset_info.json").exists()
        builder = (
            tfds.builder_from_directory(name) if is_folder else tfds.core.read_only_builder.builder_from_files(name)
        )
        splits = builder.as_data_source(deserialize_method=tfds.decode.DeserializeMethod.RAW_BYTES)
    except (ValueError, OSError, NotImplementedError) as error:
        raise RsnetError(f"tfds:{name}: not a set prepared as array_record ({str(error).splitlines()[0]})") from error
    features = dict(builder.info.features.items())
    pictures = [key for key, feature in features.items() if isinstance(feature, tfds.features.Image)]
    image, label, fov = (next((key for key in keys if key in pictures), "") for keys in in_memory.KEYS.values())
    if not (image and label):
        found = ", ".join(pictures) or "none"
        raise RsnetError(f"tfds:{name}: needs the image features image and mask, but has {found}")
    source = next((n for n in public_sets.NAMES if builder.info.full_name.startswith(f"rsnet/{n.lower()}/")), "")
    # Other sets may use the same feature names for other things.
    own = features.keys() if builder.name == "rsnet" else set[str]()

    def text(records: Any, index: int, key: str) -> str:
        return _Field(records, index, "", key).read_bytes().decode() if key in own else ""

    classes = json.loads(text(next(iter(splits.values())), 0, "classes") or "[]")
    masks = {title: f"class_{number}" for number, title in enumerate(classes)} or {"foreground": label}
    masks |= {IGNORED_NAME: "ignored"} if "ignored" in own else {}
    has_classes = bool(classes) or IGNORED_NAME in masks
    listing = Listing(options=_for_stored_classes(options, classes) if has_classes else None)
    for split, records in splits.items():
        for index in range(len(records)):
            sample_name = text(records, index, "name") or f"{split}/{index}"
            place = records, index, f"tfds:{name}/{sample_name}"
            stored = _Classes(tuple(masks), tuple(_Field(*place, key) for key in masks.values()))
            sample = Sample(
                sample_name,
                _Bands(*place, "bands") if "bands" in own else _Field(*place, image),
                stored if has_classes else _Field(*place, label),
                _Field(*place, fov) if fov else None,
                SPLIT_WORDS.get(split),
                text(records, index, "group") or None,
                source,
            )
            listing.samples.append(sample)
    return listing


def _for_stored_classes(options: DataOptions, classes: list[str]) -> DataOptions:
    """The options for labels that were decided when the set was built, so that only a choice of classes is left."""
    if classes and options.foreground:
        return dataclasses.replace(options, ignore="")
    chosen = tuple((name, name if name in classes else values) for name, values in options.classes)
    return dataclasses.replace(
        options, foreground="", ignore="", classes=chosen or tuple(zip(classes, classes, strict=True))
    )
