"""A forward on a thread other than the one that trains, or in a signal's handler.

[Note: other threads]
All threads share a module's `_parameters`. A thread that evaluates or streams tokens must not put
its gathered weights there, since training would use them. Nor may it compute with training's
weights, which can be freed at any time. So during its call, `_parameters` is a mapping that shows
this thread its own plain copies. The state of the module's `Unit` does not change.
"""

import collections
import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from shardtensor import internals, layout
from shardtensor.comm.channel import Channel
from shardtensor.errors import UnsupportedError
from shardtensor.layout import Window
from shardtensor.tensor.base import plain_class, sharded_of, user_attributes
from shardtensor.training.gather import Gathered, gather_outside_pass
from shardtensor.training.plan import UnitParameter, UnitPlan
from shardtensor.training.unit import Unit

_lock = threading.RLock()


class _TableByThread(collections.UserDict[str, Any]):
    def __init__(self, shared: dict[str, Any]) -> None:
        self.shared = shared
        self.own: dict[int, list[dict[str, Any]]] = {}

    @property
    def data(self) -> dict[str, Any]:  # type: ignore[override]
        return own[-1] if (own := self.own.get(threading.get_ident())) else self.shared

    def copy(self) -> Any:
        return self.data.copy()

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (), None, None, iter(self.shared.copy().items())


def is_beside_training(unit: Unit, channel: Channel) -> bool:
    """Whether this call is on another thread or in a signal handler, and trains nothing."""
    is_other = channel.size == 1 and channel.thread != threading.get_ident()
    if not (channel.is_handler_or_other_thread() or (is_other and not internals.in_backward())):
        return False
    parameters = unit.module.parameters() if unit.module and torch.is_grad_enabled() else ()
    return not any(sharded_of(parameter).requires_grad for parameter in parameters)


def show_to_this_thread(unit: Unit) -> list[Callable[[], None]]:
    """Gather a unit for this thread only. Returns the functions to call when forward ends."""
    gathered = _values(unit, plan := unit.planned())
    tables: dict[nn.Module, dict[str, Any]] = {}
    undo: list[Callable[[], None]] = []
    with internals.outside_user_modes():
        for parameter in plan.parameters:
            whole = _plain(parameter, gathered)
            undo.append(functools.partial(_refuse_write, parameter.store.name, whole))
            for slot in parameter.slots:
                if not slot.path and sharded_of(slot.tensor) is parameter.sharded:
                    tables.setdefault(slot.owner, {})[slot.name] = whole
    for module, own in tables.items():
        _push(module, own)
        undo.append(functools.partial(_pop, module))
    return undo


def _values(unit: Unit, plan: UnitPlan) -> Gathered:
    """Gather apart from training's memory, since a step may be half done at this moment."""
    memory, versions = unit.memory, plan.layout.versions()
    if (found := memory.for_readers) is None or not found.can_serve(plan.layout):
        found = gather_outside_pass(plan.layout, "forward", f"gather {unit.name}", is_read=True)
        found.versions, memory.for_readers = versions, found if memory.is_chosen else None
    found.use_on_this_stream()
    return found


def _plain(parameter: UnitParameter, gathered: Gathered) -> torch.Tensor:
    flat, window = gathered.whole_of(parameter.store), parameter.window
    values = layout.view_in(Window(window.shape, window.stride, window.offset, flat.dtype), flat)
    whole = internals.make_subclass(plain_class(parameter.sharded), values.data)
    vars(whole).update(user_attributes(parameter.sharded))
    return whole


def _refuse_write(name: str, whole: torch.Tensor) -> None:
    if internals.write_count(whole):
        raise UnsupportedError(
            f"A forward on another thread than the one that trains has written to {name}, and "
            "that write would be lost. Run this forward on the thread that trains."
        )


def _push(module: nn.Module, own: dict[str, Any]) -> None:
    with _lock:
        table: Any = module._parameters
        if not isinstance(table, _TableByThread):
            table = vars(module)["_parameters"] = _TableByThread(table)
        shown = {name: sharded_of(held) for name, held in table.data.copy().items()} | own
        table.own.setdefault(threading.get_ident(), []).append(shown)


def _pop(module: nn.Module) -> None:
    with _lock:
        table: Any = module._parameters
        table.own[threading.get_ident()].pop()
        if not any(table.own.values()):
            vars(module)["_parameters"] = table.shared
