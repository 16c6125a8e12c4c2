"""Under `shardtensor run`, making the parameters that a script registers lazy until DDP.

A deferred parameter has a log of its writes in place of memory. See [Note: deferred parameters] in
tensor/deferred_tensor.py.
"""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as hooks
from torch.optim.optimizer import register_optimizer_step_pre_hook

from shardtensor import internals
from shardtensor.comm import process
from shardtensor.construct import adopt
from shardtensor.deferred.host_values import HostValues
from shardtensor.layout import Window
from shardtensor.tensor import deferred_storage, engine
from shardtensor.tensor.assign import turn_sharded
from shardtensor.tensor.base import rebind, sharded
from shardtensor.tensor.deferred_storage import is_deferred, make_plain
from shardtensor.tensor.deferred_tensor import DeferredTensor, can_defer
from shardtensor.tensor.plain import tensors_on
from shardtensor.tensor.sharded_tensor import ShardedTensor
from shardtensor.tensor.storage import Storage

# One entry for each `deferring()` that is open.
_open: list[None] = []


@contextlib.contextmanager
def deferring() -> Iterator[None]:
    """The large parameters that this thread registers get no memory until they need it."""
    thread = threading.get_ident()

    def on_parameter(module: nn.Module, name: str, parameter: Tensor) -> None:
        if torch.compiler.is_compiling():
            return
        if threading.get_ident() == thread and can_defer():
            _defer(parameter)
        else:
            make_plain([parameter])

    with (
        hooks.register_module_parameter_registration_hook(on_parameter),
        hooks.register_module_buffer_registration_hook(_on_buffer),
    ):
        _open.append(None)
        try:
            yield
        finally:
            _open.pop()


def is_on() -> bool:
    return bool(_open)


def _defer(parameter: Any) -> None:
    with internals.outside_user_modes():
        if type(parameter) is nn.Parameter and _is_deferrable(parameter):
            store = deferred_storage.materialized_on(parameter, family=object())
            turn_sharded(parameter, store, Window.of(parameter))
        if is_deferred(parameter):
            deferred_storage.move_to_log(parameter._store)
            deferred_storage.note_use([parameter._store])
            deferred_storage.make_plain_at_next_call()


def _is_deferrable(parameter: nn.Parameter) -> bool:
    """Whether a parameter is unused so far, and can be deferred.

    None can be if `Module.to` is set to swap tensors, which torch refuses for those that we track.
    """
    is_used = parameter.grad is not None or internals.references_in_torch(parameter)
    is_swapped = torch.__future__.get_swap_module_params_on_conversion()
    return not (is_used or is_swapped) and deferred_storage.can_hold(parameter)


def _on_buffer(module: nn.Module, name: str, buffer: Tensor | None) -> None:
    if not torch.compiler.is_compiling():
        make_plain([buffer])


def deferred_copy(values: Tensor, like: Tensor) -> Tensor:
    """A deferred copy of the host tensor `values`, on the device of the deferred tensor `like`."""
    with internals.outside_user_modes():
        window, source = Window.row_major(values.shape, values.dtype), like._store  # type: ignore[attr-defined]
        store = Storage.for_window(window, source.sharding, source.device, 0)
        store.role, store.lazy, store.family = source.role, True, object()
        deferred_storage.load(result := sharded(store, window), values)
    return result


def prepare_to_cut(parameters: Sequence[Any]) -> None:
    """Make parameters plain, except deferred ones that cover their storage and are still unfilled.

    Those can be sharded straight from their logs.
    """
    with internals.outside_user_modes():
        for group in adopt.by_memory(filter(is_deferred, parameters)):
            store, window = group[0]._store, group[0]._window
            is_all = window.covers(store.numel, store.dtype)
            is_tied = all(p._window == window and type(p) is DeferredTensor for p in group)
            if store.is_materialized or not (is_all and is_tied):
                make_plain(group)
    adopt.require_plain((p for p in parameters if not is_deferred(p)), despite_graphs=True)


def give_shards(parameter: Any, store: Storage) -> None:
    """Move a deferred parameter and all its views onto a sharded storage, in place."""
    with internals.outside_user_modes():
        for tensor in list(tensors_on(parameter._store).values()):
            rebind(tensor, store, tensor._window)
            if type(tensor) is DeferredTensor:
                tensor.__class__ = ShardedTensor
            engine.current.watch(tensor)


def after_sharding() -> None:
    deferred_storage.stop_watching_calls_if_idle()
    if HostValues.borrowed:
        _stop_borrowing_at_first_step()


@process.changes_torch
def _stop_borrowing_at_first_step() -> list[process.Undo]:
    """At the first step, copy the values that deferred models still read from a mapped file.

    Training may overwrite that file with a new checkpoint.
    """

    def stop_borrowing(*_: object) -> None:
        if not torch.compiler.is_compiling() and HostValues.borrowed:
            with internals.outside_user_modes():
                for values in list(HostValues.borrowed):
                    values.stop_borrowing()

    return [register_optimizer_step_pre_hook(stop_borrowing).remove]
