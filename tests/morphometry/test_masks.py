"""Figures of drawn shapes whose values are known, and of random masks beside other packages."""

import numpy as np
import pytest
from helpers import blobs, edge_cases, masks
from hypothesis import given
from PIL import Image, ImageDraw
from scipy import ndimage

import rsnet
from rsnet.morphometry import graph, pixels

# x runs to the right and y upwards, so that angles are as the picture is seen.
Y, X = (np.indices((250, 250)) - np.array([124.7, 125.2])[:, None, None]) * np.array([-1, 1])[:, None, None]


def bar(length, width, degrees, start=None):
    """A bar through the centre or, with `start`, one that begins that far from it."""
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    along = X * cos + Y * sin - (0 if start is None else start + length / 2)
    return (np.abs(along) < length / 2) & (np.abs(Y * cos - X * sin) < width / 2)


def ring(radius, width):
    return np.abs(np.hypot(X, Y) - radius) < width / 2


def counts(found):
    return found["end_points"], found["branch_points"], found["pieces"]


@pytest.mark.parametrize("width", [1.5, 2, 3, 6, 11, 20])
@pytest.mark.parametrize("degrees", [0, 10, 22.5, 37, 45, 60, 90, 125])
def test_bars(width, degrees):
    mask = bar(200, width, degrees)
    found = rsnet.measure(mask)
    drawn = mask.sum() / 200  # Along an axis or a diagonal, pixels allow only some widths.
    assert found["length_px"] == pytest.approx(200, rel=0.01) and counts(found) == (2, 0, 1)
    assert found["mean_width_px"] == pytest.approx(drawn, abs=0.12)
    assert [found["p95_width_px"], found["max_width_px"]] == pytest.approx([drawn] * 2, abs=0.5)
    assert [found["tortuosity"], found["fractal_dimension"]] == pytest.approx([1, 1], abs=0.015)
    for table in (found.segments, found.pieces):
        assert abs((table.orientation_deg.item() - degrees + 90) % 180 - 90) < 0.7
        assert [table.x.item(), table.y.item()] == pytest.approx([125.2, 124.7], abs=max(1, width / 6))


@pytest.mark.parametrize(("radius", "width"), [(40, 3), (70, 8), (100, 5), (100, 15)])
def test_half_circles(radius, width):
    found = rsnet.measure(ring(radius, width) & (Y > 0))
    assert [found["length_px"], found["tortuosity"]] == pytest.approx([np.pi * radius, np.pi / 2], rel=0.015)
    assert found["squared_curvature_per_px2"] == pytest.approx(radius**-2, rel=0.1)
    assert found["mean_width_px"] == pytest.approx(width, abs=0.15)
    assert found["tortuosity_density_per_px"] == 0  # It turns only one way.


def test_a_wave_has_the_tortuosity_density_of_its_bends():
    radius, bends = 28, 4
    offset = (X + bends * radius) % (2 * radius) - radius
    is_upper = (X + bends * radius) // (2 * radius) % 2 == 0
    wave = (np.abs(np.hypot(offset, Y) - radius) < 1.6) & ((Y > 0) == is_upper) & (np.abs(X) < bends * radius)
    expected = (bends - 1) * (np.pi / 2 - 1) / (bends * np.pi * radius)
    assert rsnet.measure(wave)["tortuosity_density_per_px"] == pytest.approx(expected, rel=0.1)


def test_a_closed_loop_has_no_chord():
    found = rsnet.measure(ring(50, 6))
    assert found["length_px"] == pytest.approx(100 * np.pi, rel=0.005) and counts(found) == (0, 0, 1)
    assert found["tortuosity"] is None and found.segments.orientation_deg.isna().all()


def koch_curve():
    corners = np.array([0, 1 + 0j])
    for _ in range(5):
        steps = np.diff(corners)[:, None] * np.array([0, 1 / 3, 0.5 + 0.5j / 3**0.5, 2 / 3])
        corners = np.r_[(corners[:-1, None] + steps).ravel(), 1]
    picture = Image.new("L", (1000, 320))
    ImageDraw.Draw(picture).line([(10 + 972 * point.real, 10 + 972 * point.imag) for point in corners.tolist()], 1)
    return np.asarray(picture) > 0


def test_fractal_dimension_of_a_koch_curve():
    found = rsnet.measure(koch_curve())
    assert found["fractal_dimension"] == pytest.approx(np.log(4) / np.log(3), abs=0.03)
    assert found["largest_box_px"] == pytest.approx(16 * found["smallest_box_px"])


def test_fractal_dimension_and_tortuosity_agree_with_pvbm():
    fractals = pytest.importorskip("PVBM.FractalAnalysis").MultifractalVBMs(min_proba=0, maxproba=1)
    from PVBM.helpers.tortuosity import compute_tortuosity

    curve = koch_curve()
    theirs = fractals.get_multi_fractal_dimension(curve.astype(int), 0)[0]
    assert rsnet.measure(curve)["fractal_dimension"] == pytest.approx(theirs, abs=0.08)
    for mask in (ring(90, 5) & (Y > 0), ring(60, 3) & (X > 20), np.abs(Y - 25 * np.sin(X / 20)) < 3):
        theirs = compute_tortuosity(np.asarray(rsnet.ops.skeletonize(mask)).astype(int))[0]
        # PVBM counts steps between pixels, which makes a line up to 8.2% longer, depending on its direction.
        assert 1.02 < theirs / rsnet.measure(mask)["tortuosity"] < 1.083


@pytest.mark.parametrize("seed", range(3))
def test_the_graph_is_skans(seed):
    skan = pytest.importorskip("skan")
    field = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(250, 250)), 12)
    mask = np.abs(field) < 2 * np.hypot(*np.gradient(field))  # The field's contour, 4 pixels wide.
    mask |= bar(240, 5, 40 * seed) | bar(100, 3, 200, start=20)
    theirs = skan.summarize(skan.Skeleton(np.asarray(rsnet.ops.skeletonize(mask))), separator="_")
    ours = graph.skeleton_graph(mask, pixels.find_runs(mask))
    # Where junction pixels touch, the two may choose different ones.
    long_paths = [np.sort(lengths[lengths > 4]) for lengths in (ours.lengths(), theirs.branch_distance.to_numpy())]
    assert len(long_paths[0]) > 15 and long_paths[0] == pytest.approx(long_paths[1], abs=2.5)
    # skan's types 0, 1 and 2 count a path's junctions. It cuts loops of a few pixels open, which leaves short ends.
    types = theirs.branch_type[theirs.branch_distance > 4]
    assert (ours.degrees[ours.lengths() > 4] == 1).sum() == (2 - types[types < 3]).sum()
    is_dot = ours.lengths() < 1  # skan has no row for a lone pixel.
    found = rsnet.measure(mask)
    assert found["pieces"] - is_dot.sum() == theirs.skeleton_id.nunique()
    assert 1 < theirs.branch_distance.sum() / found["length_px"] < 1.083


@given(masks)
def test_runs_find_scipys_pieces(mask):
    for diagonal in (True, False):
        labels, _ = ndimage.label(mask, ndimage.generate_binary_structure(2, 1 + diagonal))
        assert np.array_equal(pixels.find_runs(mask, diagonal).piece_at(np.argwhere(mask)) + 1, labels[mask])


def check_tables_add_up(mask, **options):
    found = rsnet.measure(mask, **options)
    assert len(found.pieces) == found["pieces"] and len(found.segments) == found["segments"]
    assert found.pieces.area_px2.sum() == found["area_px2"]
    assert found.pieces.branch_points.sum() == found["branch_points"]
    bins, directions = ("thin", "medium", "thick"), ("horizontal", "rising", "vertical", "falling")
    totals = [sum(found[f"{name}_length_px"] for name in names) for names in (bins, directions)]
    assert [*totals, found.pieces.length_px.sum(), found.segments.length_px.sum()] == pytest.approx(
        [found["length_px"]] * 4
    )
    for table in (found.pieces, found.segments):
        assert (table.mean_width_px > 0).all() and (table.p95_width_px <= table.max_width_px + 1e-6).all()
    return found


@given(masks)
def test_tables_add_up(mask):
    found = check_tables_add_up(mask)
    assert found["area_px2"] == mask.sum() and found["pieces"] == ndimage.label(mask, np.ones((3, 3)))[1]
    check_tables_add_up(mask, bridge=4, min_length=6, photo=np.uint8(200) - np.uint8(150) * mask)


def test_empty_full_and_noisy_masks():
    for mask in (*edge_cases(), blobs(0, (100, 100), 0, 0.5), np.indices((30, 30)).sum(axis=0) % 2 == 0):
        check_tables_add_up(mask)
    empty = rsnet.measure(np.zeros((9, 9), bool))
    assert (empty["length_px"], empty["mean_width_px"], empty["pieces"]) == (0, None, 0)
    assert rsnet.measure(np.ones((9, 9), bool))["density"] == 1


def test_counts_and_bins():
    mask = bar(200, 3, 10) | bar(200, 9, 100) | np.roll(bar(30, 3, 0), (-90, 80), (0, 1))
    found = rsnet.measure(mask)
    assert counts(found) == (6, 1, 2) and found.pieces.segments.tolist() == [4, 1]
    assert [found[f"{name}_length_px"] for name in ("thin", "medium", "thick")] == pytest.approx([221, 209, 0], abs=9)
    assert [found["horizontal_length_px"], found["vertical_length_px"]] == pytest.approx([230, 200], abs=5)
    found = rsnet.measure(mask, "0.1mm", bins="100um,0.5mm")
    assert [found[f"{name}_length_mm"] for name in ("thin", "medium", "thick")] == pytest.approx([0, 23, 20], abs=0.3)
    assert rsnet.measure(mask, bins="5")["bin2_length_px"] == pytest.approx(200, abs=3)


def test_small_holes_do_not_split_a_line():
    mask = bar(200, 10, 0)
    mask[np.random.default_rng(0).integers(121, 129, 14), np.arange(40, 208, 12)] = False
    mask[123:126, 214:217] = False
    found = rsnet.measure(mask)
    assert counts(found) == (2, 0, 1) and found["area_px2"] == mask.sum()
    assert [found["length_px"], found["mean_width_px"]] == pytest.approx([200, 10], rel=0.01)
    assert counts(rsnet.measure(ring(20, 5) | (bar(200, 5, 0) & (np.abs(X) > 20)))) == (2, 2, 1)


@pytest.mark.parametrize("widths", [(2, 2), (5, 5), (10, 10), (3, 12)])
@pytest.mark.parametrize("degrees", [16, 25, 40, 65, 90])
def test_a_crossing_counts_once(widths, degrees):
    found = rsnet.measure(bar(230, widths[0], 17) | bar(230, widths[1], 17 + degrees))
    assert counts(found) == (4, 1, 1) and found["length_px"] == pytest.approx(460, rel=0.01)
    assert found["max_width_px"] == pytest.approx(widths[1], abs=1)


def test_nearby_forks_stay_apart():
    side = bar(80, 6, 50, start=0)
    assert counts(rsnet.measure(bar(230, 6, 0) | side | np.roll(side[::-1], 25, axis=1))) == (4, 2, 1)


@pytest.mark.parametrize(("parent", "angle"), [(6, 40), (6, 75), (12, 150)])
def test_branching_angle(parent, angle):
    arms = [bar(90, width, 20 + turn, start=0) for width, turn in ((parent, 180), (6, angle / 2), (6, -angle / 2))]
    assert rsnet.measure(np.any(arms, axis=0))["branching_angle_deg"] == pytest.approx(angle, abs=4)


@pytest.mark.parametrize("degrees", [0, 30, 70])
@pytest.mark.parametrize(("length", "width"), [(5, 9), (8, 14), (10, 20)])
def test_a_short_opening_has_the_largest_width(degrees, length, width):
    found = rsnet.measure(bar(200, 3, degrees) | bar(length, width, degrees, start=40))
    assert found["max_width_px"] == pytest.approx(width, abs=1) and counts(found) == (2, 0, 1)
    assert np.hypot(found["max_width_x"] - 125.2, found["max_width_y"] - 124.7) == pytest.approx(40 + length / 2, abs=4)


def test_a_corner_is_no_wider_than_its_line():
    mask = bar(100, 10, 10, start=0) | bar(100, 10, 100, start=0) | (np.hypot(X, Y) < 5)
    assert rsnet.measure(mask)["max_width_px"] == pytest.approx(10, abs=1)


@pytest.mark.parametrize(("width", "degrees"), [(1.3, 30), (3, 0), (4, 90), (8, 55)])
def test_bridging_and_the_smallest_length(width, degrees):
    broken = bar(200, width, degrees) & ~bar(6, 20, degrees) & ~bar(20, 20, degrees, start=60)
    assert rsnet.measure(broken, bridge=4)["pieces"] == 3
    found = rsnet.measure(broken, "0.1mm", bridge="0.8mm")
    assert counts(found) == (4, 0, 2) and found["length_mm"] == pytest.approx(18, rel=0.02)
    assert found["max_width_mm"] == pytest.approx(width / 10, abs=0.1)
    found = rsnet.measure(broken, "0.1mm", bridge="8px", min_length="7mm")
    assert counts(found) == (2, 0, 1) and found["length_mm"] == pytest.approx(16, rel=0.02)
    assert found["area_mm2"] == pytest.approx(15.4 * width / 10, rel=0.03)


def test_parallel_lines_are_not_bridged():
    assert rsnet.measure(bar(200, 3, 0) | np.roll(bar(200, 3, 0), 6, axis=0), bridge=10)["pieces"] == 2


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"pixel_size": "0.1"}, "such as 0.1mm"),
        ({"pixel_size": "1,250um"}, "decimals or thousands"),
        ({"min_length": "5mm"}, "give --pixel-size"),
        ({"pixel_size": "1mm", "bridge": 5}, "5mm or 5px"),
        ({"bins": "3px,2px"}, "must rise"),
    ],
)
def test_unclear_lengths_are_refused(options, advice):
    with pytest.raises(rsnet.RsnetError, match=advice):
        rsnet.measure(bar(200, 3, 0), **options)
