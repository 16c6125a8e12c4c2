"""`materialize()`: filling a lazy model, or another build of it that has any layout."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar, overload

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardtensor import internals, layout
from shardtensor.construct import ties
from shardtensor.construct.arguments import stages_of
from shardtensor.construct.filling import fill
from shardtensor.construct.names import named_tensors
from shardtensor.construct.placements import local_boxes, reshard_fsdp
from shardtensor.construct.ties import UNCHANGED
from shardtensor.deferred import evaluate
from shardtensor.errors import MismatchError, UnsupportedError, UsageError
from shardtensor.layout import Box, Window
from shardtensor.tensor import digest, pages, private, queue, transfer
from shardtensor.tensor.base import sharded_of
from shardtensor.tensor.sharded_tensor import ShardedTensor

T = TypeVar("T", nn.Module, Tensor)
M = TypeVar("M", bound=nn.Module | Sequence[nn.Module])


class _Target(NamedTuple):
    name: str
    tensor: Any
    # Each box (block) of the whole tensor that this rank holds, with its place in local memory.
    boxes: Sequence[tuple[Box, Any]]


@overload
def materialize(source: T, *, into: None = None) -> T: ...
@overload
def materialize(source: nn.Module, *, into: M) -> M: ...
def materialize(source: Any, *, into: Any = None) -> Any:
    """Allocate and fill the parameters that `init(lazy=True)` has left without memory.

    Without `into`, nothing is sent between the ranks.

    With `into`, `source` stays as it is. Its values are written to that model, or list of pipeline
    stages, which is returned. It may be on the meta device, and have DTensors in any layout.
    Tensors are matched by name. Each rank computes its own values, except for parameters that
    `source` has already filled. Those are fetched from the other ranks, so all ranks must then call
    this.
    """
    if not isinstance(source, nn.Module if into is not None else nn.Module | Tensor):
        wanted = "a module" + " or a tensor" * (into is None)
        raise UsageError(f"materialize() takes {wanted}, not {type(source).__name__}.")
    if into is not None:
        _fill_stages(source, stages_of(into, "into"))
        return into
    tensors = map(sharded_of, source.parameters()) if isinstance(source, nn.Module) else [source]
    stores = dict.fromkeys(tensor._store for tensor in tensors if isinstance(tensor, ShardedTensor))
    fill([store for store in stores if store.sharding.index is not None])
    return source


@queue.together()
def _fill_stages(source: nn.Module, stages: list[nn.Module]) -> None:
    sharded_by_fsdp = reshard_fsdp(stages)
    values = {name: sharded_of(tensor) for name, tensor in named_tensors(source)}
    with torch.no_grad():
        targets = _pair(values, stages)
        every = [target for group in targets.values() for target in group]
        memories = ties.preserve(values, {target.name: target.tensor for target in every})
    mesh = next((t.tensor.device_mesh for t in every if isinstance(t.tensor, DTensor)), None)
    offloaded = {id(p) for module in sharded_by_fsdp for p in internals.offloaded_by_fsdp(module)}

    # In the source's order, which is the same on ranks that hold different stages.
    for tensor in {id(tensor): tensor for tensor in values.values()}.values():
        outputs = []
        for target in targets.get(id(tensor), ()):
            on = target.tensor.device_mesh if isinstance(target.tensor, DTensor) else mesh
            device = on.device_type if on else tensor.device
            device = "cpu" if id(target.tensor) in offloaded else device
            outputs += _outputs(target, device, tensor, memories.get(id(target.tensor)))
        _copy_boxes(tensor, outputs)


def _pair(values: dict[str, Tensor], stages: list[nn.Module]) -> dict[int, list[_Target]]:
    """The targets of each source tensor, by its `id`. Checks them all before any is changed."""
    targets: dict[int, list[_Target]] = {}
    seen: dict[int, str] = {}
    for name, tensor in (pair for stage in stages for pair in named_tensors(stage)):
        tensor, value = sharded_of(tensor), values.get(name)
        if value is None:
            raise MismatchError(
                f"{name} has no counterpart in the source. Build both from the same code, and keep "
                f"the names of the layers in a pipeline stage, as a ModuleDict does. {UNCHANGED}"
            )
        if tensor is value or (nn.parameter.is_lazy(tensor) and nn.parameter.is_lazy(value)):
            continue
        _check(name, tensor, value)
        if id(tensor) not in seen:
            targets.setdefault(id(value), []).append(_Target(name, tensor, _boxes(name, tensor)))
        elif not ties.are_tied(value, values[seen[id(tensor)]]):
            raise ties.other_ties(name, seen[id(tensor)])
        seen.setdefault(id(tensor), name)
    return targets


def _check(name: str, tensor: Tensor, value: Tensor) -> None:
    shapes = ["none yet" if nn.parameter.is_lazy(t) else tuple(t.shape) for t in (tensor, value)]
    if shapes[0] != shapes[1]:
        raise MismatchError(
            f"{name} has shape {shapes[0]} in the model and {shapes[1]} in the source. Build both "
            f"from the same code; a rank's own part of a tensor must be a DTensor. {UNCHANGED}"
        )
    if value.is_meta:
        raise UsageError(
            f"The source's {name} is on the meta device, and has no values. Build the source under "
            f"shardtensor.init(lazy=True) instead. {UNCHANGED}"
        )
    if isinstance(value, ShardedTensor) and value._store.is_materialized:
        value._store.sharding.require_member(name)
    for side in (value, tensor.to_local() if isinstance(tensor, DTensor) else tensor):
        is_known = isinstance(side, ShardedTensor) or internals.is_plain(side)
        if not is_known or side.layout != torch.strided:
            raise UnsupportedError(
                f"{name} is a {type(side).__name__} with layout {side.layout}. Values can go from "
                f"plain and sharded tensors to those and to DTensors only. {UNCHANGED}"
            )


def _boxes(name: str, tensor: Tensor) -> Sequence[tuple[Box, Any]]:
    if isinstance(tensor, DTensor):
        return local_boxes(name, tensor)
    if not isinstance(tensor, ShardedTensor):
        everything = tuple(slice(0, size) for size in tensor.shape)
        return [(everything, everything)]
    if tensor._store.cuts_for(tensor._window) is None:
        raise UnsupportedError(f"{name} cannot be filled inside gathered(). {UNCHANGED}")
    return tensor._store.pieces(tensor._window)


def _outputs(
    target: _Target, device: Any, source: Tensor, shared: ties.SharedMemory | None
) -> list[tuple[Box, Tensor]]:
    """Give a target memory if it has none. Returns each of its boxes with where it goes."""
    name, tensor, boxes = target
    with internals.outside_user_modes():
        if isinstance(tensor, ShardedTensor):
            source_digest = source._store.digest.value if isinstance(source, ShardedTensor) else 0
            change = hash((digest.of_text(name), source_digest))
            private.before_loading(tensor._store, tensor._window)
            tensor._store.record("materialize()", tensor._window, change, replaces=True)
            tensor._store.materialize()
            return [(box, tensor._store.view(piece)) for box, piece in boxes]
        local = tensor.to_local() if isinstance(tensor, DTensor) else tensor
        if local.is_meta:
            local = (
                shared.under(Window.of(local), device)
                if shared
                else pages.populate(torch.empty_like(local, device=device))
            )
            internals.give_memory(tensor, local)
        return [(box, local.detach()[place]) for box, place in boxes]


def _copy_boxes(source: Tensor, outputs: list[tuple[Box, Tensor]]) -> None:
    with internals.outside_user_modes():
        if not isinstance(source, ShardedTensor):
            for box, out in outputs:
                out.copy_(source[box])
            return
        store, windows = source._store, [source._window.select(box) for box, _ in outputs]
        if not store.is_materialized and store.private is None:
            for window, (_, out) in zip(windows, outputs, strict=True):
                evaluate.fill_window(store.contents, window, out)
        elif windows or store.sharding.index is not None:
            # A rank that needs none of the tensor must still send its shard to those that do.
            wanted = windows or [Window.flat(0, 0, store.dtype)]
            buffer, start = transfer.fetch(store, wanted, "materialize()", explicit=True)
            for window, (_, out) in zip(windows, outputs, strict=True):
                out.copy_(layout.view_in(window, buffer, start))
