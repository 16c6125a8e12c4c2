"""Warning when forward saves functions of its weights for backward.

A saved weight is freed and gathered again, but `w + b @ a` or `w.round()` is saved like any other
tensor. If each block saves one, every rank holds a whole model. Only the first step after `wrap()`
is checked.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardtensor import internals
from shardtensor.comm import world
from shardtensor.comm.trace import warn_on_first_rank
from shardtensor.tensor.base import FromShards
from shardtensor.tensor.functions import facts_of
from shardtensor.training import copies

# Fewer calls or bytes than these take no more memory than the gathered weights do anyway.
_FEWEST_CALLS, _FEWEST_BYTES = 3, 1 << 20


class FunctionWatch:
    """Takes a saved tensor for a function of a weight, if the call computed one of that size."""

    current: "FunctionWatch | None" = None

    def __init__(self) -> None:
        # The weights' names, by the `id` of a call and a number of elements.
        self._names: dict[tuple[int, int], str] = {}
        self._calls: set[int] = set()
        self._memories: dict[int, int] = {}

    def note_result(self, result: Any, func: Callable[..., Any], operands: list[Tensor]) -> None:
        if not (isinstance(result, Tensor) and torch.is_grad_enabled()):
            return
        with internals.without_torch_functions():
            matrices = [t for t in operands if t.dim() > 1]
            weight = next(
                (t for t in matrices if isinstance(t, FromShards) and t.numel() == result.numel()),
                None,
            )
            is_pointwise = any(torch.Tag.pointwise in op.tags for op in facts_of(func).overloads)
            has_activations = not all(isinstance(t, FromShards) for t in matrices)
            if weight is None or copies.marked(result) or (has_activations and not is_pointwise):
                return
            if isinstance(found := copies.marked(weight), copies.WholeCopy):
                call = id(found.holder.users[-1].call)
                self._names.setdefault((call, result.numel()), found.store.name)

    def note_saved(self, tensor: Tensor, call: int) -> None:
        """Call this with torch functions off."""
        if (
            name := self._names.get((call, tensor.numel()))
        ) is None or tensor.layout is not torch.strided:
            return
        self._calls.add(call)
        self._memories[internals.memory_id(tensor)] = tensor.nbytes
        if len(self._calls) >= _FEWEST_CALLS and sum(self._memories.values()) >= _FEWEST_BYTES:
            FunctionWatch.current = None
            warn_on_first_rank(
                f"Forward computes a function of {name} and of other "
                "weights, as merging an adapter, a cast or fake quantisation does. Autograd keeps "
                "each result until backward, whole on every rank, so this takes the memory of "
                "the whole model. Use activation checkpointing on each block, which computes "
                "them again.",
            )


def watch_next_step() -> None:
    if world.size() > 1:
        FunctionWatch.current = FunctionWatch()
