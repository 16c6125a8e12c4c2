"""`no_sync()`: accumulating a model's gradients over several backward passes.

[Note: deferred averaging]
As under DDP, a backward skips the averaging if its forward ran inside the block. With
`shardtensor.no_sync()`, each rank then accumulates its own whole gradients in the storage of
`.grad`, which stays the same object. The next backward that averages includes those sums, also for
parameters that it does not reach.

By default, the DDP class's `no_sync()` averages every backward into the shards instead. The final
sum is the same. In between, `.grad` differs from what DDP would hold, so reading it raises.
"""

import contextlib
import itertools
import operator
import weakref
from collections.abc import Iterator, Sequence

import torch
from torch import nn

from shardtensor import internals
from shardtensor.construct.arguments import require_module
from shardtensor.memory import for_each
from shardtensor.tensor import scope
from shardtensor.tensor.base import Sharded, sharded_of
from shardtensor.training.autograd import gradients
from shardtensor.training.autograd.backward import Backward
from shardtensor.training.autograd.leaf import Leaf, tick

_accumulation = operator.attrgetter("accumulation")


def no_sync(module: nn.Module) -> contextlib.AbstractContextManager[None]:
    """Keep the gradients of forward passes in this block on each rank, as DDP's `no_sync` does.

    This trades memory for communication. `.grad` is the rank's own, whole gradient until the
    backward of a forward that has run outside the block.
    """
    return accumulating(module, keeps_whole=True)


@contextlib.contextmanager
def accumulating(module: nn.Module, *, keeps_whole: bool) -> Iterator[None]:
    require_module(module, "no_sync")
    parameters = [p for p in map(sharded_of, module.parameters()) if isinstance(p, Sharded)]
    free = [p for p in parameters if not getattr(Leaf.of(p).accumulation, "is_open", False)]
    found = Leaf.of(free[0]).accumulation if free else None
    if not isinstance(found, Accumulation) or [*map(id, found.parameters())] != [*map(id, free)]:
        found = Accumulation(module, free)
    # With one rank, a whole gradient takes no more memory than a shard.
    found.keeps_whole = keeps_whole or all(len(p._store.sharding.ranks) == 1 for p in free)
    found.is_open = True
    try:
        yield
    finally:
        found.is_open = False


def average_next_backward(module: nn.Module) -> None:
    """Average in the next backward, even if its forward has run inside `no_sync()`."""
    leaves = (Leaf.of(p) for p in map(sharded_of, module.parameters()) if isinstance(p, Sharded))
    for accumulation in dict.fromkeys(map(_accumulation, leaves)):
        if isinstance(accumulation, Accumulation):
            accumulation.expects_mean, accumulation.is_unsynced = True, False


def note_forward(leaves: Sequence[Leaf]) -> bool:
    """Record that a forward uses these leaves. Returns whether it is inside `no_sync()`."""
    # Autograd records a custom function, such as a reentrant checkpoint, with grad mode off.
    is_recorded = torch.is_grad_enabled() or internals.in_custom_forward()
    if not (leaves and is_recorded) or internals.in_backward():
        return False
    use = tick(), id([None, *(current.module for current in scope.outwards())][-1])
    for_each(setattr, leaves, itertools.repeat("last_use"), itertools.repeat(use))
    accumulations = list(filter(None, dict.fromkeys(map(_accumulation, leaves))))
    for accumulation in accumulations:
        accumulation.note_forward()
    return any(accumulation.is_open for accumulation in accumulations)


class Accumulation:
    """Tracks whether one model's gradients are averaged. Its parameters' `Leaf`s refer to it."""

    def __init__(self, module: nn.Module, parameters: list[Sharded]) -> None:
        self._module = weakref.ref(module)
        self._references = [weakref.ref(parameter) for parameter in parameters]
        self.is_open = self.is_unsynced = self.keeps_whole = False
        leaves = [Leaf.of(parameter) for parameter in parameters]
        parts = {id(None), *map(id, module.modules())} - {id(module)}
        used = max(
            (leaf.last_use[0] for leaf in leaves if leaf.last_use[1] not in parts), default=0
        )
        # Whether a forward from outside the block, or one from inside, waits for its backward.
        self.expects_mean = all(leaf.averaged_at < used for leaf in leaves)
        self._expects_own = False
        # Whether any `.grad` may hold the rank's own sum, and whether reading any may raise.
        self._has_own = self._has_unreadable = False
        self._finishing: Backward | None = None
        for leaf in leaves:
            leaf.accumulation = self

    @property
    def defers(self) -> bool:
        return self.is_unsynced and self.keeps_whole

    def parameters(self) -> list[Sharded]:
        alive = (p for reference in self._references if (p := reference()) is not None)
        return [p for p in alive if Leaf.of(p).accumulation is self]

    def note_forward(self) -> None:
        """Called when autograd records a use of the parameters."""
        if self.is_open:
            did_defer, self.is_unsynced = self.defers, not self.expects_mean
            self._expects_own = self.is_unsynced
            self._has_own |= self.is_unsynced
            self._has_unreadable |= self.is_unsynced
            for parameter in self.parameters() if self.defers and not did_defer else ():
                if parameter.requires_grad:  # or else no backward would shard it again
                    gradients.make_own(parameter)
        elif scope.is_in_call_of(self._module()):
            self.expects_mean, self.is_unsynced = True, False
        elif not self._expects_own:  # otherwise this use adds a term to the unsynced forward's loss
            self.is_unsynced = False

    def note_gradient(self) -> None:
        """Called when backward reaches a parameter."""
        self.expects_mean = self._expects_own = False
        is_finishing = self._finishing is not None and self._finishing.id in Backward.running
        if self._has_own and not (self.is_unsynced or is_finishing):
            self._finishing = Backward.outermost()
            self._finishing.afterwards.insert(0, self._average_the_rest)

    def note_mean(self) -> None:
        """Called when gradients have been averaged, even if only other ranks had any."""
        self.expects_mean = False
        if self._has_unreadable and not self.is_unsynced:
            self._has_unreadable = False
            for gradient in (parameter.grad for parameter in self.parameters()):
                if (
                    isinstance(gradient, Sharded)
                    and gradient._store.pending_work is gradients.refuse_own
                ):
                    gradient._store.pending_work = None

    def _average_the_rest(self) -> None:
        self._has_own = False
        with internals.without_torch_functions():
            for parameter in reversed(self.parameters()):
                own = internals.get_grad(parameter) if parameter.requires_grad else None
                if own is not None and not isinstance(own, Sharded):
                    gradients.average_in_place(parameter, own)
                elif own is not None and own._store.whole is not None:
                    gradients.accept(parameter, None)
