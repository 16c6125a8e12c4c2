"""`no_sync()`: putting off the averaging of a model's gradients.

[Note: deferred averaging]
As under DDP, a forward inside the block decides for its backward. That adds up the rank's own
gradients in the `whole` of `.grad`, which stays the same object. The next backward that averages
takes those sums along, also of parameters that it does not reach.
"""

import contextlib
import time
import weakref
from collections.abc import Iterable, Iterator

import torch
from torch import nn

from shardtensor import internals
from shardtensor.construct.arguments import require_module
from shardtensor.tensor import scope
from shardtensor.tensor.base import Sharded, behind
from shardtensor.training.autograd import gradients
from shardtensor.training.autograd.backward import Backward
from shardtensor.training.autograd.gradients import Leaf


@contextlib.contextmanager
def no_sync(module: nn.Module) -> Iterator[None]:
    """Keep the gradients of forward passes in this block on each rank, as DDP's `no_sync` does.

    This trades memory for communication. `.grad` is the rank's own, whole gradient until the
    backward of a forward that has run outside the block.
    """
    require_module(module, "no_sync")
    parameters = [p for p in map(behind, module.parameters()) if isinstance(p, Sharded)]
    free = [p for p in parameters if not getattr(Leaf.of(p).accumulation, "is_open", False)]
    accumulation = Leaf.of(free[0]).accumulation if free else None
    if accumulation is None or [*map(id, accumulation.parameters())] != [*map(id, free)]:
        accumulation = Accumulation(module, free)
    accumulation.is_open = True
    try:
        yield
    finally:
        accumulation.is_open = False


def average_next_backward(module: nn.Module) -> None:
    """Also if its forward has run inside `no_sync()`."""
    parameters = (p for p in map(behind, module.parameters()) if isinstance(p, Sharded))
    for accumulation in filter(None, dict.fromkeys(map(gradients.accumulation_of, parameters))):
        accumulation.expects_mean, accumulation.defers = True, False


def note_forward(parameters: Iterable[Sharded]) -> bool:
    """Forward uses these leaves. Returns whether that is inside `no_sync()`."""
    # A custom function, such as a reentrant checkpoint, is recorded as a whole.
    if not (torch.is_grad_enabled() or internals.in_custom_forward()) or internals.in_backward():
        return False
    outermost = [None, *(current.module for current in scope.outwards())][-1]
    use = time.monotonic(), id(outermost)
    found = dict.fromkeys([gradients.note_forward(parameter, use) for parameter in parameters])
    accumulations = [accumulation for accumulation in found if accumulation is not None]
    for accumulation in accumulations:
        accumulation.note_forward()
    return any(accumulation.is_open for accumulation in accumulations)


class Accumulation:
    """Whether the gradients of one model's parameters are averaged. They all refer to this."""

    def __init__(self, module: nn.Module, parameters: list[Sharded]) -> None:
        self._module = weakref.ref(module)
        self._references = [weakref.ref(parameter) for parameter in parameters]
        # Whether the block is running, and whether backward leaves gradients on their ranks.
        self.is_open = self.defers = False
        leaves = [Leaf.of(parameter) for parameter in parameters]
        parts = {id(None), *map(id, module.modules())} - {id(module)}
        used = max(
            (leaf.last_use[0] for leaf in leaves if leaf.last_use[1] not in parts), default=0
        )
        # Whether a forward waits for its backward: one outside the block, and one inside.
        self.expects_mean = all(leaf.averaged_at < used for leaf in leaves)
        self._expects_own = self._has_own = False
        self._finishing: Backward | None = None
        for leaf in leaves:
            leaf.accumulation = self

    def parameters(self) -> list[Sharded]:
        alive = (p for reference in self._references if (p := reference()) is not None)
        return [p for p in alive if gradients.accumulation_of(p) is self]

    def note_forward(self) -> None:
        """Autograd records a use of the parameters. All ranks come here at one point."""
        if self.is_open:
            did_defer, self.defers = self.defers, not self.expects_mean
            self._expects_own = self.defers
            self._has_own |= self.defers
            for parameter in self.parameters() if self.defers and not did_defer else ():
                gradients.make_own(parameter)
        elif scope.is_in_call_of(self._module()):
            self.expects_mean, self.defers = True, False
        elif not self._expects_own:  # or else it is a further term of that forward's loss
            self.defers = False

    def note_gradient(self) -> bool:
        """Backward has reached a parameter. Returns whether its gradient stays on this rank."""
        self.expects_mean = self._expects_own = False
        is_finishing = self._finishing is not None and self._finishing.id in Backward.running
        if self._has_own and not (self.defers or is_finishing):
            self._finishing = Backward.outermost()
            self._finishing.afterwards.insert(0, self._average_the_rest)
        return self.defers

    def _average_the_rest(self) -> None:
        self._has_own = False
        with internals.without_torch_functions():
            for parameter in reversed(self.parameters()):
                own = internals.get_grad(parameter) if parameter.requires_grad else None
                if own is not None and not isinstance(own, Sharded):
                    gradients.average_in_place(parameter, own)
                elif own is not None and own._store.whole is not None:
                    gradients.accept(parameter, None)
