"""What the innermost `init()` of this thread is doing."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

from shardtensor import progress
from shardtensor.comm.world import Ranks


class _Building(threading.local):
    # Its mesh's ranks, or none outside `init()`.
    ranks: Ranks = ()
    # Whether writes from plain tensors wait too, and hold on to their source.
    is_lazy = False
    # False inside a block with `enabled=False`.
    is_enabled = True
    # Its `SharedStreams` and its `Session`, which the layers above define.
    streams: Any = None
    session: Any = None
    # Is told the bytes of each storage that gets its values.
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
