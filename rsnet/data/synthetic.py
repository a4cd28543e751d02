"""Drawn fundus-like photos with exact labels, for the demo and for tests. They are not real data."""

import numpy as np
from PIL import Image, ImageDraw
from scipy import ndimage

from rsnet.data import images
from rsnet.data.masks import Mask
from rsnet.runtime import files, outputs

_OVERSAMPLING = 3
_TRUNKS = 5


def draw_vessels(seed: int, size: int = 384) -> tuple[images.Photo, Mask]:
    """A vessel tree from about 18 pixels wide down to 1. Thin vessels are also faint, as real ones are."""
    random = np.random.default_rng(seed)
    canvas = Image.new("F", (size * _OVERSAMPLING,) * 2)
    pen, origin = ImageDraw.Draw(canvas), size * random.uniform(0.35, 0.65, 2)
    widths = np.geomspace(18, 5, _TRUNKS) * min(size / 384, 1) ** 0.5
    tips = [
        (origin, 2 * np.pi * i / _TRUNKS + random.normal(0, 0.3), width)
        for i, width in enumerate(random.permutation(widths))
    ]
    while tips:
        point, heading, width = tips.pop()
        turn = 0.0
        while width > 1 and np.linalg.norm(point - size / 2) < size / 2:
            turn = 0.7 * turn + random.normal(0, 0.1 / width**0.5)
            heading, width = heading + turn, width * 0.99
            point = point + 2 * np.array([np.cos(heading), np.sin(heading)])
            start = point - 2 * np.array([np.cos(heading), np.sin(heading)])
            for centre in np.linspace(start, point, 4):
                pen.circle(tuple(centre * _OVERSAMPLING), width * _OVERSAMPLING / 2, fill=1)
            if width > 2 and random.random() < 0.04:
                tips.append(
                    (
                        point,
                        heading + random.choice([-1, 1]) * random.uniform(0.6, 1.3),
                        min(width * 0.6, random.uniform(1.5, 4)),
                    )
                )
    cover = np.asarray(canvas.reduce(_OVERSAMPLING))
    radius = np.hypot(*(np.indices((size, size)) - size / 2)) / (0.48 * size)
    mottle = ndimage.gaussian_filter(random.normal(size=(size, size)), 5)
    light = (1 - 0.35 * radius**2 + 0.6 * mottle) * (1 - 0.3 * ndimage.gaussian_filter(cover, 0.6))
    colour = light[..., None] * random.uniform([190, 90, 40], [235, 125, 65]) + random.normal(0, 3, (size, size, 3))
    return (colour.clip(0, 255) * (radius < 1)[..., None]).astype(np.uint8), (cover > 0.5) & (radius < 1)


def write_set(folder: files.PathLike, count: int, size: int = 384) -> None:
    """Writes `images/` and `masks/`."""
    origin = outputs.Origin("synthetic data", ("drawn vessels",))
    paths = [
        [files.to_path(folder) / kind / f"synthetic_{seed:02}.png" for kind in ("images", "masks")]
        for seed in range(count)
    ]
    outputs.check((path, origin) for pair in paths for path in pair)
    for seed, pair in enumerate(paths):
        for path, pixels in zip(pair, draw_vessels(seed, size), strict=True):
            outputs.write(path, images.encode(pixels), origin)
