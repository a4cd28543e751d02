"""Turns a config's `input` and `model` sections into a `ModelSpec`, from scratch or from a model to fine-tune."""

import dataclasses
import logging
from collections.abc import Sequence

import numpy as np
from jaxtyping import PyTree
from ml_collections import ConfigDict

from rsnet.data.dataset import Dataset
from rsnet.errors import RsnetError
from rsnet.inference.spec import ModelSpec
from rsnet.models import Architecture
from rsnet.pipeline.preprocessing import Preprocessing
from rsnet.runtime import files

log = logging.getLogger(__name__)
_POSITIONS_PER_WIDTH = 2.6  # Between the best settings for CHASE_DB1 and HRF in the recipe study.


def check_input(inputs: ConfigDict) -> None:
    """Refuses fields of a config's `input` section that contradict each other."""
    changed = [name for name, default in {"scale": 1, "size": (), "diameter": 0}.items() if inputs[name] != default]
    if len(changed) > 1:
        raise RsnetError(f"set only one of input.{changed[0]} and input.{changed[1]}")
    if changed and inputs.mode in ("native", "auto"):
        raise RsnetError(f"input.{changed[0]} needs input.mode to be resize, blur or fold, not {inputs.mode}")
    if inputs.max_diameter and not 0 < inputs.diameter <= inputs.max_diameter:
        raise RsnetError("input.max_diameter needs an input.diameter that is no larger")


def check_network(config: ConfigDict) -> None:
    """Builds the config's network. A user's own is traced later, when the data have given its channels and classes."""
    architecture = _make_architecture(config)
    if config.train.init_encoder and architecture.name != "resnet":
        raise RsnetError("train.init_encoder needs model.name to be resnet")
    if architecture.is_built_in:
        architecture.check_crop(config.train.crop)
    architecture.build()


def _make_architecture(
    config: ConfigDict, fold: int | None = None, classes: int = 1, channels: int = 3
) -> Architecture:
    """The network that a config describes. Without `fold`, it has the config's own, or 1."""
    model, fold = config.model, fold or (config.input.fold if config.input.mode == "fold" else 1)
    return Architecture(model.name, model.widths, fold, model.deep_supervision, classes, channels, model.args.to_dict())


def make_spec(
    config: ConfigDict, dataset: Dataset, training: Sequence[int], parent: ModelSpec | None = None
) -> ModelSpec:
    """Settles all that the config leaves to the data.

    Args:
        config: A checked config.
        dataset: The data set, which gives the classes, channels and bit depth.
        training: The indices of its training images, whose labels set the scale and fold in `auto` mode.
        parent: The model to fine-tune, if any. It gives the network, the fold and by default the input settings.
    """
    inputs, classes, channels = config.input, len(dataset.classes) or 1, dataset.channels
    scale, fold = inputs.scale, parent.architecture.fold if parent else None
    if inputs.mode == "auto":
        scale, fold = suggest_scale_and_fold(dataset, training, fold)
    contrast = inputs.contrast
    if contrast == "auto":  # 16-bit values often fill only a narrow range, where local contrast would be nearly flat.
        contrast = "spread" if dataset.bits != 8 else "fixed" if config.train.init_encoder else "local"
    given = {name: inputs[name] for name in ("size", "diameter", "max_diameter", "labels", "grow_back")}
    preprocessing = Preprocessing(scale, blur=inputs.mode == "blur", contrast=contrast, **given)
    if parent is None:
        architecture = _make_architecture(config, fold, classes, channels)
    else:
        if channels == 1 and parent.architecture.channels == 3:
            channels = 3  # Grey photos pass as RGB ones, so the first layer need not start anew.
        architecture = dataclasses.replace(parent.architecture, num_classes=classes, channels=channels)
        if config.train.init_input == "parent":
            is_same_depth = parent.preprocessing.bits == dataset.bits
            kept = parent.preprocessing.contrast if is_same_depth else contrast
            preprocessing = dataclasses.replace(parent.preprocessing, contrast=kept)
    preprocessing = dataclasses.replace(preprocessing, fundus=dataset.is_fundus, channels=channels, bits=dataset.bits)
    return ModelSpec(architecture, preprocessing, dataset.classes)


def suggest_scale_and_fold(dataset: Dataset, indices: Sequence[int], fold: int | None = None) -> tuple[float, int]:
    """Gives each network position about 0.4 of the structures' mean width, and folds rather than shrinks.

    If `fold` is given, only the scale is chosen.
    """
    facts = [dataset.facts[index] for index in indices]
    mean_width = 2 * sum(f.label_pixels for f in facts) / max(sum(f.label_edge for f in facts), 1)
    pixels_per_position = max(mean_width / _POSITIONS_PER_WIDTH, 1)
    fold = fold or min(2 ** round(np.log2(pixels_per_position)), 4)
    ratio = fold / pixels_per_position
    return (1.5 if ratio > 1.25 else 1.0 if ratio > 0.6 else 0.5), fold


def load_encoder(path: files.PathLike, fresh: PyTree) -> PyTree:
    """The `fresh` variables of a `resnet` network, with the encoder from a safetensors file."""
    import safetensors.numpy

    from rsnet.models import resnet

    try:
        return resnet.with_encoder(fresh, safetensors.numpy.load(files.read_bytes(files.absolute(path))))
    except (safetensors.SafetensorError, ValueError) as error:
        raise RsnetError(
            f"{path} is not the safetensors file of a ResNet-18 that fits this network, which takes unfolded RGB photos"
            f" and at most four model.widths: {error}"
        ) from error


def transfer_weights(parent: PyTree, fresh: PyTree) -> PyTree:
    """The parent's variables where they fit. Layers that other classes or channels reshape keep the `fresh` ones."""
    from flax import traverse_util  # `rsnet check` uses this module too, and starts sooner without Flax.

    old, new = traverse_util.flatten_dict(parent), traverse_util.flatten_dict(fresh)
    fitting = {path: old[path] for path in new if path in old and old[path].shape == new[path].shape}
    if layers := sorted({"/".join(path[1:-1]) for path in new.keys() - fitting.keys()}):
        log.info("these layers have another shape than the parent's, and start anew: %s", ", ".join(layers))
    return traverse_util.unflatten_dict(new | fitting)
