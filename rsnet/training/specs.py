"""Turns a config's `input` and `model` sections into a `ModelSpec`."""

from collections.abc import Sequence

import numpy as np
from ml_collections import ConfigDict

from rsnet.data.dataset import Dataset
from rsnet.errors import RsnetError
from rsnet.inference.spec import ModelSpec
from rsnet.models import Architecture
from rsnet.pipeline.preprocessing import Preprocessing

_POSITIONS_PER_WIDTH = 2.6  # Between the best settings for CHASE_DB1 and HRF in the recipe study.


def check_input(inputs: ConfigDict) -> None:
    changed = [name for name, default in {"scale": 1, "size": (), "diameter": 0}.items() if inputs[name] != default]
    if len(changed) > 1:
        raise RsnetError(f"set only one of input.{changed[0]} and input.{changed[1]}")
    if changed and inputs.mode in ("native", "auto"):
        raise RsnetError(f"input.{changed[0]} needs input.mode to be resize, blur or fold, not {inputs.mode}")


def check_config(config: ConfigDict) -> None:
    """The checks across fields that need no data."""
    check_input(config.input)
    if not config.train.init_from:
        fold = config.input.fold if config.input.mode == "fold" else 1
        Architecture(config.model.name, config.model.widths, fold).check_crop(config.train.crop)
    if not any(config.loss[name] for name in ("bce", "dice", "skeleton_recall", "cl_dice")):
        raise RsnetError("every loss has a weight of 0; set loss.bce or loss.dice")


def make_spec(config: ConfigDict, dataset: Dataset, training: Sequence[int]) -> ModelSpec:
    inputs = config.input
    scale, fold = inputs.scale, inputs.fold if inputs.mode == "fold" else 1
    if inputs.mode == "auto":
        scale, fold = suggest_scale_and_fold(dataset, training)
    preprocessing = Preprocessing(
        scale, inputs.size, inputs.diameter, inputs.mode == "blur", dataset.is_fundus, inputs.contrast
    )
    return ModelSpec(
        Architecture(config.model.name, config.model.widths, fold, config.model.deep_supervision), preprocessing
    )


def suggest_scale_and_fold(dataset: Dataset, indices: Sequence[int]) -> tuple[float, int]:
    """Gives each network position about 0.4 of the structures' mean width, and folds rather than shrinks."""
    facts = [dataset.facts[index] for index in indices]
    mean_width = 2 * sum(f.label_pixels for f in facts) / max(sum(f.label_edge for f in facts), 1)
    cell = max(mean_width / _POSITIONS_PER_WIDTH, 1)
    fold = min(2 ** round(np.log2(cell)), 4)
    ratio = fold / cell
    return (1.5 if ratio > 1.25 else 1.0 if ratio > 0.6 else 0.5), fold
