"""Training's state for a sharded leaf tensor, whose gradients autograd accumulates."""

import itertools
from typing import Protocol

from shardtensor.tensor.base import Sharded

# Orders the events of this process.
tick = itertools.count(1).__next__


class Accumulation(Protocol):
    """The state of one model's `no_sync()`. See [Note: deferred averaging] in `no_sync.py`."""

    is_open: bool
    # Whether DDP would leave the next backward's gradients unaveraged. `defers` is whether we do.
    is_unsynced: bool

    @property
    def defers(self) -> bool: ...
    def note_forward(self) -> None: ...
    def note_gradient(self) -> None: ...
    def note_mean(self) -> None: ...


class Leaf:
    is_watched = False
    # Whether autograd is to skip the post-accumulate hooks when it next reaches the leaf.
    skips_hooks = False
    accumulation: Accumulation | None = None
    # The `tick` of its last use in a forward, with the outermost module's `id`, and the `tick` of
    # its last averaging. From these, a first `no_sync()` learns if a backward is still to come.
    last_use, averaged_at = (0, 0), 0

    @staticmethod
    def of(tensor: Sharded) -> "Leaf":
        if tensor._leaf is None:
            tensor._leaf = Leaf()
        return tensor._leaf

    @property
    def is_deferred(self) -> bool:
        return self.accumulation is not None and self.accumulation.defers

    @property
    def is_unsynced(self) -> bool:
        return self.accumulation is not None and self.accumulation.is_unsynced
