"""Pictures of cracks through their stages."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from cracks.grower import Grower, Grown
from rsnet.data import images
from rsnet.data.dataset import Example
from rsnet.evaluation import pictures


def through_stages(grower: Grower, example: Example, stage: int, seed: int) -> list[Grown]:
    """Stages 2 up to `stage`, each as `Grower.grow` gives it for this seed. They share their walks."""
    return [grower.grow(example.photo, example.label, later, seed) for later in range(2, stage + 1)]


def stage_strip(grower: Grower, example: Example, steps: Sequence[Grown]) -> Image.Image:
    """Photos above masks. What each stage added is in colour."""
    photo = images.conform(example.photo)
    first = grower.stages.stage(steps[0].source)
    panels = {f"source: stage {first}" if first else "source: no crack": (photo, example.label.astype(np.uint8))}
    for stage, step in enumerate(steps, 2):
        if step.status == "grown":
            panels[f"grown to stage {stage}"] = step.photo, step.mask * (np.uint8(2) - example.label)
    colours = {"source": "#ffffff", "grown": "#ff7326"}
    return pictures.strip(
        {
            title: Image.fromarray(
                np.concatenate([pixels, pictures.paint(classes, colours, legend=False).convert("RGB")])
            )
            for title, (pixels, classes) in panels.items()
        }
    )


def sample_sheet(grower: Grower, examples: Sequence[Example]) -> Image.Image:
    strips = [
        stage_strip(grower, example, through_stages(grower, example, 3, seed)) for seed, example in enumerate(examples)
    ]
    sheet = Image.new("RGB", (max(strip.width for strip in strips), sum(strip.height for strip in strips)))
    for index, strip in enumerate(strips):
        sheet.paste(strip, (0, sum(above.height for above in strips[:index])))
    return sheet
