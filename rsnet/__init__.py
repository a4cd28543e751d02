"""Segments thin structures, such as retinal vessels and cracks, and scores the result by width."""

from rsnet.lazy import exports

__all__, __getattr__ = exports(
    "rsnet",
    {
        "RsnetError": "errors",
        "ops": "ops",
        "Model": "inference.model",
        "Patterns": "data.options",
        "Widths": "evaluation.counts",
        "check": "study.checking",
        "compare": "evaluation.comparing",
        "evaluate": "evaluation.evaluate",
        "export": "inference.exporting",
        "load_model": "inference.bundle",
        "measure": "morphometry.measuring",
        "measure_files": "morphometry.measuring",
        "predict_files": "inference.predict",
        "read_mask": "data.masks",
        "read_photo": "data.images",
        "report": "study.reporting",
        "score": "evaluation.scoring",
        "score_files": "evaluation.scoring",
        "sweep": "study.sweeping",
        "train": "training.segmentation",
    },
)
