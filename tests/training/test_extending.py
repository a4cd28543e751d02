"""Runs docs/extending.md as it is written, from a folder outside the checkout."""

import json
import re
import shlex
import shutil
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import rsnet

PAGE = (Path(__file__).parents[2] / "docs/extending.md").read_text()
BLOCKS = re.findall(r"```python\n(?:# (\S+\.py)\n)?(.*?)```", PAGE, re.DOTALL)
COMMANDS = [
    shlex.split(line)[1:] for block in re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL) for line in block.splitlines()
]


@pytest.fixture
def project(vessels, tmp_path, monkeypatch):
    for name, code in BLOCKS:
        if name:
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(code)
    shutil.copytree(vessels, tmp_path / "DATA")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [folder for folder in sys.path if folder])
    yield tmp_path
    for name in [name for name in sys.modules if name.split(".")[0] in ("my_lab", "experiment")]:
        del sys.modules[name]


def test_the_page_works_as_written(project, cli):
    # The page's first command resumes a run, which must end as if it had never stopped.
    assert cli(*COMMANDS[0], "--config.train.save_seconds=0")[0] == 0
    unbroken = rsnet.load_model("runs/own", trust_code=True)
    shutil.rmtree("runs/own/checkpoints/100")
    outcomes = {}
    for words in COMMANDS:
        outcomes[words[0]] = status, _, error = cli(*words)
        assert status == 0, error
    assert "resuming from step 50" in outcomes["train"][2]
    model = rsnet.load_model("own.rsnet", trust_code=True)
    jax.tree.map(np.testing.assert_array_equal, model.members, unbroken.members)

    last = json.loads(Path("runs/own/metrics.jsonl").read_text().splitlines()[-1])
    assert last["train/boundary"] > 0 and 0 < last["val/brier"] < 0.1 and last["val/dice"] > 0.6
    assert (
        "brier" in outcomes["evaluate"][1] and "brier" in next(Path("runs/ablation/report").glob("*.html")).read_text()
    )
    assert len(list(Path("masks").glob("*_mask.png"))) == 10
    logs = {path.parts[-3]: path.read_text() for path in Path("runs/ablation").rglob("metrics.jsonl")}
    assert "train/boundary" in logs["with"] and "train/boundary" not in logs["without"]
    status, _, error = cli("predict", "DATA/images", "--model", "own.rsnet", "--out", "untrusted")
    assert status == 1 and "--trust-code" in error

    names = {}
    for name, code in BLOCKS:
        if not name:
            exec(code, names)
    assert names["loss"] < 0.2
    jax.tree.map(np.testing.assert_array_equal, names["best"], model.members[0])
