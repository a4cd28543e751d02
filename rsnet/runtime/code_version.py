"""Identifies the code that made an entry of a cache, so that no entry outlives it."""

import functools
import hashlib
import pathlib
from importlib import resources

import numpy as np
import PIL


@functools.cache
def code_version(package: str) -> str:
    """A digest of a package's code. Unlike the version number, it also changes with each edit in a checkout."""
    sources = sorted(pathlib.Path(str(resources.files(package))).rglob("*.py"))
    code = hashlib.sha256(b"".join(source.read_bytes() for source in sources))
    return f"{code.hexdigest()} {np.__version__} {PIL.__version__}"
