"""Reusing host memory for gathered weights, since fresh pages are slow. GPU allocators cache."""

import weakref
from typing import Any

import torch
from torch import Tensor

from shardtensor import internals
from shardtensor.comm.collectives import Plan
from shardtensor.tensor import transfer

# Buffers for the unit (one module's weights) in use, for the prefetched one, and a spare.
_SIZE = 3
SMALLEST_POOLED_BYTES: float = 256 << 10
_POOLED = "_shardtensor_pooled"


class SharedByCopies:
    """A deep copy of a model shares this object with the original. A pickle stores None instead."""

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
        # `shardtensor plan` computes no values and models an accelerator, so it pools nothing.
        if memory.is_cpu and internals.computes_values():
            buffers[:] = [*buffers[1 - _SIZE :], memory]
            return _alias_of(memory)
        return memory

    def clear(self) -> None:
        self._buffers = {}


def with_pooled(buffer: Tensor) -> list[Tensor]:
    """A buffer and, if it came from a pool, the pool's own tensor on the same memory."""
    pooled = vars(buffer).get(_POOLED, lambda: None)()
    return [buffer] if pooled is None else [buffer, pooled]


def _alias_of(memory: Tensor) -> Tensor:
    """An alias to hand out. The pool reuses the memory once the alias and its views are gone."""
    vars(alias := memory.detach())[_POOLED] = weakref.ref(memory)
    return alias
