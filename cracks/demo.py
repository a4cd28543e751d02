"""The demo: grows a drawn crack in scikit-image's gravel texture, with no download."""

from typing import Any

import numpy as np
import skimage.data
from PIL import Image, ImageDraw
from scipy import ndimage

from cracks.synthesis import grow_file
from rsnet.data import images, masks
from rsnet.runtime import files, outputs


def draw_crack(seed: int = 0, shape: tuple[int, int] = (384, 512)) -> tuple[images.Photo, masks.Mask]:
    """A synthetic hairline crack on a grey surface."""
    random, (height, width) = np.random.default_rng(seed), shape
    across = np.linspace(0.15 * width, 0.85 * width, 70)
    down = 0.3 * height + 0.4 * across * height / width + random.normal(0, width / 190, len(across)).cumsum()
    canvas = Image.new("L", (width, height))
    ImageDraw.Draw(canvas).line(list(zip(across, down, strict=True)), fill=1, width=3)
    mask = np.asarray(canvas) > 0
    grain = np.asarray(Image.fromarray(np.tile(skimage.data.gravel(), (2, 2))).resize((width, height)), float)
    surface = (150 + 0.35 * (grain - grain.mean())) * (1 - 0.8 * ndimage.gaussian_filter(mask.astype(float), 0.7))
    return (surface[..., None] * [1, 0.98, 0.94]).clip(0, 255).astype(np.uint8), mask


def demo(out: files.PathLike) -> list[dict[str, Any]]:
    paths = [files.to_path(out) / name for name in ("synthetic.png", "synthetic_mask.png")]
    for path, pixels in zip(paths, draw_crack(), strict=True):
        outputs.write(path, images.encode(pixels), outputs.Origin("synthetic", ("cracks demo",)))
    return grow_file(paths[0], paths[1], 3, out)
