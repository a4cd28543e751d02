import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import TINY
from ml_collections import ConfigDict

import rsnet
from rsnet.runtime import settings
from rsnet.study.plan import plan
from rsnet.study.results import read_study
from rsnet.study.tables import make_tables
from rsnet.training.segmentation import Trainer

V1 = Path(__file__).parents[1] / "fixtures/v1"


def study(**arms):
    run = settings.load(
        "vessels/fast",
        TINY | {"input.mode": "native", "train.steps": 40, "train.validations": 1, "train.log_every": 20},
    )
    return ConfigDict({"run": run, "arms": arms, "folds": 2, "baseline": "native"})


ARMS = {"native": {}, "fold": {"input": {"mode": "fold"}}} | {
    mode: {"input": {"mode": mode, "scale": 0.5}} for mode in ("resize", "blur")
}


@pytest.fixture(scope="module")
def swept(vessels, tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    for shard in ("0/3", "1/3", "2/3"):
        rsnet.sweep(study(**ARMS), vessels, folder, shard=shard)
    return folder


def test_shards_cover_the_grid_with_the_same_folds_in_every_arm(swept):
    folds = [
        [[image["name"] for image in run["images"]] for run in arm.runs]
        for arm in read_study(swept)["vessels"].values()
    ]
    assert len(folds) == 4 and all(own == folds[0] for own in folds) and len(set(np.ravel(folds[0]))) == 10


def test_finished_runs_are_skipped_and_changed_ones_refused(swept, vessels):
    written = [path.stat().st_mtime_ns for path in swept.rglob("result.json")]
    assert set(rsnet.sweep(study(**ARMS), vessels, swept).values()) == {"finished"}
    assert [path.stat().st_mtime_ns for path in swept.rglob("result.json")] == written
    with pytest.raises(rsnet.RsnetError, match=r"train\.steps was 40, now 41"):
        rsnet.sweep(study(**ARMS), vessels, swept, {"run.train.steps": 41})


def test_one_failure_does_not_stop_the_rest(vessels, tmp_path):
    with pytest.raises(rsnet.RsnetError, match=r"bad/fold1-seed0: .*NaN"):
        rsnet.sweep(study(bad={"train": {"weight_decay": 1e9}}, native={}), vessels, tmp_path)
    assert list(read_study(tmp_path)["vessels"]) == ["native"]


def test_an_arms_folds_load_as_an_ensemble(swept):
    assert len(rsnet.load_model(swept / "vessels/native").members) == 2


def read_table(folder, name):
    return list(csv.DictReader((folder / f"{name}.csv").read_text("utf-8-sig").splitlines()))


def test_report_needs_only_the_result_files(swept, vessels, tmp_path):
    copy = shutil.copytree(
        swept, tmp_path / "<b>", ignore=shutil.ignore_patterns("checkpoints", "run.json", "split.json")
    )
    page = rsnet.report(copy).read_text()
    assert "&lt;b&gt;" in page and "://" not in page and page.count("<figure>") == 4
    pooled = [rsnet.evaluate(run, vessels)["pooled"] for run in sorted((swept / "vessels/native").iterdir())]
    for table, column, name in [("scores", "Dice", "dice"), ("tolerant", "clIoU", "cl_iou")]:
        native = next(row for row in read_table(copy / "report", table) if row["arm"] == "native")
        values = [scores[name] for scores in pooled]
        expected = [np.mean(values), np.std(values, ddof=1)]
        assert [float(native[column]), float(native[f"{column} sd"])] == pytest.approx(expected, abs=1e-4)
    (copy / "vessels/fold/fold1-seed0/result.json").unlink()
    assert "7 finished runs" in rsnet.report(copy).read_text()


def write_results(folder, found, thick=0):
    """A study with the given true positives in each arm and image. Each image has 1,000 thin label pixels."""
    template = json.loads(next(V1.glob("study/*/*/*/result.json")).read_text())
    for arm, counts in found.items():
        records = []
        for subject, hits in enumerate(counts):
            confusion = np.array([[9000, 0], [1000 - hits, hits], *[[0, 0]] * 4, [thick, 0]])
            curve = np.zeros((7, 128), int)
            curve[:, [0, -1]] = confusion
            fields = {
                "name": str(subject),
                "subject": subject,
                "confusion": confusion.tolist(),
                "curve": curve.tolist(),
            }
            records.append(template["images"][0] | fields)
        template["config"]["input"] |= {"mode": arm, "scale": 0.5 if arm in ("blur", "resize") else 1}
        path = folder / f"data/{arm}/fold0-seed0/result.json"
        path.parent.mkdir(parents=True)
        path.write_text(json.dumps(template | {"arm": arm, "baseline": "native", "images": records}))
    return rsnet.report(folder).parent


def test_effects_separate_lost_detail_from_the_wider_field(tmp_path):
    # Losing detail costs 10 points and the wider field gains 4; together they cost 2 more.
    found = {"native": 800, "blur": 700, "fold": 840, "resize": 720}
    report = write_results(tmp_path, {arm: [hits] * 4 for arm, hits in found.items()})
    effects = {row["effect"]: float(row["thin"]) for row in read_table(report, "effects")}
    assert effects == pytest.approx({"resizing": -0.08, "lost detail": -0.11, "wider field": 0.03})


def test_intervals_are_paired(tmp_path):
    """Subjects differ by tens of points. A steady gain of two is found, and the same gain in another order is not."""
    native = np.array([300, 450, 600, 900, 750, 500, 820, 380])
    steady = native + 20 + np.array([2, -2, 1, -1, 3, -3, 0, 0])
    report = write_results(tmp_path, {"native": native, "fold": steady, "blur": steady[::-1]})
    paired = {
        row["arm"]: [float(row[f"thin{end}"]) for end in (" low", "", " high")] for row in read_table(report, "paired")
    }
    assert 0.015 < paired["fold"][0] < 0.0184 and 0.0216 < paired["fold"][2] < 0.025  # Wider than Student's 95%.
    assert paired["blur"][0] < -0.1 and paired["blur"][2] > 0.1
    assert paired["fold"][1] == paired["blur"][1] == 0.02


def test_a_bin_with_almost_no_pixels_shows_their_count(tmp_path):
    report = write_results(tmp_path, {"native": [800] * 4}, thick=3)
    assert "(12 px)" in (report / "report.html").read_text()
    assert [read_table(report, "scores")[0][name] for name in ("thin", "thick", "thick pixels")] == ["0.8", "", "12"]


def test_a_report_keeps_the_users_files(tmp_path):
    report = write_results(tmp_path, {"native": [800] * 4})
    (report / "tables.md").write_text("my notes")
    with pytest.raises(rsnet.RsnetError, match=r"tables\.md"):
        rsnet.report(tmp_path, report)
    assert rsnet.report(tmp_path).parent.name == "report-2" and (report / "tables.md").read_text() == "my notes"


def test_arms_whose_labels_differ_are_refused(swept, vessels, tmp_path):
    inverted = {"data": {"foreground": "0"}}
    with pytest.raises(rsnet.RsnetError, match="native and other have different labels"):
        rsnet.sweep(study(native={}, other=inverted), vessels, tmp_path)
    assert not list(tmp_path.iterdir())
    with pytest.raises(rsnet.RsnetError, match="different labels"):
        rsnet.sweep(study(later=inverted), vessels, swept)
    assert rsnet.sweep(study(native={}, same={"data": {"foreground": "bright"}}), vessels, tmp_path, dry_run=True)


def test_tied_fields_follow_an_arms_changes(vessels):
    config = study(native={}, long={"train": {"steps": 80}})
    config.run.train.log_every = config.run.train.get_ref("steps") // 4
    runs = plan(config, vessels, {"run.train.steps": 60}, Trainer())
    assert {run.arm: run.config.train.log_every for run in runs} == {"native": 15, "long": 20}


def test_a_list_of_names_needs_no_quotes():
    assert settings.load("study", {"sets": "HRF, FIVES"}, "study").sets == ("HRF", "FIVES")


def test_the_papers_grid(real_data, tmp_path):
    runs = rsnet.sweep("studies/resolution", real_data, tmp_path, dry_run=True)
    assert len(runs) == 4 * 25 and runs["HRF/R4/fold4-seed0"] == "new" and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "name", ["resolution", "controls", "recipe", "best", "thin", "stare", "cracks", "protocols", "paper", "cameras"]
)
def test_shipped_studies_are_valid(vessels, tmp_path, name):
    assert rsnet.sweep(f"studies/{name}", vessels, tmp_path, dry_run=True)


def test_a_crack_study_is_sent_to_its_own_command(vessels, tmp_path):
    with pytest.raises(rsnet.RsnetError, match="another command"):
        rsnet.sweep("studies/augmentation", vessels, tmp_path)


def test_images_without_a_structure_are_reported_apart(swept):
    arms = read_study(swept)["vessels"]
    for name, marked in (("native", 900), ("fold", 0)):
        for run in arms[name].runs:
            run["images"][0]["confusion"] = [[9000, marked], *[[0, 0]] * 6]
    (table,) = (
        own
        for own in make_tables({"vessels": {name: arms[name] for name in ("native", "fold")}})
        if own.name == "negatives"
    )
    native, fold = table.rows
    assert (native["false alarm rate"].mean, fold["false alarm rate"].mean) == (1, 0)
    assert fold["alarms against the baseline"].value == -1 and native["clIoU against the baseline"] is None
