"""The only module that knows the names in a run directory, and the lease that keeps two runs out of one."""

import contextlib
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator

import psutil
from etils import epath

from rsnet import exits
from rsnet.errors import InUseError, RsnetError
from rsnet.runtime import files

_RENEW_SECONDS = 15
_EXPIRE_SECONDS = 90


class Workdir:
    """The paths in a run directory, on a disk or in a bucket."""

    def __init__(self, root: files.PathLike) -> None:
        self.root = files.to_path(root)
        self.run = self.root / "run.json"
        self.split = self.root / "split.json"
        self.checkpoints = self.root / "checkpoints"
        self.metrics = self.root / "metrics.jsonl"
        self.events = self.root / "tensorboard"
        self.curves = self.root / "curves.png"
        self.samples = self.root / "samples"
        self.generators = self.root / "generators"
        self.result = self.root / "result.json"
        self.close_up = self.root / "close_up.png"
        self._leases = self.root / ".leases"

    def evaluation(self, name: str) -> epath.Path:
        """The folder for the scores on the data set called `name`."""
        return self.root / "evaluation" / name

    def runs_below(self, depth: int = 1) -> list["Workdir"]:
        """The run directories, finished or not, exactly `depth` folders down."""
        patterns = ["*/" * depth + marker.name for marker in (self.run, self.result)]
        markers = [path for pattern in patterns for path in files.glob(self.root, pattern)]
        return [Workdir(folder) for folder in sorted({path.parent for path in markers})]

    def refuse_foreign_files(self) -> None:
        """Keeps a new run from writing over files that are not its own."""
        if not self.run.exists():
            for path in (self.split, self.checkpoints, self.metrics, self.curves):
                if path.exists():
                    raise RsnetError(f"{path} exists but {self.root} is not an rsnet run; choose another --workdir")

    @contextlib.contextmanager
    def lease(self) -> Iterator[None]:
        """Holds the directory for this process.

        Object stores have no locks, so a run announces itself and then looks for others: of two that start
        together, at least one sees the other. A lease ends with its process, or when it is no longer renewed.
        """
        own = self._leases / f"{uuid.uuid4().hex}.json"
        holder = {"host": socket.gethostname(), "pid": os.getpid(), "started": psutil.Process().create_time()}
        released = threading.Event()

        def announce() -> None:
            files.write_json(own, "lease", holder | {"renewed": time.time()})

        def keep_renewing() -> None:
            while not released.wait(_RENEW_SECONDS):
                with contextlib.suppress(RsnetError):  # A full disk is reported by the run's own next write.
                    announce()

        def release() -> None:
            released.set()
            renewer.join()
            with contextlib.suppress(RsnetError):  # A lease that stays behind ends by itself.
                files.remove(own)

        renewer = threading.Thread(target=keep_renewing, daemon=True)
        renewer.start()
        # A pre-empted run must let go, or its successor on another host would be refused.
        with exits.before_exit(release):
            try:
                announce()
                for path in files.glob(self._leases, "*.json"):
                    if path.name != own.name:
                        self._clear_if_dead(path)
                yield
            finally:
                release()

    def _clear_if_dead(self, path: epath.Path) -> None:
        try:
            other = files.read_json(path, "lease")
        except RsnetError:
            return  # Released since it was listed.
        if other["host"] == socket.gethostname():
            is_live, advice = _is_running(other["pid"], other["started"]), ""
        else:
            is_live = time.time() - other["renewed"] < _EXPIRE_SECONDS
            advice = f"; if that run is gone, its lease ends within {_EXPIRE_SECONDS} s"
        if is_live:
            raise InUseError(f"{self.root} is in use by process {other['pid']} on {other['host']}{advice}")
        files.remove(path)


def _is_running(pid: int, started: float) -> bool:
    try:
        process = psutil.Process(pid)
        return abs(process.create_time() - started) < 2 and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
