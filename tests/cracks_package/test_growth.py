import jax
import numpy as np
import pytest
from helpers import blobs, reference_distance
from hypothesis import given, strategies
from PIL import Image, ImageDraw
from scipy import ndimage
from skimage.morphology import thin

from cracks.growth import discs, surface, tips, walk
from cracks.severity import Severity, Stages, measure_severity
from rsnet.ops import bits

SHAPE = (96, 128)
SIZE = np.array(SHAPE)


def lines(*paths, width=1):
    """Each path is x, y, x, y, ..."""
    canvas = Image.new("L", SHAPE[::-1])
    for path in paths:
        ImageDraw.Draw(canvas).line(path, fill=1, width=width)
    return np.asarray(canvas) > 0


def pieces(mask):
    return ndimage.label(mask, np.ones((3, 3)))[1]


def walked(seed, mask, gap, allowed=None):
    paths = walk.walk(jax.random.key(seed), mask, SIZE, np.float32(gap), np.float32(2), allowed)
    return np.asarray(walk.draw(paths, SHAPE)) > 0


@given(strategies.integers(0, 10**6))
def test_severity_matches_scipy(seed):
    mask = blobs(seed, SHAPE, 4, 0.2)
    skeleton = thin(mask)
    assert measure_severity(mask) == pytest.approx(
        (mask.mean(), reference_distance(mask)[skeleton].mean(), skeleton.mean()), rel=1e-5
    )


def test_stages_are_thirds_and_targets_are_real_cracks_of_the_stage():
    cracks = [Severity(0.001 * size, 0.2 * size, 0.004 + 1e-5 * (size * 7 % 30)) for size in range(1, 31)]
    stages = Stages.fit([*cracks, Severity(0, 0, 0)])
    assert [stages.stage(crack) for crack in (Severity(0, 0, 0), *cracks)] == [0] + [1] * 10 + [2] * 10 + [3] * 10
    random = np.random.default_rng(0)
    short = [crack._replace(length=0.003) for crack in cracks[10:20]]
    drawn = {round(stages.draw_target(crack, 3, random.uniform()).half_thickness, 6) for crack in short * 20}
    assert drawn == {round(crack.half_thickness, 6) for crack in cracks[20:]}


@given(strategies.integers(0, 10**6))
def test_pick_enumerates_set_pixels(seed):
    mask = blobs(seed, (70, 31), 0, 0.02)
    sites = tips.pick(bits.pack(mask), np.arange(60))
    np.testing.assert_array_equal(np.asarray(sites.points)[np.asarray(sites.is_real)], np.argwhere(mask.T)[:, ::-1])


def test_pruning_removes_spurs_and_keeps_the_real_tips():
    skeleton = bits.pack(thin(lines((10, 40, 110, 40), (50, 40, 50, 45), (80, 40, 80, 70))))
    assert np.argwhere(bits.unpack(tips.ends(tips.prune(skeleton)), SHAPE[0])).tolist() == [
        [40, 10],
        [40, 110],
        [70, 80],
    ]


@pytest.mark.parametrize("degrees", [0, 25, 90, 160, 200, 300])
def test_a_tip_points_outward_and_ignores_other_branches(degrees):
    direction = np.array([np.cos(np.radians(degrees)), np.sin(np.radians(degrees))])
    tip = np.array([48, 64])
    tail, aside = np.rint(tip - 30 * direction).astype(int), np.rint(tip + 6 * direction).astype(int)
    skeleton = lines((*tip[::-1], *tail[::-1]), (aside[1] - 3, aside[0] - 2, aside[1] + 3, aside[0] + 2))
    heading, _ = tips.orient(bits.pack(skeleton), tip)
    assert np.array([np.cos(heading), np.sin(heading)]) @ direction > np.cos(np.radians(4))


@given(strategies.integers(0, 10**6), strategies.integers(20, 120))
def test_walks_are_connected_and_close_the_gap(seed, gap):
    mask = lines((35, 40, 60, 50, 90, 45), width=3)
    paths = walked(seed, mask, gap)
    assert pieces(paths | mask) == 1 and (paths & ~mask).sum() == pytest.approx(gap, abs=22)


def test_a_walk_ends_on_meeting_a_crack():
    mask = lines((0, 48, 60, 48), (75, 0, 75, 95), width=3)
    paths = walk.walk(jax.random.key(0), mask, SIZE, np.float32(500), np.float32(2))
    columns = np.asarray(paths.points)[: walk.TIPS, :, 1][np.asarray(paths.is_walked)[: walk.TIPS]]
    assert columns.min() > 55 and columns.max() == 73


def test_keys_decide_the_walk_under_vmap():
    mask = lines((35, 40, 90, 45), width=3)
    keys = jax.vmap(jax.random.key)(np.array([1, 1, 2]))
    batch = jax.vmap(lambda key: walk.draw(walk.walk(key, mask, SIZE, np.float32(60), np.float32(2)), SHAPE))(keys) > 0
    np.testing.assert_array_equal(batch[:2], [walked(1, mask, 60)] * 2)
    assert (batch[0] != batch[2]).sum() > 20


def test_targets_are_never_smaller_than_their_source_yet_cover_their_stage_evenly():
    random = np.random.default_rng(0)
    half, length = random.lognormal(1, 0.5, 90), random.lognormal(-5.5, 0.3, 90)
    stages = Stages.fit([Severity(*row) for row in zip(2 * half * length, half, length, strict=True)])
    quantiles = (np.arange(20) + 0.5) / 20
    drawn = np.array([[stages.draw_target(Severity(*own), 3, q) for q in quantiles] for own in stages.members(2)])
    np.testing.assert_allclose(drawn.mean(axis=(0, 1)), stages.members(3).mean(axis=0), rtol=0.06)
    assert (drawn[..., 1:] >= stages.members(2)[:, None, 1:] * 0.9999).all()


def test_a_walk_ends_at_the_edge_of_the_surface():
    mask, allowed = lines((35, 40, 90, 45), width=3), lines((25, 42, 100, 42), width=30)
    paths = walked(0, mask, 400, allowed)
    assert paths[~mask].any() and not paths[~allowed].any() and walked(0, mask, 400)[~allowed].any()


@given(strategies.integers(0, 10**6))
def test_discs_cover_what_a_search_of_all_of_them_does(seed):
    random = np.random.default_rng(seed)
    centres, radius = blobs(seed, (50, 70), 0, 0.004), random.integers(1, 25, (50, 70)).astype(np.float32)
    gaps = np.linalg.norm(np.stack(np.indices(centres.shape), axis=2)[:, :, None] - np.argwhere(centres), axis=3)
    np.testing.assert_array_equal(np.greater(*jax.jit(discs.cover)(centres, radius)), (gaps < radius[centres]).any(2))
    index, distance = jax.jit(discs.nearest_disc)(centres)
    near = gaps.min(axis=2) <= discs.REACH
    assert centres.ravel()[index][near].all() and np.allclose(np.asarray(distance)[near], gaps.min(axis=2)[near])


@pytest.mark.parametrize(("colour", "grain"), [((60, 110, 40), 25), ((150, 190, 250), 1), ((20, 20, 20), 2)])
def test_bushes_sky_and_dark_openings_are_not_the_cracks_surface(colour, grain):
    noise, crack = np.random.default_rng(0).normal(size=(*SHAPE, 1)), lines((5, 50, 55, 40), width=3)
    photo = np.where(np.arange(SHAPE[1])[:, None] < 80, [150, 148, 140] + 8 * noise, colour + grain * noise)
    photo[crack], photo[70:78, 20:28] = 30, 60  # The second is a pebble.
    found = np.asarray(surface.find_surface(photo.clip(0, 255).astype(np.float32), crack, crack | True))
    assert found[:, :64].all() and not found[:, 84:].any()
