"""Reusing host memory for gathered units. Fresh pages are slow, and a GPU's allocator does this."""

import weakref
from typing import Any

import torch
from torch import Tensor

from shardtensor import internals
from shardtensor.comm.collectives import Plan
from shardtensor.tensor import transfer

# The unit in use and the one being fetched, and one more for a gap between them.
_SIZE = 3
SMALLEST_POOLED_BYTES: float = 256 << 10
_POOLED = "_shardtensor_pooled"


class SharedByCopies:
    """A deep copy of a model uses the original's, and a pickle has None in its place."""

    def __deepcopy__(self, memo: dict[int, Any]) -> "SharedByCopies":
        return self

    def __reduce__(self) -> tuple[Any, tuple[()]]:
        return type(None), ()


class Pool(SharedByCopies):
    def __init__(self) -> None:
        self._buffers: dict[torch.dtype, list[Tensor]] = {}

    def take(self, plan: Plan) -> Tensor:
        if plan.numel * plan.dtype.itemsize < SMALLEST_POOLED_BYTES:
            return torch.empty(plan.numel, dtype=plan.dtype, device=plan.device)
        buffers = self._buffers.setdefault(plan.dtype, [])
        for memory in buffers:
            if memory.numel() == plan.numel and internals.tensors_on_memory_of(memory) == 1:
                return _alias_of(memory)
        memory = transfer.allocate_for(plan)
        if memory.is_cpu and internals.computes_values():  # `plan` stands for an accelerator
            buffers[:] = [*buffers[1 - _SIZE :], memory]
            return _alias_of(memory)
        return memory

    def clear(self) -> None:
        self._buffers = {}


def with_pooled(buffer: Tensor) -> list[Tensor]:
    """A buffer, and the tensor that a pool has on its memory, if any."""
    pooled = vars(buffer).get(_POOLED, lambda: None)()
    return [buffer] if pooled is None else [buffer, pooled]


def _alias_of(memory: Tensor) -> Tensor:
    """The memory is free again once this, and all its views, have been dropped."""
    vars(alias := memory.detach())[_POOLED] = weakref.ref(memory)
    return alias
