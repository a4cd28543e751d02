import json

import numpy as np
import pytest
from helpers import label, photo, save

import rsnet
from rsnet.data.dataset import Dataset
from rsnet.study import label_fit


def write_set(root, shift, count=12):
    """Faint blobs in noise. A positive `shift` makes them bright."""
    for seed in range(count):
        save(root / f"a/{seed}.png", (photo(seed) // 4 + 90 + shift * label(seed)[..., None]).astype(np.uint8))
        save(root / f"b/{seed}.png", label(seed))
    return root


@pytest.mark.parametrize("shift", [-30, 30])
def test_swapped_and_mirrored_labels_rank_worst(tmp_path, shift):
    write_set(tmp_path, shift)
    for name, mask in (("3", label(7)), ("7", label(3)), ("9", label(9)[:, ::-1])):
        save(tmp_path / f"b/{name}.png", mask)
    dataset = Dataset(tmp_path)
    poor = {dataset.samples[i].name for i, fit in label_fit.rank(dataset).items() if fit < label_fit.SUSPECT_BELOW}
    assert poor == {"a/3.png", "a/7.png", "a/9.png"}


def test_check_takes_patterns_and_reports_the_rule_classes_fits_and_overlaps(cli, tmp_path):
    for split, seeds in (("train", range(5)), ("test", [4, 5])):
        for seed in seeds:
            name, mask = f"{split}/patient{seed}", label(seed)
            save(tmp_path / f"a/{name}.png", (photo(seed + len(split)) // 4 + 90 * ~mask[..., None]).astype(np.uint8))
            save(tmp_path / f"b/{name}.png", (label(9) if seed == 2 else mask) * np.uint8([1] * 28 + [2] * 28))
    words = "check", "--images", tmp_path / "a", "--labels", tmp_path / "b", "--class", "left=1", "--class", "right=2"
    status, out, error = cli(*words, "--json")
    found = json.loads(out)
    assert status == 0 and found["overlaps"] == 1 and found["worst_fits"][0]["image"] == "a/train/patient2.png"
    assert sum(own["share"] for own in found["classes"].values()) == pytest.approx(found["foreground_share"])
    assert "patient2.png: does not lie on" in error and found["suggested_input"]["fold"] in (1, 2, 4)
    for _ in range(2):  # A second sheet replaces the first, and is not taken for a photo.
        status, out, _ = cli(*words, "--sheet", tmp_path / "a/sheet.png")
        assert status == 0 and f"{tmp_path}/b/*/*.png: labels of {tmp_path}/a/*/*.png (7)" in out
    assert "left 1; right 2" in out
    with pytest.raises(rsnet.RsnetError, match="is kept"):
        rsnet.check(write_set(tmp_path / "other", 30, 4), sheet=tmp_path / "other/b/0.png")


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
