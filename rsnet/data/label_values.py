"""What one label file holds, before anything is decided about what its values mean."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from rsnet.data import images
from rsnet.data.images import Decoded
from rsnet.errors import RsnetError

TRANSPARENT = "transparent"
# Grey levels, colours and transparency share one axis of codes, so that one comparison finds any of them.
_COLOUR_CODES, _TRANSPARENT_CODE = 2.0**50, 2.0**51
_LISTED_CLASSES, _LISTED_SHADES = 512, 16
_MIN_SHADES = 5
_FAINT = 16  # Out of 255.


class Contents(NamedTuple):
    """A summary of a label file that is small enough to keep for every file of a set.

    Attributes:
        values: Pixel counts of the commonest values, commonest first: grey levels ("255"), colours ("#ff0000"),
            "transparent", or an annotation's class names.
        indices: The value that each palette index stands for.
        is_named: Whether the values are class names.
        is_lossy: Whether compression may have changed the values.
        levels: The dark and the bright level, out of 255, if the other values only blend these two.
        is_shaded: Whether that is certain. A few blends could as well be classes that lie side by side.
        share: The share of the pixels that are nearer to the brightest value than to the darkest.
        is_disc: Whether those pixels form one large disc, as a field of view does.
        flaw: Why the file cannot be a label, if it cannot.
    """

    values: dict[str, int]
    indices: dict[str, str]
    is_named: bool = False
    is_lossy: bool = False
    levels: tuple[float, float] | None = None
    is_shaded: bool = False
    share: float = 0.0
    is_disc: bool = False
    flaw: str = ""


@dataclasses.dataclass
class Runs:
    """A label picture as runs of equal pixels, in row order. Work on it grows with its outline, not with its area."""

    shape: tuple[int, int]
    codes: Float[np.ndarray, " values"]  # The distinct values, in rising order.
    run_values: Int[np.ndarray, " runs"]  # Each run's position in `codes`.
    lengths: Int[np.ndarray, " runs"]
    indices: dict[str, str]
    is_lossy: bool
    unit: float  # What one step of brightness, out of 255, is in the file's own numbers.

    @classmethod
    def of(cls, decoded: Decoded, name: object) -> "Runs":
        """Finds the runs of a picture of grey levels, colours or palette indices."""
        pixels = np.ascontiguousarray(np.atleast_3d(decoded.pixels))
        channels, flat = pixels.shape[2], pixels.ravel()
        changes = np.flatnonzero(flat[channels:] != flat[:-channels]) // channels + 1
        starts = np.r_[0, changes[np.diff(changes, prepend=0) > 0]]
        firsts = flat.reshape(-1, channels)[starts]
        if not -_COLOUR_CODES < float(firsts.min()) <= float(firsts.max()) < _COLOUR_CODES:
            raise RsnetError(f"{name}: holds NaN, infinite or impossibly large values")
        codes, indices = (_to_codes(firsts), {}) if decoded.palette is None else _look_up(firsts[:, 0], decoded.palette)
        distinct, run_values = np.unique(codes, return_inverse=True)
        brightest = distinct[distinct < _COLOUR_CODES].max(initial=0)
        whites = (1, 255, 65535) if pixels.dtype.kind == "f" else (255, 65535)
        unit = next((white for white in whites if brightest <= white), 65535) / 255
        lengths = np.diff(starts, append=len(flat) // channels)
        return cls(pixels.shape[:2], distinct, run_values, lengths, indices, decoded.is_lossy, unit)

    @property
    def values(self) -> list[str]:
        """The distinct values, spelled as in `Contents`."""
        return [_spell(code) for code in self.codes]

    @functools.cached_property
    def counts(self) -> Int[np.ndarray, " values"]:
        """The number of pixels of each value."""
        return np.bincount(self.run_values, self.lengths).astype(int)

    @functools.cached_property
    def brightness(self) -> Float[np.ndarray, " values"]:
        """The brightness of each value, out of 255."""
        return np.where(self.codes < _COLOUR_CODES, self.codes / self.unit, _brightness(self.codes))

    def among(self, values: Iterable[str]) -> Bool[np.ndarray, " values"]:
        """Which of the picture's values are among the spelled ones."""
        return np.isin(self.codes, [code for code in map(_parse, values) if code is not None])

    def paint(self, table: Shaped[np.ndarray, " values"]) -> Shaped[np.ndarray, "h w"]:
        """The picture in which each value is replaced by its entry in `table`."""
        return np.repeat(table[self.run_values], self.lengths).reshape(self.shape)

    def levels(self) -> tuple[float, float]:
        """The dark and the bright level of a picture with soft edges or ringing."""
        from skimage.filters import threshold_otsu

        if np.ptp(self.brightness) <= 1e-3 * max(np.abs(self.brightness).max(), 1):
            return float(self.brightness[0]), float(self.brightness[0])
        is_whole = np.isin(self.brightness, np.arange(256)).all()
        shades = self.paint(self.brightness.astype(np.uint8 if is_whole else np.float32))
        is_high = shades > threshold_otsu(shades)
        return float(np.percentile(shades[~is_high], 25)), float(np.percentile(shades[is_high], 75))

    def blends(self) -> bool:
        """Whether the values between the background and the brightest lie on edges, as blends of those two.

        A class or an instance fills an area of its own, so its pixels have neighbours of the same value.
        """
        ground = self.counts.argmax()
        top = np.abs(self.brightness - self.brightness[ground]).argmax()
        ranks = self.paint(np.arange(len(self.codes), dtype=np.min_scalar_type(len(self.codes))))
        # Pairs of neighbours are inner if neither is background, and outer if one is. Direct ones skip all blends.
        totals = np.zeros(4, int)
        for first, second in ((ranks[1:], ranks[:-1]), (ranks[:, 1:], ranks[:, :-1])):
            on_ground, on_top, differs = (first == ground) | (second == ground), first == top, first != second
            is_inner = ~on_ground & (differs | ~on_top)
            is_outer = on_ground & differs
            pairs = is_inner, is_inner & differs, is_outer, is_outer & (on_top | (second == top))
            totals += [np.count_nonzero(kind) for kind in pairs]
        inner, unequal, outer, direct = totals.tolist()
        # Where the background meets only the brightest value, that value is a rim drawn around the others.
        return unequal > 0.35 * inner and direct < 0.9 * outer


class Planes(NamedTuple):
    """A label that has a mask for each class."""

    names: tuple[str, ...]
    masks: Bool[np.ndarray, "h w classes"]


def parse(decoded: Decoded, name: object) -> Runs | Planes:
    """A label in the form that is surveyed and read. An array's channels are classes that are named by number."""
    pixels = decoded.pixels
    if decoded.class_names is not None:
        return Planes(decoded.class_names, pixels)
    channels = np.atleast_3d(pixels).shape[2]
    if pixels.dtype == bool:
        is_picture = channels == 1 or (channels == 3 and pixels.any() and (pixels == pixels[..., :1]).all())
    else:
        is_picture = channels in (1, 3) or (channels in (2, 4) and _ends_in_alpha(pixels))
    if is_picture:
        return Runs.of(decoded, name)
    masks = pixels > max(pixels.max(), 1) / 2
    if not (pixels == masks * pixels.max()).all():
        raise RsnetError(f"{name}: has {channels} channels of many values; a label has one, or a mask for each class")
    if _is_one_hot(masks):  # One-hot channels include the background, and are class numbers in disguise.
        return Runs.of(Decoded(masks.argmax(axis=2)), name)
    return Planes(tuple(map(str, range(channels))), masks)


def _ends_in_alpha(pixels: Shaped[np.ndarray, "h w channels"]) -> bool:
    """Whether the last of two or four channels is transparency, and not one more mask of a class."""
    full = pixels.max()
    if pixels.shape[2] == 2 and full <= 1:
        return False
    is_opaque = pixels[..., -1] == full
    if is_opaque.all() or ((pixels != 0) & (pixels != full)).any():
        return True
    if (full == 1 and pixels.dtype.kind in "iu") or (pixels.shape[2] == 4 and _is_one_hot(pixels != 0)):
        return False
    # Under a drawing's clear pixels lies one colour, or the remains of erased strokes.
    hidden, shown = pixels[~is_opaque][:, :-1] != 0, pixels[is_opaque][:, :-1] != 0
    is_plain, is_mostly_white = (hidden == hidden[0]).all(), hidden.all(axis=1).mean() > 0.5
    is_grey, has_ink = pixels.shape[2] == 4 and (hidden == hidden[:, :1]).all(), len(shown) and shown.all(axis=0).any()
    return bool(is_plain or is_mostly_white or is_grey or has_ink)


def _is_one_hot(masks: Bool[np.ndarray, "h w classes"]) -> bool:
    return bool((masks.sum(axis=2) == 1).all())


def survey(decoded: Decoded, name: object) -> Contents:
    """Summarises a label file. The summary does not depend on any option."""
    return summarise(parse(decoded, name))


def summarise(runs: Runs | Planes) -> Contents:
    """Like `survey`, for a label that is already parsed."""
    if isinstance(runs, Planes):
        pixels = {name: int(np.count_nonzero(runs.masks[..., channel])) for channel, name in enumerate(runs.names)}
        return Contents(pixels, {}, is_named=True)
    commonest = np.argsort(-runs.counts, kind="stable")
    levels, flaw, is_speckled = None, "", _is_speckled(runs)
    if runs.is_lossy and 0 < np.ptp(runs.brightness) < _FAINT:
        flaw = "JPEG compression has destroyed its faint values; save masks as PNG"
    elif len(runs.codes) > 2 and (runs.is_lossy or is_speckled or (not _are_small_numbers(runs) and runs.blends())):
        levels, flaw = _two_levels(runs)
    is_shaded = levels is not None and (runs.is_lossy or is_speckled or len(runs.codes) >= _MIN_SHADES)
    is_bright = runs.brightness > np.mean(levels or (runs.brightness.min(), runs.brightness.max()))
    share = float(runs.counts[is_bright].sum() / runs.counts.sum())
    is_disc = share > 0.25 and is_large_disc(runs.paint(is_bright))
    listed = commonest[: _LISTED_SHADES if levels or flaw else _LISTED_CLASSES]
    values = {_spell(runs.codes[index]): int(runs.counts[index]) for index in listed}
    return Contents(values, runs.indices, False, runs.is_lossy, levels, is_shaded, share, is_disc, flaw)


def _are_small_numbers(runs: Runs) -> bool:
    """Small whole numbers on a plain background are class or instance numbers, however they touch."""
    return bool(runs.unit == 1 and runs.codes[-1] < 64 and not (runs.codes % 1).any() and not _is_noise(runs))


def _is_noise(runs: Runs) -> bool:
    """Whether the value changes at most pixels, as it does in a photo."""
    return 2 * len(runs.lengths) > runs.counts.sum()


def _is_speckled(runs: Runs) -> bool:
    """Whether the picture is black and white but for lone pixels that are nearly so, as it is after a fine JPEG."""
    is_speck = (runs.codes != 0) & (runs.codes != 255)
    is_nearly_white = is_speck & (runs.codes > 255 - _FAINT) & (runs.codes < 255)
    if not is_nearly_white.any() or (is_speck & ~is_nearly_white & (np.abs(runs.codes) >= _FAINT)).any():
        return False
    return bool(runs.lengths[is_speck[runs.run_values]].mean() < 1.5)


def _two_levels(runs: Runs) -> tuple[tuple[float, float] | None, str]:
    """The dark and the bright level if all else is an edge between them, and the file's flaw if it has one."""
    from scipy import ndimage

    low, high = runs.levels()
    offset = runs.brightness - (low + high) / 2
    allowed = 0.02 * min(runs.counts[offset > 0].sum(), runs.counts[offset <= 0].sum())
    is_between = runs.paint(np.abs(offset) <= 0.3 * (high - low))
    is_area = ndimage.minimum_filter(is_between, 3, mode="constant")
    # In a grainy photo, pixels between the levels are many but form no areas.
    if is_between.mean() < 0.3 and np.count_nonzero(is_area) <= allowed:
        return (low, high), ""
    if runs.is_lossy or runs.counts.max() < 0.55 * runs.counts.sum():
        cause = f"has whole areas between {low:.0f} and {high:.0f}, so it is a photo or has several classes"
        return None, f"{cause}; save masks as PNG with one value per class"
    # On a plain background, such areas are either wide slopes of a blurred label, or classes with smoothed edges.
    is_flat = ndimage.morphological_gradient(runs.paint(runs.brightness.astype(np.float32)), 3) == 0
    is_blurred = len(runs.codes) > _LISTED_SHADES and np.count_nonzero(is_area & is_flat) <= allowed
    return (low, high) if is_blurred else None, ""


def is_large_disc(mask: Bool[np.ndarray, "h w"]) -> bool:
    """Whether the mask is one rounded piece without holes that reaches across most of the frame."""
    widths = np.count_nonzero(mask, axis=1)
    rows = mask[widths > 0]
    spans = mask.shape[1] - rows.argmax(axis=1) - rows[:, ::-1].argmax(axis=1)
    is_solid = widths.sum() > 0.99 * spans.sum()
    is_large = min(len(rows), widths.max()) > 0.7 * min(mask.shape)
    return bool(is_solid and is_large and 0.7 < widths.sum() / (len(rows) * widths.max()) < 0.98)


def _to_codes(pixels: Shaped[np.ndarray, "n channels"]) -> Float[np.ndarray, " n"]:
    """One number for each grey level or colour. A colour that is grey has that grey level's code."""
    is_clear = np.zeros(len(pixels), bool)
    if pixels.shape[1] in (2, 4):
        pixels, alpha = pixels[:, :-1], pixels[:, -1]
        # Some writers leave an unused alpha channel at zero, but a blank overlay has only one colour.
        if alpha.any() or (pixels == pixels[0]).all():
            is_clear = alpha <= alpha.max() / 2
    codes = pixels[:, 0].astype(np.float64)
    if (pixels != pixels[:, :1]).any():
        is_8_bit = pixels.dtype == np.uint8 or (pixels.min() >= 0 and 1 < pixels.max() <= 255)
        colours = pixels if is_8_bit else pixels.clip(0) * (255 / max(pixels.max(), 1))
        red, green, blue = np.rint(colours.astype(np.float64)).T
        codes = np.where((red == green) & (red == blue), red, _COLOUR_CODES + red * 65536 + green * 256 + blue)
    return np.where(is_clear, _TRANSPARENT_CODE, codes)


def _look_up(indices: Int[np.ndarray, " n"], palette: np.ndarray) -> tuple[Float[np.ndarray, " n"], dict[str, str]]:
    """The codes of palette indices, and the value that each index in use stands for."""
    used, positions = np.unique(indices.astype(int), return_inverse=True)
    codes = _to_codes(palette[used])
    if len(used) > 1 and not np.ptp(codes):  # The palette hides the indices.
        return indices.astype(np.float64), {}
    # An index that repeats another's colour, as a black 255 for "ignore" does, is still a value of its own.
    is_repeat = np.ones(len(used), bool)
    is_repeat[np.unique(palette[used], axis=0, return_index=True)[1]] = False
    has_small_greys = ((codes > 0) & (codes < _FAINT)).any() and codes.max() < _COLOUR_CODES
    codes = np.where(is_repeat, used, codes)
    # Writers renumber a palette freely. Where it holds small grey levels, those are the class numbers, not the indices.
    if has_small_greys:
        return codes[positions], {}
    return codes[positions], {str(index): _spell(code) for index, code in zip(used, codes, strict=True)}


def _brightness(codes: Float[np.ndarray, " n"]) -> Float[np.ndarray, " n"]:
    """The luma of colours. Transparency is darker than black, so that whatever is opaque is the foreground."""
    colours = (codes - _COLOUR_CODES).clip(0, 2**24 - 1).astype(int)[:, None] >> np.array([16, 8, 0]) & 255
    return np.select([codes == _TRANSPARENT_CODE, codes >= _COLOUR_CODES], [-1, colours @ images.LUMA], codes)


def _spell(code: float) -> str:
    if code >= _COLOUR_CODES:
        return TRANSPARENT if code == _TRANSPARENT_CODE else f"#{int(code - _COLOUR_CODES):06x}"
    return str(int(code)) if code % 1 == 0 else repr(float(code))


def _parse(value: str) -> float | None:
    """The code of a spelled grey level or colour, or None for any other word."""
    try:
        if value.startswith("#"):
            return float(_to_codes(np.frombuffer(bytes.fromhex(value[1:]), np.uint8).reshape(1, 3))[0])
        return _TRANSPARENT_CODE if value == TRANSPARENT else float(value)
    except ValueError:
        return None


def respell(value: str) -> str | None:
    """A grey level or colour as `Contents` spells it, so "#FFFFFF" as "255". Any other word gives None."""
    code = _parse(value)
    return None if code is None or not np.isfinite(code) else _spell(code)


@functools.lru_cache(4096)
def brightness(value: str) -> float:
    """The brightness of a spelled grey level or colour."""
    return float(_brightness(np.array([_parse(value)]))[0])
