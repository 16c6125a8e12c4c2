"""Refusing trainable plain parameters in a sharded model, whose gradients nobody would average."""

import weakref
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from shardtensor import internals
from shardtensor.comm import process, world
from shardtensor.errors import UnsupportedError
from shardtensor.tensor.base import Sharded, Unsharded, sharded_of
from shardtensor.tensor.gradients import is_ranks_own

# The instances of our DDP class. As under DDP, a parameter added to one later is not averaged.
ddp_models = process.owned(weakref.WeakSet[nn.Module]())


def require_averaged(model: Any) -> None:
    """Raise if `model` has such a parameter. Call this once in each outermost forward."""
    if not torch.is_grad_enabled() or internals.in_backward() or world.size() == 1:
        return
    modules = internals.submodules(model)
    plain = [
        p
        for module in modules
        for p in module._parameters.values()
        if not isinstance(p, (Sharded, Unsharded, DTensor))
        if p is not None and p.requires_grad and not is_ranks_own(p)
    ]
    if not plain or any(map(internals.is_torchs_ddp, modules)):
        return
    if any(not set(internals.submodules(ddp)).isdisjoint(modules) for ddp in ddp_models):
        return
    managed = {id(p) for m in modules if internals.is_under_fsdp(m) for p in m.parameters()}
    drifting = {id(p) for p in plain if not nn.parameter.is_lazy(p)} - managed
    sharded = (p for p in map(sharded_of, model.parameters()) if isinstance(p, Sharded))
    if drifting and any(len(p._store.sharding.ranks) > 1 for p in sharded):
        name = next(name for name, p in model.named_parameters() if id(p) in drifting)
        raise UnsupportedError(
            f"{name} is a plain trainable parameter in a sharded model ({len(drifting)} in all). "
            "Nothing would average its gradient, so the ranks' copies would drift apart. If the "
            "ranks are to share it, as a new head, call shardtensor.shard(model) or "
            "shardtensor.wrap(model) after adding it. If each rank is to have its own, as of "
            "experts, pass it to wrap() in ignored_params. If it is not trained, freeze it."
        )
