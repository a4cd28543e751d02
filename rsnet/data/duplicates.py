"""Finds copies of a photo: recompressed, resized, stretched, flipped, or turned by any angle.

A photo is read along rings about its centre, whose radii grow by a constant factor. Turning the photo then only slides
each ring along itself, and rescaling only changes which ring is which. For each ring and each angular frequency, one
bit says whether the pattern leads or lags that of a ring further out. Turning leaves that bit alone and flipping
inverts it. What photos share by being taken alike (a rim, a frame, even lighting) is mirror-symmetric and so favours
neither value, which makes the bits of distinct photos agree by chance alone.

The bits hold no brightness, colour, contrast or position along a ring, so no picture can be made from them.
"""

import functools
import math
import zlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Int, Shaped, UInt8, UInt32
from PIL import Image

if TYPE_CHECKING:
    from scipy import sparse

# A word of bits for every ring, of the photo's central square and of the whole photo squeezed into a square.
Signature = UInt32[np.ndarray, "2 rings"]
# The words of 16 evenly spaced rings. This is what a model keeps of a photo.
Codes = UInt32[np.ndarray, "n 16"]

CODE_WORDS = 16
_FREQUENCIES = slice(2, 34)  # The 32 bits of a word. The lowest frequencies are mostly lighting.
_RING_STEP = 0.03  # The logarithm of the ratio between neighbouring radii.
_SPACING = 3  # The rings of a code lie this many apart, which makes them nearly independent.
_CODE_RADIUS = 0.88  # Of a code's outermost ring, in half sides. It stays within a fundus photo's field of view.
# How many rings a copy may lie further in or out. Turning a photo onto a larger canvas shrinks it by up to a half.
_INWARDS, _OUTWARDS = 24, 21
_RINGS = _INWARDS + CODE_WORDS * _SPACING + 1 + _OUTWARDS
_ANGLES = 128
_SIDE = 192  # Of the thumbnail.
_SAME_FROM = 0.33  # The correlation between the bits of two codes. Chance has a standard deviation of 0.044.
_TABLES_PER_KEY_BIT = 8  # Longer keys match less often, so they need more tries.
_BUCKET = 8


@functools.cache
def _to_polar() -> "sparse.csr_array":
    """Maps a thumbnail's pixels to the cells of a polar grid. Each is the mean of 2 × 3 interpolated points."""
    from scipy import sparse

    rings = np.arange(_RINGS)[:, None, None, None] + np.array([[-0.25], [0.25]]) - (_RINGS - 1 - _OUTWARDS)
    radii = _CODE_RADIUS * _SIDE / 2 * np.exp(_RING_STEP * rings)
    angles = np.linspace(0, 2 * np.pi, 3 * _ANGLES, endpoint=False).reshape(_ANGLES, 1, 3)
    rows, columns = (((_SIDE - 1) / 2 + radii * wave(angles)).clip(0, _SIDE - 1).ravel() for wave in (np.sin, np.cos))
    # Each point reads the two rows and the two columns around it.
    down, across = (np.minimum(own.astype(int), _SIDE - 2) + np.arange(2)[:, None] for own in (rows, columns))
    weights = (1 - np.abs(rows - down))[:, None] * (1 - np.abs(columns - across)) / 6
    cells, pixels = np.tile(np.arange(len(rows)) // 6, 4), (_SIDE * down[:, None] + across).ravel()
    return sparse.csr_array((weights.ravel().astype(np.float32), (cells, pixels)), (_RINGS * _ANGLES, _SIDE**2))


@functools.cache
def _blur_matrices(cells: float) -> list[np.ndarray]:
    """A Gaussian across the rings, and one along them. At this size, two products are far faster than a filter."""
    from scipy import ndimage

    return [
        ndimage.gaussian_filter1d(np.eye(_RINGS, dtype=np.float32), 1.5 * cells, axis=0, mode="nearest"),
        ndimage.gaussian_filter1d(np.eye(_ANGLES, dtype=np.float32), cells, axis=1, mode="wrap"),
    ]


def signature(photo: Shaped[np.ndarray, "h w channels"]) -> Signature:
    """Describes a photo of any depth and any number of channels."""
    plane = np.ascontiguousarray(photo[..., min(1, photo.shape[2] - 1)])  # Green, in a colour photo.
    picture = Image.fromarray(plane if plane.dtype == np.uint8 else plane.astype(np.float32))
    (width, height), side = picture.size, min(picture.size)
    square = (width - side) / 2, (height - side) / 2, (width + side) / 2, (height + side) / 2
    size = _SIDE, _SIDE
    central = _ring_words(picture.resize(size, Image.Resampling.BILINEAR, square, reducing_gap=3))
    if width == height:
        return np.stack([central, central])
    return np.stack([central, _ring_words(picture.resize(size, Image.Resampling.BILINEAR, reducing_gap=3))])


def _ring_words(thumbnail: Image.Image) -> UInt32[np.ndarray, " rings"]:
    pixels = np.asarray(thumbnail, np.float32)
    polar = (_to_polar() @ pixels.ravel()).reshape(_RINGS, _ANGLES)

    def blur(values: np.ndarray, cells: float) -> np.ndarray:
        across, along = _blur_matrices(cells)
        return across @ values @ along

    # Blank parts get faint noise of the photo's own, so that the blank parts of two photos do not look alike.
    noise = np.random.default_rng(zlib.crc32(pixels.tobytes())).standard_normal(polar.shape, np.float32)
    polar += 1e-3 * (np.ptp(polar) + 1) * noise
    detail = blur(polar, 0.6) - blur(polar, 2)
    # Every part gets the same contrast, so that one strong line or edge cannot make a match.
    detail /= np.sqrt(blur(detail**2, 2.5))
    waves = np.fft.rfft(detail)[:, _FREQUENCIES]
    leads = (waves[:-_SPACING] * waves[_SPACING:].conj()).imag > 0
    return np.packbits(leads, axis=1).view("<u4")[:, 0]


def _codes_from(signatures: UInt32[np.ndarray, "n 2 rings"], first_rings: Sequence[int]) -> Codes:
    rings = np.add.outer(first_rings, _SPACING * np.arange(CODE_WORDS))
    return signatures.take(rings, axis=2).reshape(-1, CODE_WORDS)


def codes(own: Signature) -> Codes:
    """The one or two codes by which copies of a photo are recognised."""
    return np.unique(_codes_from(own[None], [_INWARDS]), axis=0)


def near_duplicates(signatures: Sequence[Signature]) -> list[tuple[int, int]]:
    """Index pairs of copies, lower first. Among many copies of one photo, enough pairs are given to link them all."""
    two_codes_each = _codes_from(np.stack(signatures), [_INWARDS])
    pairs = [(photo, code // 2) for photo, code in matches(signatures, two_codes_each)]
    return sorted({(min(pair), max(pair)) for pair in pairs if pair[0] != pair[1]})


def matches(signatures: Sequence[Signature], known: Codes) -> set[tuple[int, int]]:
    """Which photos are copies of those that the codes came from.

    Comparing all with all would take quadratic time. So codes are sorted into buckets by a few of their bits and
    compared within buckets only, again and again with other bits (locality-sensitive hashing). A larger set uses more
    bits, which keeps the buckets small.

    Returns:
        Pairs of an index into `signatures` and an index into `known`.
    """
    asked = _codes_from(np.stack(signatures), range(_INWARDS + _OUTWARDS + 1))
    offered = np.concatenate([known, ~known])  # A flipped copy has every bit inverted.
    codes_per_photo, key_bits = len(asked) // len(signatures), math.ceil(math.log2(len(offered)))
    asked_bytes, offered_bytes = _coarse_bytes(asked), _coarse_bytes(offered)
    random, found = np.random.default_rng(0), set[tuple[int, int]]()
    for _ in range(_TABLES_PER_KEY_BIT * key_bits):
        chosen = random.choice(8 * len(asked_bytes), key_bits, replace=False)
        for rows, columns in _bucket_mates(_keys(asked_bytes, chosen), _keys(offered_bytes, chosen)):
            different = np.bitwise_count((asked[rows] ^ offered[columns]).view(np.uint64)).sum(axis=1)
            is_same = different <= (1 - _SAME_FROM) / 2 * 32 * CODE_WORDS
            photos, partners = rows[is_same] // codes_per_photo, columns[is_same] % len(known)
            found.update(zip(photos.tolist(), partners.tolist(), strict=True))
    return found


def _coarse_bytes(words: Codes) -> UInt8[np.ndarray, "bytes n"]:
    """The bits of the lower half of the frequencies. Compression changes them least, so they make the best keys."""
    return np.ascontiguousarray(words.astype("<u2").view(np.uint8).T)


def _keys(columns: UInt8[np.ndarray, "bytes n"], bits: Int[np.ndarray, " key_bits"]) -> Int[np.ndarray, " n"]:
    keys = np.zeros(columns.shape[1], np.int32)
    for bit in bits.tolist():
        keys <<= 1
        keys |= (columns[bit // 8] >> bit % 8) & 1
    return keys


def _bucket_mates(
    asked: Int[np.ndarray, " n"], offered: Int[np.ndarray, " m"]
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields indices into `asked` and `offered` whose keys are equal, up to `_BUCKET` for each asked key."""
    order = np.argsort(offered, kind="stable")
    bounds = np.concatenate([[0], np.bincount(offered, minlength=asked.max() + 1).cumsum()])
    rows, places, ends = np.arange(len(asked)), bounds[asked], bounds[asked + 1]
    for _ in range(_BUCKET):
        remains = places < ends
        rows, places, ends = rows[remains], places[remains] + 1, ends[remains]
        yield rows, order[places - 1]
