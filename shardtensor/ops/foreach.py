"""The rule for `_foreach_*` and the fused optimizers: one call on all the local parts."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from shardtensor import digest, internals, layout
from shardtensor.comm import callsite
from shardtensor.comm.agreement import agree
from shardtensor.dispatch import Args, Kwargs, rule
from shardtensor.internals import Op
from shardtensor.ops import reduce
from shardtensor.ops.fallback import gather_and_run
from shardtensor.ops.operands import by_name, digest_of, name_of, written_names
from shardtensor.tensor import ShardedTensor, sharded

aten = torch.ops.aten

_NOT_ELEMENTWISE = ("_foreach_max", "_foreach_mm", "_foreach_norm", "_foreach_powsum")
_FUSED = ("_fused_adam_", "_fused_adamw_", "_fused_adagrad_", "_fused_sgd_")


def is_foreach(op: Op) -> bool:
    name = name_of(op)
    is_listed = name.startswith("_foreach_") and name not in _NOT_ELEMENTWISE
    return (is_listed or name in _FUSED) and "out" not in written_names(op)


@rule("local", where=is_foreach)
def foreach(op: Op, args: Args, kwargs: Kwargs) -> Any:
    written = written_names(op)
    count = len(args[0]) if isinstance(args[0], list) else len(args[1])
    lists = [i for i, a in enumerate(args) if isinstance(a, list) and a]
    shared = [a for i, a in enumerate(args) if i not in lists] + list(kwargs.values())
    if any(len(args[i]) != count for i in lists) or any(
        isinstance(a, ShardedTensor) for a in shared
    ):
        return NotImplemented
    # A 1-dim tensor holds a scalar for each position, and cannot be split up with the lists.
    is_divisible = not any(isinstance(a, Tensor) and a.numel() > 1 for a in shared)
    rows = [[args[i][position] for i in lists] for position in range(count)]
    leads = list(map(_lead, rows))
    local = [position for position, lead in enumerate(leads) if lead is not None]
    if (not written and callsite.is_computing()) or (len(local) < count and not is_divisible):
        return NotImplemented

    def call_with(chosen: list[list[Any]]) -> Args:
        columns = dict(zip(lists, zip(*chosen, strict=True), strict=True))
        return tuple(list(columns[i]) if i in columns else a for i, a in enumerate(args))

    results: list[Any] = [None] * count
    if local:
        history = digest_of(shared)
        histories = [hash((history, digest_of(rows[position]))) for position in local]
        parts = op(*call_with([list(map(_local, rows[position])) for position in local]), **kwargs)
        names = [argument.name for argument in internals.schema(op).arguments]
        changed = [column for column, i in enumerate(lists) if names[i] in written]
        for n, position in enumerate(local):
            for column in changed:
                if isinstance(target := rows[position][column], ShardedTensor):
                    target._store.record(op, target._window, histories[n])
            if not written:
                results[position] = _wrap(op, leads[position], parts[n], histories[n])
    for position in range(count):
        if leads[position] is None:
            result = _run_alone(op, call_with([rows[position]]), kwargs)
            results[position] = result and result[0]
    return None if written else results


@rule("local", aten._foreach_zero_.default)
def zero_each(op: Op, args: Args, kwargs: Kwargs) -> None:
    """One by one, so that each storage knows that its old values are gone."""
    for tensor in args[0]:
        tensor.zero_()


@rule("reduce", aten._foreach_norm.Scalar)
def norm_each(op: Op, args: Args, kwargs: Kwargs) -> list[Tensor]:
    arguments = by_name(op, args, kwargs)
    tensors, order, dtype = args[0], arguments["ord"], arguments["dtype"]
    groups = defaultdict(list)
    for position, tensor in enumerate(tensors):
        if isinstance(tensor, ShardedTensor) and tensor.dim() and reduce.is_worth_reducing(tensor):
            dims = tuple(range(tensor.dim()))
            if reduction := reduce.plan("norm", arguments, tensor._window, dims):
                groups[tensor._store.sharding.key].append((position, (tensor, dims, reduction)))
    norms = {}
    for members in groups.values():
        merged = reduce.reduce_together(op, digest_of([order, dtype]), [job for _, job in members])
        for (position, (tensor, _, _)), (norm,) in zip(members, merged or (), strict=False):
            norms[position] = norm.reshape(()).to(tensor.device, dtype or tensor.dtype)
    return [
        norms[position] if position in norms else torch.linalg.vector_norm(t, order, dtype=dtype)
        for position, t in enumerate(tensors)
    ]


@rule("reduce", aten._amp_foreach_non_finite_check_and_unscale_.default)
def unscale(op: Op, args: Args, kwargs: Kwargs) -> Any:
    """`GradScaler` skips a step if it finds an infinity, so all ranks must find the same."""
    gradients, found, inverse_scale = args
    parts = [g for g in gradients if isinstance(g, ShardedTensor)]
    if not all(_lead([gradient]) is not None for gradient in parts):
        return NotImplemented
    op(list(map(_local, gradients)), found, inverse_scale)
    history = digest_of([inverse_scale])
    for gradient in parts:
        gradient._store.record(op, gradient._window, history)
    shardings = {g._store.sharding.ranks: g._store.sharding for g in parts}
    for sharding in shardings.values():
        if sharding.index is not None:
            found.fill_(
                max(agree(sharding.channel(), "look for infinite gradients", (), found.item()))
            )
    return None


def _lead(row: list[Any]) -> ShardedTensor | None:
    """The first operand of a position, if all of them are whole storages that are cut alike."""
    lead = None
    for operand in row:
        if isinstance(operand, ShardedTensor):
            store, window = operand._store, operand._window
            if store.whole is not None or not window.covers(store.numel, store.dtype):
                return None
            if lead is None:
                lead = operand
            elif not (
                store.cuts == lead._store.cuts
                and (window.shape, window.stride) == (lead._window.shape, lead._window.stride)
                and store.sharding.matches(lead._store.sharding)
            ):
                return None
        elif isinstance(operand, Tensor) and (operand.dim() or lead is None):
            return None
    return lead


def _local(operand: Any) -> Any:
    if not isinstance(operand, ShardedTensor):
        return operand
    local = operand._store.local
    return local.view(()) if not operand._window.shape and len(local) else local


def _wrap(op: Op, lead: Any, local: Tensor, history: int) -> ShardedTensor:
    window = layout.compact(lead._window, local.dtype)
    source, flat = lead._store, local if local.dim() else local.view(1)
    store = source.derive(source.cuts, local.dtype, source.device, digest.of_name(op), flat)
    store.record(op, window, history, replaces=True)
    return sharded(store, window)


def _run_alone(op: Op, args: Args, kwargs: Kwargs) -> Any:
    """One position whose operands are plain, or are not laid out alike."""
    if op is aten._foreach_copy_.default:
        args[0][0].copy_(args[1][0])
        return None
    return gather_and_run(op, args, kwargs)
