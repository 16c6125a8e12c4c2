"""Making a sharded copy of a DDP model whole again before it gets gradients.

[Note: copies of a DDP model]
A deep copy of a DDP model's module, such as a moving average or a reference model, is sharded like
the model. But DDP does not average its gradients, and a sharded gradient is a mean. So before a
forward that autograd records, the copy's parameters turn plain on that rank, as they are under DDP.
"""

from typing import Any, NoReturn

from torch import nn

from shardtensor import internals, layout
from shardtensor.construct import whole_tensors
from shardtensor.errors import UnsupportedError
from shardtensor.tensor import scope, transfer
from shardtensor.tensor.base import Sharded
from shardtensor.tensor.plain import swap_with_plain
from shardtensor.tensor.storage import Storage
from shardtensor.training import membership, unwrapping
from shardtensor.training.unit import Unit


def mark(module: nn.Module, *, is_copy: bool) -> None:
    for parameter in module.parameters():
        if isinstance(parameter, Sharded):
            parameter._store.is_under_ddp, parameter._is_copy = True, is_copy


def parameters_of(module: nn.Module) -> list[Any]:
    return [p for p in module.parameters() if isinstance(p, Sharded) and p._is_copy]


def is_about_to_train(unit: Unit) -> bool:
    """Whether a wrapped module is part of a copy, and has parameters that require gradients."""
    plans = (part.planned() for part in (unit, *unit.inner))
    first = next((plan.sharded[0] for plan in plans if plan.sharded), None)
    if first is None or not first._is_copy or unit.module is None:
        return False
    return any(parameter.requires_grad for parameter in parameters_of(unit.module))


def make_whole(module: nn.Module) -> None:
    """Unwrap the copy that `module` belongs to, and gather it. Other ranks need not take part."""
    root, wholes = unwrapping.outermost_wrapped(module), {}
    devices = {p._store: membership.offload_device(p._store) for p in parameters_of(root)}
    unwrapping.remove_units(root)
    whole_tensors.report_after_next_step()
    with internals.outside_user_modes(), scope.editing():
        for parameter in parameters_of(root):
            if (store := parameter._store) not in wholes:
                whole = transfer.fetch_whole(store, "a forward with gradients", explicit=True)
                wholes[store] = whole.to(devices[store] or whole.device, copy=store.is_resident)
                store.pending_work = _refuse_view
                store.queue.copies.drop(store)  # a private copy's memory is the parameter's now
            swap_with_plain(parameter, layout.view_in(parameter._window, wholes[store]))


def _refuse_view(store: Storage) -> NoReturn:
    raise UnsupportedError(
        f"This is a view of {store.name} in a copy of a DDP model. The copy has since been called "
        "with gradients, which has made it whole. Take the view, or the state dict, again."
    )
