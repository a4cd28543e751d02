"""A run's history as JSON lines, TensorBoard events and a picture."""

import contextlib
import io
import json
import math
import tempfile
import time

from rsnet.errors import RsnetError
from rsnet.runtime import files
from rsnet.runtime.workdir import Workdir

History = list[dict[str, float]]
_FLUSH_SECONDS = 5
_BUCKET_FLUSH_SECONDS = 60  # Each flush holds the loop up for a few requests.


class Logs:
    """Writes a run's logs. Object stores cannot append, so files are replaced whole, now and then.

    Attributes:
        events: The local folder for TensorBoard's files. For a run in a bucket, each flush uploads it.
    """

    def __init__(self, workdir: Workdir, history: History) -> None:
        """Opens the logs of a run whose events already hold `history`."""
        from tensorboardX.event_file_writer import EventsWriter
        from tensorboardX.proto.event_pb2 import Event, SessionLog

        self._workdir, self._flushed_at, self._rows_written = workdir, -math.inf, len(history)
        self._scratch = tempfile.TemporaryDirectory() if files.is_remote(workdir.root) else None
        self.events = files.to_path(self._scratch.name) if self._scratch else files.absolute(workdir.events)
        with files.explained(workdir.events, "cannot write "):
            self.events.mkdir(parents=True, exist_ok=True)
            self._writer = EventsWriter(str(self.events / "events"), ".rsnet")
            # A new start hides what a killed run logged after its last checkpoint.
            start, step = SessionLog(status=SessionLog.START), history[-1]["step"] if history else 0
            self._writer.write_event(Event(wall_time=time.time(), step=step + 1, session_log=start))

    def update(self, history: History) -> None:
        """Flushes, unless that was done a moment ago. A failure is left for the next `flush` to report."""
        if time.monotonic() - self._flushed_at > (_BUCKET_FLUSH_SECONDS if self._scratch else _FLUSH_SECONDS):
            with contextlib.suppress(RsnetError):
                self.flush(history)

    def flush(self, history: History) -> None:
        """Brings every log up to date with `history`."""
        from tensorboardX.proto.event_pb2 import Event
        from tensorboardX.proto.summary_pb2 import Summary

        self._flushed_at = time.monotonic()
        files.write_bytes(self._workdir.metrics, "".join(json.dumps(row) + "\n" for row in history).encode())
        with files.explained(self._workdir.events, "cannot write "):
            for row in history[self._rows_written :]:
                values = [Summary.Value(tag=name, simple_value=value) for name, value in row.items() if name != "step"]
                self._writer.write_event(Event(wall_time=time.time(), step=row["step"], summary=Summary(value=values)))
            self._rows_written = len(history)
            self._writer.flush()
        if self._scratch:
            files.copy_files(files.glob(self.events, "events.*"), self.events, self._workdir.events)

    def close(self) -> None:
        """Closes the event file, and uploads any profile."""
        with contextlib.suppress(OSError):  # The flush that failed has said why.
            self._writer.close()
        if self._scratch:
            files.copy_files(files.walk(self.events / "plugins"), self.events, self._workdir.events)
            self._scratch.cleanup()


def draw_curves(workdir: Workdir, history: History) -> None:
    """Plots the training and the validation metrics side by side, in the run directory."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.4))
    figure.subplots_adjust(0.07, 0.14, 0.98, 0.91, 0.18)
    for axes, prefix in zip(figure.subplots(1, 2), ("train", "val"), strict=True):
        names = dict.fromkeys(name for row in history for name in row if name.startswith(f"{prefix}/"))
        for name in names:
            steps, values = zip(*((row["step"], row[name]) for row in history if name in row), strict=True)
            axes.plot(steps, values, marker="." if len(steps) < 30 else None, label=name.partition("/")[2])
        axes.set(title=prefix, xlabel="step")
        axes.grid(alpha=0.3)
        if names:
            axes.legend(fontsize="small")
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=100)
    files.write_bytes(workdir.curves, picture.getvalue())
