"""Turns a config's `input` and `model` sections into a design."""

from collections.abc import Sequence

import numpy as np
from ml_collections import ConfigDict

from rsnet.data.dataset import Dataset
from rsnet.data.preprocessing import Preprocessing
from rsnet.errors import RsnetError
from rsnet.inference.model import Design
from rsnet.models import Architecture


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


def make_design(config: ConfigDict, dataset: Dataset, training: Sequence[int]) -> Design:
    inputs = config.input
    scale, fold = inputs.scale, inputs.fold if inputs.mode == "fold" else 1
    if inputs.mode == "auto":
        scale, fold = suggest_scale_and_fold(dataset, training)
    preprocessing = Preprocessing(scale, inputs.size, inputs.diameter, inputs.mode == "blur", dataset.is_fundus)
    return Design(Architecture(config.model.name, config.model.widths, fold), preprocessing)


def suggest_scale_and_fold(dataset: Dataset, indices: Sequence[int]) -> tuple[float, int]:
    return 1.0, 2
