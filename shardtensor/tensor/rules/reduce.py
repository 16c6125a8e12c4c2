"""The rule for reductions: each rank reduces its pieces, and the ranks exchange the results."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardtensor import layout, rng
from shardtensor.comm import trace, tree
from shardtensor.comm.agreement import ALONE, agree
from shardtensor.comm.tree import Merge
from shardtensor.deferred import evaluate
from shardtensor.internals import Args, Kwargs, Op
from shardtensor.layout import Box, Window
from shardtensor.tensor import building, digest, remote, scope
from shardtensor.tensor.base import Sharded
from shardtensor.tensor.dispatch import rule
from shardtensor.tensor.operands import by_name, digest_of, is_aligned, name_of, part_of
from shardtensor.tensor.reductions import Dims, Reduction, Summary, depends_on_order, reduction_for

aten = torch.ops.aten

# A `Summary` as numpy arrays of the result's shape, followed by a mask of the elements it covers.
_Partial = list[Any]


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
    store, window = tensor._store, tensor._window
    if op in (aten.any.default, aten.all.default) and store.is_unplaced and store.is_deferred:
        return _in_blocks(op, tensor)
    dim = arguments.get("dim")
    # An empty list means every dimension, except to `any` and `all`.
    dims = _dims(None if dim == [] and name_of(op) not in ("any", "all") else dim, window)
    if dims is None or not is_worth_reducing(tensor):
        return NotImplemented
    if depends_on_order(name_of(op)) and not may_regroup_sums(
        arguments.get("dtype") or window.dtype
    ):
        return NotImplemented
    reduction = reduction_for(name_of(op), arguments, window, dims)
    if reduction is None:
        return NotImplemented
    # Run the operator on a tiny sample, to raise its errors and to learn the result dtypes.
    sample = torch.ones(
        [2 if d in dims[:1] else 1 for d in range(len(window.shape))], dtype=window.dtype
    )
    expected = op(sample, *args[1:], **{k: v for k, v in kwargs.items() if k != "correction"})
    call = digest_of([*args[1:], *kwargs.values()])
    merged = _reduce(op, call, tensor, dims, reduction)
    if merged is None:
        return NotImplemented
    examples = expected if isinstance(expected, tuple) else (expected,)
    results = tuple(
        (values if arguments.get("keepdim") else values.squeeze(dims)).to(
            tensor.device, example.dtype
        )
        for values, example in zip(merged, examples, strict=True)
    )
    return results if isinstance(expected, tuple) else results[0]


@rule("reduce", aten._local_scalar_dense.default)
def item(op: Op, args: Args, kwargs: Kwargs) -> Any:
    (tensor,) = args
    if not is_worth_reducing(tensor) or tensor.numel() != 1:
        return NotImplemented
    own = [op(tensor._store.view(piece.window)) for piece in tensor._store.pieces(tensor._window)]
    found = _exchange(op, 0, [tensor], own or None, tree.first_given)
    if found is ALONE:
        return op(_read_alone(op, tensor))
    return found[0] if found else NotImplemented


@rule("reduce", aten.equal.default, aten.allclose.default)
def compare(op: Op, args: Args, kwargs: Kwargs) -> Any:
    pair = args[:2]
    if pair[0].shape != pair[1].shape:
        return False if op is aten.equal.default else NotImplemented
    operands = [t for t in pair if isinstance(t, Sharded)]
    lead = operands[0]
    if not all(map(is_worth_reducing, operands)) or any(t.layout != torch.strided for t in pair):
        return NotImplemented
    store, window = lead._store, lead._window
    if not is_aligned(operands[-1], lead, store.cuts_for(window)):  # type: ignore[arg-type]
        return NotImplemented
    op(*(torch.empty(0, dtype=t.dtype, device=t.device) for t in pair), *args[2:], **kwargs)
    operands[-1]._store.materialize()  # also on a rank that has nothing to compare
    own = all(
        op(*(part_of(t, window.shape, box) for t in pair), *args[2:], **kwargs)
        for box, _ in store.pieces(window)
    )
    # Each rank compares only part of a plain operand, so check that all ranks have the same one.
    plain = [digest.of_values(t) for t in pair if not isinstance(t, Sharded)]
    call = digest_of([plain, *args[2:], *kwargs.values()])
    verdict = _exchange(op, call, operands, own, operator.and_)
    if verdict is ALONE:
        return op(
            *(_read_alone(op, t) if isinstance(t, Sharded) else t for t in pair),
            *args[2:],
            **kwargs,
        )
    return NotImplemented if verdict is None else verdict


@rng.caching_whole_draws()
def _in_blocks(op: Op, tensor: Sharded) -> Any:
    """Run `any` or `all` block by block, so that `trunc_normal_` does not fill a placeholder."""
    store, block = tensor._store, evaluate.BLOCK
    if not tensor._window.covers(store.numel, store.dtype) or not store.numel:
        return NotImplemented
    memory = store.allocate(block)
    runs = ((memory[: store.numel - at], at) for at in range(0, store.numel, block))
    return op(torch.stack([op(evaluate.fill_range(store.contents, *run)) for run in runs]))


def may_regroup_sums(dtype: torch.dtype) -> bool:
    """Whether a sum may be computed in parts. In `init()`, floats need single-process bits."""
    return not (building.now.ranks and (dtype.is_floating_point or dtype.is_complex))


def is_worth_reducing(tensor: Sharded) -> bool:
    store, window = tensor._store, tensor._window
    return (
        window.numel > 0
        and store.sharding.index is not None
        and not store.is_resident
        and store.cuts_for(window) is not None
        and not scope.is_computing()
    )


def _reduce(op: Op, call: int, tensor: Sharded, dims: Dims, reduction: Reduction) -> Summary | None:
    """Reduce `tensor` across the ranks. Return None if they asked for different reductions."""
    result_shape = [1 if d in dims else size for d, size in enumerate(tensor.shape)]

    def spread(box: Box, piece: Tensor) -> _Partial:
        at = tuple(slice(None) if d in dims else span for d, span in enumerate(box))
        parts = [*map(_widen, reduction.summarise(piece, box))]
        parts.append(torch.ones_like(parts[0], dtype=torch.bool))
        totals = [part.new_zeros(result_shape) for part in parts]
        for total, part in zip(totals, parts, strict=True):
            total[at] = part
        return [total.numpy() for total in totals]

    def merge(low: _Partial, high: _Partial) -> _Partial:
        (*a, in_a), (*b, in_b) = (map(torch.from_numpy, side) for side in (low, high))
        merged = zip(reduction.merge(tuple(a), tuple(b)), a, b, strict=True)
        totals = (torch.where(in_a & in_b, both, x.where(in_a, y)) for both, x, y in merged)
        return [total.numpy() for total in (*totals, in_a | in_b)]

    def of_part(part: Tensor, start: int) -> _Partial | None:
        size, new_size = store.dtype.itemsize, tensor.itemsize
        span = (at * size // new_size for at in (start, start + len(part)))
        pieces = layout.pieces(tensor._window, *span)
        partials = [spread(box, layout.view_in(piece, part, start)) for box, piece in pieces]
        return functools.reduce(merge, partials) if partials else None

    store = tensor._store
    found = _exchange(op, call, [tensor], of_part(store.local, store.start), merge)
    if found is ALONE:  # merge the same parts in the same order, to get the same bits
        parts = remote.parts_of_ranks(store, op)
        found = tree.fold([part and of_part(*part) for part in parts], _skipping_none(merge))
    if found is None:
        return None
    if found[0].size > 1:
        trace.record("reduce", op, tensor._store.name, found[0].size * tensor.itemsize)
    return reduction.finish(tuple(map(torch.from_numpy, found[:-1])))


def _exchange(op: Op, call: int, tensors: Sequence[Sharded], own: Any, merge: Merge) -> Any:
    """Merge the `own` values of the ranks that hold the first replica.

    Returns `ALONE` if the other ranks have not come, and None if their calls differ.
    """
    sharding = tensors[0]._store.sharding
    call = hash((digest.of_name(op), call, *(t._window.key for t in tensors)))

    def merge_answers(low: tuple[int, Any], high: tuple[int, Any]) -> tuple[int | None, Any]:
        if not low[0] == high[0] == call:
            return None, None
        return call, _skipping_none(merge)(low[1], high[1])

    is_read, stores = remote.is_read(), [t._store for t in tensors]
    if is_read and any(store.private is not None for store in stores):
        return ALONE
    channel = sharding.channel(is_for_reading=is_read)
    answer = call, own if sharding.holds_first_copy or channel.is_fake else None
    found = agree(
        channel, "read", stores, answer, merge=merge_answers, can_wait=True, is_read=is_read
    )
    return ALONE if found is ALONE else found[1]


def _skipping_none(merge: Merge) -> Merge:
    """Extend `merge` to ranks that have no partial result, and give None."""
    return lambda a, b: tree.first_given(a, b) if a is None or b is None else merge(a, b)


def _read_alone(op: Op, tensor: Sharded) -> Tensor:
    return layout.view_in(tensor._window, remote.whole(tensor._store, op))


def _widen(values: Tensor) -> Tensor:
    return values.to("cpu", torch.float64 if values.is_floating_point() else values.dtype)


def _dims(dim: Any, window: Window) -> Dims | None:
    ndim = len(window.shape)
    listed = range(ndim) if dim is None else [dim] if isinstance(dim, int) else dim
    if not listed or not all(-ndim <= d < ndim for d in listed):
        return None
    return tuple(sorted(d % ndim for d in listed))
