import logging
import os
import tempfile
from pathlib import Path

import hypothesis
import pytest

os.environ["JAX_PLATFORMS"] = "cpu"
_cache = tempfile.TemporaryDirectory(prefix="rsnet-tests-")
os.environ["XDG_CACHE_HOME"] = os.path.join(_cache.name, "home")
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", os.path.join(_cache.name, "xla"))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.05")

hypothesis.settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
hypothesis.settings.load_profile("quick")


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("RSNET_DATA"):
        pytest.skip("RSNET_DATA is not set")
    return Path(os.environ["RSNET_DATA"])


@pytest.fixture(scope="session")
def vessels(tmp_path_factory):
    """Ten small drawn photos with labels."""
    from rsnet.data import synthetic

    folder = tmp_path_factory.mktemp("data") / "vessels"
    synthetic.write_set(folder, 10, size=96)
    return folder


@pytest.fixture(scope="session")
def trained(vessels, tmp_path_factory):
    """A finished run on `vessels`. Tests must not change it."""
    from helpers import TINY

    import rsnet

    workdir = tmp_path_factory.mktemp("runs") / "tiny"
    rsnet.train("vessels/fast", vessels, workdir, TINY | {"train.steps": 150})
    return workdir


@pytest.fixture
def cli(capsys, monkeypatch):
    """Runs `rsnet`, or another program's `main`, and gives the exit status, stdout and stderr."""
    from rsnet.cli import main as rsnet_main

    # The program points these at the captured stderr, which closes with the test.
    for logger in map(logging.getLogger, ("rsnet", "cracks")):
        monkeypatch.setattr(logger, "handlers", [])
        monkeypatch.setattr(logger, "propagate", True)

    def run(*words, main=rsnet_main):
        capsys.readouterr()
        return main([str(word) for word in words]), *capsys.readouterr()

    return run
