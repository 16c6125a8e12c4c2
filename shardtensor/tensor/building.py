"""What the innermost `init()` of this thread is doing."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from shardtensor.comm.world import Ranks


class _Building(threading.local):
    # Its mesh's ranks, or none outside `init()`.
    ranks: Ranks = ()
    # Whether writes from plain tensors wait too, and hold on to their source.
    is_lazy = False
    # Its `rng_sync.SharedStreams`.
    streams: Any = None


now = _Building()


@contextlib.contextmanager
def entered(ranks: Ranks, is_lazy: bool, streams: Any) -> Iterator[None]:
    before = now.ranks, now.is_lazy, now.streams
    now.ranks, now.is_lazy, now.streams = ranks, is_lazy, streams
    try:
        yield
    finally:
        now.ranks, now.is_lazy, now.streams = before
