"""One call of a unit, from its forward to the end of its backward.

Inputs and outputs stay the user's own objects. Backward is noticed by a hook on the nodes that made
the outputs, or failing that when it asks for a saved weight. It leaves the unit at the node that
links the unsharded parameters to the sharded ones, which has all of their gradients at once.
"""

import functools
import itertools
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from shardtensor import internals
from shardtensor.comm import callsite
from shardtensor.comm.channel import Channel
from shardtensor.tensor import gradients, saved
from shardtensor.tensor.sharded_tensor import ShardedTensor
from shardtensor.tensor.storage import Storage
from shardtensor.training import passes
from shardtensor.training.gather import Gathered, Layout, Section, gather_alone
from shardtensor.training.in_place import InPlace
from shardtensor.training.schedule import Pass
from shardtensor.training.unit import Unit
from shardtensor.training.unsharded import Member, link


class _Forwards(threading.local):
    def __init__(self) -> None:
        self.calls: list[Call] = []


# The calls whose forward is running on this thread, and those that backward is in.
forwards = _Forwards()
_reopened: list["Call"] = []
_clock = itertools.count(1)


class Call:
    def __init__(self, unit: Unit) -> None:
        self.unit = unit
        self.began = self.ended = next(_clock)
        self.position = internals.graph_position()
        self.frame = None if forwards.calls else callsite.module_call()
        # The exception that the caller is handling, if any. Another at the end is this call's.
        self.outer_error = sys.exc_info()[1]
        # The pass that this call has begun, and whether it ran in any.
        self.own_pass: Pass | None = None
        self.had_pass = False
        self.channel: Channel | None = None
        self.gathered: Gathered | None = None
        self.undo_casts: list[Callable[[], None]] = []
        self._is_in_place = False
        self._backward: int | None = None
        self._handles: list[_SavedSection] = []
        self._not_saving = saved.NotSaving()

    def begin(self, during: Pass | None) -> None:
        self.had_pass = during is not None
        is_recorded = torch.is_grad_enabled()
        self._enter(during)
        with internals.without_torch_functions():
            self._link(is_recorded)
            if is_recorded and self.gathered is not None:
                buffers = self.gathered.buffers.items()
                self._handles = [_SavedSection(self, *pair) for pair in buffers]
        self._not_saving.__enter__()

    def end(self) -> None:
        """Undo `begin`, or as much of it as has happened."""
        self.ended, self.frame, self.outer_error = next(_clock), None, None
        in_place, handles, self._handles = self.unit.in_place, self._handles, []
        try:
            self._leave(is_forward=True)
        finally:
            self._not_saving.__exit__()
            for handle in handles:
                handle.retire()
                handle.kept = in_place.replaced.get(handle.section)
            while self.undo_casts:
                self.undo_casts.pop()()
            if not (
                torch.is_grad_enabled() and (self.unit.keeps_weights or internals.in_backward())
            ):
                self.gathered = None

    def watch_outputs(self, outputs: Sequence[Tensor]) -> None:
        """A rank must join backward even if its outermost call has only handed an input on."""
        first = 0 if self.own_pass else self.position
        with internals.without_torch_functions():
            nodes = {output.grad_fn for output in outputs}
            for node in nodes - {None}:
                if internals.graph_position(node) >= first:
                    node.register_prehook(self.reopen)  # type: ignore[union-attr]
            for output in outputs if self.own_pass and nodes == {None} else ():
                if output.requires_grad and not isinstance(output, ShardedTensor):
                    _hook_once(output, self.reopen)

    def reopen(self, _: object = None) -> None:
        """Have the weights whole for backward."""
        if self._backward is not None:
            return
        # Backward visits calls in reverse, so those that began after this one ended are over.
        for finished in [call for call in _reopened if call.began > self.ended]:
            finished.close()
        unit = self.unit
        unit.refresh()
        may_begin = self.had_pass or bool(unit.layout.remote)
        during = passes.running(self.channel, may_begin=may_begin)
        passes.send_gradients()
        self._backward = internals.backward_id()
        _reopened.append(self)
        # If backward fails, the engine drops its callbacks, and this one goes with them.
        passes.after_backward(_Closing(self))
        self._enter(during)

    def close(self) -> None:
        if self._backward is not None:
            self._backward = self.gathered = None
            try:
                self._leave(is_forward=False)
            finally:
                _reopened.remove(self)

    def _enter(self, during: Pass | None) -> None:
        unit = self.unit
        if unit.is_entrance:
            return
        if not unit.depth:
            kept = self.gathered
            if kept is None or kept.layout is not unit.layout or not kept.is_current():
                kept = self.gathered = None  # frees the memory first
                kept = unit.gather.fetch(during)
            unit.in_place = InPlace(unit, kept, during, recover)
        unit.depth += 1
        self._is_in_place, self.gathered = True, unit.in_place.gathered
        if unit.depth == 1:
            with internals.outside_user_modes():
                unit.in_place.put_up()

    def _leave(self, *, is_forward: bool) -> None:
        unit, was_in_place, self._is_in_place = self.unit, self._is_in_place, False
        if was_in_place:
            unit.depth -= 1
        if was_in_place and not unit.depth:
            in_place, unit.in_place = unit.in_place, None
            with internals.outside_user_modes():
                in_place.take_down(is_forward=is_forward)

    def _link(self, is_recorded: bool) -> None:
        members = self.unit.members if self._is_in_place else []
        if not is_recorded:
            link(
                [
                    m.unsharded
                    for m in members
                    if m.unsharded.requires_grad != m.parameter.requires_grad
                ]
            )
            return
        if members:
            gradients.note_training_on(members[0].store)
        # A hook on a parameter that goes unused must not be called, so those have a node each.
        hooked = [m for m in members if gradients.has_users_hooks(m.parameter)]
        on_backward = functools.partial(_on_gradients, weakref.ref(self))
        link([m.unsharded for m in members if m not in hooked], on_backward)
        for member in hooked:
            link([member.unsharded])


def recover() -> None:
    """End the calls that a `KeyboardInterrupt` or a failed backward has left: no hook tells."""
    if _reopened:
        passes.settle_failed_backward()
    calls = forwards.calls
    if calls and calls[0].frame and not callsite.is_running(calls[0].frame, threading.get_ident()):
        end_calls(0)


def end_calls(depth: int) -> None:
    """End the running calls from this one inwards, all of them even if one raises."""
    if len(forwards.calls) > depth:
        try:
            forwards.calls.pop().end()
        finally:
            end_calls(depth)


def _on_gradients(
    reference: "weakref.ref[Call]",
    parameters: Sequence[ShardedTensor],
    wholes: list[Tensor | None],
    leaves: Sequence[tuple[Any, int]],
) -> None:
    """Take the gradients that nobody else wants to see, before autograd would cast them."""
    is_recorded = torch.is_grad_enabled()
    with internals.without_torch_functions():
        for at, parameter in enumerate(parameters):
            whole, leaf = wholes[at], leaves[at][0]
            gradients.gate_hooks(parameter, is_open=False)
            if (
                not (is_recorded or whole is None)
                and parameter.requires_grad
                and internals.will_accumulate(leaf)
                and not gradients.has_users_hooks(parameter, leaf)
                and gradients.has_usual_gradient(parameter)
            ):
                gradients.accept(parameter, whole)
                wholes[at] = None
    # A reentrant checkpoint inside the unit gets here in a backward of its own.
    if (call := reference()) is not None and call._backward == internals.backward_id():
        call.close()
    if all(whole is None for whole in wholes):
        passes.send_gradients()


def _hook_once(leaf: Tensor, hook: Callable[[], None]) -> None:
    def run(_: Tensor) -> None:
        handle.remove()
        hook()

    handle = leaf.register_hook(run)


class _Closing:
    """Closes a call when it is called or dropped, unless a later backward has reopened it."""

    def __init__(self, call: Call) -> None:
        self.call, self.backward = call, call._backward

    def __call__(self) -> None:
        if self.backward == self.call._backward:
            self.call.close()

    __del__ = __call__


class _SavedSection(saved.SavedMemory):
    """See [Note: saved weights]."""

    def __init__(self, call: Call, section: Section, buffer: Tensor) -> None:
        super().__init__(buffer)
        self.call, self.section = call, section
        self.kept: Tensor | None = None
        self._members = call.unit.members_on

    def stamp(self, tensor: Tensor) -> tuple[Storage, int]:
        offset = int(tensor.storage_offset()) * tensor.itemsize // self.section.dtype.itemsize
        store = self.section.store_at(offset)
        return store, self._writes(store)

    def renew(self, stamp: tuple[Storage, int]) -> Tensor:
        call, section, (store, writes) = self.call, self.section, stamp
        with internals.without_torch_functions():
            if self._writes(store) != writes:
                saved.raise_modified(store.name)
        if internals.in_backward():
            call.reopen()
        if self.kept is not None:
            return self.kept
        if call.gathered is not None and section in call.gathered.buffers:
            return call.gathered.buffers[section]
        # The parameters have been replaced since, or the user looks at what was saved.
        again = Layout((store, section.dtype) for store in section.stores)
        again.sections = [section]
        self.kept = gather_alone(again, "backward", call.unit.gather.action).buffers[section]
        return self.kept

    def version_of(self, stamp: tuple[Storage, int]) -> int:
        return stamp[0].digest.version

    def _writes(self, store: Storage) -> int:
        return sum(map(Member.write_count, self._members[store]))
