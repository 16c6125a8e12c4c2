"""The state of the innermost `init()` block on this thread."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

from shardtensor import progress
from shardtensor.comm.world import Ranks


class _Building(threading.local):
    # The ranks of the block's mesh. Empty outside `init()`.
    ranks: Ranks = ()
    # Whether copies from plain tensors are deferred too, which keeps their sources alive.
    is_lazy = False
    # False inside a block with `enabled=False`.
    is_enabled = True
    # The block's `rng_sync.SharedStreams`, and its `Session` from `construct/session.py`.
    streams: Any = None
    session: Any = None
    # Called with the size in bytes of each shard that is filled, to report progress.
    on_fill: Callable[[int], None] = staticmethod(progress.ignore)


now = _Building()


@contextlib.contextmanager
def entered(**facts: Any) -> Iterator[None]:
    before = {name: getattr(now, name) for name in facts}
    vars(now).update(facts)
    try:
        yield
    finally:
        vars(now).update(before)
