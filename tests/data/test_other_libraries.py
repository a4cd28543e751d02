"""What Pillow and pandas hand to the Python functions gives the same results as clean arrays and lists."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import cracks
import rsnet
from cracks.demo import draw_crack
from rsnet.data.dataset import Dataset

PHOTO, MASK = draw_crack(1, (100, 120))
SHIFTED, REGION = np.roll(MASK, 1, 0), np.broadcast_to(np.arange(120) < 70, MASK.shape)


def with_palette(indices, *colours):
    image = Image.fromarray(indices.astype(np.uint8))
    image.putpalette([level for colour in colours for level in (colour,) * 3])
    return image


FORMS = {
    "one bit": lambda mask: Image.fromarray(mask),
    "an array of one bit": lambda mask: np.array(Image.fromarray(mask)),
    "a palette that starts with white": lambda mask: with_palette(~mask, 254, 3),
    "RGB": lambda mask: Image.fromarray(mask).convert("RGB"),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_masks(form):
    assert rsnet.score(form(SHIFTED), form(MASK), form(REGION)) == rsnet.score(SHIFTED, MASK, REGION)
    assert dict(rsnet.measure(form(MASK), fov=form(REGION))) == dict(rsnet.measure(MASK, fov=REGION))
    np.testing.assert_array_equal(Dataset([(PHOTO, form(MASK))])[0].label.view(np.uint8), MASK)


def test_a_saved_array_of_one_bit(tmp_path):
    np.save(tmp_path / "mask.npy", np.array(Image.fromarray(MASK)))
    assert rsnet.measure_files([tmp_path / "mask.npy"])[0]["mean_width_px"] == rsnet.measure(MASK)["mean_width_px"]


@pytest.mark.parametrize("mode", ["P", "CMYK", "YCbCr", "RGBA"])
def test_photos(mode):
    image, model, grower = Image.fromarray(PHOTO).convert(mode), rsnet.load_model("cracks"), cracks.load_grower()
    plain = np.asarray(image.convert("RGB"))
    np.testing.assert_array_equal(model.probabilities(image), model.probabilities(plain))
    np.testing.assert_array_equal(model.predict([image])[0], model.predict(plain))
    np.testing.assert_array_equal(grower.history(image, 0 * MASK).photo, plain)
    assert dict(rsnet.measure(MASK, photo=image)) == dict(rsnet.measure(MASK, photo=plain))


def test_a_path_in_place_of_pixels_names_the_reader():
    with pytest.raises(rsnet.RsnetError, match="read_photo"):
        rsnet.load_model("cracks").predict("wall.jpg")


def test_a_shuffled_table_keeps_its_pairs(vessels):
    photos, labels = (sorted(vessels.glob(f"{kind}/*.png")) for kind in ("images", "masks"))
    table = pd.DataFrame({"image": photos, "mask": labels, "split": ["test"] + [None] * 9}).iloc[[7, 0, 3]]
    expected = [(rsnet.read_photo(photos[row]), rsnet.read_mask(labels[row])) for row in (7, 0, 3)]
    for data in (table, (table["image"], list(table["mask"])), {"image": table["image"], "mask": table["mask"]}):
        dataset = Dataset(data)
        np.testing.assert_equal([(dataset[row].photo, dataset[row].label) for row in range(3)], expected)
    assert [sample.split for sample in Dataset(table).samples] == [None, "test", None]


@pytest.mark.parametrize("count", [2, 3, 4, 5])
@pytest.mark.parametrize("white", [True, np.uint8(1), np.uint8(255), 0.9])
def test_a_batch_of_masks_is_not_taken_as_one_picture(count, white):
    batch = np.stack([np.roll(MASK, 9 * number, 0) for number in range(count)]) * white
    for call in (lambda: rsnet.score(batch, MASK), lambda: rsnet.score(MASK, batch), lambda: rsnet.measure(batch)):
        with pytest.raises(rsnet.RsnetError, match="holds several masks"):
            call()


@pytest.mark.parametrize("colour", [(255,), (255, 255, 255), (255, 0, 0), (255, 0, 0, 255)])
def test_a_mask_with_its_channels_first(colour):
    assert rsnet.score(np.uint8(colour)[:, None, None] * SHIFTED, MASK) == rsnet.score(SHIFTED, MASK)
