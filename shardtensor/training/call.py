"""One call of a unit, from its forward to the end of its backward.

[Note: shadows]
For the length of a call, whole plain tensors in each module's `__dict__` hide the sharded
parameters in its `_parameters`. One autograd node makes all of a unit's shadows, so its backward
has all of their gradients at once. Another sits on the unit's outputs. It is the first of the unit
to run in backward and gathers the weights again, and it makes the first node run even on a rank
whose branch used no parameter. Shadows are put up in backward too, for checkpointed parts.
"""

import contextlib
import functools
import weakref
from typing import Any

import torch
from torch import Tensor

from shardtensor import internals, layout
from shardtensor.layout import Window
from shardtensor.ops import loans
from shardtensor.ops.operands import tensors_in
from shardtensor.storage import Storage
from shardtensor.tensor import ShardedTensor
from shardtensor.training.gather import Bundle, Schedule
from shardtensor.training.reduce import reduce_unit
from shardtensor.training.units import Slot, Unit
from shardtensor.training.writes import WriteWatch


class Call:
    def __init__(self, unit: Unit) -> None:
        self.unit, members = unit, unit.members()
        self.parameters = list({id(parameter): parameter for _, parameter in members}.values())
        self.slots = [(slot, id(parameter)) for slot, parameter in members]
        self.bundle = Bundle([parameter._store for parameter in self.parameters], unit.is_root)
        self.buffer: Tensor | None = None
        self.token: Tensor | None = None
        self.began = self.ended = self.openings = 0
        # The shadows of backward: leaves, which collect gradients from reentrant checkpoints.
        self.leaves: dict[int, Tensor] = {}
        self._take_down: Any = None
        self._forward = contextlib.ExitStack()

    def begin(self) -> None:
        schedule = self.unit.schedule
        self.began = schedule.clock = schedule.clock + 1
        if self.bundle.stores:
            # A checkpoint runs forward again just after backward has gathered the same weights.
            again = (
                c
                for c in (*schedule.reopened, *schedule.running)
                if c.bundle.places == self.bundle.places
            )
            self.buffer = next((c.buffer for c in again if c.buffer is not None), None)
            if self.buffer is None:
                phase = "recomputation" if internals.in_backward() else "forward"
                self.buffer = schedule.gather(self.unit, self.bundle, phase)
        wholes, shadows = self._make_shadows()
        held = self._lend()
        trained = [p for p in self.parameters if p.requires_grad] if torch.is_grad_enabled() else []
        if trained:
            self.token, *tracked = _Gather.apply(self, [shadows[id(p)] for p in trained], *trained)
            shadows.update(zip(map(id, trained), tracked, strict=True))
        for parameter in self.parameters:
            watch = WriteWatch(parameter, shadows[id(parameter)], wholes[parameter._store])
            self._forward.callback(watch.keep_writes, schedule)
        self._forward.callback(held.clear)  # the loans last until then
        self._forward.callback(_take_down, _put_up(self.slots, shadows))
        self._forward.enter_context(loans.not_saving())

    def end(self, inputs: Any, output: Any) -> Any:
        token, self.token = self.token, None
        self._forward.close()
        self.ended = self.unit.schedule.clock
        if not (torch.is_grad_enabled() and (self.unit.keeps_weights or internals.in_backward())):
            self.buffer = None
        if not (torch.is_grad_enabled() and self.parameters):
            return output
        leaves, structure = (
            ([output], None) if type(output) is Tensor else internals.flatten_tree(output)
        )
        plain = {
            id(x): x for x in leaves if isinstance(x, Tensor) and not isinstance(x, ShardedTensor)
        }
        chosen = [x for x in plain.values() if x.requires_grad]
        if not chosen and token is not None:  # this rank's branch may hand its input straight on
            chosen = [x for x in tensors_in(inputs) if id(x) in plain and x.is_floating_point()]
        if not chosen:
            return output
        anchored = dict(zip(map(id, chosen), _Anchor.apply(self, token, *chosen), strict=True))
        leaves = [anchored.get(id(x), x) for x in leaves]
        return leaves[0] if structure is None else internals.unflatten_tree(leaves, structure)

    def reopen(self) -> None:
        """Have the weights whole for backward."""
        schedule = self.unit.schedule
        if self in schedule.reopened:
            return
        # Backward visits calls in reverse, so those that began after this one ended are over.
        for finished in [call for call in schedule.reopened if call.began > self.ended]:
            finished.close()
        _end_with_backward(schedule)
        if self.buffer is None and self.bundle.stores:
            self.buffer = schedule.gather(self.unit, self.bundle, "backward")
        schedule.reopened.append(self)
        self.openings += 1
        with internals.without_torch_functions():
            self.leaves = self._make_shadows()[1]
            for parameter in self.parameters:
                self.leaves[id(parameter)].requires_grad_(parameter.requires_grad)
        self._take_down = functools.partial(_take_down, _put_up(self.slots, self.leaves))
        # If backward fails, the engine drops its callbacks, and this one goes with them.
        internals.after_backward(_Closing(self))

    def close(self) -> None:
        if self in self.unit.schedule.reopened:
            self.unit.schedule.reopened.remove(self)
            self._take_down()
        self.buffer, self.leaves, self._take_down = None, {}, None

    def _make_shadows(self) -> tuple[dict[Storage, Tensor], dict[int, Tensor]]:
        wholes = {} if self.buffer is None else self.bundle.wholes(self.buffer)
        shadows = {}
        with internals.outside_user_modes():
            for parameter in self.parameters:
                store, window = parameter._store, parameter._window
                if store not in wholes:
                    wholes[store] = store.resident.to(store.compute_dtype or store.dtype)
                if (dtype := wholes[store].dtype) != window.dtype:
                    window = Window(window.shape, window.stride, window.offset, dtype)
                shadows[id(parameter)] = layout.lay(window, wholes[store]).detach()
        return wholes, shadows

    def _lend(self) -> list[loans.Loan]:
        shared = None if self.buffer is None else _UnitLoan(self, self.buffer)
        held: list[loans.Loan] = []
        for parameter in self.parameters:
            store = parameter._store
            is_shared = store in self.bundle.places
            held.append(shared if shared and is_shared else loans.borrow(store, "forward")[0])
            held[-1].watch(parameter)
        return held


def _put_up(
    slots: list[tuple[Slot, int]], shadows: dict[int, Tensor]
) -> list[tuple[Slot, Any, Any]]:
    """Hide the parameters. Returns each slot with its shadow, and the shadow that it had before."""
    changes = []
    for slot, key in slots:
        changes.append((slot, shadows[key], vars(slot.owner).get(slot.name)))
        vars(slot.owner)[slot.name] = shadows[key]
    return changes


def _take_down(changes: list[tuple[Slot, Any, Any]]) -> None:
    for (owner, name), shadow, earlier in changes:
        if vars(owner).get(name) is shadow:
            del vars(owner)[name]
            if earlier is not None:
                vars(owner)[name] = earlier
    for owner in {slot.owner for slot, _, _ in changes}:
        if isinstance(owner, torch.nn.RNNBase):
            internals.refresh_weight_list(owner)


def _end_with_backward(schedule: Schedule) -> None:
    """End the pass with the outermost backward; a reentrant checkpoint runs others inside it."""
    if schedule.ending is None or schedule.ending() is None:

        def end() -> None:
            schedule.ending = None
            schedule.end_pass()

        schedule.ending = weakref.ref(end)
        internals.after_backward(end)


class _Closing:
    """Closes a call when it is called or dropped, unless a later backward has reopened it."""

    def __init__(self, call: Call) -> None:
        self.call, self.opening = call, call.openings

    def __call__(self) -> None:
        if self.opening == self.call.openings:
            self.call.close()

    __del__ = __call__


class _UnitLoan(loans.Loan):
    def __init__(self, call: Call, buffer: Tensor) -> None:
        super().__init__(buffer)
        self.call = call

    def renew(self) -> Tensor:
        call = self.call
        if internals.in_backward():
            call.reopen()
        if call.buffer is None:
            return call.unit.schedule.gather(call.unit, call.bundle, "backward")
        return call.buffer


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, call: Call, shadows: list[Tensor], *parameters: ShardedTensor
    ) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.call, ctx.parameters = call, parameters
        return shadows[0].new_empty(0), *shadows

    @staticmethod
    def backward(ctx: Any, _: None, *wholes: Tensor | None) -> tuple[Tensor | None, ...]:
        call, totals = ctx.call, list(wholes)
        for i, parameter in enumerate(ctx.parameters):
            leaf = call.leaves.get(id(parameter))
            if leaf is not None and leaf.grad is not None:
                totals[i] = leaf.grad if totals[i] is None else totals[i] + leaf.grad
        call.close()
        _end_with_backward(call.unit.schedule)
        nodes = [node for node, _ in ctx.next_functions]
        return None, None, *reduce_unit(call.unit, ctx.parameters, totals, nodes)


class _Anchor(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, token: Tensor | None, *outputs: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.call = call
        # Not the outputs themselves, which autograd would turn into views that cannot be written.
        return tuple(output.detach() for output in outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        ctx.call.reopen()
        return None, None, *gradients
