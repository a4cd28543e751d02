"""What a release stored must open in every later one. Never regenerate a fixture: add a newer one beside it."""

import json
import math
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

import cracks
import rsnet
from cracks.gan.renderer import Canvas

V1 = Path(__file__).parent / "fixtures/v1"
EXPECTED = json.loads((V1 / "expected.json").read_text())


@pytest.fixture(params=["v1", "v2"])
def stored(request):
    """A version's folder, and the results that it gave when it was written. All were trained on version 1's data."""
    folder = V1.with_name(request.param)
    return folder, json.loads((folder / "expected.json").read_text())


@pytest.mark.parametrize("name", ["run", "model.rsnet"])
def test_models_predict_what_they_did(stored, name):
    folder, expected = stored
    probability = rsnet.load_model(folder / name).probabilities(rsnet.read_photo(V1 / "data/images/synthetic_00.png"))
    np.testing.assert_allclose(probability[::8, ::8], expected["probability"], atol=1e-4)


def test_an_unfinished_run_resumes(stored, tmp_path):
    folder, expected = stored
    run = shutil.copytree(folder / "run", tmp_path / "run")
    shutil.rmtree(run / "checkpoints/60")
    model = rsnet.train("base", V1 / "data", run, json.loads((run / "run.json").read_text())["config"])
    assert rsnet.evaluate(model, V1 / "data")["pooled"]["dice"] == pytest.approx(expected["dice"], abs=0.01)


@pytest.mark.parametrize(
    ("field", "was", "value"),
    [
        ("train.teacher", "''", str(V1 / "model.rsnet")),
        ("augment.shadows", "0.0", 0.5),
        ("eval.pyramid", "False", True),
    ],
)
def test_a_stored_run_refuses_a_change_in_a_newer_field(stored, tmp_path, field, was, value):
    run = shutil.copytree(stored[0] / "run", tmp_path / "run")
    config = json.loads((run / "run.json").read_text())["config"]
    with pytest.raises(rsnet.RsnetError, match=f"different run .*{field} was {was}"):
        rsnet.train("base", V1 / "data", run, config | {"input.contrast": "spread", field: value})


def test_results_are_reported(tmp_path):
    assert f"{EXPECTED['study_dice']:.3f}" in rsnet.report(V1 / "study", tmp_path).read_text()


def test_a_grower_opens_whole():
    grower = cracks.load_grower(V1 / "grower.rsnet")
    np.testing.assert_allclose(grower.stages.cuts, EXPECTED["cuts"])
    photo, line = rsnet.read_photo(V1 / "data/images/synthetic_00.png"), np.eye(48, dtype=bool)
    assert grower.grow(photo, line, 3).mask.sum() > 2 * line.sum()


def test_a_bundle_of_version_3_and_a_grower_of_version_2_open_whole():
    """They hold the weights of the older fixtures, with the fields that these versions added."""
    model, grower = (
        rsnet.load_model(V1.with_name("v3") / "model.rsnet"),
        cracks.load_grower(V1.with_name("v3") / "grower.rsnet"),
    )
    expected = json.loads((V1.with_name("v2") / "expected.json").read_text())["probability"]
    probability = model.probabilities(rsnet.read_photo(V1 / "data/images/synthetic_00.png"))
    np.testing.assert_allclose(probability[::8, ::8], expected, atol=1e-4)
    assert model.pyramid and grower.stages.pixels == 2304 and grower.styles.shape == (2, 4)
    np.testing.assert_allclose(grower.stages.cuts, EXPECTED["cuts"])


def test_a_bundle_of_version_4_with_a_kernel_of_bytes_opens_whole():
    folder, photo = V1.with_name("v4"), rsnet.read_photo(V1 / "data/images/synthetic_00.png")
    probability = rsnet.load_model(folder / "model.rsnet").probabilities(photo)
    expected = json.loads((folder / "expected.json").read_text())["probability"]
    np.testing.assert_allclose(probability[::8, ::8], expected, atol=1e-4)


def test_a_grower_of_version_3_paints_what_it_did():
    folder = V1.with_name("v5")
    grower, channels = cracks.load_grower(folder / "grower.rsnet"), [(3,), (), (), (), (), (6,), (2,)]
    ramps = (np.linspace(0, 1, 256 * math.prod(own), dtype=np.float32).reshape(1, 16, 16, *own) for own in channels)
    canvas = Canvas(*ramps, np.ones((1, 3), np.float32))
    painted = jax.jit(grower.networks.renderer.apply)(grower.variables["renderer"], canvas)
    expected = json.loads((folder / "expected.json").read_text())["painted"]
    np.testing.assert_allclose(painted[0, ::4, ::4], expected, atol=1e-4)
