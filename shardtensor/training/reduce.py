"""Averaging a unit's gradients together, while backward goes on."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from shardtensor import internals, transfer
from shardtensor.comm.agreement import agree
from shardtensor.ops import gradients
from shardtensor.storage import Storage
from shardtensor.tensor import ShardedTensor
from shardtensor.training.units import Unit


def average(
    unit: Unit,
    parameters: Sequence[ShardedTensor],
    wholes: Sequence[Tensor | None],
    held_back: Sequence[Tensor | None],
) -> list[Tensor | None]:
    """Start to average whole gradients, and return the shards that they will arrive in.

    A parameter that only some ranks used counts as zero on the others.
    """
    shards = [gradients.allocate(p._store, p._window) for p in parameters]
    used = [a is not None or b is not None for a, b in zip(wholes, held_back, strict=True)]
    unit.schedule.finish_reduction()
    stores = [shard._store for shard in shards]
    replicas = [p._store for p in parameters if p._store.is_resident and p._store.whole is None]
    channel, action = stores[0].sharding.channel(), f"average, for {unit.name},"
    reports = agree(channel, action, stores, used, written=replicas)
    used = [any(column) for column in zip(*reports, strict=True)]

    groups: dict[object, dict[Storage, Tensor]] = defaultdict(dict)
    for parameter, shard, whole, earlier, is_used in zip(
        parameters, shards, wholes, held_back, used, strict=True
    ):
        if is_used:
            store = shard._store
            dtype = parameter._store.compute_dtype or store.dtype
            dtype = (unit.precision.reduce_dtype or dtype) if dtype.is_floating_point else dtype
            if whole is not None and earlier is not None:
                flat = earlier.add_(gradients.flatten(whole, shard._window))
            elif whole is not None:
                flat = gradients.flatten(whole, shard._window)
            else:
                flat = store.allocate(store.numel, dtype).zero_() if earlier is None else earlier
            gradients.mark_reduced(store)
            groups[store.sharding.key, dtype][store] = flat.to(dtype)

    finishes = []
    for group in groups.values():
        finish = transfer.start_average(list(group), list(group.values()), "backward")
        if len(next(iter(group)).sharding.column) > 1:
            finish()  # it has a second round of messages, which all ranks must send in one order
        else:
            finishes.append(finish)

    def arrive() -> None:
        for store in stores:
            store.arrival = None
        while finishes:
            finishes.pop(0)()

    for store in stores:
        store.arrival = arrive
    unit.schedule.reduction = arrive
    return [shard if is_used else None for shard, is_used in zip(shards, used, strict=True)]


def reduce_unit(
    unit: Unit,
    parameters: Sequence[ShardedTensor],
    wholes: Sequence[Tensor | None],
    leaves: Sequence[object],
) -> list[Tensor | None]:
    """The gradients to hand to autograd for a unit's parameters, whose graph nodes are `leaves`."""
    wholes = [g.to_dense() if g is not None and g.layout != torch.strided else g for g in wholes]
    if torch.is_grad_enabled() or any(id(vars(p)) in gradients.unsynced for p in parameters):
        # The hook on each leaf can be differentiated, and can hold a gradient back.
        return [g if g is None else g.to(p.dtype) for p, g in zip(parameters, wholes, strict=True)]
    with internals.without_torch_functions():
        held_back = [
            gradients.take_held_back(vars(p))
            if "_held_back" in vars(p) and internals.will_accumulate(leaf)
            else None
            for p, leaf in zip(parameters, leaves, strict=True)
        ]
        return average(unit, parameters, wholes, held_back)
