"""Converting a sharded tensor to a whole tensor, to its local part, or to and from DTensor."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardtensor import internals, layout
from shardtensor.comm.agreement import agree
from shardtensor.comm.sharding import resolve
from shardtensor.errors import PlacementError, UsageError
from shardtensor.layout import Window
from shardtensor.tensor import digest, engine, gradients, transfer
from shardtensor.tensor.base import Sharded, sharded, sharded_dim
from shardtensor.tensor.queue import together
from shardtensor.tensor.storage import Storage

_conversions = itertools.count()


def full_tensor(tensor: Sharded) -> Tensor:
    buffer, start = transfer.fetch(tensor._store, [tensor._window], "full_tensor()", explicit=True)
    with internals.without_torch_functions():
        values = layout.view_in(tensor._window, buffer, start).detach()
        is_shared = tensor._store.is_resident or tensor._store.private is not None
        if is_shared or values.untyped_storage().nbytes() != values.nbytes:
            values = values.clone()
        return engine.current.link(tensor, values)


def to_local(tensor: Sharded) -> Tensor:
    tensor._store.expose()
    with internals.without_torch_functions():
        if tensor.requires_grad and torch.is_grad_enabled():
            return _Local.apply(tensor)
        return local_part(tensor)


def to_dtensor(tensor: Any, placements: Sequence[Any] | None) -> Any:
    store, own = tensor._store, tensor.placements
    if placements is not None and (
        len(placements) != len(own) or any(placement.is_partial() for placement in placements)
    ):
        raise PlacementError(
            f"to_dtensor() got {placements!r}. Give Shard(dim) or Replicate() for each of the "
            f"mesh's {len(own)} dimension(s)."
        )
    result = DTensor.from_local(
        tensor.to_local(), tensor.device_mesh, own, shape=tensor.shape, stride=tensor.stride()
    )
    if placements is None or tuple(placements) == own:
        return result
    if store.sharding.index is not None:
        agree(store.sharding.channel(), "redistribute", [store])
    return result.redistribute(placements=placements)


@together()
def from_dtensor(dtensor: Any) -> Any:
    if not isinstance(dtensor, DTensor):
        raise UsageError(
            f"from_dtensor() takes a DTensor, not {type(dtensor).__name__}. For a plain tensor, "
            "use shardtensor.shard()."
        )
    sharding = resolve(dtensor.device_mesh, dtensor.placements, dtensor.device)
    with internals.outside_user_modes():
        local, shape = dtensor.to_local().detach(), dtensor.shape
        window = Window.row_major(shape, dtensor.dtype)
        identity = hash((digest.of_name("from_dtensor"), next(_conversions)))
        store = Storage.for_window(window, sharding, local.device, identity)
        if sharding.index is None:
            local = local.new_empty(0)
        if local.is_meta or not local.is_contiguous() or local.numel() != store.stop - store.start:
            raise PlacementError(
                "The local part of this DTensor is not a contiguous chunk of rows in real memory, "
                "so it cannot be shared. Use `.contiguous()` first."
            )
        store.recut(store.sharding, store.cuts, local.view(-1))
        store.expose()
    with torch.no_grad():
        return sharded(store, window).requires_grad_(dtensor.requires_grad and dtensor.is_leaf)


def local_part(tensor: Sharded) -> Tensor:
    store, window = tensor._store, tensor._window
    if store.sharding.index is None:
        return store.allocate(0, window.dtype)
    if tensor._is_param and store.cuts_for(window) and not window.covers(store.numel, store.dtype):
        # A parameter that is a view of another may not be in even chunks. Return the piece that
        # this rank happens to hold.
        pieces = store.pieces(window)
        if len(pieces) < 2:
            return (
                store.view(pieces[0].window).detach() if pieces else store.allocate(0, window.dtype)
            )
    box = [slice(0, size) for size in window.shape]
    if (dim := sharded_dim(tensor)) is not None:
        cuts = layout.chunk_cuts(window.shape[dim], store.sharding.shards)
        box[dim] = slice(*cuts.span(store.sharding.index))
    return store.view(window.select(tuple(box))).detach()


class _Local(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Sharded) -> Tensor:
        ctx.place = tensor._store, tensor._window
        return local_part(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        result = gradients.allocate(*ctx.place)
        with internals.outside_user_modes():
            local_part(result).copy_(gradient)
        return result
