"""The rule for `cat` and `stack` of tensors whose values are still in a file."""

import math
from typing import Any

import torch

from shardtensor.dispatch import Args, Kwargs, rule
from shardtensor.internals import Op
from shardtensor.layout import Window, chunk_cuts
from shardtensor.ops.operands import by_name, digest_of
from shardtensor.ops.recipes import Joined, Recipe
from shardtensor.tensor import ShardedTensor, sharded

aten = torch.ops.aten

# With more turns than this, reading the parts whole is quicker than reading their runs.
_MOST_ROUNDS = 4096


@rule("fallback", aten.cat.default, aten.stack.default)
def join_unread(op: Op, args: Args, kwargs: Kwargs) -> Any:
    """Loaders merge the tensors of a checkpoint, such as experts. That need not read them."""
    tensors, dim = args[0], by_name(op, args, kwargs)["dim"]
    if not all(
        isinstance(t, ShardedTensor)
        and t._store.is_unplaced
        and t._store.is_deferred
        and t._window.is_row_major
        and t.dtype == t._store.dtype == tensors[0].dtype
        and t.numel()
        for t in tensors
    ):
        return NotImplemented
    shape = op([torch.empty(t.shape, dtype=t.dtype, device="meta") for t in tensors], dim).shape
    window = Window.row_major(shape, tensors[0].dtype)
    rounds = math.prod(shape[: dim % len(shape)])
    if rounds > _MOST_ROUNDS:
        return NotImplemented
    first = tensors[0]._store
    store = first.derive(chunk_cuts(window.numel, 1), window.dtype, first.device, window.key)
    store.record(op, window, digest_of([tensors, dim]), replaces=True)
    runs = [(Recipe.of(t._store), t._window.offset, t.numel() // rounds) for t in tensors]
    store.write(Joined(runs, rounds))
    return sharded(store, window)
