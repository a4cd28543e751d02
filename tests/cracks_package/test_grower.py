import csv
import itertools
import json

import jax
import numpy as np
import pytest
import safetensors.numpy
from helpers import flags, quick_compiling, resnet_weights, save
from PIL import Image
from scipy import ndimage

import cracks
import rsnet
from cracks.cli import main
from cracks.demo import draw_crack
from cracks.severity import measure_severity
from cracks.tiling import blend_tiles
from rsnet.data import provenance
from rsnet.data.dataset import Dataset
from rsnet.data.splits import Split
from rsnet.runtime import checkpoints
from rsnet.runtime.workdir import Workdir

SHAPE = (250, 380)
PHOTO, MASK = draw_crack(0, SHAPE)
ROWS, COLUMNS = np.indices(SHAPE)
AWKWARD = {
    "plain": MASK,
    "no free tip": np.abs(ROWS - 100) <= 1,
    "ring": np.abs(np.hypot(ROWS - 120, COLUMNS - 200) - 40) < 1,
    "fragments": MASK & (COLUMNS % 12 < 5),
    "one pixel": (ROWS == 99) & (COLUMNS == 99),
}


@pytest.fixture(scope="module")
def grower():
    return cracks.load_grower()


def pieces(mask):
    return ndimage.label(mask, np.ones((3, 3)))[1]


@pytest.mark.parametrize("name", AWKWARD)
def test_a_grown_crack_holds_its_source_and_leaves_distant_pixels_alone(grower, name):
    source = AWKWARD[name]
    grown = grower.grow(PHOTO, source, 3)
    assert grown.status == "grown" and grown.mask[source].all() and pieces(grown.mask) <= pieces(source)
    assert grown.achieved.saturation > 1.5 * source.mean()
    distant = ndimage.distance_transform_edt(~grown.mask) > 3
    np.testing.assert_array_equal(grown.photo[distant], PHOTO[distant])


def test_the_photo_agrees_with_the_mask_and_the_mask_with_its_target(grower):
    grown = grower.grow(PHOTO, MASK, 3)
    new = grown.mask & ~ndimage.binary_dilation(MASK)
    assert grown.photo[new].mean() < 0.7 * PHOTO[new].mean()
    results = [grower.grow(PHOTO, MASK, 3, seed) for seed in range(7)]
    errors = np.abs([np.divide(own.achieved[:2], own.target[:2]) - 1 for own in results])
    assert (np.median(errors, axis=0) < 0.2).all()


def test_each_moment_of_a_history_holds_the_earlier_ones(grower):
    masks = [MASK, *(grower.grow(PHOTO, MASK, stage, seed=3).mask for stage in (1.5, 2, 2.25, 2.5, 3))]
    for earlier, later in itertools.pairwise(masks):
        assert later[earlier].all() and later.sum() > earlier.sum() and pieces(later) == 1
    for stage in (1, 3.5, float("nan")):
        with pytest.raises(rsnet.RsnetError, match="above 1 and at most 3"):
            grower.grow(PHOTO, MASK, stage)


def test_a_crack_stays_on_its_material_and_off_ignored_pixels(grower):
    source, bush = MASK & (COLUMNS < 200), COLUMNS >= 220
    photo = np.where(bush[..., None], PHOTO * [0.4, 0.8, 0.3], PHOTO).astype(np.uint8)
    free, held = (grower.grow(photo, source, length=700, width=8, surface=given) for given in (bush | True, None))
    assert free.mask[:, 235:].any() and not held.mask[:, 228:].any() and held.mask.sum() > 3 * source.sum()
    for barred in ({"surface": ROWS < 125}, {"ignored": ROWS >= 125}):
        grown = grower.grow(PHOTO, MASK, **barred)
        assert (grown.mask[125:] == MASK[125:]).all() and grown.mask.sum() > 1.3 * MASK.sum()
        assert (grown.photo[125:] == PHOTO[125:])[~MASK[125:]].all()


@pytest.mark.parametrize("millimetres", [4, 20])
def test_a_target_in_millimetres_is_what_measure_finds(grower, millimetres):
    """The wider crack is beyond what the networks know, so it grows in a shrunken photo."""
    grown = grower.grow(PHOTO, MASK, width=f"{millimetres}mm", pixel_size="0.5mm")
    assert rsnet.measure(grown.mask, "0.5mm")["mean_width_mm"] == pytest.approx(millimetres, rel=0.07)
    assert grown.photo[grown.mask].mean() < 0.6 * PHOTO.mean()
    assert grower.grow(PHOTO, MASK, width="1px").status == "already at stage"
    for wrong, message in (({"width": "3mm"}, "pixel-size"), ({"width": 5, "length": "90000px"}, "half of the photo")):
        with pytest.raises(rsnet.RsnetError, match=message):
            grower.grow(PHOTO, MASK, **wrong)


def test_an_enlarged_photo_has_the_stage_of_the_original(grower):
    _, mask = draw_crack(0, (384, 544))
    large = grower.stages.for_photo((4 * 384, 4 * 544))
    assert large.stage(measure_severity(np.kron(mask, np.ones((4, 4), bool)))) == grower.stages.stage(
        measure_severity(mask)
    )
    np.testing.assert_allclose(large.members(3)[:, 1], 4 * grower.stages.members(3)[:, 1])


def test_tiles_blend_to_the_whole_and_untouched_ones_are_skipped():
    values, touched, calls = np.random.default_rng(0).random((1024, 2048, 2)), np.ones((1024, 2048), bool), []

    def step(_, window):
        calls.append(window)
        return values[window]

    np.testing.assert_allclose(blend_tiles(step, jax.random.key(0), touched, 0 * values), values, atol=1e-5)
    touched[10:], touched[:, 10:], calls[:] = False, False, []
    assert not blend_tiles(step, jax.random.key(0), touched, 0 * values)[:, 1000:].any() and len(calls) == 1


def test_the_command_takes_a_surface_and_ignored_values_and_writes_an_animation(cli, tmp_path):
    label, surface = np.where(COLUMNS < 40, 128, MASK * 255).astype(np.uint8), ROWS > 60
    paths = [save(tmp_path / f"{name}.png", pixels) for name, pixels in {"a": PHOTO, "b": label, "c": surface}.items()]
    words = "--surface", paths[2], "--ignore", 128, "--stage", 2.5, "--animate", "--out", tmp_path / "out"
    assert cli("grow", *paths[:2], *words, main=main)[0] == 0
    written = np.array(Image.open(tmp_path / "out/a_stage2.5_mask.png"))
    assert (written[:, :40] == 128).all() and not (written == 255)[~surface & ~MASK].any()
    assert (written == 255).sum() > MASK.sum() and Image.open(tmp_path / "out/a_growth.gif").n_frames > 5


def test_seeds_decide_the_crack(grower):
    first, second = grower.grow_batch([PHOTO] * 2, [MASK] * 2, 3, seed=5)
    np.testing.assert_array_equal(first.photo, grower.grow(PHOTO, MASK, 3, (5, 0)).photo)
    assert (first.mask != second.mask).sum() > 0.15 * first.mask.sum()


@pytest.mark.parametrize(
    ("mask", "status"), [(MASK & False, "empty"), (ndimage.binary_dilation(MASK, iterations=12), "already at stage")]
)
def test_what_cannot_grow_comes_back_unchanged(grower, mask, status):
    grown = grower.grow(PHOTO, mask, 3)
    assert grown.status == status and (grown.mask == mask).all() and (grown.photo == PHOTO).all()


def test_synthesize_writes_a_data_set_that_keeps_every_source_and_its_split(cli, crack_set, tmp_path):
    assert (
        cli("synthesize", crack_set, "--stage", 3, "--split", "all", "--copies", 2, "--out", tmp_path, main=main)[0]
        == 0
    )
    rows = list(csv.DictReader((tmp_path / "manifest.csv").read_text().splitlines()))
    assert len({row["source"] for row in rows}) == 7 and {row["status"] for row in rows} == {
        "empty",
        "grown",
        "already at stage",
    }
    dataset = Dataset(tmp_path)
    for index, row in enumerate(rows):
        assert dataset.samples[index].split == row["source"].split("/")[0]
        assert dataset[index].label.mean() == pytest.approx(float(row["achieved_saturation"]), abs=1e-6)
    sources = Dataset(crack_set)
    learnt = provenance.seen_images(provenance.describe_split(dataset, Split([0], [], [])))
    recognised = provenance.recognise(sources, provenance.learnt_from(learnt))
    assert rows[0]["source"] in [sources.samples[index].name for index in recognised]
    assert "is not empty" in cli("synthesize", crack_set, "--out", tmp_path, main=main)[2]


def test_stages_are_fitted_on_the_training_images(cli, crack_set):
    found = json.loads(cli("stages", crack_set, "--json", main=main)[1])
    assert [row["stage"] for row in found["images"] if row["split"] == "train"] == [0, 1, 1, 2, 3, 3]


@quick_compiling()
def test_training_gives_a_model_that_loads_and_grows(cli, crack_set, tmp_path):
    tiny = {f"model.{name}_widths": (4, 4) for name in ("coarse", "fine", "renderer", "critic")}
    tiny |= {"train.steps": 4, "train.batch": 2, "train.crop": 32, "train.validations": 1}
    safetensors.numpy.save_file(resnet_weights(), tmp_path / "encoder")
    tiny |= {"model.renderer_blocks": 1, "train.init_encoder": tmp_path / "encoder"}
    assert cli("train", "--data", crack_set, "--workdir", tmp_path / "run", *flags(tiny), main=main)[0] == 0
    assert (tmp_path / "run/samples/000004.jpg").exists()
    restored = cracks.load_grower(tmp_path / "run")
    restored.save(tmp_path / "saved.rsnet")
    assert str(tmp_path).encode() not in (tmp_path / "saved.rsnet").read_bytes()
    checkpoint = checkpoints.restore(Workdir(tmp_path / "run").checkpoints)
    assert checkpoint.history[-1]["train/pretrained"] > 0 < checkpoint.history[-1]["train/projected_discriminator"]
    stem = checkpoint.state["encoder"]["params"]["stem"]["conv"]["kernel"]
    np.testing.assert_array_equal(stem.transpose(3, 2, 0, 1), resnet_weights()["conv1.weight"])
    photo, (mask,), *_ = Dataset(crack_set)[0]
    results = [model.grow(photo, mask, 3) for model in (restored, cracks.load_grower(tmp_path / "saved.rsnet"))]
    assert results[0].status == "grown" and (results[0].photo == results[1].photo).all()
    with pytest.raises(rsnet.RsnetError, match="not a segmenter"):
        rsnet.load_model(tmp_path / "run")

    # With a vanishing learning rate, a child whose config names no networks stays equal to its parent.
    changes = {name: value for name, value in tiny.items() if name.startswith("train.")}
    changes |= {"train.init_encoder": str(tmp_path / "encoder"), "train.init_from": str(tmp_path / "saved.rsnet")}
    for _ in ("begin", "resume"):
        child = cracks.train("cracks/generator", crack_set, tmp_path / "child", changes | {"train.learning_rate": 1e-9})
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), child.variables, restored.variables)


def test_the_command_grows_what_python_does_and_keeps_the_files_of_another_source(cli, grower, tmp_path):
    def grow(day, photo, mask):
        paths = save(tmp_path / day / "wall.png", photo), save(tmp_path / day / "label.png", mask)
        return cli("grow", *paths, "--stage", 3, "--seed", 4, "--out", tmp_path / "out", main=main)

    assert grow("monday", PHOTO, MASK)[0] == grow("monday", PHOTO, MASK)[0] == 0
    status, _, message = grow("tuesday", *draw_crack(1, SHAPE))
    assert status == 1 and "wall_stage3_mask.png" in message
    for stage in (2, 3):
        grown = grower.grow(PHOTO, MASK, stage, seed=4)
        np.testing.assert_array_equal(rsnet.read_photo(tmp_path / f"out/wall_stage{stage}.png"), grown.photo)
        np.testing.assert_array_equal(rsnet.read_mask(tmp_path / f"out/wall_stage{stage}_mask.png"), grown.mask)
