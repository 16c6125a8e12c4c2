"""`clip_grad_norm_()`: the norm of a whole model, however its parameters are laid out."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate

from shardtensor import internals
from shardtensor.comm import joined, world
from shardtensor.comm.channel import Channel, channel_of
from shardtensor.comm.collectives import Plan
from shardtensor.errors import UsageError
from shardtensor.layout import chunk_cuts
from shardtensor.tensor import norms, transfer
from shardtensor.tensor.base import sharded_of
from shardtensor.tensor.sharded_tensor import ShardedTensor
from shardtensor.tensor.storage import Storage
from shardtensor.training.autograd.gradients import is_deferred


@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2.0
) -> Tensor:
    """Scale gradients so that the whole model's norm is at most `max_norm`, and return that norm.

    All ranks call this, each with the parameters that it has: sharded ones on any meshes, DTensors,
    plain ones, or one pipeline stage. A parameter that several ranks or meshes have with the same
    values and gradient is counted once. If they differ, each is counted. Under `no_sync()`, each
    rank clips its own gradients.
    """
    order = float(norm_type)
    if not norms.can_combine(order):
        raise UsageError(f"norm_type is {norm_type!r}. Use a positive number, or math.inf.")
    listed = [parameters] if isinstance(parameters, Tensor) else list(map(sharded_of, parameters))
    with internals.without_subclass_functions():
        pairs = [(p, g) for p in listed if (g := p.grad) is not None]
    if any(isinstance(p, ShardedTensor) and is_deferred(p) for p, _ in pairs):
        return torch.nn.utils.clip_grad_norm_(listed, max_norm, order)
    # Under `Join`, ranks that have run out of batches must take part in the norm too.
    if (tell := joined.teller(range(world.size()))) is not None:
        tell(_total_norm, listed, order)
    total = _total_norm(listed, order)
    _scale([gradient for _, gradient in pairs], (float(max_norm) / (total + 1e-6)).clamp(max=1.0))
    return total


def _total_norm(parameters: list[Tensor], order: float) -> Tensor:
    with internals.without_subclass_functions():
        pairs = [(p, g) for p in parameters if (g := p.grad) is not None]
        device = _device_of(parameters)
    channel = channel_of(range(world.size())) if world.size() > 1 else None
    parts, stores, candidates = _own_parts(pairs)
    own = _combine(norms.powers(parts, order, device), order)

    most_candidates = len(candidates)
    if channel is not None:
        shared = [store for store in stores if len(store.sharding.ranks) == channel.size]
        action, is_max = f"clip the {order:g}-norm of", order == math.inf
        own, most_candidates = transfer.all_reduce(
            channel, action, shared, own, is_max=is_max, count=len(candidates)
        )
    if most_candidates:
        distinct = _of_distinct(channel, candidates, most_candidates, order, device)
        own = _combine(torch.cat([own[None], distinct]), order)

    dtypes = {gradient.dtype.to_real() for _, gradient in pairs}
    return norms.finish(own, order).to(dtypes.pop() if len(dtypes) == 1 else torch.float32)


class _MaybeReplica(NamedTuple):
    """A local part of a parameter, of which ranks outside its mesh may have a replica."""

    values: Tensor
    gradient: Tensor
    position: int


def _own_parts(
    pairs: list[tuple[Tensor, Tensor]],
) -> tuple[list[Tensor], list[Storage], list[_MaybeReplica]]:
    """Sort this rank's gradients by whether another rank may count them too.

    Returns the local parts that only this rank counts, the storages of the sharded gradients, and
    the parts that may have replicas on other meshes.
    """
    parts: list[Tensor] = []
    stores, candidates, ranks = [], [], world.size()
    for parameter, gradient in pairs:
        if isinstance(gradient, ShardedTensor):
            store, window = gradient._store, gradient._window
            store.materialize()
            stores.append(store)
            if not store.sharding.holds_first_copy:
                continue
            is_all = window.covers(store.numel, store.dtype)
            own = [store.local] if is_all else [store.view(p) for _, p in store.pieces(window)]
            if len(store.sharding.ranks) == ranks:
                parts += own
            else:
                is_sharded = isinstance(parameter, ShardedTensor)
                values = parameter._store.local if is_sharded else parameter  # type: ignore[attr-defined]
                candidates += [_MaybeReplica(values, part, store.start) for part in own]
        elif isinstance(gradient, DTensor):
            placements = [Replicate() if p.is_partial() else p for p in gradient.placements]
            mesh, place = gradient.device_mesh, gradient.device_mesh.get_coordinate()
            local = gradient.redistribute(placements=placements).to_local()
            if not place or any(
                at and p.is_replicate() for at, p in zip(place, placements, strict=True)
            ):
                continue
            if mesh.size() == ranks:
                parts.append(local)
            else:
                position = int(np.ravel_multi_index(tuple(place), mesh.shape))
                candidates.append(_MaybeReplica(parameter.to_local(), local, position))  # type: ignore[attr-defined]
        else:
            candidates.append(_MaybeReplica(parameter, gradient.to_dense(), 0))
    return parts, stores, candidates


def _of_distinct(
    channel: Channel | None,
    candidates: list[_MaybeReplica],
    most: int,
    order: float,
    device: torch.device,
) -> Tensor:
    """The `norms.powers` of all ranks' `candidates`, with zeros for replicas of a lower rank's.

    Replicas are recognised by a fingerprint of their values, gradient and position. `most` is the
    largest number of candidates on any rank.
    """
    own = norms.powers([part.gradient for part in candidates], order, device)
    if channel is None:
        return own
    fingerprints = [
        _fingerprint(p.values) + 3 * _fingerprint(p.gradient) + math.log1p(p.position)
        for p in candidates
    ]
    rows = own.new_zeros(most, own.shape[1] + 1)
    if candidates:
        column = torch.stack([fingerprint.to(device) for fingerprint in fingerprints])[:, None]
        rows[: len(candidates)] = torch.cat([own, column], 1)
    plan = Plan(channel, [chunk_cuts(channel.size, channel.size, rows.numel())], rows.dtype, device)
    table = rows.new_empty(plan.numel)
    plan.gather(table, [rows.flatten()], lambda: "clip gradients")()
    table = table.view(-1, rows.shape[1])
    # The sort is stable, so the replicas of a tensor follow each other in the order of the ranks.
    in_order, order_of = table[:, -1].sort(stable=True)
    ranks, position = order_of // most, torch.arange(len(table), device=device)
    is_first = in_order != in_order.roll(1)
    first = (position * is_first).cummax(0).values
    return table[order_of, :-1] * (ranks == ranks[first])[:, None]


def _fingerprint(tensor: Tensor) -> Tensor:
    """A number that is the same for equal tensors, and hardly ever for others."""
    values = tensor.detach().flatten()
    values = torch.view_as_real(values).flatten() if values.is_complex() else values
    sums = (values[at::7].sum(dtype=torch.float64) * math.sqrt(at + 2) for at in range(7))
    return torch.stack(list(sums)).sum() + math.sqrt(values.numel())


def _combine(powers: Tensor, order: float) -> Tensor:
    powers = torch.cat([powers, powers.new_zeros(1, powers.shape[1])])
    return powers.amax(0) if order == math.inf else powers.sum(0)


def _scale(gradients: list[Tensor], factor: Tensor) -> None:
    kinds: dict[object, list[Tensor]] = {}
    for gradient in gradients:
        if isinstance(gradient, ShardedTensor):
            kind: object = gradient._store.device, gradient._store.sharding.key, gradient.dtype
        else:
            gradient = gradient.to_local() if isinstance(gradient, DTensor) else gradient
            kind = gradient.device, gradient.layout, gradient.dtype
        kinds.setdefault(kind, []).append(gradient)
    for alike in kinds.values():
        torch._foreach_mul_(alike, factor.to(alike[0].device))


def _device_of(parameters: list[Tensor]) -> torch.device:
    """The same kind of device on all ranks, if they have their parameters on the same kinds."""
    devices = (parameter.device for parameter in parameters if not parameter.is_meta)
    return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))
