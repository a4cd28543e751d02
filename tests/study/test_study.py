import csv
import json
import shutil

import numpy as np
import pytest
from helpers import TINY, label, photo, save
from ml_collections import ConfigDict

import rsnet
from rsnet.runtime import settings
from rsnet.study import compare, tables
from rsnet.study.results import read_study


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


def test_report_needs_only_the_result_files(swept, vessels, tmp_path):
    copy = shutil.copytree(
        swept, tmp_path / "<b>", ignore=shutil.ignore_patterns("checkpoints", "run.json", "split.json")
    )
    page = rsnet.report(copy).read_text()
    assert "&lt;b&gt;" in page and "://" not in page and page.count("<figure>") == 4
    scores, effects = (
        list(csv.DictReader((copy / f"report/{name}.csv").read_text().splitlines())) for name in ("scores", "effects")
    )
    dice = [rsnet.evaluate(run, vessels)["pooled"]["dice"] for run in sorted((swept / "vessels/native").iterdir())]
    native = next(row for row in scores if row["arm"] == "native")
    assert [float(native["Dice"]), float(native["Dice sd"])] == pytest.approx(
        [np.mean(dice), np.std(dice, ddof=1)], abs=1e-4
    )
    whole, *causes = (float(row["Dice"]) for row in effects)
    assert whole == pytest.approx(sum(causes), abs=1e-4)
    (copy / "vessels/fold/fold1-seed0/result.json").unlink()
    assert "7 finished runs" in rsnet.report(copy).read_text()


def test_intervals_are_paired(swept):
    arms = read_study(swept)["vessels"]
    assert compare.contrast([(1, arms["fold"]), (-1, arms["fold"])])["dice"] == (0, 0, 0)
    alone = compare.contrast([(1, arms["fold"])])["dice"]
    assert alone.low < alone.value < alone.high


def test_names_stay_text_in_tables():
    table = tables.Table("t", "T", "", [{"arm": "a_b & <i>|50%"}])
    assert r"a\_b \& " in table.latex() and r"50\%" in table.latex() and r"\<i\>\|" in table.markdown()


def test_the_papers_grid(real_data, tmp_path):
    runs = rsnet.sweep("studies/resolution", real_data, tmp_path, dry_run=True)
    assert len(runs) == 4 * 25 and runs["HRF/R4/fold4-seed0"] == "new" and not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["resolution", "controls", "recipe", "best", "thin", "stare", "cracks"])
def test_shipped_studies_are_valid(vessels, tmp_path, name):
    assert rsnet.sweep(f"studies/{name}", vessels, tmp_path, dry_run=True)


def test_check_gives_the_ceiling_duplicates_and_problems(cli, tmp_path):
    lines = np.zeros((96, 96), bool)
    lines[20:22], lines[50:70] = True, True
    for seed, split in enumerate(["train", "train", "train", "test"]):
        save(tmp_path / f"data/{split}/images/{seed}.png", np.rot90(photo(seed % 3, (96, 96)), seed))
        save(tmp_path / f"data/{split}/masks/{seed}.png", lines)
    status, out, error = cli("check", tmp_path / "data", "--json", "--sheet", tmp_path / "sheet.png")
    found = json.loads(out)
    assert status == 0 and "near-duplicates in different splits" in error and (tmp_path / "sheet.png").exists()
    assert [(row["thin_sensitivity"], row["thick_sensitivity"] > 0.85) for row in found["ceiling"][::5]] == [
        (1, True),
        (0, True),
    ]
    assert found["suggested_scale"] == 0.5
    assert {
        row["from_px"]: round(row["length_share"], 1) for row in found["width_histogram"] if row["length_share"] > 0.05
    } == {2: 0.5, 14: 0.5}
    save(tmp_path / "data/train/masks/0.png", label(0))
    status, out, error = cli("check", tmp_path / "data")
    assert status == 1 and "3 images" in out and "0.png: is 56×40" in error


def test_a_crack_study_is_sent_to_its_own_command(vessels, tmp_path):
    with pytest.raises(rsnet.RsnetError, match="another command"):
        rsnet.sweep("studies/augmentation", vessels, tmp_path)
