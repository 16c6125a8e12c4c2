"""The rules for indexing: each rank writes the elements it holds, and a read gathers only rows."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardtensor import layout
from shardtensor.deferred import evaluate
from shardtensor.deferred.writes import Scatter
from shardtensor.internals import Args, Kwargs, Op
from shardtensor.layout import Window
from shardtensor.tensor import scope, transfer
from shardtensor.tensor.base import Place, Sharded
from shardtensor.tensor.dispatch import rule
from shardtensor.tensor.fallback import read_values
from shardtensor.tensor.jobs import Job
from shardtensor.tensor.operands import by_name, digest_of, name_of, replace, tensors_in
from shardtensor.tensor.queue import queue_for

aten = torch.ops.aten

# Beyond this many separate runs of rows, one gather of everything is quicker.
_MOST_RUNS = 512

Select = Callable[[Tensor], Tensor]


@rule(
    "local",
    aten.index_put_.default,
    aten._index_put_impl_.default,
    aten.index_fill_.int_Scalar,
    aten.index_fill_.int_Tensor,
    aten.index_copy_.default,
    aten.index_add_.default,
    aten.scatter_.src,
    aten.scatter_.value,
    aten.scatter_add_.default,
    aten.masked_scatter_.default,
    aten.put_.default,
)
def write_at(op: Op, args: Args, kwargs: Kwargs) -> Any:
    """Compute the storage offsets that an indexed write hits, and write those in this shard."""
    target = args[0]
    if not isinstance(target, Sharded):
        return NotImplemented
    store, window = target._store, target._window
    others = tensors_in(args[1:])
    if store.cuts_for(window) is None or window.dtype != store.dtype or not window.shape:
        return NotImplemented
    if any(isinstance(t, Sharded) and t._store is store for t in others):
        return NotImplemented
    arguments = by_name(op, args, kwargs)
    if arguments.get("alpha", 1) != 1:  # the kernels differ in whether they round the product
        return NotImplemented
    if _is_masked_fill(op, arguments):
        (mask,), value = args[1:3]
        mask = mask.to(store.device) if mask.is_cpu else mask  # as indexing does by itself
        return target.masked_fill_(mask[(..., *[None] * (target.dim() - mask.dim()))], value)

    args, kwargs = replace(
        Sharded, lambda t: t if t is target else read_values(t, op), args, kwargs
    )
    history = digest_of([*args, *kwargs.values()], skip=target)
    arguments = by_name(op, args, kwargs)
    try:
        addresses, values, accumulate = _resolve(op, arguments, window, store.device)
        # Check that `index_put_` supports this dtype. It supports fewer than some operators here.
        values.new_zeros(1).index_put_((addresses.new_zeros(1),), values.new_zeros(1), accumulate)
    except (RuntimeError, IndexError):
        return NotImplemented  # the real operator raises the real error
    # Kernels differ in the order and precision with which they write repeated indices, so leave
    # those to the real operator.
    is_rounded = values.is_floating_point() or values.is_complex()
    order_matters = is_rounded if accumulate else any(values.stride())
    if order_matters and _has_repeats(op, arguments, addresses):
        return NotImplemented

    def on_shards(given: Args, *_: object) -> None:
        _, addresses, values = given
        can_wait = store.can_log_write_from(addresses, values)
        store.record(op, window, history)
        write = Scatter(addresses, values.clone() if can_wait else values, accumulate)
        store.write(write, can_wait=can_wait)

    def on_whole(flat: Tensor, addresses: Tensor, values: Tensor) -> None:
        evaluate.apply(Scatter(addresses, values, accumulate), flat, 0)

    given = Place.of_all(store), addresses, values
    if (queue := queue_for(store, args)) is None:
        on_shards(given)
    else:
        operand_digest = hash((history, window.key))
        queue.add(Job(op, given, {}, [store], on_shards, on_whole, operand_digest=operand_digest))
    return target


def _is_masked_fill(op: Op, arguments: Kwargs) -> bool:
    if "indices" not in arguments or arguments["accumulate"] or len(arguments["indices"]) != 1:
        return False
    target, (mask,), value = arguments["self"], arguments["indices"], arguments["values"]
    fits = mask is not None and mask.shape == target.shape[: mask.dim()]
    return fits and mask.dtype == torch.bool and not value.dim() and value.dtype == target.dtype


def _resolve(
    op: Op, a: Kwargs, window: Window, device: torch.device
) -> tuple[Tensor, Tensor, bool]:
    """Return the offsets that a call writes to, a value for each, and whether they accumulate."""
    name = name_of(op)
    values = next(a[key] for key in ("values", "value", "source", "src") if key in a)
    if not isinstance(values, Tensor):
        values = torch.empty((), dtype=window.dtype, device=device).fill_(values)
    if values.dtype != window.dtype:
        raise RuntimeError("mismatched dtypes")
    select: Select
    if "indices" in a:
        select = functools.partial(aten.index.Tensor, indices=a["indices"])
    elif name.startswith("index_"):
        index = a["index"] % window.shape[a["dim"]] if _wraps(name, a, window) else a["index"]
        select = functools.partial(torch.index_select, dim=a["dim"], index=index)
    elif name.startswith("scatter_"):
        select = functools.partial(torch.gather, dim=a["dim"], index=a["index"])
        values = values[tuple(map(slice, a["index"].shape))] if values.dim() else values
    elif name == "put_":
        select = functools.partial(torch.take, index=a["index"])
        values = values.reshape(a["index"].shape)
    else:
        select = functools.partial(torch.masked_select, mask=a["mask"].expand(window.shape))

    addresses: Any = window.offset
    for d, (size, step) in enumerate(zip(window.shape, window.stride, strict=True)):
        along = (torch.arange(size, device=device) * step).view(
            -1, *[1] * (len(window.shape) - d - 1)
        )
        addresses = addresses + select(along.expand(window.shape))
    if name == "masked_scatter_":
        values = values.flatten()[: len(addresses)]
    if "indices" not in a and "value" not in a and values.shape != addresses.shape:
        raise RuntimeError("mismatched shapes")
    return (
        addresses,
        values.to(device).expand(addresses.shape),
        "add" in name or bool(a.get("accumulate")),
    )


def _has_repeats(op: Op, a: Kwargs, addresses: Tensor) -> bool:
    """Whether any element is written twice. For entire rows, their first elements suffice."""
    dims = indexed = a["self"].dim()
    if "indices" in a:
        masks = torch.bool, torch.uint8
        indexed = sum(i.dim() if i is not None and i.dtype in masks else 1 for i in a["indices"])
    elif name_of(op).startswith("index_"):
        indexed = a["dim"] % dims + 1
    firsts = addresses
    for d in range(indexed - dims, 0):
        firsts = firsts.narrow(d, 0, min(firsts.shape[d], 1))
    return op is not aten.masked_scatter_.default and len(firsts.unique()) < firsts.numel()


def _wraps(name: str, a: Kwargs, window: Window) -> bool:
    """Whether negative indices are allowed here, and all indices are in range."""
    size = window.shape[a["dim"]]
    return name == "index_fill_" and bool(((a["index"] >= -size) & (a["index"] < size)).all())


@rule("rows", aten.index.Tensor, aten.index_select.default, aten.embedding.default)
def read_rows(op: Op, args: Args, kwargs: Kwargs) -> Any:
    source = args[0]
    if any(isinstance(t, Sharded) for t in tensors_in(args[1:])):
        return NotImplemented
    store, window = source._store, source._window
    if store.is_resident or not window.numel or window.conj or window.neg or scope.is_computing():
        return NotImplemented
    if op is aten.index.Tensor:
        dim, index = next((d, index) for d, index in enumerate(args[1]) if index is not None)
    else:
        dim, index = (0, args[1]) if op is aten.embedding.default else args[1:3]
    if not -len(window.shape) <= dim < len(window.shape) or not index.numel():
        return NotImplemented
    size = window.shape[dim]
    if index.dtype in (torch.bool, torch.uint8):
        index = index.nonzero()[:, 0] if index.dim() else index.new_zeros(0)
    rows = (index.flatten().long() % size).unique().tolist()
    starts = [row for i, row in enumerate(rows) if i == 0 or rows[i - 1] != row - 1]
    stops = [row + 1 for i, row in enumerate(rows) if i == len(rows) - 1 or rows[i + 1] != row + 1]
    if not 0 < len(starts) <= _MOST_RUNS:
        return NotImplemented
    box = [slice(0, size) for size in window.shape]
    wanted = []
    for start, stop in zip(starts, stops, strict=True):
        box[dim] = slice(start, stop)
        wanted.append(window.select(tuple(box)))
    buffer, first = transfer.fetch(store, wanted, op, span=[window])
    return op(layout.view_in(window, buffer, first), *args[1:], **kwargs)
