"""A run's history as JSON lines, TensorBoard events and a picture."""

import io
import json
import math
import time

from rsnet.errors import RsnetError
from rsnet.runtime import files
from rsnet.runtime.workdir import Workdir

History = list[dict[str, float]]
_FLUSH_SECONDS = 5


class Logs:
    def __init__(self, workdir: Workdir, resumed_step: int) -> None:
        from tensorboardX import SummaryWriter

        self._workdir, self._flushed_at = workdir, -math.inf
        try:
            # Purging hides what a killed run logged after its last checkpoint.
            self._events = SummaryWriter(str(workdir.events), purge_step=resumed_step + 1, filename_suffix=".rsnet")
        except OSError as error:
            raise RsnetError(f"cannot write {workdir.events}: {error.strerror}") from error

    def write(self, history: History, flush: bool) -> None:
        """Logs the last row. The JSON file is replaced whole, now and then, because object stores cannot append."""
        if flush or time.monotonic() - self._flushed_at > _FLUSH_SECONDS:
            files.write_bytes(self._workdir.metrics, "".join(json.dumps(row) + "\n" for row in history).encode())
            self._flushed_at = time.monotonic()
        for name, value in history[-1].items():
            if name != "step":
                self._events.add_scalar(name, value, history[-1]["step"])

    def close(self) -> None:
        self._events.close()


def draw_curves(workdir: Workdir, history: History) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.4))
    figure.subplots_adjust(0.07, 0.14, 0.98, 0.91, 0.18)
    for axes, prefix in zip(figure.subplots(1, 2), ("train", "val"), strict=True):
        names = dict.fromkeys(name for row in history for name in row if name.startswith(f"{prefix}/"))
        for name in names:
            steps, values = zip(*((row["step"], row[name]) for row in history if name in row), strict=True)
            axes.plot(steps, values, marker="." if len(steps) < 30 else None, label=name.split("/")[1])
        axes.set(title=prefix, xlabel="step")
        axes.grid(alpha=0.3)
        if names:
            axes.legend(fontsize="small")
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=100)
    files.write_bytes(workdir.curves, picture.getvalue())
