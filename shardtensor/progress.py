"""A progress bar for slow operations, shown only on the first rank's terminal."""

import contextlib
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from shardtensor.comm import world

Advance = Callable[[int], None]

# An operation that is done sooner shows no bar.
QUIET_SECONDS = 2.0

# Two bars would draw over each other, so only the outermost is shown.
_terminal = threading.Lock()


@contextlib.contextmanager
def progress(title: str, total_bytes: int | None = None) -> Iterator[Advance]:
    """Yield a function that counts bytes as done. The bar is on stderr, and is erased at the end.

    It does not communicate, so the bytes are this rank's own. Without a total, the bar only counts.
    """
    if not (_is_watched() and _terminal.acquire(blocking=False)):
        yield ignore
        return
    with contextlib.ExitStack() as stack:
        stack.callback(_terminal.release)
        bar = _Bar(title, total_bytes)
        stack.callback(bar.close)
        yield bar.advance


def ignore(nbytes: int) -> None:
    """The `Advance` to use when no bar is shown."""


def printable(text: str) -> str:
    """Escape control characters, so that text from a user or a file cannot control the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def _is_watched() -> bool:
    # Before there is a process group, only the launcher knows the rank.
    is_first = world.rank() == 0 and os.getenv("RANK", "0") == "0"
    try:
        return is_first and sys.stderr.isatty()
    except (AttributeError, ValueError):  # stderr is missing, replaced or closed
        return False


class _Bar:
    """A timer thread shows the bar, so it appears even while the caller is in one long call."""

    def __init__(self, title: str, total: int | None) -> None:
        self._title, self._total, self._done = title, total, 0
        self._shown: Any = None
        self._timer = threading.Timer(QUIET_SECONDS, self._show)
        self._timer.daemon = True
        self._timer.start()

    def advance(self, nbytes: int) -> None:
        self._done += nbytes
        if self._shown is not None:
            self._shown.update(self._shown.task_ids[0], completed=self._done)

    def close(self) -> None:
        self._timer.cancel()
        self._timer.join()
        if self._shown is not None:
            self.advance(0)
            self._shown.stop()

    def _show(self) -> None:
        from rich import progress as bars
        from rich.console import Console

        shown = bars.Progress(
            bars.TextColumn("{task.description}", markup=False),
            bars.BarColumn(),
            bars.DownloadColumn(binary_units=True),
            bars.TimeRemainingColumn(),
            console=Console(file=sys.stderr),
            transient=True,
            # Otherwise rich sends what the script prints to stderr.
            redirect_stdout=False,
            redirect_stderr=False,
        )
        shown.add_task(printable(self._title), total=self._total, completed=self._done)
        shown.start()
        self._shown = shown
