"""Which autograd history a module's unsharded parameters have. See [Note: the link] in `link.py`.

The parameters are the same objects in every call, so new links replace their history. But a custom
function, such as an adjoint solver's, may recompute in backward and ask for the gradients of the
weights that it has saved. So if a call's links are replaced before its backward, the call gets
*anchors*: one-element tensors that carry the old history. Backward restores the history from those.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor

from shardtensor import internals
from shardtensor.tensor.base import Unsharded
from shardtensor.training.autograd.gradients import link_with_intake
from shardtensor.training.autograd.link import lend_hooks, link, link_unit
from shardtensor.training.plan import UnitParameter, UnitPlan

_is_trained = internals.requires_grad


class LinkedCall(Protocol):
    # The unsharded parameters, each with its anchor.
    anchors: list[tuple[Unsharded, Tensor]] | None

    @property
    def saving(self) -> Callable[[], object]:
        """A weak reference, which is dead once backward no longer needs the call."""


class History:
    """The links of one unit (one module's weights). Call its methods with torch functions off."""

    def __init__(self) -> None:
        self._call: Callable[[], LinkedCall | None] = lambda: None
        # Autograd runs a node on the stream that it was made on.
        self._stream: torch.Stream | None = None
        # The plan (the unit's layout) that the links were made for, unless they were replaced.
        self._plan: Callable[[], UnitPlan | None] = lambda: None
        self._forms: dict[int, tuple[object, ...]] = {}

    def note_plan(self, plan: UnitPlan) -> None:
        """Drop a link if the shape, dtype or device that autograd recorded in it has changed."""
        before, self._forms = self._forms, {}
        for parameter, empty in zip(plan.parameters, plan.empties, strict=True):
            store, key = parameter.store, id(parameter.unsharded)
            form = parameter.window.shape, store.dtype, store.device, empty.dtype, empty.device
            if self._forms.setdefault(key, form) != before.get(key):
                parameter.unsharded.detach_()

    def begin(self, plan: UnitPlan, call: LinkedCall, stream: torch.Stream | None) -> None:
        """Begin a forward that autograd records. It reuses the last links if it can."""
        previous = self._call()
        if internals.in_backward() and previous is not None and previous.saving() is not None:
            return  # this is a recomputation of that call
        is_outdated = self._plan() is not plan or (stream is not None and stream != self._stream)
        if self._replace(plan, call) or is_outdated:
            self._stream, self._plan = stream, weakref.ref(plan)
            _link([parameter for parameter in plan.parameters if parameter.sharded.requires_grad])

    def restore(self, plan: UnitPlan, call: LinkedCall) -> None:
        """Give the parameters the history of `call`, which backward has reached."""
        if call.anchors and self._call() is not call:
            self._replace(plan, call)
            self._plan = lambda: None
            if pairs := [pair for pair in call.anchors if _still_fits(*pair)]:
                link_unit([now for now, _ in pairs], [anchor for _, anchor in pairs])

    def follow_plan(self, plan: UnitPlan) -> None:
        if list(map(_is_trained, plan.sharded)) != list(map(_is_trained, plan.unsharded)):
            self.follow_requires_grad(plan.parameters)
        lend_hooks(plan.unsharded, plan.sharded)

    def follow_requires_grad(self, parameters: Sequence[UnitParameter]) -> None:
        for parameter in parameters:
            if parameter.unsharded.requires_grad and not parameter.sharded.requires_grad:
                parameter.unsharded.detach_()
        _link([p for p in parameters if p.sharded.requires_grad and not p.unsharded.requires_grad])

    def _replace(self, plan: UnitPlan, call: LinkedCall) -> bool:
        """Make `call` the current one. Returns whether the last still waits for its backward."""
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
