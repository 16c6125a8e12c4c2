"""Norms of sharded storages, computed on their device with one collective for many."""

import collections
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from shardtensor.comm import tree
from shardtensor.comm.agreement import ALONE
from shardtensor.tensor import remote, transfer
from shardtensor.tensor.storage import Storage


def can_combine(order: float) -> bool:
    return order > 0


def powers(parts: Sequence[Tensor], order: float, device: torch.device) -> Tensor:
    """Return each part's norm to the power `order`, for the ranks to combine and then `finish`.

    For the maximum norm, return the norm and a flag for NaN, since a max all-reduce may drop NaNs.
    """
    by_kind: dict[object, list[int]] = collections.defaultdict(list)
    for at, part in enumerate(parts):
        by_kind[(part.is_cpu, part.dtype) if part.numel() else None].append(at)
    norms: list[Tensor] = [torch.zeros((), dtype=torch.float64, device=device)] * len(parts)
    for kind, positions in by_kind.items():
        if kind is not None:
            chosen = [parts[at] for at in positions]
            # Half-precision partial results would be rounded twice.
            wide = torch.float32 if chosen[0].itemsize < 4 else None
            stacked = torch.stack(torch._foreach_norm(chosen, order, wide)).to(
                device, torch.float64
            )
            if len(positions) == len(parts):
                return _as_powers(stacked, order)
            for at, norm in zip(positions, stacked.unbind(), strict=True):
                norms[at] = norm
    return _as_powers(
        torch.stack(norms) if norms else torch.zeros(0, device=device).double(), order
    )


def finish(combined: Tensor, order: float) -> Tensor:
    if order == math.inf:
        return combined[..., 0].masked_fill(combined[..., 1] > 0, math.nan)
    return combined[..., 0] ** (1 / order)


def of_each(stores: Sequence[Storage], order: float, dtype: torch.dtype | None) -> Tensor:
    """The norms of storages of one sharding, device and dtype."""
    first, is_max, is_read = stores[0], order == math.inf, remote.is_read()
    own = powers([store.local for store in stores], order, first.device)
    if not first.sharding.holds_first_copy:
        own.zero_()
    channel, action = first.sharding.channel(is_for_reading=is_read), f"take the {order:g}-norm of"
    found = ALONE
    if not (is_read and any(store.private is not None for store in stores)):
        found = transfer.all_reduce(channel, action, stores, own, is_max=is_max, is_read=is_read)
    total = (
        torch.stack([_combine_alone(store, order) for store in stores])
        if found is ALONE
        else found[0]
    )
    return finish(total, order).to((dtype or first.dtype).to_real())


def _combine_alone(store: Storage, order: float) -> Tensor:
    """Combine all ranks' parts on this rank alone, in the order that gives the same bits."""
    parts = remote.parts_of_ranks(store, f"a {order:g}-norm")
    own = powers([store.allocate(0) if p is None else p[0] for p in parts], order, store.device)
    return tree.fold(list(own), torch.maximum if order == math.inf else torch.add)


def _as_powers(norms: Tensor, order: float) -> Tensor:
    if order == math.inf:
        return torch.stack([norms.nan_to_num(0, math.inf), norms.isnan().double()], -1)
    return (norms**order)[:, None]
