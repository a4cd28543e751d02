"""Scores a model on a data set, at native size."""

import collections
import functools
import logging
import re
from collections.abc import Callable, Sequence

import numpy as np
from etils import epath
from jaxtyping import Array

from rsnet import parallel
from rsnet.data import images, naming
from rsnet.data.dataset import Dataset, Example, open_dataset
from rsnet.data.options import DataOptions
from rsnet.errors import RsnetError, unknown
from rsnet.evaluation import pictures, threshold
from rsnet.evaluation.counts import Widths, count
from rsnet.evaluation.metrics import Scores, Tally
from rsnet.inference.bundle import ModelSource
from rsnet.inference.model import Model
from rsnet.inference.predict import configure
from rsnet.runtime import files
from rsnet.runtime.tables import to_csv
from rsnet.runtime.workdir import Workdir

log = logging.getLogger(__name__)
SPLITS = ("test", "val", "train", "all")
DEFAULT_WIDTHS = Widths()


def tally_model(
    model: Model,
    dataset: Dataset,
    indices: Sequence[int],
    widths: Widths = DEFAULT_WIDTHS,
    with_centrelines: bool = True,
    inspect: Callable[[int, Example, Array], None] | None = None,
) -> Tally:
    """Counts each image exactly once, over all processes. `inspect` sees each one's padded probabilities."""

    def score(index: int) -> tuple:
        example = dataset[index]
        probability = model.padded_probabilities(example.photo, example.region)[0]
        if inspect:
            inspect(index, example, probability)
        counted = count(probability, example.label, example.valid, model.threshold, widths, with_centrelines)
        return dataset.samples[index].name, *counted

    tally, share = Tally(widths), parallel.process_share(indices)
    # On a CPU one image already uses every core, and several at once would only multiply the memory.
    for outcome in files.map_ahead(score, share, threads=4 if parallel.on_accelerator() else 1):
        if isinstance(outcome, RsnetError):
            raise outcome
        tally.add(*outcome)
    return functools.reduce(Tally.merge, parallel.gather(tally))


def select(model: Model, dataset: Dataset, split: str) -> list[int]:
    """The images of a split: the model's own where this is its data, else those that the set names.

    The test split never includes an image that the model was trained or validated on.
    """
    if split not in SPLITS:
        raise unknown("split", split, SPLITS)
    everything = range(len(dataset))
    if split == "all":
        return list(everything)
    wanted, chosen = collections.Counter(model.seen.get(split, ())), []
    for index in sorted(everything, key=lambda i: dataset.samples[i].split != split):
        if wanted[dataset.facts[index].digest] > 0:
            wanted[dataset.facts[index].digest] -= 1
            chosen.append(index)
    if chosen:
        if missing := wanted.total():
            log.warning("%d of the model's %d %s images are not in this data", missing, missing + len(chosen), split)
        return sorted(chosen)
    is_unsplit = split == "test" and not any(sample.split for sample in dataset.samples)
    chosen = [i for i in everything if is_unsplit or dataset.samples[i].split == split]
    used = model.learnt_from if split == "test" else set()
    unseen = [i for i in chosen if dataset.facts[i].digest not in used]
    if not unseen:
        raise RsnetError(
            f"the data has no {split} images{' that the model has not seen' * bool(chosen)}; choose another --split"
        )
    if len(unseen) < len(chosen):
        log.warning("left out %d images that the model was trained or validated on", len(chosen) - len(unseen))
    return unseen


def open_for(
    model: Model, data: files.PathLike | Dataset, foreground: str | None = None, skip_unlabelled: bool = False
) -> Dataset:
    """Opens data as the model's own was opened, except for what is given."""
    fundus = "yes" if model.spec.preprocessing.fundus else "no"
    changes = {"fundus": fundus, "foreground": foreground, "skip_unlabelled": skip_unlabelled or None}
    return open_dataset(data, DataOptions.from_config(model.config["data"], **changes))


def evaluate(
    model: ModelSource,
    data: files.PathLike | Dataset,
    split: str = "test",
    *,
    out: files.PathLike | None = None,
    widths: Widths = DEFAULT_WIDTHS,
    threshold: float | None = None,
    flips: bool | None = None,
    foreground: str | None = None,
    skip_unlabelled: bool = False,
) -> Scores:
    """Pooled and mean scores. `out` gets them as JSON, with a CSV row and an error map per image."""
    segmenter = configure(model, threshold, flips)
    dataset = open_for(segmenter, data, foreground, skip_unlabelled)
    indices = select(segmenter, dataset, split)
    stems = dict(zip(indices, naming.output_stems([dataset.samples[i].name for i in indices]), strict=True))

    def draw(index: int, example: Example, probability: Array) -> None:
        mask = np.asarray(probability >= segmenter.threshold)[: len(example.label), : example.label.shape[1]]
        write_error_map(epath.Path(out or ""), stems[index], mask, example.label, example.region, widths)

    tally = tally_model(segmenter, dataset, indices, widths, inspect=None if out is None else draw)
    given = {dataset.samples[index].fov is not None for index in indices}
    regions = sorted(
        {"given FOV" if has_fov else "estimated FOV" if dataset.is_fundus else "whole image" for has_fov in given}
    )
    return conclude(
        tally, out, split=split, region=" or ".join(regions), threshold=segmenter.threshold, flips=segmenter.flips
    )


def default_out(model: files.PathLike, data: files.PathLike, split: str) -> epath.Path | None:
    """A folder for this evaluation inside the model's run directory, if the model is one."""
    workdir = Workdir(model)
    name = re.sub(r"[^\w-]", "_", epath.Path(data).resolve().stem)
    return workdir.evaluation(f"{name}-{split}") if workdir.run.exists() else None


def write_error_map(
    out: epath.Path, stem: str, prediction: np.ndarray, label: np.ndarray, region: np.ndarray | None, widths: Widths
) -> None:
    classes = pictures.error_classes(prediction, label, region, widths)
    images.write_image(out / "errors" / f"{stem}_errors.png", pictures.paint(classes, pictures.ERROR_COLOURS))


def conclude(tally: Tally, out: files.PathLike | None, **protocol: object) -> Scores:
    """The summary with its protocol, saved in `out` if that is given."""
    summary = tally.summary() | protocol
    if tally.has_probabilities:
        summary["tuned_on_scored_images"] = threshold.ods_and_ois([counts.curve for counts in tally.images.values()])
    if out is not None and parallel.is_lead():
        files.write_json(epath.Path(out) / "scores.json", "scores", summary)
        files.write_bytes(epath.Path(out) / "per_image.csv", to_csv(tally.rows()))
    return files.stamp("scores", summary)
