"""Which ranks hold a tensor of any layout, and which boxes (blocks) of a DTensor this one has."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Shard

from shardtensor import internals
from shardtensor.comm import world
from shardtensor.comm.sharding import members_of
from shardtensor.comm.world import Ranks
from shardtensor.errors import PlacementError
from shardtensor.layout import Box, chunk_cuts
from shardtensor.tensor import quantised, scope
from shardtensor.tensor.sharded_tensor import ShardedTensor


def reshard_fsdp(stages: Sequence[nn.Module]) -> list[Any]:
    """Reshard and return FSDP2's modules, which may still hold whole parameters after forward."""
    from torch.distributed.fsdp import FSDPModule

    modules = [m for stage in stages for m in stage.modules() if isinstance(m, FSDPModule)]
    for module in modules:
        module.reshard()
    return modules


def is_distributed(value: Any) -> bool:
    return isinstance(value, ShardedTensor | DTensor)


def mesh_of(value: Any) -> Ranks:
    """The ranks that hold a value together."""
    if isinstance(value, ShardedTensor):
        return value._store.sharding.ranks
    if quantised.is_wrapper(value):
        return mesh_of(next(quantised.inner_tensors(value))[1])
    if isinstance(value, DTensor):
        return world.in_order(members_of(value.device_mesh))
    return world.compress([world.rank()])


def part_of(whole: Tensor, *, like: Tensor) -> Tensor:
    """Shard `whole`, which every rank has, in the layout of `like`. Nothing is sent."""
    with scope.editing():  # or inside a forward the result would be plain
        result = torch.empty_like(like, dtype=whole.dtype, requires_grad=False)
        if not isinstance(result, DTensor):
            return result.copy_(whole)
    for box, place in local_boxes("a tensor", result):
        result.to_local()[place] = whole[box]
    return result


def local_boxes(name: str, tensor: DTensor) -> list[tuple[Box, Box]]:
    """The boxes of the whole tensor that this rank holds, each with its local slices."""
    for placement in tensor.placements:
        if not (placement.is_replicate() or type(placement) in (Shard, internals.StridedShard)):
            raise PlacementError(
                f"{name} is placed as {placement!r}, whose ranks do not hold plain parts of its "
                "values. Use Shard(dim) or Replicate()."
            )
    place, local = tensor.device_mesh.get_coordinate(), tensor.to_local()
    if place is None:
        return []
    runs = []
    for dim, size in enumerate(tensor.shape):
        splits = [
            (getattr(p, "split_factor", 1), ranks, at)
            for p, ranks, at in zip(tensor.placements, tensor.device_mesh.shape, place, strict=True)
            if not p.is_replicate() and p.dim % tensor.dim() == dim  # type: ignore[attr-defined]
        ]
        # The two orders differ only for uneven sizes. `distribute_tensor` uses the second.
        candidates = (_indices(size, order) for order in (_in_order_of_use(splits), splits))
        indices = next((c for c in candidates if len(c) == local.shape[dim]), None)
        if indices is None:
            raise PlacementError(
                f"The local part of {name} has shape {tuple(local.shape)}, which is not what "
                f"{tensor.placements} gives a tensor of shape {tuple(tensor.shape)}. Cut it as "
                "torch.chunk does."
            )
        runs.append(_runs(indices))
    return [tuple(zip(*box, strict=True)) or ((), ()) for box in itertools.product(*runs)]


def _in_order_of_use(splits: list[tuple[int, int, int]]) -> list[tuple[int, int, int]]:
    """Sort the splits of a dimension, each (split factor, ranks, index), as they were applied.

    FSDP2 splits what tensor parallelism has already split, although its mesh dimension comes first.
    Its split factor says so: that is the number of parts that there were before.
    """
    order: list[tuple[int, int, int]] = []
    for factor, ranks, at in reversed(splits):
        parts = [math.prod(split[1] for split in order[:n]) for n in range(len(order) + 1)]
        if factor in parts:
            order.insert(parts.index(factor), (1, ranks, at))
        else:  # a packed weight, of which each rank has a part of each piece
            order.insert(0, (factor, ranks, at))
    return order


def _indices(size: int, splits: Sequence[tuple[int, int, int]]) -> Any:
    indices = np.arange(size)
    for factor, ranks, at in splits:
        pieces = (_chunk(indices, factor, piece) for piece in range(factor))
        indices = np.concatenate([_chunk(piece, ranks, at) for piece in pieces])
    return indices


def _chunk(indices: Any, count: int, at: int) -> Any:
    return indices[slice(*chunk_cuts(len(indices), count).span(at))]


def _runs(indices: Any) -> list[tuple[slice, slice]]:
    edges = [0, *(np.flatnonzero(np.diff(indices) != 1) + 1).tolist(), len(indices)]
    return [
        (slice(int(indices[start]), int(indices[stop - 1]) + 1), slice(start, stop))
        for start, stop in itertools.pairwise(edges)
        if start < stop
    ]
