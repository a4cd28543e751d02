import json

import numpy as np
import pytest
from helpers import save

import rsnet

ROWS, COLUMNS = np.indices((250, 250)) - np.array([124.7, 125.2])[:, None, None]


def bar(length, width, degrees):
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    return (np.abs(COLUMNS * cos + ROWS * sin) < length / 2) & (np.abs(ROWS * cos - COLUMNS * sin) < width / 2)


def check(mask, length, width):
    found = rsnet.measure(mask)
    assert found["length_px"] == pytest.approx(length, rel=0.03)
    assert [found["mean_width_px"], found["p95_width_px"]] == pytest.approx([width] * 2, abs=0.5)
    assert (found["end_points"], found["branch_points"], found["pieces"]) == (2, 0, 1)


@pytest.mark.parametrize("width", [2, 3, 6, 11, 20])
@pytest.mark.parametrize("degrees", [0, 10, 22.5, 37, 45, 60, 90, 125])
def test_bars(width, degrees):
    mask = bar(200, width, degrees)
    # On the exact diagonal, pixels allow only widths that are multiples of 0.71.
    check(mask, 200, mask.sum() / 200 if degrees == 45 else width)


@pytest.mark.parametrize(("radius", "width"), [(40, 3), (70, 8), (100, 15)])
def test_arcs(radius, width):
    check(
        (np.abs(np.hypot(ROWS, COLUMNS) - radius) < width / 2) & (np.abs(np.arctan2(ROWS, COLUMNS)) < 2.2),
        4.4 * radius,
        width,
    )


def test_counts_and_bins():
    found = rsnet.measure(bar(200, 3, 20) | bar(200, 9, 100) | np.roll(bar(30, 3, 0), (-90, -80), (0, 1)))
    assert (found["end_points"], found["branch_points"], found["pieces"]) == (6, 1, 2)
    assert [found[f"{name}_length_px"] for name in ("thin", "medium", "thick")] == pytest.approx([221, 209, 0], abs=9)


def test_empty_and_full_masks():
    empty = rsnet.measure(np.zeros((9, 9), bool))
    assert (empty["length_px"], empty["mean_width_px"], empty["pieces"]) == (0, None, 0)
    assert rsnet.measure(np.ones((9, 9), bool))["density"] == 1


def test_command_gives_physical_units(cli, tmp_path):
    path = save(tmp_path / "bar.png", bar(200, 6, 0))
    status, out, _ = cli("measure", path, "--pixel-size", "0.1mm", "--json", "--out", tmp_path / "out")
    row = json.loads(out)["measures"][0]
    assert status == 0 and [row["length_mm"], row["area_mm2"], row["max_width_mm"]] == pytest.approx(
        [20, 12, 0.6], rel=0.03
    )
    assert "mean_width_mm" in (tmp_path / "out/measures.csv").read_text() and (tmp_path / "out/bar_widths.png").exists()
    assert cli("measure", path, "--out", tmp_path / "out")[0] == 0
    assert "such as 0.1mm" in cli("measure", path, "--pixel-size", "0.1")[2]
