"""A study's tables."""

import dataclasses
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from rsnet.evaluation import metrics, threshold
from rsnet.evaluation.intervals import Interval
from rsnet.ops import BIN_NAMES
from rsnet.runtime.tables import Bold, escape, render
from rsnet.study import compare
from rsnet.study.results import Arm, counts_of

Study = dict[str, dict[str, Arm]]
Row = dict[str, Any]
_BY_BIN = {f"{name}_sensitivity": name for name in BIN_NAMES}
_TOLERANT = {"tolerant_f1": "tolerant F1", "cl_iou": "clIoU"}
# A bin with less than this share of the label, and fewer pixels than this in a run, lies in a handful of places.
_SPARSE_SHARE, _SPARSE_PIXELS = 0.02, 10_000


class Spread(NamedTuple):
    """A score over runs."""

    mean: float
    sd: float
    is_best: bool = False


class SparseBin(NamedTuple):
    """Stands in for the sensitivity of a width bin that holds almost no pixels."""

    pixels: int  # In the held-out images, each counted once.


@dataclasses.dataclass
class Table:
    name: str
    title: str
    caption: str
    rows: list[Row]

    def numbers(self) -> list[Row]:
        """Rows with one plain number per column, for CSV."""
        rows = [{name: _parts(cell) for name, cell in row.items()} for row in self.rows]
        suffixes = {name: dict.fromkeys(suffix for row in rows for suffix in row[name]) for name in rows[0]}
        return [
            {name + suffix: _rounded(row[name].get(suffix)) for name in row for suffix in suffixes[name]}
            for row in rows
        ]

    def body(self, style: str) -> str:
        """The table for people to read, in one of the styles of `render`."""
        return render([{name: _text(cell) for name, cell in row.items()} for row in self.rows], style)

    def markdown(self) -> str:
        return f"## {self.title}\n\n{self.caption}\n\n{self.body('markdown')}\n"

    def latex(self) -> str:
        caption = rf"\caption{{{escape(self.caption, 'latex')}}}"
        return "\n".join([r"\begin{table}", caption, self.body("latex"), r"\end{table}", ""])


def _parts(cell: Any) -> dict[str, Any]:
    """A cell's numbers, by the ends of their columns' names."""
    if isinstance(cell, Spread):
        return {"": cell.mean, " sd": cell.sd}
    if isinstance(cell, Interval):
        return {"": cell.value, " low": cell.low, " high": cell.high}
    return {"": None, " pixels": cell.pixels} if isinstance(cell, SparseBin) else {"": cell}


def _rounded(value: Any) -> Any:
    return round(value, 5) if isinstance(value, float) else value


def _text(cell: Any) -> Any:
    if isinstance(cell, Spread):
        text = f"{cell.mean:.3f}" + ("" if math.isnan(cell.sd) else f" ± {cell.sd:.3f}")
        return Bold(text) if cell.is_best else text
    if isinstance(cell, Interval):
        value, low, high = (f"{100 * part:+.1f}" for part in cell)
        return value if math.isnan(cell.low) else f"{value} ({low}, {high})"
    if isinstance(cell, SparseBin):
        return f"({cell.pixels:,} px)"
    return f"{cell:.3f}" if isinstance(cell, float) else cell


def spread(values: Iterable[float | None]) -> Spread | None:
    """The mean and standard deviation of the values that are defined."""
    defined = [value for value in values if value is not None]
    if not defined:
        return None
    return Spread(float(np.mean(defined)), float(np.std(defined, ddof=1)) if len(defined) > 1 else np.nan)


def over_runs(arm: Arm, name: str, definition: str = "disc") -> Spread | SparseBin | None:
    """One of an arm's scores, or the count of its bin if that is too small to give one."""
    if name in _BY_BIN:
        scores = metrics.pixel_scores(arm.pooled.confusion, definition)
        pixels, labelled = scores[f"{_BY_BIN[name]}_pixels"], arm.pooled.confusion[1:].sum()
        if pixels < min(_SPARSE_SHARE * labelled, _SPARSE_PIXELS * len(arm.runs)):
            return SparseBin(pixels // len({seed for seed, _ in arm.images}))
    return spread(arm.per_run(name, definition))


def _arms(study: Study) -> Iterator[tuple[Row, Arm, Arm | None]]:
    """Each arm, with the start of its row and its baseline."""
    for set_name, arms in study.items():
        for name, arm in arms.items():
            yield {"set": set_name, "arm": name}, arm, arms.get(arm.runs[0]["baseline"])


def _precision(arm: Arm | None) -> float | None:
    return metrics.pixel_scores(arm.pooled.confusion)["precision"] if arm else None


def _scores(study: Study, definition: str, columns: dict[str, str]) -> list[Row]:
    rows: list[Row] = [
        start
        | {"width": arm.processed_width, "runs": len(arm.runs)}
        | {title: over_runs(arm, name, definition) for name, title in columns.items()}
        for start, arm, _ in _arms(study)
    ]
    for set_name in study:
        if own := [row for row in rows if row["set"] == set_name and isinstance(row["thin"], Spread)]:
            best = max(own, key=lambda row: row["thin"].mean)
            best["thin"] = best["thin"]._replace(is_best=True)
    return rows


def _thresholds(study: Study) -> Iterator[Row]:
    for start, arm, baseline in _arms(study):
        precision = _precision(baseline)
        tuned = [threshold.ods_and_ois([counts_of(image).curve for image in run["images"]]) for run in arm.runs]
        yield start | {
            "matched precision": precision,
            "thin at that precision": compare.thin_at_precision(arm.pooled, precision),
            **{name.upper(): spread([scores[name] for scores in tuned]) for name in ("ods", "ois")},
            "two-class mIoU": spread(arm.per_run("two_class_iou")),
        }


def _tolerant(study: Study) -> Iterator[Row]:
    for start, arm, _ in _arms(study):
        if arm.per_run("tolerant_f1"):
            alarms = [metrics.false_alarm_rate([counts_of(image)] for image in run["images"]) for run in arm.runs]
            scores = {title: over_runs(arm, name) for name, title in _TOLERANT.items()}
            yield start | scores | {"false alarm rate": spread(alarms)}


def _negatives(study: Study) -> Iterator[Row]:
    def part(arm: Arm, is_labelled: bool) -> Arm:
        return arm.only(lambda image: counts_of(image).confusion[1:].any() == is_labelled)

    for start, arm, baseline in _arms(study):
        labelled, empty = part(arm, True), part(arm, False)
        if labelled.per_run("cl_iou") and empty.runs:
            alarms = [metrics.false_alarm_rate([counts_of(image)] for image in run["images"]) for run in empty.runs]
            other = baseline if baseline is not arm else None
            yield start | {
                "Dice": spread(labelled.per_run("dice")),
                "clIoU": spread(labelled.per_run("cl_iou")),
                "clIoU against the baseline": other
                and compare.contrast([(1, labelled), (-1, part(other, True))]).get("cl_iou"),
                "false alarm rate": spread(alarms),
                "alarms against the baseline": other and compare.alarm_change(empty, part(other, False)),
            }


def _own_metrics(study: Study) -> Iterator[Row]:
    for start, arm, _ in _arms(study):
        for name in arm.runs[0]["images"][0].get("extra", ()):
            means = [metrics.mean_of(image["extra"][name] for image in run["images"]) for run in arm.runs]
            yield start | {"metric": name, "value": spread(means)}


def _overlaps(study: Study) -> Iterator[Row]:
    for start, arm, _ in _arms(study):
        counts = {name: max(run.get(name, 0) for run in arm.runs) for name in ("left_out", "overlaps")}
        if any(counts.values()):
            yield start | {"left out": counts["left_out"], "overlaps": counts["overlaps"]}


def _contrasts(terms: list[tuple[float, Arm]], baseline: Arm, more: dict[str, str]) -> Row:
    found = compare.contrast(terms, _precision(baseline))
    titles = {"dice": "Dice", "precision": "precision", "thin_sensitivity": "thin"}
    titles |= {"thin_at_precision": "thin at matched precision"} | more
    return {title: found.get(name) for name, title in titles.items()}


def _paired(study: Study) -> Iterator[Row]:
    for start, arm, baseline in _arms(study):
        if baseline and baseline is not arm:
            yield start | {"against": baseline.name} | _contrasts([(1, arm), (-1, baseline)], baseline, _TOLERANT)


def _seeds(study: Study) -> Iterator[Row]:
    for start, arm, baseline in _arms(study):
        if baseline and baseline is not arm and (gains := compare.range_over_seeds(arm, baseline)):
            yield start | {"against": baseline.name, "Dice": gains}


def _groups(study: Study) -> Iterator[Row]:
    def within(arm: Arm, group: str) -> Arm:
        return arm.only(lambda image: image.get("group") == group)

    for start, arm, baseline in _arms(study):
        for group in sorted({image["group"] for image in arm.images.values() if image.get("group")}):
            own = within(arm, group)
            terms = [(1, own), (-1, within(baseline, group))] if baseline and baseline is not arm else None
            yield start | {
                "group": group,
                "images": len({name for _, name in own.images}),
                "Dice": spread(own.per_run("dice")),
                "against the baseline": terms and compare.contrast(terms).get("dice"),
            }


def _effects(study: Study) -> Iterator[Row]:
    for set_name, arms in study.items():
        for native, blur, fold, resize in compare.control_groups(arms):
            effects = {
                "resizing": [(1, resize), (-1, native)],
                "lost detail": [(0.5, blur), (-0.5, native), (0.5, resize), (-0.5, fold)],
                "wider field": [(0.5, fold), (-0.5, native), (0.5, resize), (-0.5, blur)],
            }
            for name, terms in effects.items():
                yield {"set": set_name, "arm": resize.name, "effect": name} | _contrasts(terms, native, {})  # type: ignore[arg-type]


def _costs(study: Study) -> Iterator[Row]:
    for start, arm, _ in _arms(study):
        seconds = {
            name: np.median([run["seconds"][name] for run in arm.runs]) for name in ("per_step", "test", "total")
        }
        yield start | {
            "parameters": arm.runs[0]["parameters"],
            "steps": arm.runs[0]["config"]["train"]["steps"],
            "ms per step": 1000 * seconds["per_step"],
            "s to score": seconds["test"],
            "s per run": seconds["total"],
            "devices": arm.runs[0]["devices"],
        }


def make_tables(study: Study) -> list[Table]:
    """Every table that has a row for this study."""
    main = {"dice": "Dice", "precision": "precision", **_BY_BIN, "cl_dice": "clDice"}
    pooled = "Mean ± sd over runs, each pooled over its held-out pixels at native size."
    by_bin = f"{pooled} Bold is the best thin sensitivity. A bin that holds almost no pixels shows their count."
    interval = "In points, with 95% intervals over the subjects of the held-out images."
    described = {
        "scores": (
            "Dice and sensitivity by width",
            f"{by_bin} Width is the processed width in pixels.",
            _scores(study, "disc", main),
        ),
        "overlaps": (
            "Held-out images that are not new to the model",
            "The most in any run. Those that a fine-tuned model's parent learnt from are left out. Overlaps share a"
            " subject with training images in the set's own split, and are scored.",
            _overlaps(study),
        ),
        "pixel_bins": (
            "Sensitivity with each pixel binned by its own distance",
            by_bin,
            _scores(study, "pixel", _BY_BIN),
        ),
        "tolerant": (
            "Scores that tolerate a shift",
            f"{pooled} Tolerant F1 allows 2 pixels and clIoU 4. False alarms are among images with an empty label.",
            _tolerant(study),
        ),
        "negatives": (
            "Images with and without a structure",
            f"Dice and clIoU are of the images with a label, and false alarms of the others. {interval}",
            _negatives(study),
        ),
        "metrics": ("The study's own metrics", "Mean ± sd over runs of the mean over images.", _own_metrics(study)),
        "paired": ("Paired differences", interval, _paired(study)),
        "seeds": (
            "Paired differences by seed",
            "In points: the mean over seeds, with the least and the greatest.",
            _seeds(study),
        ),
        "groups": ("Dice by group", f"Mean ± sd over runs, and the difference. {interval}", _groups(study)),
        "effects": (
            "Why resizing matters",
            f"The two causes add up to the effect of resizing. {interval}",
            _effects(study),
        ),
        "thresholds": (
            "Other thresholds",
            "Each arm is read at the threshold that gives its baseline's precision."
            " That threshold, ODS and OIS are tuned on the scored images.",
            _thresholds(study),
        ),
        "cost": ("Cost", "Medians over runs.", _costs(study)),
    }
    tables = [Table(name, title, caption, list(rows)) for name, (title, caption, rows) in described.items()]
    return [table for table in tables if table.rows]
