"""The rule for elementwise operators, fills and copies: each rank works on its own elements.

The *lead* is the operand whose sharding the result takes. A write to a tensor that has no memory
yet is only logged: see [Note: deferred contents] in `deferred/__init__.py`. A job is a call that is
queued until all ranks are known to make it: see `tensor/jobs.py`.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from shardtensor import internals, layout
from shardtensor.deferred import elementwise, writes
from shardtensor.deferred.writes import TARGET, Part, View
from shardtensor.internals import Args, Kwargs, Op
from shardtensor.layout import Cuts, Window
from shardtensor.tensor import building, digest, scope
from shardtensor.tensor.base import Place, Placed, Sharded, sharded
from shardtensor.tensor.dispatch import rule
from shardtensor.tensor.fallback import read_values
from shardtensor.tensor.jobs import Job
from shardtensor.tensor.operands import (
    digest_of,
    dry_run,
    is_aligned,
    name_of,
    overloads_named,
    replace,
    snapshot,
    span_of,
    tensors_in,
    written_names,
)
from shardtensor.tensor.queue import queue_for
from shardtensor.tensor.storage import Role

aten = torch.ops.aten

# Operators that lack torch's `pointwise` tag, and tagged ones that this rule cannot run.
_UNTAGGED = {"copy", "fill", "floor_divide", "gelu", "hardswish", "masked_fill", "zero"}
_MISTAGGED = {"clone", "equal", "frexp"}
_OVERWRITING = {aten.copy_.default, aten.fill_.Scalar, aten.fill_.Tensor, aten.zero_.default}
# Longer chains of deferred results are computed at once, which bounds the copies that they make.
_DEEPEST = 48
_OPERANDS = Tensor, Place


def is_pointwise(op: Op) -> bool:
    name, written = name_of(op), written_names(op)
    functional = name.removesuffix("_") if not name.endswith("__") else name.replace("__i", "__")
    if op.namespace != "aten" or functional in _MISTAGGED or op.is_view:
        return False
    if [str(result.type) for result in internals.schema(op).returns] != ["Tensor"]:
        return False
    if torch.Tag.nondeterministic_seeded in op.tags or written not in ((), ("self",), ("out",)):
        return False
    tags = (tag for overload in overloads_named(functional) for tag in overload.tags)
    is_variant = bool(written) and functional not in ("max", "min") and torch.Tag.pointwise in tags
    return torch.Tag.pointwise in op.tags or is_variant or functional in _UNTAGGED


@rule("local", where=is_pointwise)
def pointwise(op: Op, args: Args, kwargs: Kwargs) -> Any:
    written = written_names(op)
    if not written:
        return _compute(op, args, kwargs)
    target = args[0] if written[0] == "self" else kwargs["out"]
    return _write(op, args, kwargs, target) if isinstance(target, Sharded) else NotImplemented


def _write(op: Op, args: Args, kwargs: Kwargs, target: Sharded) -> Any:
    store, window = target._store, target._window
    cuts, tensors = store.cuts_for(window), tensors_in(args, kwargs)
    others = [t for t in tensors if t is not target]
    if cuts is None or not _can_read_while_writing(others, target, exact_shape="out" in kwargs):
        return NotImplemented
    dry_run(op, args, kwargs)
    replaces = op in _OVERWRITING and len(tensors) == len(others) + 1
    replaces = replaces and not any(isinstance(t, Sharded) and t._store is store for t in others)
    write = functools.partial(_write_shard, op, cuts, replaces)
    if (queue := queue_for(store, args, kwargs)) is None:
        write(args, kwargs, digest_of([*args, *kwargs.values()], skip=target))
        return target
    # A queued job must not communicate, so gather now any operand that other ranks hold.
    if to_gather := {
        id(t) for t in others if isinstance(t, Sharded) and not _is_local(t, target, cuts)
    }:
        args, kwargs = replace(
            Sharded, lambda t: _read(op, t) if id(t) in to_gather else t, args, kwargs
        )
    # Drop `non_blocking` from a copy: the script may have synchronised before the job runs.
    job = Job(op, args[:2] if op is aten.copy_.default else args, kwargs, [store], write)
    queue.add(job, overwrites=replaces and window.covers(store.numel, store.dtype))
    return target


def _is_local(operand: Sharded, lead: Sharded, cuts: Cuts) -> bool:
    """Whether each rank holds the elements of `operand` that its part of `lead` needs.

    A private copy is treated as a plain tensor, since the operand may be plain on other ranks.
    """
    if operand._store.private is not None and lead._store.private is None:
        return False
    return is_aligned(operand, lead, cuts) or _is_replica(operand, lead)


def _write_shard(
    op: Op, cuts: Cuts, replaces: bool, args: Args, kwargs: Kwargs, history: int
) -> None:
    target = kwargs["out"] if "out" in kwargs else args[0]
    store, window = target._store, target._window
    others = [t for t in (*args, *kwargs.values()) if isinstance(t, _OPERANDS) and t is not target]
    sources = [t for t in others if isinstance(t, Placed)]
    is_copy = op is aten.copy_.default and others and _shape_of(others[0]) == window.shape
    views = {
        id(t)
        for t in sources
        if (t._store.is_unplaced or not store.is_materialized)
        and _is_deferred(t)
        and (is_copy or _pairs_up(t, window))
    }
    can_wait = not store.is_materialized and window.dtype == store.dtype
    if can_wait := can_wait and len(views) == len({*map(id, sources)}):
        plain = [t for t in others if not isinstance(t, Placed) and t.dim()]
        can_wait = not plain or store.can_log_write_from(*map(span_of, plain))

    def prepare(operand: Any) -> Any:
        if operand is target:
            return TARGET
        if not isinstance(operand, Placed):
            return _part(snapshot(operand) if can_wait else operand)
        if id(operand) in views:
            return View(operand._store.contents, operand._window)
        if store.sharding.index is None and operand._store.sharding.index is None:
            return torch.empty((), dtype=operand._window.dtype)  # this rank has nothing to write
        return _local_operand(op, operand, target, cuts)

    args, kwargs = replace(_OPERANDS, prepare, args, kwargs)
    write: writes.Write = writes.Elementwise(window, op, args, kwargs)
    if is_copy and isinstance(args[1], View):
        write = writes.Copy(window, args[1])
    elif op in (aten.zero_.default, aten.fill_.Scalar):
        write = writes.Fill(window, args[1] if args[1:] else 0)
    store.record(name_of(op), window, history, replaces=replaces)
    store.write(write, can_wait=can_wait)


def _shape_of(operand: Tensor | Place) -> torch.Size:
    return operand._window.shape if isinstance(operand, Placed) else operand.shape


def _can_read_while_writing(operands: list[Tensor], target: Sharded, exact_shape: bool) -> bool:
    """Whether the operands broadcast to the target, and are safe from the writes to it."""
    window, fills_shape = target._window, not (exact_shape and operands)
    for operand in operands:
        if isinstance(operand, Sharded):
            other = operand._window
            if operand._store is target._store and other != window and other.overlaps(window):
                return False
        elif operand.layout != torch.strided or operand.is_conj() or operand.is_neg():
            return False
        if operand.shape == window.shape:
            fills_shape = True
        elif layout.broadcast_shape([window.shape, operand.shape]) != window.shape:
            return False
    return fills_shape


def _compute(op: Op, args: Args, kwargs: Kwargs) -> Any:
    tensors = tensors_in(args, kwargs)
    found = _choose_lead(op, tensors)
    if found is None:
        return NotImplemented
    lead, cuts = found
    source, window = lead._store, lead._window
    dtype = dry_run(op, args, kwargs)
    queue = queue_for(source, args, kwargs)
    layout_of_result = (
        layout.compact(window, dtype) if window.numel else Window.row_major(window.shape, dtype)
    )
    origin = hash((digest.of_name(name_of(op)), window.key))
    store = source.derive(layout.compact_cuts(window, cuts), dtype, source.device, origin)
    result = sharded(store, layout_of_result)
    places = Place(store, layout_of_result), Place(source, window)
    compute = functools.partial(_compute_shard, op, *places, cuts)
    if queue is None:
        compute(args, kwargs, digest_of([*args, *kwargs.values()]))
    else:
        queue.add(Job(op, args, kwargs, (), compute, results=[result]))
    return result


def _compute_shard(
    op: Op, result: Place, lead: Place, cuts: Cuts, args: Args, kwargs: Kwargs, history: int
) -> None:
    store, window = result._store, result._window
    store.record(name_of(op), window, history, replaces=True)
    operands = (t for t in (*args, *kwargs.values()) if isinstance(t, Placed))
    can_wait = all(_is_deferred(t) and _pairs_up(t, lead._window) for t in operands)

    def prepare(operand: Any) -> Any:
        if not isinstance(operand, Placed):
            return operand.clone() if can_wait else operand
        if can_wait:
            return View(operand._store.contents, operand._window)
        return _local_operand(op, operand, lead, cuts)

    args, kwargs = replace(_OPERANDS, prepare, args, kwargs)
    if can_wait:
        store.write(writes.Elementwise(window, op, args, kwargs))
    elif pieces := elementwise.run(op, args, kwargs, window, store.start, store.stop):
        store.recut(store.sharding, store.cuts, elementwise.joined(pieces))
    else:
        # This rank's part is empty. Materialize it anyway, since its log lacks this write.
        store.materialize()


def _choose_lead(op: Op, tensors: list[Tensor]) -> tuple[Sharded, Cuts] | None:
    """Return the lead operand and its cuts, or None if the result cannot stay sharded."""
    operands = [t for t in tensors if isinstance(t, Sharded)]
    # Inside `init()` a plain 0-dim operand may differ by rank, and no queue compares it, so the
    # call gathers. `where` is exempt: `torch.where(mask, w, 0.0)` wraps its Python number itself.
    takes_numbers = (
        op is aten.where.self or operands[0]._store.is_unplaced or not building.now.ranks
    )
    if len(operands) < len(tensors) and not (
        takes_numbers and not any(t.dim() for t in tensors if not isinstance(t, Sharded))
    ):
        return None
    # In forward and backward, only a sum of sharded gradients stays sharded, since those are
    # already averaged. See [Note: editing and computing].
    if scope.is_computing() and not (
        op is aten.add.Tensor and all(t._store.role is Role.GRADIENT for t in operands)
    ):
        return None
    lead = operands[0]
    if len(operands) > 1:
        shape = layout.broadcast_shape([t._window.shape for t in operands])
        candidates = [t for t in operands if t._window.shape == shape]
        if not candidates:
            return None
        lead = min(candidates, key=lambda t: t._store.is_resident)
    cuts = lead._store.cuts_for(lead._window)
    if cuts is None:
        return None
    if all(t is lead or is_aligned(t, lead, cuts) or _is_replica(t, lead) for t in operands):
        return lead, cuts
    return None


def _is_replica(operand: Placed, lead: Placed) -> bool:
    """Whether each rank of `lead` has all of `operand`."""
    store = operand._store
    is_here = store.sharding.shards == 1 and store.sharding.ranks == lead._store.sharding.ranks
    return is_here and store.cuts_for(operand._window) is not None


def _is_deferred(operand: Placed) -> bool:
    store, window = operand._store, operand._window
    if not store.is_deferred:
        return False
    is_plain = store.cuts_for(window) is not None and window.dtype == store.dtype
    return is_plain and store.contents.depth < _DEEPEST


def _pairs_up(operand: Placed, window: Window) -> bool:
    """Whether the elements of `operand` pair with those of a dense `window` in memory order."""
    own = operand._window
    return (
        bool(own.shape) and own.dense and (own.shape, own.stride) == (window.shape, window.stride)
    )


def _local_operand(op: Op, operand: Placed, lead: Placed, cuts: Cuts) -> Any:
    """Return what this rank needs of an operand. A 0-dim one stays 0-dim, for type promotion."""
    store, window = operand._store, operand._window
    is_lead = store is lead._store and window is lead._window
    if is_lead or is_aligned(operand, lead, cuts):
        if window.shape or is_lead:
            return Part(window, store.local, store.start)
        is_needed = bool(store.pieces(window) and lead._store.pieces(lead._window))
        return store.view(window) if is_needed else store.allocate(1, window.dtype)[0]
    if _is_replica(operand, lead) and store.sharding.index is not None:
        return _part(store.view(window))
    return _part(_read(op, operand))


def _read(op: Op, operand: Placed) -> Tensor:
    with internals.resolving_lazy_bits():
        return read_values(operand, op).resolve_conj().resolve_neg()


def _part(plain: Tensor) -> Any:
    return Part.of(plain) if plain.dim() else plain
