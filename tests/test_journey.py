"""What a new user does, with no config written."""

import json
import subprocess
import sys

import numpy as np
import pytest
import skimage.data
from helpers import TINY, flags

import rsnet
from cracks.demo import draw_crack
from rsnet.demo import demo


def test_check_train_evaluate_predict_measure_export(cli, vessels, tmp_path):
    run, predicted = tmp_path / "run", tmp_path / "predicted"
    for words in (
        ["check", vessels],
        ["train", "--data", vessels, "--workdir", run, *flags(TINY | {"train.steps": 100})],
        ["evaluate", run, "--data", vessels],
        ["predict", vessels / "images", "--model", run, "--out", predicted],
        ["measure", predicted, "--out", tmp_path / "measures"],
        ["export", run, "--out", tmp_path / "model.onnx"],
    ):
        assert cli(*words)[0] == 0, words
    assert json.loads(cli("score", predicted, vessels / "masks", "--json")[1])["pooled"]["dice"] > 0.7
    assert len((tmp_path / "measures/measures.csv").read_text().splitlines()) == 11
    assert (run / "evaluation/vessels-test/per_image.csv").exists()


def test_help_does_not_import_the_stack():
    code = "import sys, rsnet.cli, cracks.cli; sys.exit(bool({'jax', 'numpy'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_the_shipped_crack_model_finds_a_drawn_crack():
    photo, mask = draw_crack(0, (250, 380))
    assert rsnet.score(rsnet.load_model("cracks").predict(photo), mask)["cl_dice"] > 0.9


def test_the_shipped_vessel_model_copes_with_another_size_and_a_white_surround():
    model, retina = rsnet.load_model("vessels"), skimage.data.retina()
    full, half = model.predict(retina), retina[::2, ::2]
    on_white = np.where(half.max(axis=2, keepdims=True) < 30, np.uint8(255), half)
    assert 0.04 < full.mean() < 0.15
    assert rsnet.score(model.predict(on_white), full[::2, ::2])["dice"] > 0.85


def test_demo(tmp_path):
    native, resized = demo(tmp_path, steps=150)
    assert native["thin"] > resized["thin"] and native["dice"] == pytest.approx(resized["dice"], abs=0.1)
    assert (tmp_path / "comparison.png").exists() and (tmp_path / "retina.jpg").exists()
