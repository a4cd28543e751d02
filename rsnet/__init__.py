"""Segments thin structures, such as retinal vessels and cracks, and scores the result by width."""

import importlib
from typing import Any

from rsnet.errors import RsnetError

# Imported on first use, so that `rsnet --help` does not wait for JAX.
_HOMES = {
    "Model": "inference.model",
    "Widths": "evaluation.counts",
    "check": "study.checking",
    "evaluate": "evaluation.evaluate",
    "export": "inference.exporting",
    "load_model": "inference.bundle",
    "measure": "evaluation.measuring",
    "measure_files": "evaluation.measuring",
    "predict_files": "inference.predict",
    "read_mask": "data.masks",
    "read_photo": "data.images",
    "report": "study.reporting",
    "score": "evaluation.scoring",
    "score_files": "evaluation.scoring",
    "sweep": "study.sweeping",
    "train": "training.segmentation",
}
__all__ = ["RsnetError", *_HOMES]


def __getattr__(name: str) -> Any:
    if name == "ops":
        return importlib.import_module("rsnet.ops")
    if name not in _HOMES:
        raise AttributeError(f"module 'rsnet' has no attribute {name!r}")
    return getattr(importlib.import_module(f"rsnet.{_HOMES[name]}"), name)
