"""`full_tensor()` and `to_local()`: a sharded tensor as a plain whole, or as a plain part."""

from typing import Any

import torch
from torch import Tensor

from shardtensor import internals, layout
from shardtensor.layout import Box
from shardtensor.tensor import gradients, transfer
from shardtensor.tensor.sharded_tensor import ShardedTensor, sharded_dim


def full_tensor(tensor: ShardedTensor) -> Tensor:
    buffer, start = transfer.fetch(tensor._store, [tensor._window], "full_tensor()", explicit=True)
    with internals.without_torch_functions():
        values = layout.lay(tensor._window, buffer, start).detach()
        if tensor._store.is_resident or values.untyped_storage().nbytes() != values.nbytes:
            values = values.clone()
        return gradients.stand_in(tensor, values)


def to_local(tensor: ShardedTensor) -> Tensor:
    with internals.without_torch_functions():
        if tensor.requires_grad and torch.is_grad_enabled():
            return _Local.apply(tensor)
        return local_part(tensor)


def local_box(tensor: ShardedTensor) -> Box:
    """The box that this rank holds of a tensor that has a DTensor's layout."""
    sharding, shape = tensor._store.sharding, tensor.shape
    box, dim = [slice(0, size) for size in shape], sharded_dim(tensor)
    if dim is not None:
        index = sharding.require_member(tensor._store.name)
        box[dim] = slice(*layout.chunk_cuts(shape[dim], sharding.shards).span(index))
    return tuple(box)


def local_part(tensor: ShardedTensor) -> Tensor:
    store, window = tensor._store, tensor._window
    if store.sharding.index is None:
        return store.allocate(0, window.dtype)
    if tensor._is_param and store.cuts_for(window) and not window.covers(store.numel, store.dtype):
        # A parameter that is a view of another has what it has, even if not in even chunks.
        pieces = store.pieces(window)
        if len(pieces) < 2:
            return (
                store.view(pieces[0].window).detach() if pieces else store.allocate(0, window.dtype)
            )
    return store.view(window.select(local_box(tensor))).detach()


class _Local(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: ShardedTensor) -> Tensor:
        ctx.place = tensor._store, tensor._window
        return local_part(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        result = gradients.allocate(*ctx.place)
        with internals.outside_user_modes():
            local_part(result).copy_(gradient)
        return result
