"""The rule for `_foreach_*` and the fused optimizers: one call on all the local parts."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from shardtensor import internals, layout
from shardtensor.comm import callsite
from shardtensor.deferred import elementwise
from shardtensor.internals import Args, Kwargs, Op
from shardtensor.tensor import digest, norms, scope, transfer
from shardtensor.tensor.base import Sharded, sharded
from shardtensor.tensor.dispatch import rule
from shardtensor.tensor.fallback import gather_and_run
from shardtensor.tensor.operands import by_name, digest_of, name_of, tensors_in, written_names
from shardtensor.tensor.rules import reduce
from shardtensor.tensor.storage import Role, Storage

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
    if local:
        if len(local) < count:
            columns = [[column[position] for position in local] for column in columns]
        locals_ = [list(map(_local, column)) for column in columns]
        history = _digest_without_waiting(shared, columns[0][0] if written else None)
        history = hash((history, digest.of_name(op)))
        histories = [hash((history, *row)) for row in zip(*map(_digests, columns), strict=True)]
        if is_divisible and name_of(op) not in _FUSED and _has_other_tails(op, columns[0], kwargs):
            parts = [
                _with_bits_of_whole(op, call_with, kwargs, operands, leads[position]._store)
                for position, *operands in zip(local, *locals_, strict=True)
            ]
        else:
            parts = op(*call_with(locals_), **kwargs)
        names = [argument.name for argument in internals.schema(op).arguments]
        last_write = op, callsite.user_position()
        for i, column in zip(lists, columns, strict=True):
            for target, history in (
                zip(column, histories, strict=True) if names[i] in written else ()
            ):
                if isinstance(target, Sharded):
                    target._store.digest.add(history + i, last_write)
        for n, position in enumerate(() if written else local):
            results[position] = _wrap(op, leads[position], parts[n], histories[n])
    for position in range(count):
        if leads[position] is None:
            result = _run_alone(op, call_with([[args[i][position]] for i in lists]), kwargs)
            results[position] = result and result[0]
    if written and name_of(op) not in _FUSED:
        _count_writes(args[0])
    return None if written else results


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
        if results is not None:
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
    op(list(map(_local, gradients)), found, inverse_scale)
    history = _digest_without_waiting([inverse_scale], parts[0])
    for gradient in parts:
        gradient._store.record(op, gradient._window, history)
    for sharding in {g._store.sharding.ranks: g._store.sharding for g in parts}.values():
        if sharding.index is not None:
            action, own = "look for infinite gradients", found.flatten().clone()
            anywhere, _ = transfer.all_reduce(sharding.channel(), action, (), own, is_max=True)
            found.copy_(anywhere.view_as(found))
    return None


def _wait_for_scale(found_inf: Tensor) -> None:
    """`GradScaler` copies its numbers to offloaded gradients' device, and does not wait."""
    if Storage.offloaded_from is not None and found_inf.is_cpu:
        torch.accelerator.current_stream(Storage.offloaded_from).synchronize()


def _has_other_tails(op: Op, tensors: list[Any], kwargs: Kwargs) -> bool:
    """See [Note: the vector tail]. On the CPU, a `foreach` operator is a loop of single ones."""
    stores = (t._store for t in tensors if isinstance(t, Sharded))
    return elementwise.may_round(op, tensors[0], kwargs) and any(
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


def _digest_without_waiting(values: list[Any], written: Tensor | None = None) -> int:
    """Reading a number off a GPU would stall each optimizer step, so the ranks compare it later."""
    if not any(map(is_device_number, values)):
        return digest_of(values)
    store = written._store if isinstance(written, Sharded) else None
    if store and store.role in (Role.PARAMETER, Role.GRADIENT) and store.sharding.index is not None:
        channel = store.sharding.channel()
        for number in filter(is_device_number, values) if channel.size > 1 else ():
            channel.device_numbers.add(number, store.name, channel.meetings)
    return digest_of([value for value in values if not is_device_number(value)])


def is_device_number(value: Any) -> bool:
    return type(value) is Tensor and not value.is_cpu and value.numel() == 1


def _digests(column: list[Any]) -> list[int]:
    """One for each position of a list. Step counts on a GPU follow from the rest."""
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
    if not isinstance(operand, Sharded):
        return operand
    local = operand._store.read(can_wait=False)
    return local if operand._window.shape or not local.numel() else local.view(())


def _wrap(op: Op, lead: Any, local: Tensor, history: int) -> Sharded:
    window = layout.compact(lead._window, local.dtype)
    source, flat = lead._store, local if local.dim() else local.view(1)
    store = source.derive(source.cuts, local.dtype, source.device, digest.of_name(op), flat)
    store.record(op, window, history, replaces=True)
    return sharded(store, window)


def _run_alone(op: Op, args: Args, kwargs: Kwargs) -> Any:
    """One position whose operands are plain, or are not laid out alike."""
    has_gaps = any(isinstance(t, Sharded) and not t._window.dense for t in tensors_in(args))
    if op is aten._foreach_copy_.default or (has_gaps and name_of(op) not in _FUSED):
        return internals.run_generic_kernel(op, args, kwargs)  # as any device does for gaps
    return gather_and_run(op, args, kwargs)
