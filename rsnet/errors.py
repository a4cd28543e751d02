"""Errors that users can act on. The command line prints them without a traceback."""

import difflib
from collections.abc import Iterable, Sequence


class RsnetError(Exception):
    """A problem with the user's files or settings. The message names the cause."""


class InterruptedRunError(RsnetError):
    """A signal stopped a run after it had saved its state."""


class InUseError(RsnetError):
    """Another process holds a run directory."""


def unknown(what: str, given: object, valid: Iterable[object]) -> RsnetError:
    """An error for a bad choice that lists the valid ones, and the nearest."""
    names = [str(name) for name in valid]
    nearest = difflib.get_close_matches(str(given), names, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return RsnetError(f"unknown {what} {given!r}.{hint} Valid: {', '.join(names)}")


def raise_all(problems: Sequence[str]) -> None:
    """Raises one error that names every problem, a line each, if there are any."""
    if len(problems) == 1:
        raise RsnetError(problems[0])
    if problems:
        raise RsnetError("\n  ".join([f"{len(problems)} problems:", *problems]))


def a_few(names: Sequence[object], most: int = 2) -> str:
    """A few of the names, and how many more there are."""
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(str, names[:most])) + more
