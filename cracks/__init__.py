"""CrackForward (arXiv 2604.19941): grows labelled cracks to later severity stages, photo and mask."""

from rsnet.lazy import exports

__all__, __getattr__ = exports(
    "cracks",
    {
        "Grower": "grower",
        "grow_file": "synthesis",
        "load_grower": "grower",
        "quality": "realism",
        "stages": "severity",
        "synthesize": "synthesis",
        "train": "gan.training",
    },
)
