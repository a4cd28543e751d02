"""CrackForward (arXiv 2604.19941): grows labelled cracks to later severity stages, photo and mask."""

from rsnet.lazy import exports

__all__, __getattr__ = exports(
    "cracks",
    {
        "Grower": "grower",
        "evaluate": "staged_scores",
        "grow_file": "synthesis",
        "load_grower": "grower",
        "quality": "realism",
        "segment": "segmenting",
        "stages": "severity",
        "study": "segmenting",
        "synthesize": "synthesis",
        "train": "gan.training",
    },
)
