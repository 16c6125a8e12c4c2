"""One call of a module, from its forward to the end of its backward.

Inputs and outputs stay the user's own objects. Backward is noticed in a call by a hook on the
nodes that made the outputs, or else when it asks for a saved tensor. It leaves the call at the
link, which has all of the unit's gradients at once, or else when it comes to another call.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from shardtensor import internals
from shardtensor.comm.channel import Channel
from shardtensor.tensor import scope
from shardtensor.tensor.base import Sharded, Unsharded
from shardtensor.tensor.storage import Storage
from shardtensor.training.autograd import gradients
from shardtensor.training.autograd.backward import Backward
from shardtensor.training.autograd.saved import Saving
from shardtensor.training.copies import WholeCopy
from shardtensor.training.holding import Memory
from shardtensor.training.lone import LoneUnit
from shardtensor.training.plain_parameters import require_averaged
from shardtensor.training.schedule import passes
from shardtensor.training.schedule.order import Pass
from shardtensor.training.unit import Unit


class Visit:
    """The time that forward, or one backward, spends in a call. It is the user of units."""

    def __init__(self, call: "Call") -> None:
        self.call = call
        self._units: dict[Any, None] = {}

    def enter(self, unit: Unit, during: Pass | None) -> None:
        self._units[unit] = None
        unit.acquire(self, during)

    def copy_of(self, store: Storage, op: object) -> WholeCopy:
        """A storage that is in no unit that the call has entered."""
        if (unit := LoneUnit.of(store)) not in self._units:
            self._units[unit] = None
            unit.acquire(self)
        return unit.copy(op)

    def end(self) -> None:
        if self is not self.call.forward:
            self.call.memory = None
        try:
            while len(self._units) > 1:
                self._units.popitem()[0].release(self)
        finally:
            if self._units:
                self._units.popitem()[0].release(self)


class Call:
    def __init__(self, parent: "Call | None", unit: Unit | None = None) -> None:
        self.parent, self.unit = parent, unit
        # That of the pass that its forward has run in.
        self.channel: Channel | None = None
        self.forward: Visit | None = Visit(self)
        # What to undo when forward ends.
        self.undo: list[Callable[[], None]] = []
        # The unit's memory, if that is kept for this call's backward.
        self.memory: Memory | None = None
        # Alive for as long as autograd has a tensor that was saved in this call, or inside it.
        self.saving: Callable[[], Saving | None] = parent.saving if parent else lambda: None
        # What has been computed from rounded weights in an outermost call. See `rounding.py`.
        self.derived: list[weakref.ref[Tensor]] = []
        # See `history.py`.
        self.anchors: Any = None

    @staticmethod
    def of(current: scope.Scope | None) -> "Call | None":
        """The call of a scope that computes. It is made when it is first needed."""
        if current is None or current.is_editing or current.backward != internals.backward_id():
            return None
        if current.call is None:
            current.call = Call(Call.of(current.outer))
            if current.call.parent is None:
                require_averaged(current.owner)
        return current.call

    @staticmethod
    @contextlib.contextmanager
    def running() -> Iterator["Call"]:
        """The innermost call or, outside all modules, one that lasts for this block."""
        if (call := Call.of(scope.innermost())) is not None:
            yield call
            return
        call = Call(None)
        try:
            yield call
        finally:
            call.end()

    def begin(self, during: Pass | None) -> None:
        """Begin the forward of a wrapped module."""
        assert self.unit is not None and self.forward is not None
        self.channel = during.channel if during else None
        if internals.in_backward():
            # A checkpoint computes again. It must find the modules as forward did, although
            # backward may be in one of the calls inside.
            self._show(self.unit, True)
            for inner in self.unit.inner:
                self._show(inner, False)
        if not self.unit.is_entrance:
            self.forward.enter(self.unit, during)
            self.unit.link(self, functools.partial(_take_gradients, weakref.ref(self)))
        saving = Saving(self, [self.unit])
        self.saving = weakref.ref(saving)
        self.undo.append(saving.end)
        saving.begin()

    def _show(self, unit: Unit, is_shown: bool) -> None:
        if unit.users and unit.is_shown != is_shown:
            unit.show(is_shown)
            self.undo.append(functools.partial(unit.show, not is_shown))

    def end(self) -> None:
        """End forward, or as much of it as has begun."""
        unit, visit = self.unit, self.forward
        memory = unit.holding.memory() if unit is not None and torch.is_grad_enabled() else None
        try:
            if visit is not None:
                visit.end()
        finally:
            self.forward = None
            while self.undo:
                self.undo.pop()()
        if unit is not None and unit.keeps_weights:
            self.memory = memory
        elif unit is not None and not unit.users and memory and internals.in_backward():
            Backward.current().recomputed = memory

    def watch_outputs(self, outputs: Sequence[Tensor], first: int, *, is_outermost: bool) -> None:
        """Have backward resume the call at those outputs whose nodes are from `first` on.

        A rank must join backward even if its outermost call has only handed an input on.
        """
        with internals.without_torch_functions():
            nodes = {output.grad_fn for output in outputs}
            for node in nodes - {None}:
                if is_outermost or internals.graph_position(node) >= first:
                    node.register_prehook(self.resume)  # type: ignore[union-attr]
            for output in outputs if is_outermost and nodes == {None} else ():
                if output.requires_grad and not isinstance(output, Sharded | Unsharded):
                    _hook_once(output, self.resume)

    def resume(self, _: object = None) -> None:
        """Backward has come to this call, and so has left all that are not around it."""
        backward = Backward.running.get(number := internals.backward_id())
        if number == -1 or (backward is not None and self in backward.visits):
            return
        backward = Backward.current()
        path: list[Call] = [self]
        while (parent := path[-1].parent) is not None and parent not in backward.visits:
            path.append(parent)
        backward.leave_calls(but=[parent])
        for call in reversed(path):
            backward.visits[call] = visit = Visit(call)
            if call.unit is not None:
                call._enter_for_backward(call.unit, visit)

    def values_for_backward(
        self, store: Storage, window: Any, dtype: torch.dtype, device: torch.device
    ) -> Tensor:
        """A saved weight. See [Note: saved weights]."""
        self.resume()
        copy = self.unit.copies.get(store) if self.unit is not None else None
        if (
            copy is not None
            and copy.buffer is not None
            and copy.dtype is dtype
            and copy.device == device
        ):
            return copy.lay(window)
        # It was in no unit or has been replaced in it since, or the user looks at what was saved.
        is_in_backward = internals.in_backward()
        visit = Backward.current().visits[self] if is_in_backward else Visit(Call(None))
        try:
            cast = WholeCopy(store, dtype, None, device)
            cast.attach(visit.copy_of(store, "backward").whole.to(device, dtype))
            return cast.lay(window)
        finally:
            if not is_in_backward:
                visit.end()

    def _enter_for_backward(self, unit: Unit, visit: Visit) -> None:
        unit.refresh()
        channel = self.channel or unit.channel
        during = passes.running(channel, may_begin=bool(self.channel or unit.layout.remote))
        if during is not None:
            during.send_waiting()
        if not unit.is_entrance:
            visit.enter(unit, during)
            unit.link(self, None)


def recover() -> None:
    """Undo what a `KeyboardInterrupt` or a failed backward has left: no hook tells."""
    Backward.settle()
    scope.recover()


def _take_gradients(
    reference: "weakref.ref[Call]",
    parameters: Sequence[Sharded],
    wholes: list[Tensor | None],
    leaves: Sequence[tuple[Any, int]],
) -> None:
    """Accept the gradients that nobody else wants to see, before autograd would cast them."""
    is_recorded = torch.is_grad_enabled()
    with internals.without_torch_functions():
        for at, parameter in enumerate(parameters):
            whole, leaf = wholes[at], leaves[at][0]
            gradients.gate_hooks(parameter, is_open=False)
            if whole is None and gradients.has_users_hooks(parameter):
                gradients.spare_hooks(parameter)
            if (
                whole is not None
                and not is_recorded
                and whole.layout is torch.strided
                and parameter.requires_grad
                and internals.will_accumulate(leaf)
                and not gradients.has_users_hooks(parameter, leaf)
                and not gradients.is_deferred(parameter)  # its hooks must wait for all its links
                and gradients.can_accept(parameter)
            ):
                gradients.accept(parameter, whole)
                wholes[at] = None
    # A reentrant checkpoint inside the call gets here in a backward of its own.
    if (call := reference()) is not None and call in (backward := Backward.current()).visits:
        backward.leave_calls(but=[call.parent])
    if all(whole is None for whole in wholes):
        during = passes.running(parameters[0]._store.sharding.channel())
        if during is not None:
            during.send_waiting()


def _hook_once(leaf: Tensor, hook: Callable[[], None]) -> None:
    def run(_: Tensor) -> None:
        handle.remove()
        hook()

    handle = leaf.register_hook(run)
