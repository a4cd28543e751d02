import dataclasses

import jax
import numpy as np
import pytest
from helpers import photo
from PIL import Image
from toy_models import darkness_model, lined

import rsnet
from rsnet import parallel
from rsnet.data import synthetic
from rsnet.inference import tiled

MODEL, SHIFTING = darkness_model(), darkness_model(args={"shift": 2})
PHOTO, MASK = lined(0)


def test_a_restored_model_segments_a_new_photo(trained):
    model, (pixels, label) = rsnet.load_model(trained), synthetic.draw_vessels(50, 96)
    assert rsnet.score(model.predict(pixels), label)["dice"] > 0.75
    assert repr(model) == f"Model(unet, threshold={model.threshold:.3g}, flips=False)"


def test_probabilities_follow_from_the_pixels_inside_the_region():
    region = np.tri(*MASK.shape, 30, bool)
    inside = PHOTO[region, 0]
    expected = jax.nn.sigmoid((inside.mean() - PHOTO[..., 0]) / inside.std() - 1.5) * region
    np.testing.assert_allclose(MODEL.probabilities(PHOTO, region), expected, atol=1e-5)


@pytest.mark.parametrize("shape", [(1, 1), (3, 200), (127, 17)])
def test_any_size(shape):
    probability = MODEL.probabilities(photo(0, shape)[..., 0])
    assert probability.shape == shape and ((probability > 0) & (probability <= 1)).all()


@pytest.mark.parametrize("contrast", ["spread", "local"])
def test_tiles_leave_no_seams(monkeypatch, contrast):
    large, model = np.tile(PHOTO, (5, 5, 1)), darkness_model(args={"shift": 2}, contrast=contrast)
    whole = model.probabilities(large)
    monkeypatch.setattr(tiled, "MAX_TILE", 256)
    np.testing.assert_allclose(model.probabilities(large), whole, atol=1e-3 if contrast == "spread" else 5e-3)


def test_flips_and_ensembles_average():
    square = lined(0, (128, 128))[0]
    flipped = [np.flip(SHIFTING.probabilities(np.flip(square, axes)), axes) for axes in ((), 0, 1, (0, 1))]
    averaged = dataclasses.replace(SHIFTING, flips=True).probabilities(square)
    np.testing.assert_allclose(averaged, np.mean(flipped, axis=0), atol=1e-5)
    other = dataclasses.replace(SHIFTING, members=[{"params": {"level": np.float32(0)}}])
    both = dataclasses.replace(SHIFTING, members=SHIFTING.members + other.members)
    np.testing.assert_allclose(both.probabilities(square), (flipped[0] + other.probabilities(square)) / 2, atol=1e-5)


def test_a_batch_gives_what_its_photos_give_alone(monkeypatch):
    model = dataclasses.replace(SHIFTING, flips=True)
    photos = [lined(seed, (70, 200) if seed % 3 else (70, 90))[0] for seed in range(12)] + [0 * PHOTO]
    alone = [model.probabilities(pixels) for pixels in photos]
    # An accelerator takes several tiles at once, so photos of the two sizes overtake each other.
    monkeypatch.setattr(tiled, "batch_size", lambda tile: 3 * parallel.local_device_count())
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), model.probabilities(photos), alone)
    assert model.predict([]) == []


def test_an_array_of_photos_takes_one_field_of_view_or_one_each():
    photos, masks = map(np.stack, zip(*map(lined, range(3)), strict=True))
    regions = np.stack([np.tri(*MASK.shape, 30 + k, bool) for k in range(3)])
    np.testing.assert_array_equal(MODEL.predict(photos), masks)
    np.testing.assert_array_equal(MODEL.predict(photos, regions), masks & regions)
    np.testing.assert_array_equal(MODEL.predict(photos, regions[0]), masks & regions[0])
    np.testing.assert_array_equal(MODEL.predict(PHOTO.tolist()), MASK)
    with pytest.raises(rsnet.RsnetError, match="one for each of the 3, not 2"):
        MODEL.predict(photos, regions[:2])


def test_classes_bands_of_sixteen_bits_and_an_odd_stride():
    model = darkness_model(("a", "b"), {"stride": 48}, channels=5, bits=16)
    planes, masks = zip(*map(lined, range(5)), strict=True)
    bands = 30000 + np.stack(planes, axis=2)[..., 0].astype(np.uint16)  # All of this lies within one 8-bit level.
    np.testing.assert_array_equal(model.predict(bands), np.stack(masks[:2], axis=2))
    assert model.probabilities([bands])[0].shape == (*MASK.shape, 2)
    with pytest.raises(rsnet.RsnetError, match="has 3 channels, but 5 are needed"):
        model.predict(PHOTO)


@pytest.mark.parametrize("model", [SHIFTING, darkness_model(scale=0.5)], ids=["native", "resized"])
@pytest.mark.parametrize("colour", [0, 128, 255])
def test_bars_are_not_marked_and_change_nothing(model, colour):
    margins = (70, 3), (0, 21)
    padded = np.pad(PHOTO, (*margins, (0, 0)), constant_values=colour)
    np.testing.assert_array_equal(model.probabilities(padded), np.pad(model.probabilities(PHOTO), margins))


def test_the_corners_that_a_turn_leaves_are_not_marked():
    turned, mask = (np.asarray(Image.fromarray(part).rotate(30)) for part in lined(0, (120, 120)))
    found = MODEL.predict(turned)
    assert not (found & ~mask).any() and found.sum() > 0.95 * mask.sum()


def test_a_blank_frame_gives_an_empty_mask():
    blank = np.random.default_rng(0).normal(3, 1, PHOTO.shape).clip(0).astype(np.uint8)
    assert not MODEL.probabilities(blank).any()
    blank[30] += 20
    assert MODEL.probabilities(blank).all()
