"""The rule for `cat` and `stack` of tensors that have no memory and no mesh yet."""

from typing import Any

import torch

from shardtensor import layout
from shardtensor.deferred import writes
from shardtensor.internals import Args, Kwargs, Op
from shardtensor.layout import Window
from shardtensor.tensor.base import Sharded, sharded
from shardtensor.tensor.dispatch import rule
from shardtensor.tensor.operands import by_name, digest_of, empty_plain

aten = torch.ops.aten


@rule("fallback", aten.cat.default, aten.stack.default)
def join_unread(op: Op, args: Args, kwargs: Kwargs) -> Any:
    """Log the copies without reading, as when a loader merges a checkpoint's experts."""
    tensors, dim = args[0], by_name(op, args, kwargs)["dim"]
    if not all(
        isinstance(t, Sharded) and t._store.is_unplaced and t._store.is_deferred and t.numel()
        for t in tensors
    ):
        return NotImplemented
    result = op([empty_plain(t, "meta") for t in tensors], dim)
    first, window = tensors[0]._store, Window.of(result)
    store = first.derive(layout.chunk_cuts(window.numel, 1), window.dtype, first.device, window.key)
    store.record(op, window, digest_of([tensors, dim]), replaces=True)
    is_cat = op is aten.cat.default
    places = result.split([t.shape[dim] for t in tensors], dim) if is_cat else result.unbind(dim)
    for place, t in zip(places, tensors, strict=True):
        store.write(writes.Copy(Window.of(place), writes.View(t._store.contents, t._window)))
    return sharded(store, window)
