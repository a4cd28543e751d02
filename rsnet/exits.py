"""Ends a process promptly on a signal or on another host's failure, whatever its main thread is doing.

Python runs signal handlers on the main thread, which can spend minutes in a compiler or in a collective that will
never finish. So another thread does the ending: it runs the actions given to `before_exit`, and leaves.
"""

import contextlib
import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from typing import NoReturn

log = logging.getLogger(__name__)
TRY_AGAIN = 75  # EX_TEMPFAIL: schedulers can requeue on it.
_exiting = threading.RLock()
_actions: list[Callable[[], object]] = []
_is_deferred = threading.Event()


@contextlib.contextmanager
def before_exit(action: Callable[[], object]) -> Iterator[None]:
    """Inside this block, `exit_now` runs `action` first. It may do so from another thread."""
    with _exiting:
        _actions.append(action)
    try:
        yield
    finally:
        with _exiting:
            _actions.remove(action)


def exit_now(status: int, message: str, last_action: Callable[[], object] = lambda: None) -> NoReturn:
    """Prints `message`, runs the actions of `before_exit` from the innermost outwards, and ends the process."""
    _exiting.acquire()  # It is never released, so a second caller waits here for the end.
    try:
        print(message, file=sys.stderr, flush=True)
        for action in [*reversed(_actions), last_action]:
            try:
                action()
            except Exception as error:  # The remaining actions must still run.
                log.warning("%s", error)
        sys.stdout.flush()
    finally:
        os._exit(status)


@contextlib.contextmanager
def on_sigterm(end: Callable[[int, str], object]) -> Iterator[None]:
    """Calls `end(status, message)` from another thread as soon as SIGTERM arrives, unless signals are deferred."""
    if threading.current_thread() is not threading.main_thread():
        yield  # Only the main thread may set a handler.
        return
    reader, writer = socket.socketpair()
    writer.setblocking(False)

    def listen() -> None:
        with reader:
            while number := reader.recv(1):
                if number[0] == signal.SIGTERM and not _is_deferred.is_set():
                    end(TRY_AGAIN, "stopped by SIGTERM; repeat the command to go on")

    listener = threading.Thread(target=listen, daemon=True)
    listener.start()
    # The interpreter writes each signal's number to this socket at once, without waiting for the main thread.
    previous_socket = signal.set_wakeup_fd(writer.fileno())
    previous_handler = signal.signal(signal.SIGTERM, lambda *_: None)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
        signal.set_wakeup_fd(previous_socket)
        writer.close()
        listener.join()


@contextlib.contextmanager
def deferred_signals(stop: threading.Event) -> Iterator[None]:
    """Makes SIGTERM and Ctrl-C only set `stop`, so that the caller can save first. A second Ctrl-C acts at once."""

    def request_stop(number: int, _frame: object) -> None:
        if stop.is_set() and number == signal.SIGINT:
            raise KeyboardInterrupt
        stop.set()

    numbers = (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, request_stop) for number in numbers}
    _is_deferred.set()
    try:
        yield
    finally:
        _is_deferred.clear()
        for number, handler in previous.items():
            signal.signal(number, handler)


@contextlib.contextmanager
def prompt_signals() -> Iterator[None]:
    """Inside `deferred_signals`, lets SIGTERM reach `on_sigterm` again."""
    _is_deferred.clear()
    try:
        yield
    finally:
        _is_deferred.set()
