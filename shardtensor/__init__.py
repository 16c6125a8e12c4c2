"""Sharded PyTorch parameters that behave exactly like whole ones."""

import importlib
from typing import TYPE_CHECKING, Any

from shardtensor import old_pickles as _old_pickles  # noqa: F401
from shardtensor.checkpoint import async_save, load, save
from shardtensor.comm.trace import on_gather, trace
from shardtensor.construct.gathered import full_state_dict, gathered
from shardtensor.construct.init import init
from shardtensor.construct.materialize import materialize
from shardtensor.construct.shard import shard
from shardtensor.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    DivergenceError,
    GatherError,
    GatherWarning,
    MismatchError,
    PlacementError,
    RankLostError,
    RankTimeoutError,
    ShardError,
    UnsupportedError,
    UsageError,
)
from shardtensor.interop.ddp import DistributedDataParallel
from shardtensor.interop.fsdp2 import to_fsdp2
from shardtensor.optim.clip import clip_grad_norm_
from shardtensor.optim.owned.optimizer import WholeTensorOptimizer
from shardtensor.tensor.sharded_tensor import ShardedTensor
from shardtensor.training.autograd.no_sync import no_sync
from shardtensor.training.summary import summary
from shardtensor.training.wrap import unwrap, wrap

if TYPE_CHECKING:
    from shardtensor import hf as hf
    from shardtensor import lightning as lightning

__version__ = "0.4.0"

__all__ = [
    "CheckpointError",
    "CheckpointNotFoundError",
    "DistributedDataParallel",
    "DivergenceError",
    "GatherError",
    "GatherWarning",
    "MismatchError",
    "PlacementError",
    "RankLostError",
    "RankTimeoutError",
    "ShardError",
    "ShardedTensor",
    "UnsupportedError",
    "UsageError",
    "WholeTensorOptimizer",
    "async_save",
    "clip_grad_norm_",
    "full_state_dict",
    "gathered",
    "init",
    "load",
    "materialize",
    "no_sync",
    "on_gather",
    "save",
    "shard",
    "summary",
    "to_fsdp2",
    "trace",
    "unwrap",
    "wrap",
]


def __getattr__(name: str) -> Any:
    if name in ("hf", "lightning"):  # these import optional libraries, so only on demand
        return importlib.import_module(f"shardtensor.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
