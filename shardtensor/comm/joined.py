"""Telling the ranks that have run out of batches what to repeat. See [Note: joined ranks]."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from shardtensor.comm.world import Ranks

# For each set of ranks of which some have joined: the function that has those repeat a call. It is
# given a function, an operator or an optimizer, and the arguments.
tellers: dict[Ranks, Callable[..., None]] = {}


@contextlib.contextmanager
def repeating(call: Any) -> Iterator[None]:
    """Have joined ranks make one call, in place of all that the block would tell them."""
    paused = dict(tellers)
    for tell in paused.values():
        tell(call)
    tellers.clear()
    try:
        yield
    finally:
        tellers.update(paused)
