"""Pictures of cracks through their stages."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from cracks.grower import Grower, Grown
from rsnet.data.dataset import Example
from rsnet.evaluation import pictures


def through_stages(grower: Grower, example: Example, stage: int, seed: int) -> list[Grown]:
    """Stages 2 up to `stage`, each grown from the one before."""
    steps = [grower.grow(example.photo, example.label, 2, (seed, 2))]
    if stage == 3:
        steps.append(grower.grow(steps[0].photo, steps[0].mask, 3, (seed, 3)))
    return steps


def stage_strip(grower: Grower, example: Example, steps: Sequence[Grown]) -> Image.Image:
    """Photos above masks. What each stage added is in colour."""
    first = grower.stages.stage(steps[0].source)
    panels = {
        f"source: stage {first}" if first else "source: no crack": (example.photo, example.label.astype(np.uint8))
    }
    for stage, step in enumerate(steps, 2):
        if step.status == "grown":
            panels[f"grown to stage {stage}"] = step.photo, step.mask * (np.uint8(2) - example.label)
    colours = {"source": "#ffffff", "grown": "#ff7326"}
    return pictures.strip(
        {
            title: Image.fromarray(
                np.concatenate([photo, pictures.paint(classes, colours, legend=False).convert("RGB")])
            )
            for title, (photo, classes) in panels.items()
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
