"""Writes a study's report from its result files alone."""

import base64
import io
import logging
from importlib import resources

import jinja2
from etils import epath
from matplotlib.figure import Figure

from rsnet.evaluation.pictures import BIN_COLOURS, ERROR_COLOURS
from rsnet.runtime import files
from rsnet.runtime.tables import to_csv
from rsnet.study.results import Arm, read_study
from rsnet.study.tables import make_tables, spread

log = logging.getLogger(__name__)


def report(directory: files.PathLike, out: files.PathLike | None = None) -> epath.Path:
    """Writes one self-contained page and the tables into `out`, by default `<directory>/report`. Returns the page."""
    study = read_study(directory)
    for arms in study.values():
        for missing in sorted({arm.runs[0]["baseline"] for arm in arms.values()} - set(arms)):
            log.warning("the baseline %s has no finished run, so nothing is compared with it", missing)
    folder = epath.Path(directory) / "report" if out is None else epath.Path(out)
    tables = make_tables(study)
    for table in tables:
        files.write_bytes(folder / f"{table.name}.csv", to_csv(table.numbers()))
    files.write_bytes(folder / "tables.md", "\n".join(table.markdown() for table in tables).encode())
    files.write_bytes(folder / "tables.tex", "\n".join(table.latex() for table in tables).encode())
    chart = _chart(study)
    files.write_bytes(folder / "chart.png", chart)
    template = jinja2.Template(
        resources.files("rsnet.study").joinpath("report.html").read_text("utf-8"), autoescape=True
    )
    page = template.render(
        title=epath.Path(directory).resolve().name,
        runs=sum(len(arm.runs) for arms in study.values() for arm in arms.values()),
        tables=tables,
        chart=_data_url(chart),
        close_ups={name: _close_ups(list(arms.values())) for name, arms in study.items()},
        colours=ERROR_COLOURS,
    )
    files.write_bytes(folder / "report.html", page.encode())
    return folder / "report.html"


def _data_url(png: bytes) -> str:
    return "data:image/png;base64," + base64.b64encode(png).decode()


def _close_ups(arms: list[Arm]) -> dict[str, str]:
    """One run's close-up in every arm that has finished it."""
    paths = {
        arm.name: run.close_up for arm in arms for run in arm.folders if run.root.name == arms[0].folders[0].root.name
    }
    return {name: _data_url(files.read_bytes(path)) for name, path in paths.items() if path.exists()}


def _chart(study: dict[str, dict[str, Arm]]) -> bytes:
    """Scores against processed width where arms differ in it, and else against the arm."""
    width = sum(max(4.2, 0.5 * len(arms)) for arms in study.values())
    figure = Figure(figsize=(max(width, 8), 4.5), layout="constrained")
    series = {"dice": ("Dice", "#333333")} | {
        f"{name}_sensitivity": (name, colour) for name, colour in BIN_COLOURS.items()
    }
    for axes, (set_name, named) in zip(
        figure.subplots(1, len(study), squeeze=False, sharey=True)[0], study.items(), strict=True
    ):
        resized = [arm for arm in named.values() if arm.mode in ("native", "resize")]
        by_width = len({arm.processed_width for arm in resized}) == len(resized) > 1
        arms = sorted(resized, key=lambda arm: arm.processed_width) if by_width else list(named.values())
        places = [arm.processed_width for arm in arms] if by_width else list(range(len(arms)))
        for name, (label, colour) in series.items():
            points = [
                (x, cell.mean, cell.sd)
                for x, arm in zip(places, arms, strict=True)
                if (cell := spread(arm.per_run(name)))
            ]
            if points:
                axes.errorbar(
                    *zip(*points, strict=True), fmt="o-" if by_width else "o", color=colour, label=label, capsize=2
                )
        axes.set(xscale="log" if by_width else "linear", xlabel="processed width (px)" if by_width else None)
        axes.set_title(set_name, parse_math=False)
        slant = {} if by_width else {"rotation": 35, "ha": "right"}
        axes.set_xticks(places, [str(x) for x in places] if by_width else [arm.name for arm in arms], **slant)
        axes.minorticks_off()
        axes.margins(x=0.1)
        axes.grid(alpha=0.3)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right center")
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=100)
    return picture.getvalue()
