"""Lets contenders compile side by side, and then be timed one at a time on an idle machine.

Each holds a shared lock on one file while it prepares. The exclusive lock is granted only once none does.
"""

import fcntl
from pathlib import Path
from typing import IO

_lock: IO[str] | None = None


def join(path: Path) -> None:
    """Starts this process's preparation."""
    global _lock
    _lock = path.open("a")
    fcntl.flock(_lock, fcntl.LOCK_SH)


def take() -> None:
    """Waits until all the others are waiting too, or have ended. The machine is then this process's until it ends."""
    if _lock:
        fcntl.flock(_lock, fcntl.LOCK_EX)
