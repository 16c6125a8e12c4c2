"""The rule for reductions: each rank reduces its pieces, and the ranks exchange the results."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardtensor import digest
from shardtensor.comm import callsite, trace
from shardtensor.comm.agreement import agree
from shardtensor.dispatch import Args, Kwargs, rule
from shardtensor.internals import Op
from shardtensor.layout import Box, Window
from shardtensor.ops.operands import by_name, digest_of, is_aligned, name_of, part_of
from shardtensor.ops.reductions import Dims, Reduction, Summary, depends_on_order, reduction_for
from shardtensor.storage import Storage
from shardtensor.tensor import ShardedTensor

aten = torch.ops.aten


@rule(
    "reduce",
    *(
        aten.sum.default,
        aten.sum.dim_IntList,
        aten.nansum.default,
        aten.mean.default,
        aten.mean.dim,
    ),
    *(aten.max.default, aten.max.dim, aten.amax.default, aten.argmax.default),
    *(aten.min.default, aten.min.dim, aten.amin.default, aten.argmin.default, aten.aminmax.default),
    *(aten.any.default, aten.any.dim, aten.any.dims, aten.all.default, aten.all.dim, aten.all.dims),
    *(aten.var.correction, aten.std.correction, aten.var_mean.correction, aten.std_mean.correction),
    *(aten.linalg_vector_norm.default, aten.norm.Scalar, aten.norm.ScalarOpt_dim),
    *(aten.count_nonzero.default, aten.count_nonzero.dim_IntList),
)
def reduce(op: Op, args: Args, kwargs: Kwargs) -> Any:
    tensor, arguments = args[0], by_name(op, args, kwargs)
    window = tensor._window
    dim = arguments.get("dim")
    # An empty list means every dimension, except to `any` and `all`.
    dims = _dims(None if dim == [] and name_of(op) not in ("any", "all") else dim, window)
    if dims is None or not is_worth_reducing(tensor):
        return NotImplemented
    reduction = plan(name_of(op), arguments, window, dims)
    if reduction is None:
        return NotImplemented
    # The stand-in raises what the real call would, and shows the dtypes of the results.
    stand_in = torch.ones(
        [2 if d in dims[:1] else 1 for d in range(len(window.shape))], dtype=window.dtype
    )
    expected = op(stand_in, *args[1:], **{k: v for k, v in kwargs.items() if k != "correction"})
    call = digest_of([*args[1:], *kwargs.values()])
    merged = reduce_together(op, call, [(tensor, dims, reduction)])
    if merged is None:
        return NotImplemented
    examples = expected if isinstance(expected, tuple) else (expected,)
    results = tuple(
        (values if arguments.get("keepdim") else values.squeeze(dims)).to(
            tensor.device, example.dtype
        )
        for values, example in zip(merged[0], examples, strict=True)
    )
    return results if isinstance(expected, tuple) else results[0]


@rule("reduce", aten._local_scalar_dense.default)
def item(op: Op, args: Args, kwargs: Kwargs) -> Any:
    (tensor,) = args
    if not is_worth_reducing(tensor) or tensor.numel() != 1:
        return NotImplemented
    own = [op(tensor._store.view(piece.window)) for piece in tensor._store.pieces(tensor._window)]
    values = _exchange(op, 0, [tensor], own)
    return next((found[0] for found in values or () if found), NotImplemented)


@rule("reduce", aten.equal.default, aten.allclose.default)
def compare(op: Op, args: Args, kwargs: Kwargs) -> Any:
    pair = args[:2]
    if pair[0].shape != pair[1].shape:
        return False if op is aten.equal.default else NotImplemented
    operands = [t for t in pair if isinstance(t, ShardedTensor)]
    lead = operands[0]
    if not all(map(is_worth_reducing, operands)) or any(t.layout != torch.strided for t in pair):
        return NotImplemented
    store, window = lead._store, lead._window
    if not is_aligned(operands[-1], lead, store.cuts_for(window)):  # type: ignore[arg-type]
        return NotImplemented
    op(*(torch.empty(0, dtype=t.dtype, device=t.device) for t in pair), *args[2:], **kwargs)
    own = all(
        op(*(part_of(t, window.shape, box) for t in pair), *args[2:], **kwargs)
        for box, _ in store.pieces(window)
    )
    # Each rank sees only its part of a plain operand, so all of it must be the same everywhere.
    plain = [digest.of_values(t, exact=True) for t in pair if not isinstance(t, ShardedTensor)]
    verdicts = _exchange(op, digest_of([plain, *args[2:], *kwargs.values()]), operands, own)
    return NotImplemented if verdicts is None else all(verdicts)


def plan(name: str, arguments: Kwargs, window: Window, dims: Dims) -> Reduction | None:
    """`reduction_for`, except that what a constructor computes has the bits of one process."""
    if Storage.building_on and depends_on_order(name, arguments.get("dtype") or window.dtype):
        return None
    return reduction_for(name, arguments, window, dims)


def is_worth_reducing(tensor: ShardedTensor) -> bool:
    store, window = tensor._store, tensor._window
    return (
        window.numel > 0
        and store.sharding.index is not None
        and not store.is_resident
        and store.cuts_for(window) is not None
        and not callsite.is_computing()
    )


def reduce_together(
    op: Op, call: int, jobs: Sequence[tuple[ShardedTensor, Dims, Reduction]]
) -> list[Summary] | None:
    """Do reductions on one sharding in one exchange. None if the ranks asked for different ones."""
    own = [
        [
            (
                box,
                [
                    _widen(part).numpy()
                    for part in reduction.summarise(tensor._store.view(piece), box)
                ],
            )
            for box, piece in tensor._store.pieces(tensor._window)
        ]
        for tensor, _, reduction in jobs
    ]
    shares = _exchange(op, call, [tensor for tensor, _, _ in jobs], own)
    # Under the fake process group every rank echoes this one, which may hold nothing.
    if shares is None or not all(map(any, zip(*shares, strict=True))):
        return None
    results = []
    for (tensor, dims, reduction), *by_rank in zip(jobs, *shares, strict=True):
        parts = [
            (box, tuple(map(torch.from_numpy, arrays)))
            for share in by_rank
            for box, arrays in share
        ]
        merged = _merge(parts, reduction, tensor.shape, dims)
        if merged[0].numel() > 1:
            trace.record("reduce", op, tensor._store.name, merged[0].numel() * tensor.itemsize)
        results.append(reduction.finish(merged))
    return results


def _exchange(op: Op, call: int, tensors: Sequence[ShardedTensor], own: Any) -> list[Any] | None:
    """What each rank of this row found, or None if they did not all make the same call."""
    sharding = tensors[0]._store.sharding
    call = hash((digest.of_name(op), call, *(t._window.key for t in tensors)))
    answers = agree(sharding.channel(), "read", [t._store for t in tensors], (call, own))
    if any(theirs != call for theirs, _ in answers):
        return None
    return [answers[sharding.ranks.index(rank)][1] for rank in sharding.row]


def _merge(
    parts: list[tuple[Box, Summary]], reduction: Reduction, shape: torch.Size, dims: Dims
) -> Summary:
    if len(dims) == len(shape):
        return functools.reduce(reduction.merge, (summary for _, summary in parts))
    kept = [1 if d in dims else size for d, size in enumerate(shape)]
    totals = tuple(part.new_zeros(kept) for part in parts[0][1])
    seen = torch.zeros(kept, dtype=torch.bool, device="cpu")
    for box, summary in parts:
        at = tuple(slice(None) if d in dims else span for d, span in enumerate(box))
        merged = reduction.merge(tuple(total[at] for total in totals), summary)
        for total, both, alone in zip(totals, merged, summary, strict=True):
            total[at] = torch.where(seen[at], both, alone)
        seen[at] = True
    return totals


def _widen(values: Tensor) -> Tensor:
    return values.to("cpu", torch.float64 if values.is_floating_point() else values.dtype)


def _dims(dim: Any, window: Window) -> Dims | None:
    ndim = len(window.shape)
    listed = range(ndim) if dim is None else [dim] if isinstance(dim, int) else dim
    if not listed or not all(-ndim <= d < ndim for d in listed):
        return None
    return tuple(sorted(d % ndim for d in listed))
