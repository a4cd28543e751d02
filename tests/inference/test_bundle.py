"""Bundles round-trip, hold no paths, run no code unasked, and give a message when they are malformed."""

import dataclasses
import io
import json
import shutil
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import rsnet
from rsnet.inference import bundle

V1 = Path(__file__).parents[1] / "fixtures/v1"
NETWORK = """
import flax.linen as nn

class Net(nn.Module):
    num_classes: int

    @nn.compact
    def __call__(self, images, train):
        self.variable("counters", "steps", lambda: 7)
        return nn.Dense(self.num_classes)(images)
"""


def rewritten(path, change):
    """A copy of the version 1 bundle, after `change(header, arrays)`."""
    arrays = dict(np.load(V1 / "model.rsnet"))
    header = json.loads(arrays.pop("header").tobytes())
    change(header, arrays)
    with path.open("wb") as file:
        np.savez(file, header=np.frombuffer(json.dumps(header).encode(), np.uint8), **arrays)
    return path


@pytest.mark.parametrize("half", [False, True])
def test_a_bundle_holds_the_whole_model(tmp_path, half):
    model = rsnet.load_model(V1 / "model.rsnet")
    loaded = rsnet.load_model(rsnet.export(model, tmp_path / "a.rsnet", half=half, threshold=0.3))
    assert (loaded.spec, loaded.config, loaded.seen, loaded.threshold) == (model.spec, model.config, model.seen, 0.3)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=half * 2e-3), loaded.members, model.members)
    with pytest.raises(rsnet.RsnetError, match="exists"):
        rsnet.export(model, tmp_path / "a.rsnet")


@pytest.mark.parametrize("name", bundle.shipped_in("rsnet"))
def test_shipped_weights_fit_their_networks(name):
    assert rsnet.load_model(bundle.shipped_in("rsnet")[name]).spec == rsnet.load_model(name).spec


def test_a_bundle_holds_no_paths(tmp_path):
    model = rsnet.load_model(V1 / "model.rsnet")
    plugin = {"name": "lab.losses:edge", "args": {"table": "smith.csv", "folders": ["C:\\smith"], "mode": "soft"}}
    config = model.config | {
        "data": model.config["data"] | {"negatives": "smith"},
        "train": model.config["train"] | {"init_from": "smith"},
        "loss": {"extra": {"edge": plugin}},
    }
    path = rsnet.export(dataclasses.replace(model, config=config), tmp_path / "a.rsnet")
    assert b"smith" not in path.read_bytes() and b"synthetic_" not in path.read_bytes()
    kept = rsnet.load_model(path).config["loss"]["extra"]["edge"]
    assert (kept["name"], kept["args"]["mode"]) == ("lab.losses:edge", "soft")


def test_outside_code_runs_only_when_trusted(tmp_path, monkeypatch, cli):
    (tmp_path / "outside_net.py").write_text(NETWORK)
    monkeypatch.syspath_prepend(tmp_path)

    def name_it(header, arrays):
        header["design"]["architecture"] = {"name": "outside_net:Net"}
        arrays.clear()
        weights = {"params/Dense_0/kernel": np.ones((3, 1)), "params/Dense_0/bias": [0.0], "counters/steps": 9}
        arrays.update({f"0/{name}": value for name, value in weights.items()})

    path, run = rewritten(tmp_path / "a.rsnet", name_it), shutil.copytree(V1 / "run", tmp_path / "runs/one")
    (run / "run.json").write_text((run / "run.json").read_text().replace('"unet"', '"outside_net:Net"'))
    for source in path, run, run.parent:
        with pytest.raises(rsnet.RsnetError, match=r"outside_net:Net.*--trust-code"):
            rsnet.load_model(source, trust_code="another:Net" if source == run else False)
    with pytest.raises(rsnet.RsnetError, match="outside code"):
        rsnet.train("base", V1 / "data", tmp_path / "tuned", {"train.init_from": str(path)})
    assert cli("export", path, "--out", tmp_path / "b.rsnet")[0] == 1
    assert "outside_net" not in sys.modules

    assert cli("export", path, "--out", tmp_path / "b.rsnet", "--trust-code")[0] == 0
    steps = rsnet.load_model(tmp_path / "b.rsnet", trust_code="outside_net:Net").members[0]["counters"]["steps"]
    assert steps == 9 and steps.dtype.kind == "i"
    del sys.modules["outside_net"]


def test_files_that_are_no_bundles_are_refused(tmp_path):
    pickled = io.BytesIO()
    np.savez(pickled, header=np.array([print], object))
    for content in (V1 / "model.rsnet").read_bytes()[:999], b"", pickled.getvalue():
        (tmp_path / "a.rsnet").write_bytes(content)
        with pytest.raises(rsnet.RsnetError, match="damaged"):
            rsnet.load_model(tmp_path / "a.rsnet")


@pytest.mark.parametrize(
    ("field", "value", "cause"),
    [
        ("version", 99, "newer rsnet"),
        ("design", [], "design cannot be"),
        ("design.architecture.name", "vgg", "unknown model.name"),
        ("design.architecture.widths", [4, 10**9], "do not fit unet"),
        ("design.architecture.widths", [4] * 10**5, "at most 7 levels"),
        ("design.architecture.widths", "wide", "widths cannot be"),
        ("design.architecture.fold", 0, "positive"),
        ("design.architecture.num_classes", 2, "classes"),
        ("design.architecture.args", {"widths": [4] * 40}, "at most 7 levels"),
        ("design.architecture.depth", 3, "unknown field"),
        ("design.preprocessing.scale", float("nan"), "scale cannot be"),
        ("design.preprocessing.size", [0, 5], "preprocessing is not valid"),
        ("threshold", "high", "threshold"),
        ("config.train", None, "config"),
        ("seen", ["a"], "damaged"),
        ("meaning", {"rule": 1}, "damaged"),
    ],
)
def test_a_malformed_header_gets_a_message(tmp_path, field, value, cause):
    def change(header, _):
        *parents, last = field.split(".")
        for key in parents:
            header = header[key]
        header[last] = value

    with pytest.raises(rsnet.RsnetError, match=rf"a\.rsnet: .*{cause}"):
        rsnet.load_model(rewritten(tmp_path / "a.rsnet", change))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda header, _: header.pop("flips"), "has no 'flips'"),
        (lambda _, arrays: arrays.clear(), "weights"),
        (lambda _, arrays: arrays.pop("0/params/head/bias"), "head/bias is absent"),
        (lambda _, arrays: arrays["0/params/head/bias"].fill(np.nan), "not finite"),
        (lambda _, arrays: arrays.update({"0/params/head/bias": np.array(["text"])}), "numbers"),
        (lambda _, arrays: arrays.update({"0/params/head/bias/more": np.ones(1)}), "damaged"),
        (lambda _, arrays: arrays.update({"1": np.ones(1)}), "do not fit"),
    ],
)
def test_malformed_content_gets_a_message(tmp_path, change, cause):
    with pytest.raises(rsnet.RsnetError, match=cause):
        rsnet.load_model(rewritten(tmp_path / "a.rsnet", change))


def test_bytes_keep_each_channel_to_half_a_step(tmp_path):
    model = rsnet.load_model("vessels")
    kernel = model.members[0]["params"]["down3"]["second"]["conv"]["kernel"]
    kernel *= np.geomspace(1e-4, 1, kernel.shape[3], dtype=np.float32)  # A faint channel must not vanish,
    kernel[..., 5] = 0  # nor a dead one become NaN.
    small, whole = (rsnet.export(model, tmp_path / f"{int8}.rsnet", int8=int8) for int8 in (True, False))
    assert small.stat().length < 0.4 * whole.stat().length
    loaded = rsnet.load_model(small).members[0]["params"]["down3"]["second"]["conv"]["kernel"]
    assert (np.abs(loaded - kernel) <= 0.501 / 127 * np.abs(kernel).max(axis=(0, 1, 2))).all()
