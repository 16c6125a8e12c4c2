"""Handing a sharded model to FSDP2."""

import inspect
from typing import Any, TypeVar

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from shardtensor.comm.agreement import agree
from shardtensor.construct.arguments import require_module
from shardtensor.construct.shard import shard
from shardtensor.errors import PlacementError, UnsupportedError, UsageError
from shardtensor.tensor import queue
from shardtensor.tensor.base import user_attributes
from shardtensor.tensor.quantised import is_quantised
from shardtensor.tensor.sharded_tensor import ShardedTensor
from shardtensor.training import units as planning
from shardtensor.training.wrap import unwrap

M = TypeVar("M", bound=nn.Module)


@queue.together()
def to_fsdp2(module: M, *, units: planning.Choice = None, **options: Any) -> M:
    """Hand `module` to FSDP2, without gathering its parameters.

    This calls `fully_shard(**options)` on each submodule that `units` selects, as in `wrap()`, and
    then on `module`. The parameters become new objects, so make the optimizer afterwards.
    """
    from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

    require_module(module, "to_fsdp2")
    try:
        inspect.signature(fully_shard).bind(module, **options)
    except TypeError as error:
        raise UsageError(
            f"to_fsdp2() passes its options to fully_shard(), which {error}."
        ) from None
    chosen = planning.choose(module, units)
    ignored = {id(parameter) for parameter in options.pop("ignored_params", None) or ()}
    _check_parameters(module, ignored)
    shard(module, options.pop("mesh", None))
    originals: dict[planning.Slot, Any] = {
        planning.Slot(owner, name): parameter
        for owner in module.modules()
        for name, parameter in owner._parameters.items()
        if isinstance(parameter, ShardedTensor)
    }
    managed = {slot: p for slot, p in originals.items() if id(p) not in ignored}
    if not managed:
        raise UsageError(f"This {type(module).__name__} has no parameters for FSDP2 to manage.")
    options["mesh"] = _mesh_of(list(managed.values()))
    if ignored:
        options["ignored_params"] = {p for p in originals.values() if id(p) in ignored}
    blocks = _without_shared_parameters(module, chosen)
    blocks.append(module)

    # Call `fully_shard` with meta parameters in place, and give it the real shards afterwards.
    on_meta = {
        id(p): nn.Parameter(torch.empty_like(p, device="meta"), p.requires_grad)
        for p in managed.values()
    }
    for (owner, name, _), parameter in managed.items():
        owner._parameters[name] = on_meta[id(parameter)]
    try:
        for block in blocks:
            fully_shard(block, **options)
    except Exception:
        for (owner, name, _), parameter in managed.items():
            owner._parameters[name] = parameter
        raise
    unwrap(module)
    offloads = isinstance(options.get("offload_policy"), CPUOffloadPolicy)
    converted: dict[int, nn.Parameter] = {}
    for (owner, name, _), parameter in managed.items():
        if id(parameter) not in converted:
            values = parameter.detach().cpu() if offloads else parameter.detach()
            planned: Any = owner._parameters[name]
            converted[id(parameter)] = _as_planned(values, planned, parameter.requires_grad)
            vars(converted[id(parameter)]).update(user_attributes(parameter))
        setattr(owner, name, converted[id(parameter)])
    # FSDP2 picks new parameters up in a hook that runs after a state dict is loaded.
    module.load_state_dict({}, strict=False)
    return module


def _as_planned(values: Any, planned: Any, requires_grad: bool) -> nn.Parameter:
    """The sharded `values` as a DTensor parameter with the mesh and placements of `planned`."""
    mesh, device = planned.device_mesh, values.device
    dtensor = DTensor.from_local(
        values.to_local(), mesh, values.placements, shape=values.shape, stride=values.stride()
    )
    if tuple(dtensor.placements) != tuple(planned.placements):  # set by `shard_placement_fn`
        dtensor = dtensor.redistribute(placements=planned.placements)
    return nn.Parameter(dtensor.to(device), requires_grad)


def _check_parameters(module: nn.Module, ignored: set[int]) -> None:
    for name, parameter in module.named_parameters():
        if is_quantised(parameter):
            raise UnsupportedError(f"{name} is quantised. Train it with shardtensor.wrap().")
        if id(parameter) not in ignored and (not parameter.dim() or not parameter.is_contiguous()):
            raise UnsupportedError(
                f"FSDP2 takes neither scalar nor non-contiguous parameters, and {name} is one. "
                "Pass it in ignored_params, or train with shardtensor.wrap()."
            )


def _mesh_of(parameters: list[ShardedTensor]) -> Any:
    sharding = parameters[0]._store.sharding
    for parameter in parameters:
        store = parameter._store
        is_rows = parameter._window.covers(store.numel, store.dtype) and store.sharding.matches(
            sharding
        )
        if not is_rows or store.sharding.shard_dim != parameter.device_mesh.ndim - 1:
            raise PlacementError(
                f"FSDP2 needs every parameter whole in its own storage, with Shard(0) on the last "
                f"dimension of one mesh, and {store.name} is {store.sharding}. Move the model with "
                "shardtensor.shard(model, mesh) first."
            )
        store.materialize()
    agree(sharding.channel(), "hand over", [parameter._store for parameter in parameters])
    return parameters[0].device_mesh


def _without_shared_parameters(root: nn.Module, chosen: list[nn.Module]) -> list[nn.Module]:
    """The `chosen` modules, innermost first, except those with a parameter tied outside them."""
    owners = {slot: unit for unit, _, slots in planning.assign(root, chosen) for slot in slots}
    blocks, units = [], set(chosen)
    for block in reversed([module for module in root.modules() if module in units]):
        inside = set(block.modules())
        if all(unit in inside for slot, unit in owners.items() if slot.owner in inside):
            blocks.append(block)
    return blocks
