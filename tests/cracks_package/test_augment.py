import functools

import jax
import numpy as np
from scipy import ndimage

from cracks.augment.distractors import distractors
from cracks.augment.masonry import masonry
from cracks.augment.new_cracks import new_cracks
from cracks.augment.new_vessels import new_vessels

SIDE, CROPS = 64, 48
SURFACE = np.full((SIDE, SIDE, 3), 0.6, np.float32)
EMPTY = np.zeros((SIDE, SIDE, 1), np.float32)


@functools.cache
def compiled(augment):
    return jax.jit(jax.vmap(lambda key, label, args: augment(key, SURFACE, label, **args), (0, None, None)))


def many(augment, label=EMPTY, **args):
    images, labels = compiled(augment)(jax.random.split(jax.random.key(0), CROPS), label, args)
    return np.asarray(images)[..., 1], np.asarray(labels)[..., 0] > 0.5


def test_new_cracks_are_dark_where_labelled_and_range_from_hairlines_to_gaps():
    images, labels = many(new_cracks, share=1.0, networks=0.0)
    widths = []
    for image, label in zip(images, labels, strict=True):
        assert image[label].mean() < 0.59
        assert (image[ndimage.distance_transform_edt(~label) > 4] > 0.55).mean() > 0.999
        pieces = ndimage.label(label, np.ones((3, 3)))[0]
        assert np.bincount(pieces[label]).max() > 0.5 * label.sum()  # A branch can fork just outside the crop.
        widths.append(2 * ndimage.distance_transform_edt(label).max())
    assert min(widths) <= 5 and max(widths) > 14 and (images.min(axis=(1, 2)) > 0.45).any()


def test_a_network_breaks_the_surface_into_more_cells_than_one_crack_does():
    cells = [[ndimage.label(~label)[1] for label in many(new_cracks, share=1.0, networks=n)[1]] for n in (0.0, 1.0)]
    assert np.mean(cells[1]) > np.mean(cells[0]) + 1


def test_new_vessels_are_faint_thin_and_labelled():
    images, labels = many(new_vessels, share=1.0)
    assert 0.5 < images[labels].mean() < 0.58 and images[~labels].mean() > 0.597 and 0.02 < labels.mean() < 0.2


def test_a_share_of_zero_changes_nothing():
    for augment, args in (
        (new_cracks, {"networks": 0.5}),
        (new_vessels, {}),
        (distractors, {}),
        (masonry, {"cracked": 1.0}),
    ):
        images, labels = many(augment, share=0.0, **args)
        assert np.allclose(images, 0.6) and not labels.any()


def test_mortar_is_not_labelled_but_a_crack_along_it_is():
    sound, no_labels = many(masonry, share=1.0, cracked=0.0)
    cracked, labels = many(masonry, share=1.0, cracked=1.0)
    assert not no_labels.any() and np.median(sound.std(axis=(1, 2))) > 0.02
    assert (cracked / sound)[labels].mean() < 0.7
    distant = np.array([~ndimage.binary_dilation(label, iterations=4) for label in labels])
    assert (np.abs(cracked - sound)[distant] < 0.02).mean() > 0.999


def test_distractors_add_no_label_and_take_away_only_what_they_hide():
    images, labels = many(distractors, share=0.5)
    assert not labels.any() and (images.min(axis=(1, 2)) < 0.45).mean() > 0.7
    images, labels = many(distractors, 1 - EMPTY, share=0.5)
    hidden = [image[ndimage.binary_erosion(~label, iterations=3)] for image, label in zip(images, labels, strict=True)]
    assert 5 < sum(len(pixels) > 0 for pixels in hidden) < 30
    assert all(pixels.std() < 0.01 for pixels in hidden if len(pixels))
