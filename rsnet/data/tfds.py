"""Builds data sets for TensorFlow Datasets with rsnet's readers, without TensorFlow."""

import functools
import io
import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from rsnet.data import images, public_sets
from rsnet.data.dataset import Dataset, DataSource, open_dataset
from rsnet.data.options import DataOptions
from rsnet.data.tfds_records import tfds  # As imported there, it does not ask Google Cloud Storage.
from rsnet.errors import RsnetError
from rsnet.runtime import files

_IMAGES_PER_SHARD = 64
_UNSPLIT = "unsplit"


class Builder(tfds.core.dataset_builder.ShardBasedBuilder):
    """Builds `rsnet/<set>` from a local download. It goes shard by shard, since the shuffler needs TensorFlow.

    Every record has `image` (8-bit RGB), `mask` (any class), `name` and `group`. Where the set has them, it also has
    `fov`, `ignored`, a mask `class_<n>` for each name in `classes` (a JSON list), and `bands`, the photo with its own
    channels and depth as a `.npy` file.
    """

    name = "rsnet"
    VERSION = tfds.core.Version("1.0.0")
    BUILDER_CONFIGS = tuple(tfds.core.BuilderConfig(name=name.lower()) for name in (*public_sets.NAMES, "custom"))  # type: ignore[assignment]

    def __init__(self, dataset: Dataset | None = None, **options: Any) -> None:
        self._dataset = dataset
        super().__init__(**{"file_format": "array_record", **options})

    def _info(self) -> tfds.core.DatasetInfo:
        masks, texts = ["mask"], ["name", "group"]
        if dataset := self._dataset:
            masks += ["fov"] * any(sample.fov for sample in dataset.samples)
            masks += ["ignored"] * any(facts.ignored_pixels for facts in dataset.facts)
            masks += [f"class_{number}" for number in range(len(dataset.classes))]
            texts += ["classes"] * bool(dataset.classes) + ["bands"] * ((dataset.channels, dataset.bits) != (3, 8))
        features = {
            name: tfds.features.Image(shape=(None, None, 3 if name == "image" else 1), encoding_format="png")
            for name in ("image", *masks)
        } | {name: tfds.features.Text() for name in texts}
        return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

    def _shard_iterators_per_split(self, dl_manager: Any) -> dict[str, list[Any]]:
        assert self._dataset is not None
        splits: dict[str, list[int]] = {}
        for index, sample in enumerate(self._dataset.samples):
            splits.setdefault(sample.split or _UNSPLIT, []).append(index)
        return {
            split: [
                functools.partial(self._shard, own[i : i + _IMAGES_PER_SHARD])
                for i in range(0, len(own), _IMAGES_PER_SHARD)
            ]
            for split, own in splits.items()
        }

    def _shard(self, indices: list[int]) -> Iterator[tuple[str, dict[str, Any]]]:
        for record in files.or_raise(files.map_ahead(self._record, indices)):
            yield record["name"], record

    def _record(self, index: int) -> dict[str, Any]:
        assert self._dataset is not None
        sample, example = self._dataset.samples[index], self._dataset[index]
        nothing = np.zeros_like(example.label)
        pictures = {
            "image": images.conform(example.photo),
            "mask": example.label,
            "fov": ~nothing if example.region is None else example.region,
            "ignored": nothing if example.ignored is None else example.ignored,
        } | {f"class_{number}": mask for number, mask in enumerate(example.labels)}
        wanted = self.info.features.keys()
        record: dict[str, Any] = {name: images.encode(pixels) for name, pixels in pictures.items() if name in wanted}
        if "classes" in wanted:
            record["classes"] = json.dumps(self._dataset.classes)
        if "bands" in wanted:
            np.save(saved := io.BytesIO(), example.photo)
            record["bands"] = saved.getvalue()
        return record | {"name": sample.name, "group": sample.group or ""}


def build(data: DataSource, data_dir: files.PathLike | None = None, foreground: str = "", **options: Any) -> str:
    """Prepares a data set for TensorFlow Datasets.

    Args:
        data: Anything that `rsnet.train` takes as its data.
        data_dir: Where to put it. The default is TFDS's own folder.
        foreground: Which label values are the structure, if that is ambiguous.
        **options: Other fields of a config's `data` section, such as `classes` and `ignore`.

    Returns:
        What to pass as `--data`.
    """
    dataset = open_dataset(data, DataOptions(foreground=foreground, **options))
    sources = {sample.source for sample in dataset.samples}
    config = (sources.pop() if len(sources) == 1 else "").lower() or "custom"
    builder = Builder(dataset, config=config, data_dir=data_dir)
    if builder.is_prepared():
        raise RsnetError(f"{builder.data_dir} is already prepared; delete it or choose another data_dir")
    builder.download_and_prepare()
    return f"tfds:{builder.data_dir}"
