"""`wrap()`, `unwrap()` and `no_sync()`."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, TypeVar

from torch import nn

from shardtensor.arguments import require_module
from shardtensor.construct.shard import shard
from shardtensor.ops import gradients
from shardtensor.tensor import ShardedTensor
from shardtensor.training import units as planning
from shardtensor.training.gather import Schedule
from shardtensor.training.precision import Precision

if TYPE_CHECKING:
    from torch.distributed.fsdp import MixedPrecisionPolicy

M = TypeVar("M", bound=nn.Module)


def wrap(
    module: M,
    *,
    units: planning.Choice = None,
    precision: "MixedPrecisionPolicy | None" = None,
    reshard_after_forward: bool = True,
) -> M:
    """Gather parameters a unit at a time in forward and backward. Changes `module` in place.

    Inside forward `module.weight` is a whole, plain tensor; outside it is the sharded parameter.
    Plain parameters are sharded first, so all ranks must call this. Calling it again replaces
    the earlier settings.

    Args:
        units: The submodules whose parameters are gathered together: modules, their names,
            classes, or a function that accepts modules. By default, the repeated blocks. The
            remaining parameters form the unit of `module` itself.
        precision: The dtypes for computing and for reducing gradients. Shards keep their own.
        reshard_after_forward: If False, gathered weights are kept for backward, which saves a
            gather and needs memory for the whole model.
    """
    # This imports torch's compiler, which building a model has no need of.
    from shardtensor.training import hooks

    require_module(module, "wrap")
    dtypes = Precision.of(precision)
    chosen = planning.choose(module, units)
    shard(module)
    unwrap(module)
    schedule = Schedule()
    for submodule, name, slots in planning.assign(module, chosen):
        # Backward begins with the outermost unit, so freeing it would only cost a gather.
        keeps = not reshard_after_forward or (submodule is module and bool(chosen))
        unit = planning.Unit(name, slots, schedule, dtypes, keeps, is_root=submodule is module)
        unit.handles = [
            submodule.register_forward_pre_hook(hooks.enter, prepend=True, with_kwargs=True),
            submodule.register_forward_hook(hooks.leave, always_call=True),
        ]
        vars(submodule)[planning.UNIT] = unit
    return module


def unwrap(module: M) -> M:
    """Undo `wrap()`. The parameters stay sharded."""
    require_module(module, "unwrap")
    for submodule in module.modules():
        if (unit := vars(submodule).pop(planning.UNIT, None)) is not None:
            for handle in unit.handles:
                handle.remove()
            # Torch runs no forward hook after a KeyboardInterrupt.
            while unit.schedule.running:
                unit.schedule.running.pop().end((), None)
            unit.schedule.end_pass()
    for parameter in module.parameters():
        if isinstance(parameter, ShardedTensor):
            parameter._store.compute_dtype = None
    return module


@contextlib.contextmanager
def no_sync(module: nn.Module) -> Iterator[None]:
    """Keep the gradients of backward passes on each rank, whole, until one that runs outside.

    This trades memory for communication. Reading a `.grad` earlier averages it at that point.
    """
    require_module(module, "no_sync")
    added = {
        id(vars(parameter)): parameter
        for parameter in module.parameters()
        if isinstance(parameter, ShardedTensor) and id(vars(parameter)) not in gradients.unsynced
    }
    gradients.unsynced.update(added)
    try:
        yield
    finally:
        for key in added:
            del gradients.unsynced[key]
