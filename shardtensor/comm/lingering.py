"""Staying at the end of a script, since another rank may still be going to save."""

import contextlib
import functools
import multiprocessing
import threading
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

from shardtensor import internals
from shardtensor.comm import callsite, groups, leaving

_stay: Callable[[], None] | None = None


def plan_to_stay(channels: Iterable[Any]) -> None:
    """`channels` is read only at the end. Calls after the first change nothing."""
    global _stay
    if _stay is None:
        is_main = threading.current_thread() is threading.main_thread()
        script = callsite.outermost_frame() if is_main else None
        _stay = functools.partial(_linger, channels, script)
        if multiprocessing.parent_process() is not None:  # such a process runs no `atexit` handlers
            internals.before_threads_end(_stay)


def stay_if_planned() -> None:
    """For an exit handler that runs after the script's own, which may save."""
    if _stay is not None and multiprocessing.parent_process() is None:
        _stay()


def _linger(channels: Iterable[Any], script: FrameType | None) -> None:
    """`script` is its outermost frame. After a crash, the job is to end at once."""
    channels = [channel for channel in channels if channel.reader.deputy is not None]
    deputies = [channel.reader.deputy for channel in channels]
    if leaving.has_crashed():
        return
    with contextlib.suppress(RuntimeError, OSError):  # the store may have gone
        for deputy in deputies:
            deputy.announce_end()
        # Python tells no exit handler the code of `sys.exit()`, so after that we do not stay long.
        are_all_done = all(deputy.linger(leaving.GRACE_SECONDS) for deputy in deputies)
        if not are_all_done and script is not None and callsite.has_returned(script):
            leaving.close_default_group()  # a rank that waits for more than a read must fail
            for channel in channels:
                channel.disconnect()
            for deputy in deputies:
                deputy.linger(groups.timeout_seconds(None))
