"""Which links the unsharded parameters of a unit lead to. See [Note: the link].

The parameters are lasting objects, so new links replace their history. But a custom function, such
as an adjoint solver's, may compute again in backward and ask for the gradients of the weights that
it has saved. So a call whose links are replaced before its backward gets anchors, and backward
restores its history from those.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor

from shardtensor import internals
from shardtensor.tensor.base import Unsharded
from shardtensor.training.autograd.gradients import link_with_intake
from shardtensor.training.autograd.link import link, link_unit
from shardtensor.training.plan import UnitParameter, UnitPlan

_is_trained = internals.requires_grad


class LinkedCall(Protocol):
    # The unsharded parameters, each with a tensor that has no memory and its history in this call.
    anchors: list[tuple[Unsharded, Tensor]] | None

    @property
    def saving(self) -> Callable[[], object]:
        """Gives None once backward has no more need of the call."""


class History:
    """Call its methods with torch functions off."""

    def __init__(self) -> None:
        self._call: Callable[[], LinkedCall | None] = lambda: None
        # Autograd runs a node on the stream that it was made on.
        self._stream: torch.Stream | None = None
        # The plan that the links have been made for, unless they have been replaced since.
        self._plan: Callable[[], UnitPlan | None] = lambda: None
        self._forms: dict[int, tuple[object, ...]] = {}

    def note_plan(self, plan: UnitPlan) -> None:
        """A link keeps autograd's record of a shape, dtype and device, so it goes with those."""
        before, self._forms = self._forms, {}
        for parameter, nothing in zip(plan.parameters, plan.nothing, strict=True):
            store, key = parameter.store, id(parameter.unsharded)
            form = parameter.window.shape, store.dtype, store.device, nothing.dtype, nothing.device
            if self._forms.setdefault(key, form) != before.get(key):
                parameter.unsharded.detach_()

    def begin(self, plan: UnitPlan, call: LinkedCall, stream: torch.Stream | None) -> None:
        """A forward is recorded."""
        previous = self._call()
        if internals.in_backward() and previous is not None and previous.saving() is not None:
            return  # it is that call, being computed again
        is_outdated = self._plan() is not plan or (stream is not None and stream != self._stream)
        if self._replace(plan, call) or is_outdated:
            self._stream, self._plan = stream, weakref.ref(plan)
            _link([parameter for parameter in plan.parameters if parameter.sharded.requires_grad])

    def restore(self, plan: UnitPlan, call: LinkedCall) -> None:
        """Backward has come to a call."""
        if call.anchors and self._call() is not call:
            self._replace(plan, call)
            self._plan = lambda: None
            if pairs := [pair for pair in call.anchors if _still_fits(*pair)]:
                link_unit([now for now, _ in pairs], [anchor for _, anchor in pairs])

    def follow_plan(self, plan: UnitPlan) -> None:
        if list(map(_is_trained, plan.sharded)) != list(map(_is_trained, plan.unsharded)):
            self.follow_requires_grad(plan.parameters)

    def follow_requires_grad(self, parameters: Sequence[UnitParameter]) -> None:
        for parameter in parameters:
            if parameter.unsharded.requires_grad and not parameter.sharded.requires_grad:
                parameter.unsharded.detach_()
        _link([p for p in parameters if p.sharded.requires_grad and not p.unsharded.requires_grad])

    def _replace(self, plan: UnitPlan, call: LinkedCall) -> bool:
        """Returns whether the last call still waits for its backward."""
        previous, self._call = self._call(), weakref.ref(call)
        if previous is None or previous.saving() is None:
            return False
        if previous.anchors is None:
            previous.anchors = _anchors(list(filter(_is_trained, plan.unsharded)))
        return True


def _link(parameters: list[UnitParameter]) -> None:
    link_with_intake([p.unsharded for p in parameters], [p.sharded for p in parameters])


def _anchors(parameters: Sequence[Unsharded]) -> list[tuple[Unsharded, Tensor]]:
    with internals.outside_user_modes():
        anchors = [p.new_empty_strided(p.shape, [0] * p.dim()) for p in parameters]
    if anchors:
        link(anchors, parameters)
    return list(zip(parameters, anchors, strict=True))


def _still_fits(now: Unsharded, anchor: Tensor) -> bool:
    return now.holder is not None and (now.shape, now.dtype) == (anchor.shape, anchor.dtype)
