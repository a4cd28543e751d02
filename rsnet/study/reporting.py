"""Writes a study's report from its result files alone."""

import base64
import io
import logging
import math
from importlib import resources
from typing import Any

import jinja2
from etils import epath
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from rsnet.evaluation.folder import first_free, origin_of
from rsnet.evaluation.pictures import BIN_COLOURS, ERROR_COLOURS
from rsnet.runtime import files, outputs
from rsnet.runtime.tables import as_text, to_csv
from rsnet.study.results import Arm, read_study
from rsnet.study.tables import SparseBin, Spread, Study, make_tables, over_runs

log = logging.getLogger(__name__)
_SERIES = {"dice": ("Dice", "#333333")} | {f"{name}_sensitivity": (name, hue) for name, hue in BIN_COLOURS.items()}


def report(directory: files.PathLike, out: files.PathLike | None = None) -> epath.Path:
    """Writes a study's report: one self-contained page, a chart, and the tables as CSV, Markdown and LaTeX.

    Args:
        directory: A sweep's workdir, finished or not.
        out: The folder to write to. By default that is `<directory>/report`, or `report-2` and so on if a file there
            must be kept.

    Returns:
        The page's path.
    """
    study = read_study(directory)
    for arms in study.values():
        for missing in sorted({arm.runs[0]["baseline"] for arm in arms.values()} - set(arms)):
            log.warning("the baseline %s has no finished run, so nothing is compared with it", missing)
    tables, chart = make_tables(study), _chart(study)
    template = resources.files("rsnet.study").joinpath("report.html").read_text("utf-8")
    page = jinja2.Template(template, autoescape=True).render(
        title=as_text(files.absolute(directory).name),
        runs=len({run.root for arms in study.values() for arm in arms.values() for run in arm.folders}),
        tables=tables,
        chart=_data_url(chart),
        close_ups={name: _close_ups(list(arms.values())) for name, arms in study.items()},
        colours=ERROR_COLOURS,
    )
    contents = {f"{table.name}.csv": to_csv(table.numbers()) for table in tables} | {
        "tables.md": "\n".join(table.markdown() for table in tables).encode(),
        "tables.tex": "\n".join(table.latex() for table in tables).encode(),
        "chart.png": chart,
        "report.html": page.encode(),
    }
    # A report inside its study belongs to that study, wherever the two are moved.
    origin = origin_of(directory if out else None)
    folder = files.to_path(out) if out else first_free(files.to_path(directory) / "report", origin, list(contents))
    outputs.check((folder / name, origin) for name in contents)
    for name, content in contents.items():
        outputs.write(folder / name, content, origin)
    for path in files.glob(folder, "*.csv"):
        if path.name not in contents:
            outputs.remove(path, origin)
    return folder / "report.html"


def _data_url(png: bytes) -> str:
    return "data:image/png;base64," + base64.b64encode(png).decode()


def _close_ups(arms: list[Arm]) -> dict[str, str]:
    """One run's close-up in every arm that has finished it."""
    paths = {
        arm.name: run.close_up for arm in arms for run in arm.folders if run.root.name == arms[0].folders[0].root.name
    }
    return {name: _data_url(files.read_bytes(path)) for name, path in paths.items() if path.exists()}


def _chart(study: Study) -> bytes:
    """A panel per set, in rows of up to three."""
    columns, rows = min(len(study), 3), math.ceil(len(study) / 3)
    panel_width = max(4.2, 0.5 * max(len(arms) for arms in study.values()))
    figure = Figure(figsize=(max(columns * panel_width, 8), 4.5 * rows), layout="constrained")
    lines: dict[str, Any] = {}
    for place, (set_name, arms) in enumerate(study.items(), 1):
        axes = figure.add_subplot(rows, columns, place, sharey=figure.axes[0] if figure.axes else None)
        axes.set_title(set_name, parse_math=False)
        _draw_panel(axes, list(arms.values()))
        lines |= {label: line for line, label in zip(*axes.get_legend_handles_labels(), strict=True)}
    low, high = figure.axes[0].get_ylim()
    figure.axes[0].set_ylim(max(low, -0.02), min(high, 1.02))
    figure.legend(list(lines.values()), list(lines), loc="outside right center")
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=100)
    return picture.getvalue()


def _draw_panel(axes: Axes, arms: list[Arm]) -> None:
    """Scores against processed width where arms differ in it, and else against the arm."""
    resized = sorted((arm for arm in arms if arm.mode in ("native", "resize")), key=lambda arm: arm.processed_width)
    widths = [arm.processed_width for arm in resized]
    by_width = len(set(widths)) == len(widths) > 1
    if by_width:
        arms, places = resized, widths
        axes.set(xscale="log", xlabel="processed width (px)")
        axes.set_xticks(places, map(str, widths))
    else:
        places = list(range(len(arms)))
        axes.set_xticks(places, [arm.name for arm in arms], rotation=35, ha="right")
    notes = []
    for name, (label, colour) in _SERIES.items():
        cells = [over_runs(arm, name) for arm in arms]
        points = [(x, cell.mean, cell.sd) for x, cell in zip(places, cells, strict=True) if isinstance(cell, Spread)]
        if points:
            xs, means, spreads = zip(*points, strict=True)
            axes.errorbar(xs, means, spreads, fmt="o-" if by_width else "o", color=colour, label=label, capsize=2)
        if sparse := [cell.pixels for cell in cells if isinstance(cell, SparseBin)]:
            notes.append(f"{label} is left out: {max(sparse):,} px")
    axes.text(0.98, 0.02, "\n".join(notes), transform=axes.transAxes, ha="right", va="bottom", color="#666666")
    axes.minorticks_off()
    axes.margins(x=0.1)
    axes.grid(alpha=0.3)
