import dataclasses
import json
import shutil

import numpy as np
import pytest
from helpers import TINY, save
from ml_collections import ConfigDict
from sklearn import metrics

import rsnet
from rsnet.data import synthetic
from rsnet.data.dataset import Dataset
from rsnet.runtime import settings


def drawn(seeds):
    return [synthetic.draw_vessels(seed, 96) for seed in seeds]


def add_images(folder, seeds):
    for seed, (photo, label) in zip(seeds, drawn(seeds), strict=True):
        save(folder / f"images/new{seed}.png", photo)
        save(folder / f"masks/new{seed}.png", label)
    return folder


def marked_share(probabilities, labels, valid, above=0.5):
    return (probabilities > above)[valid].mean()


@pytest.fixture(scope="module")
def model(trained):
    return rsnet.load_model(trained)


def test_arrays_are_scored_as_predict_and_score_would(model):
    pairs = drawn(range(50, 53))
    scores = rsnet.evaluate(model, pairs, extra={"share": marked_share})
    dataset, rows = Dataset(pairs), scores.to_frame()
    for index, (photo, label) in enumerate(pairs):
        region = dataset[index].region
        expected = rsnet.score(model.probabilities(photo), label, region, threshold=model.threshold)
        expected["share"] = (model.probabilities(photo) > 0.5)[region].mean()
        names = ["dice", "auc", "cl_iou", "share"]
        assert rows.loc[index, names].tolist() == pytest.approx([expected[name] for name in names], abs=1e-3)
    assert scores["mean"]["share"] == pytest.approx(rows["share"].mean())
    assert json.loads(json.dumps(scores)) == scores and len(repr(scores)) < 120


def test_a_bundle_is_scored_on_its_runs_test_images_only(cli, trained, vessels, tmp_path):
    split = json.loads((trained / "split.json").read_text())["images"]
    held_out = [row["name"] for row in split if row["split"] == "test"]
    bundle = rsnet.export(trained, tmp_path / "model.rsnet")
    status, out, _ = cli("evaluate", bundle, "--data", vessels, "--json", "--out", tmp_path / "out")
    assert status == 0 and json.loads(out)["pooled"] == rsnet.evaluate(trained, vessels)["pooled"]
    assert [line.split(",")[0] for line in (tmp_path / "out/per_image.csv").read_text().splitlines()[1:]] == held_out
    assert len(list(tmp_path.glob("out/errors/*.png"))) == len(held_out) == 2
    assert b"synthetic_" not in bundle.read_bytes()

    seen = shutil.copytree(vessels, tmp_path / "seen", ignore=lambda *_: [name.split("/")[1] for name in held_out])
    with pytest.raises(rsnet.RsnetError, match="has not seen"):
        rsnet.evaluate(bundle, seen)


@pytest.mark.parametrize("trained_with", [{"foreground": "dark"}, {"foreground": "2"}, {"ignore": "255"}])
def test_a_models_label_options_give_way_on_a_set_that_they_do_not_fit(model, tmp_path, trained_with):
    other = dataclasses.replace(model, config=model.config | {"data": model.config["data"] | trained_with})
    data = add_images(tmp_path / "data", [50, 51])
    assert rsnet.evaluate(other, data)["pooled"] == rsnet.evaluate(model, data)["pooled"]


def test_a_models_foreground_never_inverts_other_labels(model, tmp_path):
    bright = dataclasses.replace(model, config=model.config | {"data": model.config["data"] | {"foreground": "bright"}})
    inverted = add_images(tmp_path, [50])
    save(inverted / "masks/new50.png", ~drawn([50])[0][1])
    with pytest.raises(rsnet.RsnetError, match="--foreground"):
        rsnet.evaluate(bright, inverted)


def test_added_images_are_scored_and_added_copies_are_not(model, vessels, tmp_path):
    data = add_images(shutil.copytree(vessels, tmp_path / "data"), [50, 51])
    before = set(rsnet.evaluate(model, vessels).to_frame()["image"])
    learnt = rsnet.evaluate(model, vessels, "train").to_frame()["image"][0]
    save(data / "images/copy.jpg", np.rot90(rsnet.read_photo(data / learnt)), quality=90)
    save(data / "masks/copy.png", np.rot90(rsnet.read_mask(data / learnt.replace("images", "masks"))))
    scores = rsnet.evaluate(model, data)
    assert set(scores.to_frame()["image"]) == before | {"images/new50.png", "images/new51.png"}
    assert scores["left_out"] == 1


def test_the_region_does_not_depend_on_the_model(model):
    inputs = dataclasses.replace(model.spec.preprocessing, fundus=False)
    plain = dataclasses.replace(model, spec=dataclasses.replace(model.spec, preprocessing=inputs))
    scored = {"pixels": lambda probabilities, labels, valid: valid.sum()}
    first, second = (rsnet.evaluate(own, drawn([50]), extra=scored) for own in (model, plain))
    assert first["region"] == second["region"] == "estimated FOV"
    assert first["mean"]["pixels"] == second["mean"]["pixels"] < 0.8 * 96**2


def test_two_sets_of_one_name_get_a_folder_each(cli, trained, tmp_path):
    run = shutil.copytree(trained, tmp_path / "run", ignore=shutil.ignore_patterns("evaluation"))
    first, second = add_images(tmp_path / "a/data", [50]), add_images(tmp_path / "b/data", [51, 52])
    for data in (first, second, first):
        assert cli("evaluate", run, "--data", data)[0] == 0
    found = {path.parent.name: json.loads(path.read_text())["images"] for path in run.glob("evaluation/*/scores.json")}
    assert found == {"data-test": 1, "data-test-2": 2}
    status, out, _ = cli("evaluate", run, "--images", second / "images", "--labels", second / "masks/*.png", "--json")
    assert (status, json.loads(out)["images"]) == (0, 2)


def test_compare_pairs_the_images_that_neither_model_has_seen(model, cli, trained, tmp_path):
    pairs = drawn(range(50, 56))
    digests = [facts.digest for facts in Dataset(pairs).facts]
    other = dataclasses.replace(model, threshold=0.9, seen={"train": digests[:1]})
    found = rsnet.compare(model, other, pairs)
    dice, alone = found["scores"]["dice"], [rsnet.evaluate(own, pairs[1:])["pooled"]["dice"] for own in (model, other)]
    assert (found["images"], found["left_out"]) == (5, 1)
    assert [dice["a"], dice["b"], dice["difference"]] == pytest.approx([*alone, alone[1] - alone[0]], abs=1e-4)
    sensitivity = found.to_frame().set_index("score").loc["sensitivity"]
    assert sensitivity["low"] < sensitivity["difference"] < sensitivity["high"] < 0
    with pytest.raises(rsnet.RsnetError, match="held out by both"):
        rsnet.compare(model, other, pairs[:1])

    data = add_images(tmp_path / "data", range(50, 54))
    printed = json.loads(cli("compare", trained, trained, "--data", data, "--json", "--out", tmp_path / "out")[1])
    assert [printed["scores"]["dice"][key] for key in ("difference", "low", "high")] == [0, 0, 0]
    assert json.loads((tmp_path / "out/comparison.json").read_text()) == printed


def test_classes_and_a_users_metric_go_through_a_sweep(tmp_path, monkeypatch):
    (tmp_path / "lab_metrics.py").write_text("def level(probabilities, labels, valid, scale):\n    return scale\n")
    monkeypatch.syspath_prepend(tmp_path)
    halves = np.where(np.arange(96) < 48, 1, 2).astype(np.uint8)
    pairs = [(photo, label * halves) for photo, label in drawn(range(6))]
    changes = {
        "data.classes": {"left": 1, "right": 2},
        "eval.extra": {"level": {"name": "lab_metrics:level", "args": {"scale": 0.25}}},
    }
    study = ConfigDict({"run": settings.load("vessels/fast", TINY | changes), "arms": {"only": {}}, "folds": 0})
    rsnet.sweep(study, pairs, tmp_path / "study")
    run, (photo, label) = tmp_path / "study/data/only/fold0-seed0", drawn([50])[0]
    model, unseen = rsnet.load_model(run), [(photo, label * halves)]

    scores, region = rsnet.evaluate(run, unseen, trust_code=True), Dataset(drawn([50]))[0].region
    for index, name in enumerate(["left", "right"]):
        expected = metrics.f1_score((unseen[0][1] == index + 1)[region], model.predict(photo)[..., index][region])
        assert scores["classes"][name]["pooled"]["dice"] == pytest.approx(expected, abs=1e-3)
    assert scores["mean"]["level"] == 0.25 and "level" not in rsnet.evaluate(model, unseen)["mean"]
    assert rsnet.compare(model, model, unseen)["classes"]["left"]["dice"]["difference"] == 0

    report = rsnet.report(tmp_path / "study").parent
    assert "data: right,only,level,0.25" in (report / "metrics.csv").read_text()
    assert "1 finished runs" in (report / "report.html").read_text()
