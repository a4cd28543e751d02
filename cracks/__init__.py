"""CrackForward (arXiv 2604.19941): grows labelled cracks to later severity stages, photo and mask."""

from rsnet.lazy import exports

__all__, __getattr__ = exports(
    "cracks",
    {
        "Grower": "grower",
        "evaluate": "evaluation.by_stage",
        "grow_file": "synthesis",
        "load_grower": "grower",
        "quality": "evaluation.realism",
        "segment": "evaluation.study",
        "stages": "severity",
        "study": "evaluation.study",
        "synthesize": "synthesis",
        "train": "gan.training",
    },
)
