"""The rule for `_foreach_*` and the fused optimizers: one call on all the local parts."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import repeat
from typing import Any

import torch
from torch import Tensor

from shardtensor import internals, layout
from shardtensor.comm import callsite
from shardtensor.comm.sections import Section
from shardtensor.deferred import elementwise
from shardtensor.internals import Args, Kwargs, Op
from shardtensor.tensor import digest, norms, private, scope, transfer
from shardtensor.tensor.base import Place, Placed, Sharded, sharded
from shardtensor.tensor.dispatch import rule
from shardtensor.tensor.fallback import gather_and_run
from shardtensor.tensor.jobs import Job
from shardtensor.tensor.operands import (
    by_name,
    digest_of,
    is_device_number,
    name_of,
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


@rule("local", where=is_foreach)
def foreach(op: Op, args: Args, kwargs: Kwargs) -> Any:
    written = written_names(op)
    if kwargs.get("found_inf") is not None:
        _wait_for_scale(kwargs["found_inf"])
    count = len(args[0]) if isinstance(args[0], list) else len(args[1])
    lists = [i for i, a in enumerate(args) if isinstance(a, list) and a]
    shared = [a for i, a in enumerate(args) if i not in lists] + list(kwargs.values())
    if any(len(args[i]) != count for i in lists) or any(isinstance(a, Sharded) for a in shared):
        return NotImplemented
    # A 1-dim tensor holds a scalar for each position, and cannot be split up with the lists.
    is_divisible = not any(isinstance(a, Tensor) and a.numel() > 1 for a in shared)
    columns = [args[i] for i in lists]
    leads: list[Any] = list(map(_lead, zip(*columns, strict=True)))
    local = [position for position, lead in enumerate(leads) if lead is not None]
    if (not written and scope.is_computing()) or (len(local) < count and not is_divisible):
        return NotImplemented

    def call_with(chosen: list[list[Any]]) -> Args:
        by_index = dict(zip(lists, chosen, strict=True))
        return tuple(by_index.get(i, a) for i, a in enumerate(args))

    results: list[Any] = [None] * count
    by_queue = _by_queue(leads, local)
    if len(by_queue) > 1 and not is_divisible:
        return NotImplemented
    for positions in by_queue:
        chosen = (
            columns if len(positions) == count else [[c[p] for p in positions] for c in columns]
        )
        made = _run_local(op, call_with(chosen), kwargs, lists, [leads[p] for p in positions])
        for position, result in zip(positions, made, strict=False):
            results[position] = result
    for position in range(count) if len(local) < count else ():
        if leads[position] is None:
            result = _run_apart(op, call_with([[args[i][position]] for i in lists]), kwargs)
            results[position] = result and result[0]
    if written and name_of(op) not in _FUSED:
        _count_writes(args[0])
    return None if written else results


def _by_queue(leads: list[Any], local: list[int]) -> list[list[int]]:
    """The positions that make one job. A private copy is apart, so that it fetches little."""
    groups = defaultdict(list)
    for position in local:
        store = leads[position]._store
        groups[store.queue if store.private is None else position].append(position)
    return list(groups.values())


def _run_local(op: Op, args: Args, kwargs: Kwargs, lists: list[int], leads: list[Any]) -> list[Any]:
    """Run or queue the positions that have a lead, and return any new tensors."""
    written, names = written_names(op), [a.name for a in internals.schema(op).arguments]
    targets = [i for i in lists if names[i] in written]
    if (queue := queue_for(leads[0]._store, args, kwargs)) is None:
        parts, histories = _on_shards(op, args, kwargs, lists, targets, None)
        results = (
            [] if written else list(map(_new_like, repeat(op), leads, [p.dtype for p in parts]))
        )
        _fill(op, results, parts, histories)
        return results
    dtypes = _rehearse(op, args, kwargs, lists)
    results = [] if written else list(map(_new_like, repeat(op), leads, dtypes))
    places = [Place(result._store, result._window) for result in results]

    def on_shards(args: Args, kwargs: Kwargs, history: int) -> None:
        _fill(op, places, *_on_shards(op, args, kwargs, lists, targets, history))

    stores = [t._store for i in targets for t in args[i] if isinstance(t, Sharded)]
    queue.add(Job(op, args, kwargs, stores, on_shards, results=results, may_wait=False))
    return results


def _on_shards(
    op: Op, args: Args, kwargs: Kwargs, lists: list[int], targets: list[int], history: int | None
) -> tuple[Any, list[int]]:
    """One call on the local parts. Returns its result, and a digest for each position."""
    columns = [args[i] for i in lists]
    shared = [a for i, a in enumerate(args) if i not in lists] + list(kwargs.values())
    first = next(column for column in columns if isinstance(column[0], Placed))
    # The step counts of a fused optimizer follow from the rest.
    _compare_later([*shared, *(() if name_of(op) in _FUSED else columns)], first[0]._store)
    if history is None:
        history = hash(
            (digest_of([v for v in shared if not is_device_number(v)]), digest.of_name(op))
        )
        histories = [hash((history, *row)) for row in zip(*map(_digests, columns), strict=True)]
    else:
        histories = [history] * len(first)

    def call_with(chosen: list[list[Any]]) -> Args:
        by_index = dict(zip(lists, chosen, strict=True))
        return tuple(by_index.get(i, a) for i, a in enumerate(args))

    locals_ = [list(map(_local, column)) for column in columns]
    is_divisible = not any(isinstance(a, Tensor) and a.numel() > 1 for a in shared)
    if (
        is_divisible
        and name_of(op) not in _FUSED
        and _has_other_tails(op, locals_[0][0], first, kwargs)
    ):
        parts = [
            _with_bits_of_whole(op, call_with, kwargs, operands, lead._store)
            for lead, *operands in zip(first, *locals_, strict=True)
        ]
    else:
        parts = op(*call_with(locals_), **kwargs)
    last_write = op, write_position()
    for i in targets:
        for target, change in zip(args[i], histories, strict=True):
            if isinstance(target, Placed):
                target._store.digest.add(change + i, last_write)
    return parts, histories


def _rehearse(op: Op, args: Args, kwargs: Kwargs, lists: list[int]) -> list[torch.dtype]:
    """Try each combination of dtypes on tiny samples, so that a queued call raises at once."""
    kinds = [
        [
            v._window.dtype if isinstance(v, Sharded) else getattr(v, "dtype", type(v))
            for v in args[i]
        ]
        for i in lists
    ]
    rows = list(zip(*kinds, strict=True))

    def sample(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        return torch.ones((1,) * bool(value.dim()), dtype=value.dtype, device=value.device)

    found = {}
    for row, at in dict(zip(rows, range(len(rows)), strict=True)).items():
        one = [[sample(a[at])] if i in lists else sample(a) for i, a in enumerate(args)]
        results = op(*one, **kwargs)
        found[row] = results[0].dtype if results else None
    return [found[row] for row in rows]  # type: ignore[misc]


@rule("local", aten._foreach_zero_.default)
def zero_each(op: Op, args: Args, kwargs: Kwargs) -> None:
    """One by one, so that each storage knows that its old values are gone."""
    for tensor in args[0]:
        tensor.zero_()
    _count_writes(args[0])


def _count_writes(tensors: list[Tensor]) -> None:
    """For these operators it is the kernel that tells autograd, and ours runs in its place."""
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
    """`GradScaler` skips a step if it finds an infinity, so all ranks must find the same."""
    gradients, found, inverse_scale = args
    _wait_for_scale(found)
    parts = [g for g in gradients if isinstance(g, Sharded)]
    if not all(_lead([gradient]) is not None for gradient in parts):
        return NotImplemented
    # The ranks meet to compare what they have found, and only then may a shard change.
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
        _compare_later([inverse_scale], parts[0]._store)
        history = 0 if is_device_number(inverse_scale) else digest_of([inverse_scale])
        for gradient in parts:
            gradient._store.record(op, gradient._window, history)
    return None


def _wait_for_scale(found_inf: Tensor) -> None:
    """`GradScaler` copies its numbers to offloaded gradients' device, and does not wait."""
    if Storage.offloaded_from is not None and found_inf.is_cpu:
        torch.accelerator.current_stream(Storage.offloaded_from).synchronize()


def _has_other_tails(op: Op, sample: Tensor, leads: list[Any], kwargs: Kwargs) -> bool:
    """See [Note: the vector tail]. On the CPU, a `foreach` operator is a loop of single ones."""
    stores = (t._store for t in leads)
    return elementwise.may_round(op, sample, kwargs) and any(
        elementwise.has_other_tail(store.start, store.stop, store.numel) for store in stores
    )


def _with_bits_of_whole(
    op: Op, call_with: Callable[..., Args], kwargs: Kwargs, operands: list[Any], store: Storage
) -> Tensor:
    def run(*operands: Any) -> Tensor:
        return (op(*call_with([[operand] for operand in operands]), **kwargs) or operands)[0]

    row = store.start, store.stop, store.numel
    if elementwise.has_other_tail(*row):
        return elementwise.with_tail_of_whole(run, tuple(operands), {}, *row)
    return run(*operands)


def _compare_later(values: list[Any], store: Storage) -> None:
    """Reading numbers off a GPU would stall each step, so the ranks compare them later."""
    for value in values if store.queue is not None else ():
        if is_device_number(value[0] if isinstance(value, list) and value else value):
            numbers = torch.stack(value) if isinstance(value, list) else value
            channel, site = store.queue.channel, callsite.Site(*write_position())
            channel.device_numbers.add(numbers, store.name, channel.meetings, site)


def _digests(column: list[Any]) -> list[int]:
    """One for each position of a list."""
    return [
        (store := value._store).digest.identity ^ store.digest.value
        if isinstance(value, Sharded)
        else 0
        if is_device_number(value)
        else digest.of_argument(value)
        for value in column
    ]


def _lead(row: Sequence[Any]) -> Sharded | None:
    """The first operand of a position, if all of them are whole storages that are cut alike."""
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


def _run_apart(op: Op, args: Args, kwargs: Kwargs) -> Any:
    """One position whose operands are plain, or are not laid out alike."""
    has_gaps = any(isinstance(t, Sharded) and not t._window.dense for t in tensors_in(args))
    if op is aten._foreach_copy_.default or (has_gaps and name_of(op) not in _FUSED):
        return internals.run_generic_kernel(op, args, kwargs)  # as any device does for gaps
    return gather_and_run(op, args, kwargs)
