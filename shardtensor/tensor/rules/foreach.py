"""The rule for `_foreach_*` and the fused optimizers: one call on all the local shards.

A *position* is an index into the call's lists. Its *lead* is its first sharded operand, provided
that all its operands are sharded alike. A position with no lead is run by itself. A job is a call
that is queued until all ranks are known to make it: see `tensor/jobs.py`.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from shardtensor import internals, layout
from shardtensor.comm.sections import Section
from shardtensor.deferred import elementwise
from shardtensor.internals import Args, Kwargs, Op
from shardtensor.tensor import digest, norms, private, scope, transfer
from shardtensor.tensor.base import Place, Placed, Sharded, sharded
from shardtensor.tensor.device_numbers import compare_later, wait_for_scale
from shardtensor.tensor.dispatch import rule
from shardtensor.tensor.fallback import gather_and_run
from shardtensor.tensor.jobs import Job
from shardtensor.tensor.operands import (
    by_name,
    digest_of,
    is_device_number,
    name_of,
    replace,
    tensors_in,
    written_names,
)
from shardtensor.tensor.queue import queue_for
from shardtensor.tensor.rules import reduce
from shardtensor.tensor.storage import Storage, write_position

aten = torch.ops.aten

_NOT_ELEMENTWISE = ("_foreach_max", "_foreach_mm", "_foreach_norm", "_foreach_powsum")
_FUSED = ("_fused_adam_", "_fused_adamw_", "_fused_adagrad_", "_fused_sgd_")


def is_foreach(op: Op) -> bool:
    name = name_of(op)
    is_listed = name.startswith("_foreach_") and name not in _NOT_ELEMENTWISE
    return (is_listed or name in _FUSED) and "out" not in written_names(op)


class _Call:
    """A call's arguments, split into lists (`columns`) and those that all positions share."""

    def __init__(self, op: Op, args: Args, kwargs: Kwargs) -> None:
        self.op, self.args, self.kwargs = op, args, kwargs
        self.lists = [i for i, a in enumerate(args) if isinstance(a, list) and a]
        self.columns = [args[i] for i in self.lists]
        self.shared = [a for i, a in enumerate(args) if i not in self.lists] + [*kwargs.values()]
        # A 1-dim tensor of per-position scalars prevents running only some of the positions.
        self.is_divisible = not any(isinstance(a, Tensor) and a.numel() > 1 for a in self.shared)

    @property
    def written(self) -> list[int]:
        arguments, names = internals.schema(self.op).arguments, written_names(self.op)
        return [i for i in self.lists if arguments[i].name in names]

    def args_with(self, columns: Iterable[list[Any]]) -> Args:
        by_index = dict(zip(self.lists, columns, strict=True))
        return tuple(by_index.get(i, a) for i, a in enumerate(self.args))

    def only(self, positions: list[int]) -> "_Call":
        if len(positions) == len(self.columns[0]):
            return self
        columns = ([column[at] for at in positions] for column in self.columns)
        return _Call(self.op, self.args_with(columns), self.kwargs)


@rule("local", where=is_foreach)
def foreach(op: Op, args: Args, kwargs: Kwargs) -> Any:
    written, call = written_names(op), _Call(op, args, kwargs)
    if kwargs.get("found_inf") is not None:
        wait_for_scale(kwargs["found_inf"])
    if len({*map(len, call.columns)}) != 1 or any(isinstance(a, Sharded) for a in call.shared):
        return NotImplemented
    leads: list[Any] = list(map(_lead, zip(*call.columns, strict=True)))
    # Group the positions by mesh, one job each. A position that this rank has a private copy of
    # gets its own job, so that few whole tensors are fetched at a time.
    groups = defaultdict(list)
    for at, lead in enumerate(leads):
        groups[at if lead is None or lead._store.private else lead._store.queue].append(at)
    if (not written and scope.is_computing()) or (len(groups) > 1 and not call.is_divisible):
        return NotImplemented
    results: dict[int, Any] = {}
    for positions in groups.values():
        if leads[positions[0]] is None:
            made = _run_without_lead(op, call.only(positions).args, kwargs)
        else:
            made = _run_local(call.only(positions), [leads[at] for at in positions])
        results.update(zip(positions, made or (), strict=False))
    if written and name_of(op) not in _FUSED:
        _count_writes(args[0])
    return None if written else [results[at] for at in range(len(leads))]


def _run_local(call: _Call, leads: list[Any]) -> list[Sharded]:
    """Run or queue positions that have a lead, and return any new tensors."""
    op, is_write = call.op, bool(written_names(call.op))

    def new_tensors(dtypes: Iterable[torch.dtype]) -> list[Sharded]:
        return [] if is_write else list(map(functools.partial(_new_like, op), leads, dtypes))

    if (queue := queue_for(leads[0]._store, call.args, call.kwargs)) is None:
        parts, histories = _on_shards(call, None)
        _fill(op, results := new_tensors(part.dtype for part in parts or ()), parts, histories)
        return results
    results = new_tensors(_dry_run(call))
    places = [Place(result._store, result._window) for result in results]

    def on_shards(args: Args, kwargs: Kwargs, history: int) -> None:
        _fill(op, places, *_on_shards(_Call(op, args, kwargs), history))

    stores = [t._store for i in call.written for t in call.args[i] if isinstance(t, Sharded)]
    queue.add(Job(op, call.args, call.kwargs, stores, on_shards, results=results, may_wait=False))
    return results


def _on_shards(call: _Call, history: int | None) -> tuple[Any, list[int]]:
    """Run the call on the shards. Return its result, and a hash of each position's operands."""
    op, columns, is_fused = call.op, call.columns, name_of(call.op) in _FUSED
    leads = next(column for column in columns if isinstance(column[0], Placed))
    # A fused optimizer's step counts follow from the earlier calls, so they need no comparing.
    compare_later([call.shared] if is_fused else [call.shared, *columns], leads[0]._store)
    if history is None:
        shared = digest_of([value for value in call.shared if not is_device_number(value)])
        shared ^= digest.of_name(op)
        rows = zip(*map(_digests, columns), strict=True)
        histories = [hash((shared, *row)) for row in rows]
    else:
        histories = [history] * len(leads)
    locals_ = [list(map(_local, column)) for column in columns]
    if call.is_divisible and not is_fused and _has_other_tails(call, locals_[0][0], leads):
        rows = zip(leads, *locals_, strict=True)
        parts = [_with_bits_of_whole(call, operands, lead._store) for lead, *operands in rows]
    else:
        parts = op(*call.args_with(locals_), **call.kwargs)
    last_write = op, write_position()
    for i in call.written:
        for target, change in zip(call.args[i], histories, strict=True):
            if isinstance(target, Placed):
                target._store.digest.add(change + i, last_write)
    return parts, histories


def _dry_run(call: _Call) -> list[Any]:
    """Try each combination of dtypes on tiny samples, so that a queued call raises at once."""

    def kind(value: Any) -> Any:
        return value.dtype if isinstance(value, Tensor) else type(value)

    def sample(value: Tensor) -> Tensor:
        return torch.ones((1,) * bool(value.dim()), dtype=value.dtype, device=value.device)

    rows, dtypes = list(zip(*(map(kind, column) for column in call.columns), strict=True)), {}
    for row, at in dict(zip(rows, itertools.count())).items():
        results = call.op(*replace(Tensor, sample, call.only([at]).args, {})[0], **call.kwargs)
        dtypes[row] = results[0].dtype if results else None
    return [dtypes[row] for row in rows]


@rule("local", aten._foreach_zero_.default)
def zero_each(op: Op, args: Args, kwargs: Kwargs) -> None:
    """Zero the tensors one by one, so that each storage knows that its old values are gone."""
    for tensor in args[0]:
        tensor.zero_()
    _count_writes(args[0])


def _count_writes(tensors: list[Tensor]) -> None:
    """Bump the version counters, as the foreach kernel that our rule replaces would have done."""
    torch.autograd.graph.increment_version(tensors)


@rule("reduce", aten._foreach_norm.Scalar)
def norm_each(op: Op, args: Args, kwargs: Kwargs) -> list[Tensor]:
    arguments = by_name(op, args, kwargs)
    tensors, order, dtype = args[0], arguments["ord"], arguments["dtype"]
    groups = defaultdict(list)
    is_allowed = reduce.may_regroup_sums(tensors[0].dtype) and not scope.is_computing()
    if is_allowed and norms.can_combine(order):
        for position, tensor in enumerate(tensors):
            if _lead((tensor,)) is not None:
                store = tensor._store
                if store.numel and store.sharding.shards > 1 and store.sharding.index is not None:
                    groups[store.sharding.key, store.device, store.dtype].append(position)
    found: dict[int, Tensor] = {}
    for positions in groups.values():
        results = norms.of_each([tensors[position]._store for position in positions], order, dtype)
        found.update(zip(positions, results.unbind(), strict=True))
    return [
        found[position] if position in found else torch.linalg.vector_norm(t, order, dtype=dtype)
        for position, t in enumerate(tensors)
    ]


@rule("reduce", aten._amp_foreach_non_finite_check_and_unscale_.default)
def unscale(op: Op, args: Args, kwargs: Kwargs) -> Any:
    """Unscale gradients. `found_inf` is made equal on all ranks, so all skip the same steps."""
    gradients, found, inverse_scale = args
    wait_for_scale(found)
    parts = [g for g in gradients if isinstance(g, Sharded)]
    if not all(_lead([gradient]) is not None for gradient in parts):
        return NotImplemented
    # First only look for infinities, with a scale of 1. Shards may change only after the all-reduce
    # has shown that every rank is here.
    private.require_same(parts)
    op(list(map(_local, gradients)), found, torch.ones_like(inverse_scale))
    with Section():
        for sharding in {g._store.sharding.ranks: g._store.sharding for g in parts}.values():
            if sharding.index is not None:
                action, own = "look for infinite gradients", found.flatten().clone()
                anywhere, _ = transfer.all_reduce(sharding.channel(), action, (), own, is_max=True)
                found.copy_(anywhere.view_as(found))
        queue_for(parts[0]._store)
        op(list(map(_local, gradients)), torch.zeros_like(found), inverse_scale)
        compare_later([[inverse_scale]], parts[0]._store)
        history = 0 if is_device_number(inverse_scale) else digest_of([inverse_scale])
        for gradient in parts:
            gradient._store.record(op, gradient._window, history)
    return None


def _has_other_tails(call: _Call, sample: Tensor, leads: list[Any]) -> bool:
    """Whether a shard's last elements may round differently. See [Note: the vector tail]."""
    stores = (t._store for t in leads)
    return elementwise.may_round(call.op, sample, call.kwargs) and any(
        elementwise.has_other_tail(store.start, store.stop, store.numel) for store in stores
    )


def _with_bits_of_whole(call: _Call, operands: list[Any], store: Storage) -> Tensor:
    def run(*operands: Any) -> Tensor:
        args = call.args_with([operand] for operand in operands)
        return (call.op(*args, **call.kwargs) or operands)[0]

    row = store.start, store.stop, store.numel
    if elementwise.has_other_tail(*row):
        return elementwise.with_tail_of_whole(run, tuple(operands), {}, *row)
    return run(*operands)


def _digests(column: list[Any]) -> list[int]:
    """Return a hash of each entry of a list argument."""
    return [
        (store := value._store).digest.identity ^ store.digest.value
        if isinstance(value, Sharded)
        else 0
        if is_device_number(value)
        else digest.of_argument(value)
        for value in column
    ]


def _lead(row: Sequence[Any]) -> Sharded | None:
    """Return a position's first operand, if all span their storages and are sharded alike."""
    lead, form = None, None
    for operand in row:
        if isinstance(operand, Sharded):
            store, window = operand._store, operand._window
            is_all = window.numel == store.numel and window.dtype is store.dtype
            if store.whole is not None or window.form is None or not is_all:
                return None
            if lead is None:
                lead, form = operand, (window.form, store.form)
            elif (window.form, store.form) != form:
                return None
        elif isinstance(operand, Tensor) and (lead is None or operand.dim()):
            return None
    return lead


def _local(operand: Any) -> Any:
    if not isinstance(operand, Placed):
        return operand
    local = operand._store.read(can_wait=False)
    return local if operand._window.shape or not local.numel() else local.view(())


def _new_like(op: Op, lead: Any, dtype: torch.dtype) -> Sharded:
    source = lead._store
    store = source.derive(source.cuts, dtype, source.device, digest.of_name(op))
    return sharded(store, layout.compact(lead._window, dtype))


def _fill(op: Op, results: Sequence[Placed], parts: Any, histories: list[int]) -> None:
    for result, local, history in zip(results, parts or (), histories, strict=False):
        store = result._store
        store.record(op, result._window, history, replaces=True)
        store.recut(store.sharding, store.cuts, local if local.dim() else local.view(1))


def _run_without_lead(op: Op, args: Args, kwargs: Kwargs) -> Any:
    """Run one position whose operands are plain, or are not laid out alike."""
    has_gaps = any(isinstance(t, Sharded) and not t._window.dense for t in tensors_in(args))
    if op is aten._foreach_copy_.default or (has_gaps and name_of(op) not in _FUSED):
        # Torch's own kernels also take this slow path for tensors with gaps.
        return internals.run_generic_kernel(op, args, kwargs)
    return gather_and_run(op, args, kwargs)
