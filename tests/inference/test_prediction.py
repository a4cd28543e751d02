import dataclasses
import json
import shutil

import numpy as np
import pytest
from helpers import photo, save

import rsnet
from rsnet.data import synthetic
from rsnet.inference import tiled
from rsnet.pipeline.preprocessing import Preprocessing

PHOTO, LABEL = synthetic.draw_vessels(50, 96)


@pytest.fixture(scope="module")
def model(trained):
    return rsnet.load_model(trained)


def with_input(model, **fields):
    return dataclasses.replace(model, spec=dataclasses.replace(model.spec, preprocessing=Preprocessing(**fields)))


def test_a_restored_model_segments_a_new_photo(model):
    assert rsnet.score(model.predict(PHOTO), LABEL)["dice"] > 0.75


@pytest.mark.parametrize("shape", [(1, 1), (3, 200), (131, 17)])
def test_any_size(model, shape):
    probability = model.probabilities(photo(0, shape)[..., 0])
    assert probability.shape == shape and ((probability >= 0) & (probability <= 1)).all()


def test_tiles_leave_no_seams(model, monkeypatch):
    large, plain = np.tile(PHOTO, (4, 5, 1)), with_input(model)
    whole = plain.probabilities(large)
    monkeypatch.setattr(tiled, "MAX_TILE", 256)
    np.testing.assert_allclose(plain.probabilities(large), whole, atol=1e-3)


def test_a_plain_surface_has_no_false_structure_at_its_borders(model):
    assert not with_input(model).predict(np.full((70, 90, 3), 120, np.uint8)).any()


def test_flips_and_ensembles_average(model):
    square = np.pad(PHOTO, ((16, 16), (16, 16), (0, 0)))
    plain = with_input(model)
    flipped = [np.flip(plain.probabilities(np.flip(square, axes)), axes) for axes in ((), 0, 1, (0, 1))]
    np.testing.assert_allclose(
        dataclasses.replace(plain, flips=True).probabilities(square), np.mean(flipped, axis=0), atol=1e-4
    )
    other = dataclasses.replace(plain, members=[model.spec.architecture.initialise(1)])
    both = dataclasses.replace(plain, members=plain.members + other.members)
    np.testing.assert_allclose(both.probabilities(square), (flipped[0] + other.probabilities(square)) / 2, atol=1e-5)


def test_predict_goes_on_past_bad_files_and_keeps_namesakes_apart(cli, trained, model, tmp_path):
    for name in ("in/a/x.png", "in/b/x.png", "in/z.png"):
        save(tmp_path / name, PHOTO)
    (tmp_path / "in/bad.jpg").write_bytes(b"no")
    status, _, error = cli(
        "predict",
        tmp_path / "in",
        tmp_path / "gone.png",
        "--model",
        trained,
        "--out",
        tmp_path / "out",
        "--probabilities",
    )
    assert status == 1 and "bad.jpg: not a readable image" in error and "gone.png: no such file" in error
    for stem in ("a_x", "b_x", "z"):
        np.testing.assert_array_equal(rsnet.read_mask(tmp_path / f"out/{stem}_mask.png"), model.predict(PHOTO))
    scores = rsnet.score_files(tmp_path / "out/z_*", save(tmp_path / "z.png", LABEL))["pooled"]
    assert scores == pytest.approx(rsnet.score(model.probabilities(PHOTO), LABEL), abs=1e-4)


def test_predict_replaces_its_own_outputs_but_never_a_label(trained, tmp_path):
    save(tmp_path / "x.png", PHOTO)
    for _ in range(2):
        assert [path.name for path in rsnet.predict_files([tmp_path], trained, tmp_path)] == ["x_mask.png"]
    content = save(tmp_path / "x_mask.png", LABEL).read_bytes()
    with pytest.raises(rsnet.RsnetError, match="is kept"):
        rsnet.predict_files([tmp_path / "x.png"], trained, tmp_path)
    assert (tmp_path / "x_mask.png").read_bytes() == content


def test_evaluate_scores_only_held_out_images(cli, trained, vessels, tmp_path):
    saved = [
        row["name"] for row in json.loads((trained / "split.json").read_text())["images"] if row["split"] == "test"
    ]
    bundle = rsnet.export(trained, tmp_path / "model.rsnet")
    status, out, _ = cli("evaluate", bundle, "--data", vessels, "--json", "--out", tmp_path / "out")
    assert status == 0 and json.loads(out)["pooled"] == rsnet.evaluate(trained, vessels)["pooled"]
    assert [line.split(",")[0] for line in (tmp_path / "out/per_image.csv").read_text().splitlines()[1:]] == saved
    assert len(list((tmp_path / "out/errors").iterdir())) == len(saved) == 2
    assert b"synthetic_" not in bundle.read_bytes()

    seen = shutil.copytree(vessels, tmp_path / "seen", ignore=lambda *_: [name.split("/")[1] for name in saved])
    with pytest.raises(rsnet.RsnetError, match="has not seen"):
        rsnet.evaluate(bundle, seen)
