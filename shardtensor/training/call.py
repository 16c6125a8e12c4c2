"""One call of a module, from its forward to the end of its backward.

A call unshards its unit, the parameters that `wrap()` has grouped for that module. Its inputs and
outputs are not wrapped in autograd nodes. Instead, a hook on the nodes that made the outputs tells
that backward has entered the call, and so does unpacking a saved tensor. Backward has left the call
when it enters another, or runs a node from before the call.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from shardtensor import internals
from shardtensor.comm.channel import Channel
from shardtensor.comm.trace import LARGE_BYTES
from shardtensor.layout import Window
from shardtensor.tensor import scope
from shardtensor.tensor.base import Sharded, Unsharded
from shardtensor.tensor.storage import Storage
from shardtensor.training.autograd.backward import Backward
from shardtensor.training.autograd.saved import Saving
from shardtensor.training.autograd.weight_functions import FunctionWatch
from shardtensor.training.budget import Lease
from shardtensor.training.copies import Place, WholeCopy
from shardtensor.training.kept_views import CallEnd
from shardtensor.training.lone import LoneUnit
from shardtensor.training.plain_parameters import require_averaged
from shardtensor.training.schedule import passes
from shardtensor.training.schedule.running_pass import Pass
from shardtensor.training.unit import Unit


class CallPhase:
    """The time that forward, or one backward, spends in a call. It holds the call's weights.

    A weight outside the call's unit is gathered on demand, as a `LoneUnit`. Until it ends, the
    phase holds the module's own weights, and those that are used with activations repeatedly. A
    loop then gathers equally often on all ranks, however long it runs. Other weights are evictable:
    only the last few MiB stay.
    """

    def __init__(self, call: "Call") -> None:
        self.call = call
        self._unit: Unit | None = None
        self._lone: dict[Storage, LoneUnit] = {}
        # The evictable storages (oldest first), their total bytes, and those already evicted.
        self._evictable: dict[Storage, None] = {}
        self._evictable_bytes = 0
        self._evicted: set[Storage] = set()

    def enter(self, unit: Unit, during: Pass | None) -> None:
        self._unit = unit
        unit.acquire(self, during)

    def make_room(self, wanted: Collection[Storage]) -> None:
        """Evict old weights before an operator that uses the `wanted` storages."""
        while self._evictable_bytes > LARGE_BYTES:
            if (store := next((s for s in self._evictable if s not in wanted), None)) is None:
                return
            del self._evictable[store]
            self._evictable_bytes -= store.numel * store.dtype.itemsize
            self._evicted.add(store)
            self._lone.pop(store).release(self)

    def copy_of(self, store: Storage, op: object, *, meets_activations: bool) -> WholeCopy:
        if (unit := self._lone.get(store)) is None:
            unit = self._lone[store] = LoneUnit.of(store)
            unit.users.append(self)
            if not ((meets_activations and store in self._evicted) or self.call.owns(store)):
                self._evictable[store] = None
                self._evictable_bytes += store.numel * store.dtype.itemsize
        return unit.copy(op)

    def end(self, forward: CallEnd | None = None) -> None:
        if forward is None:
            self.call.lease = None
        while self._lone:
            self._lone.popitem()[1].release(self)
        unit, self._unit = self._unit, None
        if unit is not None:
            unit.release(self, forward)


class Call:
    # The channel of the pass that forward ran in. See [Note: the schedule] in
    # `schedule/running_pass.py`.
    channel: Channel | None = None
    # Holds the unit's gathered memory, if backward is to reuse it.
    lease: Lease | None = None
    # Lets backward restore the weights' autograd history. See `autograd/history.py`.
    anchors: list[tuple[Unsharded, Tensor]] | None = None
    # Set when forward has returned.
    result: CallEnd | None = None

    def __init__(self, parent: "Call | None", module: object, unit: Unit | None = None) -> None:
        self.parent, self.unit = parent, unit
        self._module = weakref.ref(module) if isinstance(module, nn.Module) else lambda: None
        self.position = internals.graph_position()
        self.forward: CallPhase | None = CallPhase(self)
        # What to undo when forward ends.
        self.undo: list[Callable[[], None]] = []
        # A weak reference, alive while autograd holds a tensor that was saved during this call.
        self.saving: Callable[[], Saving | None] = parent.saving if parent else lambda: None
        # In an outermost call, the tensors computed from rounded weights. See `rounding.py`.
        self.derived: list[weakref.ref[Tensor]] = []

    @staticmethod
    def of(current: scope.Scope | None) -> "Call | None":
        """The call that a scope stands for, made on first use. None if the scope edits weights."""
        if current is None or current.is_editing or current.backward != internals.backward_id():
            return None
        if isinstance(current.call, Call):
            return current.call
        current.call = call = Call(Call.of(current.outer), current.owner)
        if call.parent is None:
            require_averaged(current.owner)
        return call

    @staticmethod
    @contextlib.contextmanager
    def running() -> Iterator["Call"]:
        """The innermost call or, outside all modules, one that lasts for this block."""
        if (call := Call.of(scope.innermost())) is not None:
            yield call
            return
        call = Call(None, None)
        try:
            yield call
        finally:
            call.end()

    def owns(self, store: Storage) -> bool:
        """Whether this is the storage of one of the module's own parameters."""
        own = module._parameters.values() if (module := self._module()) is not None else ()
        return any(isinstance(p, Sharded) and p._store is store for p in own)

    def begin(self, during: Pass | None) -> None:
        """Begin the forward of a wrapped module."""
        unit = self.unit
        assert unit is not None and self.forward is not None
        self.channel = during.channel if during else None
        if internals.in_backward():
            # Activation checkpointing is recomputing. It must find the modules as forward did,
            # although backward may have unsharded one of the inner units.
            self._show(unit, True)
            for inner in unit.inner:
                self._show(inner, False)
            if during is not None:
                during.send_waiting()
        if not unit.is_entrance:
            self.forward.enter(unit, during)
            unit.link(self, is_forward=True)
        saving = Saving(self, [unit.unsharded])
        self.saving = weakref.ref(saving)
        self.undo.append(saving.end)
        saving.begin()

    def _show(self, unit: Unit, is_shown: bool) -> None:
        if (unsharded := unit.unsharded) is not None and unsharded.is_shown != is_shown:
            unsharded.show(is_shown)
            self.undo.append(functools.partial(unit.show, not is_shown))

    def end(self) -> None:
        """End forward, or as much of it as has begun."""
        unit, phase = self.unit, self.forward
        lease = unit.memory.lease() if unit is not None and torch.is_grad_enabled() else None
        try:
            if phase is not None:
                phase.end(self.result or CallEnd())
        finally:
            self.forward = self.result = None
            while self.undo:
                self.undo.pop()()
        if unit is not None and unit.keeps_weights:
            self.lease = lease
        elif unit is not None and lease and unit.unsharded is None and internals.in_backward():
            Backward.current().recomputed = lease

    def watch_outputs(self, outputs: Sequence[Tensor], *, is_outermost: bool) -> None:
        """Hook the outputs' nodes, so that backward calls `resume` when it reaches them.

        The outermost call is hooked even if it only returns an input, since this rank must still
        join the other ranks' collectives in backward.
        """
        with internals.without_torch_functions():
            nodes = {output.grad_fn for output in outputs}
            nodes = {n for n in nodes if n and internals.graph_position(n) < internals.EARLY}
            for node in nodes:
                if is_outermost or internals.graph_position(node) >= self.position:
                    node.register_prehook(self.resume)  # type: ignore[union-attr]
            for output in outputs if is_outermost and not nodes else ():
                if output.requires_grad and not isinstance(output, Sharded | Unsharded):
                    _hook_once(output, self.resume)

    def resume(self, _: object = None) -> None:
        """Enter this call in backward, and leave every call that does not enclose it."""
        if (number := internals.backward_id()) == -1:
            return
        backward = Backward.running.get(number) or Backward.current()
        if self in backward.phases:
            if (innermost := next(reversed(backward.phases))) is not self:
                _leave_if_passed(backward, innermost)
            return
        path: list[Call] = [self]
        while (parent := path[-1].parent) is not None and parent not in backward.phases:
            path.append(parent)
        backward.leave_calls(but=[parent])
        for call in reversed(path):
            backward.phases[call] = phase = CallPhase(call)
            if call.unit is not None:
                call._enter_for_backward(call.unit, phase)

    def values_for_backward(
        self, store: Storage, window: Window | Place, dtype: torch.dtype, device: torch.device
    ) -> Tensor:
        """The values of a saved weight. See [Note: saved weights] in `autograd/saved.py`."""
        self.resume()
        unsharded = self.unit.unsharded if self.unit is not None else None
        copy = None if unsharded is None else unsharded.find(store)
        if unsharded and copy and copy.dtype is dtype and copy.buffer.device == device:
            unsharded.gathered.use_on_this_stream()
            return copy.view(window)
        # The weight is in no unit, or was replaced since forward, or is read outside backward.
        is_in_backward = internals.in_backward()
        phase = Backward.current().phases[self] if is_in_backward else CallPhase(Call(None, None))
        try:
            phase.make_room([store])
            copy = phase.copy_of(store, "backward", meets_activations=True)
            return WholeCopy.on(copy.whole.to(device, dtype), store, copy.holder).view(window)
        finally:
            if not is_in_backward:
                phase.end()

    def _enter_for_backward(self, unit: Unit, phase: CallPhase) -> None:
        plan, FunctionWatch.current = unit.plan(), None
        may_begin = bool(self.channel or plan.layout.remote)
        if (
            during := passes.running(self.channel or unit.channel, may_begin=may_begin)
        ) is not None:
            during.send_waiting()
        if not unit.is_entrance:
            phase.enter(unit, during)
            unit.link(self, is_forward=False)


def recover() -> None:
    """Clean up after a `KeyboardInterrupt` or a failed backward, for which torch runs no hook."""
    Backward.settle()
    scope.recover()


def _leave_if_passed(backward: Backward, call: Any) -> None:
    """Leave a call once autograd runs a node from before it, since later nodes run first."""
    node = internals.running_node()
    if call.unit is not None and node and internals.graph_position(node) < call.position:
        backward.leave_calls(but=[call.parent])
        if (during := passes.running(call.channel)) is not None:
            during.send_waiting()


def _hook_once(tensor: Tensor, hook: Callable[[], None]) -> None:
    def run(_: Tensor) -> None:
        handle.remove()
        hook()

    handle = tensor.register_hook(run)
