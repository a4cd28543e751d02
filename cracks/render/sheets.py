"""Pictures of cracks through their stages."""

import io
from collections.abc import Mapping, Sequence

import numpy as np
from PIL import Image

from cracks.grower import Grower
from cracks.history import Grown, History
from rsnet.data.dataset import Example
from rsnet.evaluation import pictures

_FRAMES_PER_STAGE, _FRAME_MS, _LAST_FRAME_MS = 12, 120, 1200
_LARGEST_SIDE = 800  # Of a panel or a frame.


def _shrunken(picture: Image.Image) -> Image.Image:
    picture.thumbnail((_LARGEST_SIDE, _LARGEST_SIDE))
    return picture


def stage_strip(history: History, moments: Mapping[str, Grown]) -> Image.Image:
    """Photos above masks: the source, and then each moment under its title. What has grown is in colour."""
    colours, panels = {"source": "#ffffff", "grown": "#ff7326"}, {}
    for title, grown in {"source": history.at(history.start), **moments}.items():
        if title == "source" or grown.status == "grown":
            classes = grown.mask * (np.uint8(2) - history.source_mask)
            pair = Image.fromarray(grown.photo), pictures.paint(classes, colours, legend=False).convert("RGB")
            panels[title] = Image.fromarray(np.concatenate([_shrunken(picture) for picture in pair]))
    return pictures.strip(panels)


def animation(history: History, stage: float) -> bytes:
    """A GIF of the photo, from the source up to `stage`."""
    count = max(round(_FRAMES_PER_STAGE * (stage - history.start)), 1) if history.steps else 0
    frames = [_shrunken(Image.fromarray(history.at(at).photo)) for at in np.linspace(history.start, stage, count + 1)]
    # With one palette for all frames, the surface does not flicker.
    palette = frames[-1].quantize()
    first, *later = (frame.quantize(palette=palette, dither=Image.Dither.NONE) for frame in frames)
    durations = [_FRAME_MS] * len(later) + [_LAST_FRAME_MS]
    first.save(buffer := io.BytesIO(), "GIF", save_all=True, append_images=later, duration=durations, loop=0)
    return buffer.getvalue()


def sample_sheet(grower: Grower, examples: Sequence[Example]) -> Image.Image:
    histories = [grower.history(example.photo, example.label, seed=seed) for seed, example in enumerate(examples)]
    strips = [stage_strip(own, {f"stage {stage}": own.at(stage) for stage in (2, 3)}) for own in histories]
    sheet = Image.new("RGB", (max(strip.width for strip in strips), sum(strip.height for strip in strips)))
    for index, strip in enumerate(strips):
        sheet.paste(strip, (0, sum(above.height for above in strips[:index])))
    return sheet
