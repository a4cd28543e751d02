import csv
import dataclasses
import json
import shutil

import jax
import numpy as np
import pytest
from etils import epath
from helpers import TINY, flags, quick_compiling
from ml_collections import ConfigDict
from scipy import ndimage

import cracks
import rsnet
from cracks.augment.grown import CropGrower
from cracks.cli import main
from cracks.demo import draw_crack
from cracks.severity import Stages
from rsnet.pipeline.augment import Crop
from rsnet.runtime import checkpoints, settings

SMALL = TINY | {"train.batch": 2, "train.validations": 1, "data.val_fraction": 0, "eval.flips": False}
SMALL |= {f"generator.model.{name}_widths": (4, 4) for name in ("coarse", "fine", "renderer", "critic")}
SMALL |= {
    f"generator.train.{name}": value for name, value in {"steps": 4, "batch": 2, "crop": 32, "validations": 1}.items()
}
OWN_GENERATOR = SMALL | {"subset.images": 4, "grow.model": "", "grow.targets": "subset"}
OWN_GENERATOR |= {"generator.train.log_every": 2, "generator.train.save_seconds": 0}


def trained_on(run):
    return {row["name"] for row in json.loads((run / "split.json").read_text())["images"] if row["split"] == "train"}


@pytest.fixture(scope="module", autouse=True)
def _quick_compiling():
    with quick_compiling():
        yield


@pytest.fixture(scope="module")
def studied(crack_set, tmp_path_factory):
    run = settings.load("cracks/grown", OWN_GENERATOR, "cracks/grown")
    arms = {"plain": {"grow": {"method": "none"}}, "grown": {"grow": {"method": "dilate"}}}
    folder = tmp_path_factory.mktemp("study")
    config = ConfigDict({"run": run, "arms": arms, "folds": 0, "seeds": (0, 1), "baseline": "plain"})
    assert set(cracks.study(config, crack_set, folder).values()) == {"finished"}
    return folder


def test_a_crop_grows_anew_for_each_key_and_an_empty_one_stays():
    grower = cracks.load_grower()
    photo, mask = draw_crack(0, (96, 96))
    moments, ones = np.stack([photo.mean(axis=(0, 1)), np.full(3, 30.0)]), np.ones((*mask.shape, 1), np.float32)
    image = ((photo - moments[0]) / moments[1]).astype(np.float32)
    editor = jax.device_put(CropGrower.make(grower, grower.stages, "full", 1.0, "brightness"))
    grow = jax.jit(lambda key, label: editor(key, Crop(jax.device_put(image), label, ones, ones, ones), moments, 1.0))
    first, second, empty = (
        jax.tree.map(np.squeeze, jax.device_get(grow(jax.random.key(seed), label * ones)))
        for seed, label in ((0, mask[..., None]), (1, mask[..., None]), (0, 0))
    )
    for crop in (first, second):
        grown = crop.label > 0.5
        new, distant = grown & ~ndimage.binary_dilation(mask), ndimage.distance_transform_edt(~grown) > 3
        assert grown[mask].all() and crop.image[new].mean() < image[new].mean() - 1 and grown[crop.skeleton > 0].all()
        np.testing.assert_allclose(crop.image[distant], image[distant], atol=1e-4)
    assert (first.label != second.label).sum() > 0.3 * mask.sum()
    assert not empty.label.any() and (empty.image == image).all()


def test_a_large_set_keeps_every_target():
    stages = Stages(np.linspace(1, 9, 4000)[:, None] * [0.01, 1, 0.004])
    targets = CropGrower.make(cracks.load_grower(), stages, "walk", 0.25, "brightness").targets
    assert len(np.unique(targets, axis=0)) == len(stages.members(2)) + len(stages.members(3))


def test_runs_share_one_generator_that_saw_only_their_subset(studied):
    (generator,) = (studied / "generators").iterdir()
    subsets = [trained_on(run.parent) for run in studied.glob("*/*/*/result.json")]
    assert len(subsets) == 4 and all(subset == trained_on(generator) for subset in subsets) and len(subsets[0]) == 4


def test_a_version_1_generator_is_found_and_resumes(studied, crack_set, tmp_path):
    (original,) = (studied / "generators").iterdir()
    folder = shutil.copytree(original, tmp_path / "generators/4-images-older")
    shutil.rmtree(folder / "checkpoints/4")
    halfway = checkpoints.restore(folder / "checkpoints")
    shutil.rmtree(folder / "checkpoints")

    def as_version_1(optimizer):
        schedule = [optimizer["schedule"][name] for name in ("peak", "warmup_steps", "steps")]
        return optimizer["inner"]["0"] | {"settings": np.float32([*schedule, 0, 0.5])}

    state = {
        "variables": halfway.state["variables"],
        "optimizer": as_version_1(halfway.state["optimizer"]),
        "critics": halfway.state["discriminators"],
        "critics_optimizer": as_version_1(halfway.state["discriminator_optimizer"]),
    }
    checkpoints.save(epath.Path(folder / "checkpoints"), dataclasses.replace(halfway, state=state))
    cracks.segment("cracks/grown", crack_set, tmp_path, OWN_GENERATOR | {"grow.method": "dilate"})
    assert halfway.step == 2 and list((tmp_path / "generators").iterdir()) == [folder]
    jax.tree.map(np.testing.assert_array_equal, *(cracks.load_grower(run).variables for run in (folder, original)))


def test_growth_changes_what_a_paired_run_learns(studied):
    plain, grown = (rsnet.load_model(next(studied.glob(f"*/{arm}/fold0-seed0"))) for arm in ("plain", "grown"))
    assert not np.allclose(*(model.members[0]["params"]["head"]["kernel"] for model in (plain, grown)))


def test_the_report_and_evaluate_agree_on_scores_by_stage(cli, studied, crack_set):
    rsnet.report(studied)
    rows = {row["arm"]: row for row in csv.DictReader((studied / "report/groups.csv").read_text().splitlines())}
    found = [
        json.loads(cli("evaluate", run, "--data", crack_set, "--json", main=main)[1])["stages"]
        for run in studied.glob("*/grown/fold*")
    ]
    assert [row["stage"] for row in found[0]] == [1, "all"] and rows["grown"]["group"] == "stage 1"
    assert float(rows["grown"]["Dice"]) == pytest.approx(np.mean([own[0]["dice"] for own in found]), abs=1e-4)
    (seeds,) = csv.DictReader((studied / "report/seeds.csv").read_text().splitlines())
    assert float(seeds["Dice"]) == pytest.approx(float(rows["grown"]["Dice"]) - float(rows["plain"]["Dice"]), abs=1e-4)


def test_a_stage_subset_holds_that_stage_alone(cli, crack_set, tmp_path):
    options = flags(SMALL | {"subset.stage": 1, "grow.method": "none"})
    assert cli("segment", "--data", crack_set, "--workdir", tmp_path, *options, main=main)[0] == 0
    mild = {row["image"] for row in cracks.stages(crack_set)["images"] if (row["stage"], row["split"]) == (1, "train")}
    assert trained_on(tmp_path) == mild


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"grow.method": "ful"}, "Did you mean 'full'"),
        ({"grow.share": 1.5}, "from 0.01 to 1"),
        ({"train.crop": 48}, "multiple of 32"),
        ({"input.scale": 0.5}, "native size"),
        ({"subset.images": 50}, "needs 50 training images; there are 6"),
        ({"grow.model": "", "generator.train.batch": 3}, "even number"),
        ({"grow.model": "nowhere.rsnet"}, "nowhere.rsnet"),
    ],
)
def test_bad_settings_are_named_before_anything_is_written(crack_set, tmp_path, change, message):
    with pytest.raises(rsnet.RsnetError, match=message):
        cracks.segment("cracks/grown", crack_set, tmp_path / "run", SMALL | change)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("config", "runs"), [("studies/augmentation", 72), ("studies/share", 6)])
def test_the_shipped_studies_plan(cli, crack_set, tmp_path, config, runs):
    out = cli("study", "--config", config, "--data", crack_set, "--workdir", tmp_path, "--dry-run", main=main)[1]
    assert out.count(" new") == runs
