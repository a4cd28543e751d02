import jax
import numpy as np
import pytest
from helpers import blobs, edge_cases, masks, reference_bins, reference_distance
from hypothesis import given
from scipy import ndimage
from skimage.morphology import thin

from rsnet import ops
from rsnet.ops import bits

CASES = {
    "distance": (ops.distance_transform, reference_distance),
    "skeleton": (ops.skeletonize, thin),
    "disc": (ops.width_bins, reference_bins),
    "pixel": (lambda mask: ops.width_bins(mask, "pixel"), lambda mask: reference_bins(mask, "pixel")),
    "thresholds": (
        lambda mask: ops.width_bins(mask, "disc", 1.5, 11.2),
        lambda mask: reference_bins(mask, "disc", 1.5, 11.2),
    ),
}
each_op = pytest.mark.parametrize(("op", "reference"), CASES.values(), ids=CASES)


@each_op
@given(mask=masks)
def test_matches_reference(op, reference, mask):
    np.testing.assert_allclose(op(mask), reference(mask), rtol=1e-6)


@each_op
def test_empty_full_and_one_pixel(op, reference):
    for mask in edge_cases():
        np.testing.assert_allclose(op(mask), reference(mask), rtol=1e-6)


@each_op
def test_under_jit_and_vmap(op, reference):
    batch = np.stack([blobs(seed, (33, 47), 2 * seed) for seed in range(4)])
    np.testing.assert_allclose(jax.jit(jax.vmap(op))(batch), [reference(mask) for mask in batch], rtol=1e-6)


def test_padding_is_not_background():
    mask = blobs(0, (33, 47), 8, 0.6)
    padded, inside = (np.pad(plane, ((0, 20), (0, 20))) for plane in (mask, np.ones_like(mask)))
    np.testing.assert_array_equal(ops.width_bins(padded, inside=inside)[:33, :47], reference_bins(mask))


@given(mask=masks)
def test_connected_to_keeps_the_seeded_pieces(mask):
    seeds = blobs(1, mask.shape, 0, 0.01)
    pieces, _ = ndimage.label(mask, np.ones((3, 3)))
    np.testing.assert_array_equal(ops.connected_to(seeds, mask), mask & np.isin(pieces, pieces[seeds]))


@pytest.mark.parametrize("squared", [0, 2, 6, 1225])
def test_packed_pixels_within_a_distance(squared):
    mask = np.random.default_rng(squared).random((70, 130)) < 0.001
    near = jax.jit(lambda mask: bits.unpack(bits.within(bits.pack(mask), squared), len(mask)))(mask)
    np.testing.assert_array_equal(near, np.rint(ndimage.distance_transform_edt(~mask) ** 2) <= squared)
