"""Serving shards after this rank's script has ended, since another rank may still want to save.

An exit handler cannot see the code of `sys.exit()`, so it cannot tell whether the script failed. A
rank therefore stays until all ranks have ended, or until others wait for it, which they soon do if
it has failed.
"""

import atexit
import contextlib
import functools
import multiprocessing
import time
from collections.abc import Callable, Iterable
from typing import Any

from shardtensor import internals
from shardtensor.comm import groups, handshake, leaving, world
from shardtensor.comm.server.wire import Answer

# How long a rank stays after the last request, if others seem to wait for it in a collective.
_SECONDS_IN_DOUBT = 60.0
# How long it stays after an exception: just enough for a save in a `finally` block to begin.
_SECONDS_AFTER_A_CRASH = 2.0

_stay: Callable[[], None] | None = None


def plan_to_stay(channels: Iterable[Any]) -> None:
    """Arrange to serve `channels`, which is read only at exit. Later calls change nothing."""
    global _stay
    if _stay is None:
        _stay = functools.partial(_linger, channels)
        if multiprocessing.parent_process() is not None:  # such a process runs no `atexit` handlers
            internals.before_threads_end(_stay)


def close_at_exit(channels: Iterable[Any]) -> None:
    """Call this on import, so that the handler runs after the script's own, which may save."""

    @atexit.register
    def stay_and_close() -> None:
        if _stay is not None and multiprocessing.parent_process() is None:
            _stay()
        # Once the interpreter is being torn down, gloo's threads may abort the process.
        for channel in channels:
            if channel.world is not world.inherited_group:
                channel.close()


def _linger(channels: Iterable[Any]) -> None:
    counts = {c: c.rounds.collectives() for c in channels if c.server is not None}
    start = time.monotonic()
    with contextlib.suppress(RuntimeError, OSError):  # a rank or the store has gone
        for channel in counts:
            channel.rounds.has_ended = True
            if channel.server.store.add("ended", 1) == channel.size:
                channel.server.store.set("all have ended", "")
        while left := [c for c in counts if not c.server.store.check(["all have ended"])]:
            handshake.pause(waited := time.monotonic() - start)
            idle = min(waited, *(time.monotonic() - c.server.last_request for c in left))
            if leaving.has_crashed() and idle > _SECONDS_AFTER_A_CRASH:
                return
            if idle > leaving.GRACE_SECONDS:
                leaving.close_default_group()  # a rank that waits in a collective must fail
                # Ask only neighbours: one that has ended asks its own, and we see it exit.
                said = [
                    a
                    for c in left
                    for a in c.server.client.statuses(c.server.neighbours, counts[c])
                ]
                limit = _SECONDS_IN_DOUBT if Answer.SEEMS_TO_WAIT in said else None
                if Answer.WAITS in said or idle > (limit or groups.timeout_seconds(None)):
                    return
                time.sleep(0.5)
