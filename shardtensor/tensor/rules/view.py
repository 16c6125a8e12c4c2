"""The view rule: run the operator on a meta tensor, and apply its layout to the same storage."""

import functools
from typing import Any

import torch
from torch import Tensor

from shardtensor import internals, layout
from shardtensor.comm.agreement import agree
from shardtensor.errors import UnsupportedError
from shardtensor.internals import Args, Kwargs, Op
from shardtensor.layout import Window
from shardtensor.tensor import transfer
from shardtensor.tensor.assign import set_data
from shardtensor.tensor.base import Sharded, rebind, sharded
from shardtensor.tensor.dispatch import rule
from shardtensor.tensor.operands import tensors_in
from shardtensor.tensor.plain import is_placeholder
from shardtensor.tensor.queue import together
from shardtensor.tensor.storage import Storage

aten = torch.ops.aten


def is_view(op: Op) -> bool:
    return op.is_view and op.namespace == "aten"


@rule(
    "view",
    aten._unsafe_view.default,
    aten.unsafe_split,
    aten.unsafe_split_with_sizes,
    where=is_view,
)
def view(op: Op, args: Args, kwargs: Kwargs) -> Any:
    base = args[0]
    if not isinstance(base, Sharded):
        _refuse(op, args)
    if torch.is_inference_mode_enabled() and not base.is_inference():
        # In torch, a view of a non-inference tensor is not an inference tensor either.
        with torch.inference_mode(False):
            return view(op, args, kwargs)
    store, windows = base._store, _windows_after(op, base, args, kwargs)
    if type(windows) is Window:
        return sharded(store, windows)
    return [sharded(store, window) for window in windows]


@rule("view", where=lambda op: torch.Tag.inplace_view in op.tags and op.namespace == "aten")
def change_shape(op: Op, args: Args, kwargs: Kwargs) -> Any:
    tensor = args[0]
    if not isinstance(tensor, Sharded):
        _refuse(op, args)
    store, window = tensor._store, _windows_after(op, tensor, args, kwargs)
    needed = -(-window.end * window.dtype.itemsize // store.dtype.itemsize)
    if window.numel and needed > store.numel:
        with together():
            _grow(store, window, needed, op)
    rebind(tensor, store, window)
    return tensor


@rule("view", aten.set_)
def set_storage(op: Op, args: Args, kwargs: Kwargs) -> Any:
    target = args[0]
    if not isinstance(target, Sharded) and is_placeholder(source := args[1]):
        return op(target, source._store.view(source._window), *args[2:], **kwargs)
    if not isinstance(target, Sharded):
        raise UnsupportedError(
            f"A plain tensor cannot be set_() to {args[1]._store.name}, since no rank has all of "
            "its memory. Assign `.data` instead, or use `.full_tensor()`."
        )
    if op is aten.set_.source_Tensor:
        source = args[1]
    else:
        source = op(torch.empty(0, dtype=target.dtype, device=target.device), *args[1:], **kwargs)
    if source.dtype != target.dtype:
        raise RuntimeError(f"Could not set a tensor of {source.dtype} to one of {target.dtype}.")
    set_data(target, source)
    return target


@rule("view", aten.resize_as_.default)
def resize_as(op: Op, args: Args, kwargs: Kwargs) -> Any:
    return aten.resize_.default(args[0], list(args[1].shape), **kwargs)


@rule("view", aten.is_same_size.default)
def is_same_size(op: Op, args: Args, kwargs: Kwargs) -> bool:
    return args[0].shape == args[1].shape


@rule("view", aten.is_set_to.default)
def is_set_to(op: Op, args: Args, kwargs: Kwargs) -> bool:
    a, b = args
    both = isinstance(a, Sharded) and isinstance(b, Sharded)
    return both and a._store is b._store and a._window == b._window


@rule("view", aten.is_pinned.default)
def is_pinned(op: Op, args: Args, kwargs: Kwargs) -> bool:
    return args[0]._store.is_pinned


@rule("local", aten.record_stream.default)
def record_stream(op: Op, args: Args, kwargs: Kwargs) -> None:
    args[0]._store.local.record_stream(args[1])


def _windows_after(op: Op, tensor: Sharded, args: Args, kwargs: Kwargs) -> Any:
    """Return the `Window` (shape, strides, offset) of each view that `op` makes of `tensor`."""
    rest = []
    for value in args[1:]:
        if isinstance(value, Tensor):
            _refuse(op, args)
        rest.append(tuple(value) if isinstance(value, list) else value)
    nbytes = tensor._store.numel * tensor._store.dtype.itemsize
    return _on_meta(op, tensor._window, nbytes, *rest, **kwargs)


@functools.lru_cache(maxsize=8192)
def _on_meta(op: Op, window: Window, nbytes: int, /, *args: Any, **kwargs: Any) -> Any:
    memory = torch.UntypedStorage(nbytes, device="meta")
    meta = torch.empty(0, dtype=window.dtype, device="meta")
    meta.set_(memory, window.offset, window.shape, window.stride)
    internals.set_lazy_bits(meta, window.conj, window.neg)
    try:
        result = op(meta, *args, **kwargs)
    except AssertionError as error:  # Python meta kernels assert where real ones raise
        raise RuntimeError(str(error)) from None
    return Window.of(result) if isinstance(result, Tensor) else tuple(map(Window.of, result))


def _grow(store: Storage, window: Window, numel: int, op: Op) -> None:
    """Lengthen a storage in place, as `resize_` does, keeping the values that it has."""
    if store.whole is not None:
        raise UnsupportedError(f"{op} cannot grow {store.name} inside gathered(). Do it outside.")
    store.settle(to_write=True)
    old = transfer.fetch_whole(store, op) if store.numel else store.allocate(0)
    if store.queue is not None:
        agree(store.sharding.channel(), "resize", [store])
    shards = store.sharding.shards
    is_everything = window.covers(numel, store.dtype)
    cuts = layout.row_cuts(window, shards) if is_everything else layout.chunk_cuts(numel, shards)
    store.recut(
        store.sharding,
        cuts,
        store.allocate(len(range(*store.sharding.span(cuts, store.sharding.rank)))),
    )
    old_part = old[store.start : store.stop]
    store.local[: len(old_part)] = old_part


def _refuse(op: Op, args: Args) -> None:
    name = next(t for t in tensors_in(args) if isinstance(t, Sharded))._store.name
    raise UnsupportedError(
        f"{op} would make a tensor that shares memory with {name}, and no rank has all of that "
        "memory. Give it `.full_tensor()` instead."
    )
