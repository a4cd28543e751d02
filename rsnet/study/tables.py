"""A study's tables, and their CSV, Markdown and LaTeX forms."""

import dataclasses
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from rsnet.evaluation import metrics, threshold
from rsnet.ops import BIN_NAMES
from rsnet.study import compare
from rsnet.study.results import Arm, counts_of

Study = dict[str, dict[str, Arm]]
Row = dict[str, Any]
_BY_BIN = {f"{name}_sensitivity": name for name in BIN_NAMES}
_DICE = compare.pixel_score("dice")


class Spread(NamedTuple):
    mean: float
    sd: float
    is_best: bool = False


@dataclasses.dataclass
class Table:
    name: str
    title: str
    caption: str
    rows: list[Row]

    def numbers(self) -> list[Row]:
        """Rows with one plain number per column, for CSV."""
        parts = {Spread: ("", " sd"), compare.Interval: ("", " low", " high")}
        suffixes = {name: parts[type(cell)] for row in self.rows for name, cell in row.items() if type(cell) in parts}
        return [
            {
                name + suffix: None if value != value else round(value, 5) if isinstance(value, float) else value
                for name, cell in row.items()
                for index, suffix in enumerate(suffixes.get(name, ("",)))
                for value in [cell[index] if isinstance(cell, tuple) else cell]
            }
            for row in self.rows
        ]

    def cells(self) -> list[list[tuple[str, bool]]]:
        """The header and the rows, as text and whether it is bold."""
        body = [[(_format(cell), getattr(cell, "is_best", False)) for cell in row.values()] for row in self.rows]
        return [[(name, False) for name in self.rows[0]], *body]

    def markdown(self) -> str:
        def escape(text: str) -> str:
            return re.sub(r"([\\`*|<>&]|\](?=\()|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", text)

        lines = [
            " | ".join(f"**{escape(text)}**" if bold else escape(text) for text, bold in row) for row in self.cells()
        ]
        lines.insert(1, " | ".join(["---"] * len(self.rows[0])))
        return f"## {self.title}\n\n{self.caption}\n\n" + "".join(f"| {line} |\n" for line in lines)

    def latex(self) -> str:
        words = {
            "\\": r"\textbackslash{}",
            "~": r"\textasciitilde{}",
            "^": r"\textasciicircum{}",
            "±": r"$\pm$",
            "×": r"$\times$",
        }
        escapes = str.maketrans(words | {char: "\\" + char for char in "&%$#_{}"})
        header, *body = (
            " & ".join(
                rf"\textbf{{{text.translate(escapes)}}}" if bold else text.translate(escapes) for text, bold in row
            )
            + r" \\"
            for row in self.cells()
        )
        start = [
            r"\begin{table}",
            rf"\caption{{{self.caption.translate(escapes)}}}",
            rf"\begin{{tabular}}{{{'l' * len(self.rows[0])}}}",
        ]
        return "\n".join([*start, header, r"\hline", *body, r"\end{tabular}", r"\end{table}", ""])


def _format(cell: Any) -> str:
    if isinstance(cell, Spread):
        return f"{cell.mean:.3f}" + ("" if np.isnan(cell.sd) else f" ± {cell.sd:.3f}")
    if isinstance(cell, compare.Interval):
        return f"{100 * cell.value:+.1f}" + (
            "" if np.isnan(cell.low) else f" ({100 * cell.low:+.1f}, {100 * cell.high:+.1f})"
        )
    return "n/a" if cell is None else f"{cell:.3f}" if isinstance(cell, float) else str(cell)


def spread(values: list[float]) -> Spread | None:
    return (
        Spread(float(np.mean(values)), float(np.std(values, ddof=1)) if len(values) > 1 else np.nan) if values else None
    )


def _arms(study: Study) -> Iterator[tuple[Row, Arm, Arm | None]]:
    """Each arm, with the start of its row and its baseline."""
    for set_name, arms in study.items():
        for name, arm in arms.items():
            yield {"set": set_name, "arm": name}, arm, arms.get(arm.runs[0]["baseline"])


def _precision(arm: Arm | None) -> float | None:
    return metrics.pixel_scores(metrics.total(arm.totals).confusion)["precision"] if arm else None


def _scores(study: Study, definition: str, columns: dict[str, str]) -> list[Row]:
    rows: list[Row] = [
        start
        | {"width": arm.processed_width, "runs": len(arm.runs)}
        | {title: spread(arm.per_run(name, definition)) for name, title in columns.items()}
        for start, arm, _ in _arms(study)
    ]
    for set_name in study:
        if own := [row for row in rows if row["set"] == set_name and row["thin"]]:
            best = max(own, key=lambda row: row["thin"].mean)
            best["thin"] = best["thin"]._replace(is_best=True)
    return rows


def _thresholds(study: Study) -> Iterator[Row]:
    for start, arm, baseline in _arms(study):
        precision, pooled = _precision(baseline), metrics.total(arm.totals)
        tuned = [threshold.ods_and_ois([counts_of(image).curve for image in run["images"]]) for run in arm.runs]
        yield start | {
            "matched precision": precision,
            "thin at that precision": None
            if precision is None
            else compare.thin_at_precision(precision)[1](pooled.curve),
            **{name.upper(): spread([scores[name] for scores in tuned]) for name in ("ods", "ois")},
            "two-class mIoU": spread(arm.per_run("two_class_iou")),
        }


def _contrasts(terms: list[tuple[float, Arm]], baseline: Arm) -> Row:
    precision = _precision(baseline)
    names = {"dice": "Dice", "precision": "precision", "thin_sensitivity": "thin"}
    return {title: compare.contrast(terms, compare.pixel_score(name)) for name, title in names.items()} | {
        "thin at matched precision": precision and compare.contrast(terms, compare.thin_at_precision(precision))
    }


def _paired(study: Study) -> Iterator[Row]:
    for start, arm, baseline in _arms(study):
        if baseline and baseline is not arm:
            yield start | {"against": baseline.name} | _contrasts([(1, arm), (-1, baseline)], baseline)


def _seeds(study: Study) -> Iterator[Row]:
    for start, arm, baseline in _arms(study):
        if baseline and baseline is not arm and (gains := compare.range_over_seeds(arm, baseline, _DICE)):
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
                "against the baseline": terms and compare.contrast(terms, _DICE),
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
                yield {"set": set_name, "arm": resize.name, "effect": name} | _contrasts(terms, native)  # type: ignore[arg-type]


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
    main = {"dice": "Dice", "precision": "precision", **_BY_BIN, "cl_dice": "clDice"}
    over_runs = (
        "Mean ± sd over runs, each pooled over its held-out pixels at native size. Bold is the best thin sensitivity."
    )
    interval = "In points, with 95% intervals from resampling the subjects of the held-out images."
    tables = [
        Table(
            "scores",
            "Dice and sensitivity by width",
            f"{over_runs} Width is the processed width in pixels.",
            _scores(study, "disc", main),
        ),
        Table(
            "pixel_bins",
            "Sensitivity with each pixel binned by its own distance",
            over_runs,
            _scores(study, "pixel", _BY_BIN),
        ),
        Table("paired", "Paired differences", interval, list(_paired(study))),
        Table(
            "seeds",
            "Paired differences by seed",
            "In points: the mean over seeds, with the least and the greatest.",
            list(_seeds(study)),
        ),
        Table("groups", "Dice by group", f"Mean ± sd over runs, and the difference. {interval}", list(_groups(study))),
        Table(
            "effects",
            "Why resizing matters",
            f"The two causes add up to the effect of resizing. {interval}",
            list(_effects(study)),
        ),
        Table(
            "thresholds",
            "Other thresholds",
            "Each arm is read at the threshold that gives its baseline's precision."
            " That threshold, ODS and OIS are tuned on the scored images.",
            list(_thresholds(study)),
        ),
        Table("cost", "Cost", "Medians over runs.", list(_costs(study))),
    ]
    return [table for table in tables if table.rows]
