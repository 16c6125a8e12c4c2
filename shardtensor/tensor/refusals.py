"""Parts of torch that cannot work on sharded parameters, and would fail without saying why."""

import sys
from collections.abc import Iterable

import torch
from torch import Tensor

from shardtensor import internals
from shardtensor.comm import callsite
from shardtensor.errors import UnsupportedError

_ZERO = "torch.distributed.optim.zero_redundancy_optimizer"
_NO_ZERO = (
    "ZeroRedundancyOptimizer has one rank step each whole parameter, and here no rank has one. Use "
    "its optimizer_class directly: that state is sharded too."
)


class UnsupportedInGraphError(UnsupportedError, AssertionError):
    """Also an `AssertionError`, which `torch.compile` passes on where it replaces most others."""


def require_no_shards_in_graph(module: torch.nn.Module) -> None:
    """Raise if `module` has sharded parameters. Dynamo traces this under `fullgraph=True`."""
    if _any_is_sharded(module.parameters()):
        _refuse_one_graph(type(module).__name__)


@internals.at_trace_time
def _refuse_one_graph(name: str) -> None:
    raise UnsupportedInGraphError(
        f"{name} has sharded parameters, whose gathers cannot be part of a graph with "
        "fullgraph=True. Leave that option out, or compile each block's own code with it: "
        "`block.forward = torch.compile(block.forward, fullgraph=True)`, in a wrapped model."
    )


def refuse_zero_redundancy(optimizer: torch.optim.Optimizer) -> None:
    kind = getattr(sys.modules.get(_ZERO), "ZeroRedundancyOptimizer", ())
    parameters = (p for group in optimizer.param_groups for p in group["params"])
    if isinstance(optimizer, kind) and _any_is_sharded(parameters):
        raise UnsupportedError(_NO_ZERO)


def refuse_zero_buckets() -> None:
    """Raise if `ZeroRedundancyOptimizer(parameters_as_bucket_view=True)` is setting `.data`."""
    if _ZERO in sys.modules and callsite.find_caller([f"{_ZERO}._build_param_buckets"]):
        raise UnsupportedError(_NO_ZERO)


def _any_is_sharded(parameters: Iterable[Tensor]) -> bool:
    """Recognise `ShardedTensor` by a method, since importing it here would be circular."""
    return any(hasattr(type(parameter), "from_dtensor") for parameter in parameters)
