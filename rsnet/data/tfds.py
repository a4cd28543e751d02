"""TensorFlow Datasets, without TensorFlow: builders on rsnet's readers, and prepared sets as training data."""

import dataclasses
import functools
import io
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow_datasets as tfds
from PIL import Image
from tensorflow_datasets.proto import tf_example_pb2

from rsnet.data import layouts, public_sets
from rsnet.data.dataset import read_example
from rsnet.data.options import DataOptions
from rsnet.data.samples import SPLIT_WORDS, Listing, Sample
from rsnet.errors import RsnetError, raise_all
from rsnet.runtime import files

_FEATURES = {
    "image": ("image",),
    "label": ("mask", "segmentation_mask", "segmentation", "annotation", "label"),
    "fov": ("fov",),
}
_IMAGES_PER_SHARD = 64
_UNSPLIT = "unsplit"

tfds.core.utils.gcs_utils._is_gcs_disabled = True  # Or TFDS asks Google Cloud Storage about every set.


class Builder(tfds.core.dataset_builder.ShardBasedBuilder):
    """Builds `rsnet/<set>` from a local download. It goes shard by shard, since the shuffler needs TensorFlow."""

    name = "rsnet"
    VERSION = tfds.core.Version("1.0.0")
    BUILDER_CONFIGS = tuple(tfds.core.BuilderConfig(name=name.lower()) for name in (*public_sets.NAMES, "custom"))  # type: ignore[assignment]

    def __init__(self, samples: Sequence[Sample] = (), foreground: str = "", **options: Any) -> None:
        self._samples, self._foreground = samples, foreground
        super().__init__(**{"file_format": "array_record", **options})

    def _info(self) -> tfds.core.DatasetInfo:
        channels = {"image": 3, "mask": 1} | ({"fov": 1} if any(sample.fov for sample in self._samples) else {})
        pictures = {
            name: tfds.features.Image(shape=(None, None, count), encoding_format="png")
            for name, count in channels.items()
        }
        texts = {name: tfds.features.Text() for name in ("name", "group")}
        return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(pictures | texts))

    def _shard_iterators_per_split(self, dl_manager: Any) -> dict[str, list[Any]]:
        splits: dict[str, list[Sample]] = {}
        for sample in self._samples:
            splits.setdefault(sample.split or _UNSPLIT, []).append(sample)
        return {
            split: [
                functools.partial(self._shard, own[i : i + _IMAGES_PER_SHARD])
                for i in range(0, len(own), _IMAGES_PER_SHARD)
            ]
            for split, own in splits.items()
        }

    def _shard(self, samples: list[Sample]) -> Iterator[tuple[str, dict[str, Any]]]:
        def encode(sample: Sample) -> dict[str, Any]:
            example = read_example(sample, DataOptions(foreground=self._foreground))
            photo, label, region = example.photo, example.label, example.region
            pictures = {"image": photo, "mask": label * np.uint8(255)}
            if "fov" in self.info.features:
                pictures["fov"] = (np.ones_like(label) if region is None else region) * np.uint8(255)
            return {name: _png(pixels) for name, pixels in pictures.items()} | {
                "name": sample.name,
                "group": sample.group or "",
            }

        for example in files.map_ahead(encode, samples):
            if isinstance(example, RsnetError):
                raise example
            yield example["name"], example


def _png(pixels: np.ndarray) -> bytes:
    encoded = io.BytesIO()
    Image.fromarray(pixels).save(encoded, "PNG", compress_level=1)
    return encoded.getvalue()


def build(data: files.PathLike, data_dir: files.PathLike | None = None, foreground: str = "") -> str:
    """Prepares a set in `data_dir`, by default TFDS's own. Returns what to pass as `--data`."""
    listing = layouts.find_samples(data)
    raise_all(listing.problems + listing.unlabelled)
    sources = {sample.source for sample in listing.samples}
    config = (sources.pop() if len(sources) == 1 else "").lower() or "custom"
    builder = Builder(listing.samples, foreground, config=config, data_dir=data_dir)
    if builder.is_prepared():
        raise RsnetError(f"{builder.data_dir} is already prepared; delete it or choose another data_dir")
    builder.download_and_prepare()
    return f"tfds:{builder.data_dir}"


@dataclasses.dataclass(frozen=True)
class _Field:
    """One encoded feature of one record, read as if it were a file."""

    records: Any
    index: int
    feature: str
    origin: str

    def read_bytes(self) -> bytes:
        return (
            tf_example_pb2.Example.FromString(self.records[self.index])
            .features.feature[self.feature]
            .bytes_list.value[0]
        )

    def __str__(self) -> str:
        return f"{self.origin}/{self.feature}"


def list_prepared(name: str) -> Listing:
    """`name` is a prepared set's name in `TFDS_DATA_DIR`, or its folder. Nothing is downloaded."""
    try:
        is_folder = (tfds.core.Path(name) / "dataset_info.json").exists()
        builder = (
            tfds.builder_from_directory(name) if is_folder else tfds.core.read_only_builder.builder_from_files(name)
        )
        splits = builder.as_data_source(deserialize_method=tfds.decode.DeserializeMethod.RAW_BYTES)
    except (ValueError, OSError, NotImplementedError) as error:
        raise RsnetError(f"tfds:{name}: not a set prepared as array_record ({str(error).splitlines()[0]})") from error
    features = builder.info.features
    pictures = [key for key in features.keys() if isinstance(features[key], tfds.features.Image)]  # noqa: SIM118
    image, label, fov = (next((key for key in keys if key in pictures), None) for keys in _FEATURES.values())
    if not (image and label):
        raise RsnetError(
            f"tfds:{name}: needs the image features image and mask, but has {', '.join(pictures) or 'none'}"
        )
    listing = Listing()
    source = next(
        (known for known in public_sets.NAMES if builder.info.full_name.startswith(f"rsnet/{known.lower()}/")), ""
    )
    for split, records in splits.items():
        for index in range(len(records)):
            own_name, group = (
                _Field(records, index, key, "").read_bytes().decode() if builder.name == "rsnet" else ""
                for key in ("name", "group")
            )
            sample_name = own_name or f"{split}/{index}"
            fields = [_Field(records, index, key, f"tfds:{name}/{sample_name}") for key in (image, label, fov) if key]
            region = fields[2] if fov else None
            listing.samples.append(
                Sample(sample_name, fields[0], fields[1], region, SPLIT_WORDS.get(split), group or None, source)
            )
    return listing
