"""What training keeps for a sharded tensor whose gradients autograd accumulates."""

import itertools
from typing import Protocol

from shardtensor.tensor.base import Sharded

# Orders the events of this process.
tick = itertools.count(1).__next__


class Accumulation(Protocol):
    """One model's `no_sync()`. See [Note: deferred averaging]."""

    is_open: bool
    # Whether DDP would leave the next backward's gradients on their ranks, and whether we do.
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
    # The `tick` at which a forward last recorded a use of it, with the outermost module's `id`,
    # and that of its last mean. A first `no_sync()` learns from these if a backward is to come.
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
