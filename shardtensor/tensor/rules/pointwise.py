"""The rule for elementwise operators, fills and copies: each rank works on its own elements."""

from typing import Any

import torch
from torch import Tensor

from shardtensor import internals, layout
from shardtensor.comm.channel import meetings_among
from shardtensor.deferred import elementwise, writes
from shardtensor.deferred.writes import TARGET, Part, View
from shardtensor.internals import Args, Kwargs, Op
from shardtensor.layout import Cuts, Window
from shardtensor.tensor import digest, scope, undecided
from shardtensor.tensor.base import Sharded, sharded
from shardtensor.tensor.dispatch import rule
from shardtensor.tensor.fallback import read_values
from shardtensor.tensor.operands import (
    digest_of,
    is_aligned,
    name_of,
    overloads_named,
    rehearse,
    replace,
    snapshot,
    span_of,
    tensors_in,
    written_names,
)
from shardtensor.tensor.storage import Role

aten = torch.ops.aten

# Where torch's `pointwise` tag is missing, and where it is wrong for our purpose.
_UNTAGGED = {"copy", "fill", "floor_divide", "gelu", "hardswish", "masked_fill", "zero"}
_MISTAGGED = {"clone", "equal", "frexp"}
_OVERWRITING = {aten.copy_.default, aten.fill_.Scalar, aten.fill_.Tensor, aten.zero_.default}
# Longer chains of deferred results are computed at once, which bounds the copies that they make.
_DEEPEST = 48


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
    is_twin = bool(written) and functional not in ("max", "min") and torch.Tag.pointwise in tags
    return torch.Tag.pointwise in op.tags or is_twin or functional in _UNTAGGED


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
    rehearse(op, args, kwargs)
    history = digest_of([*args, *kwargs.values()], skip=target)
    sources = [t for t in others if isinstance(t, Sharded)]
    replaces = op in _OVERWRITING and len(tensors) == len(others) + 1
    replaces = replaces and not any(t._store is store for t in sources)

    is_copy = op is aten.copy_.default and others and others[0].shape == window.shape
    views = {
        id(t)
        for t in sources
        if (t._store.is_unplaced or not store.is_materialized)
        and _is_deferred(t)
        and (is_copy or _pairs_up(t, window))
    }
    plain = [t for t in others if t.dim() and not isinstance(t, Sharded)]
    if replaces and any(map(digest.is_sampled, plain)):
        history = hash((history, store.digest.next_sample(meetings_among(store.sharding.ranks))))
    can_wait = not store.is_materialized and window.dtype == store.dtype
    can_wait = can_wait and len(views) == len({*map(id, sources)})
    can_wait = can_wait and (not plain or store.can_keep(*map(span_of, plain)))

    def prepare(operand: Tensor) -> Any:
        if operand is target:
            return TARGET
        if not isinstance(operand, Sharded):
            return _part(snapshot(operand) if can_wait else operand)
        if id(operand) in views:
            return View(operand._store.contents, operand._window)
        if store.sharding.index is None and operand._store.sharding.index is None:
            return torch.empty((), dtype=operand.dtype)  # this rank has nothing to write
        return _localise(op, operand, target, cuts)

    args, kwargs = replace(Tensor, prepare, args, kwargs)
    write: writes.Write = writes.Elementwise(window, op, args, kwargs)
    if is_copy and isinstance(args[1], View):
        write = writes.Copy(window, args[1])
    elif op in (aten.zero_.default, aten.fill_.Scalar):
        write = writes.Fill(window, args[1] if args[1:] else 0)
    store.record(name_of(op), window, history, replaces=replaces)
    store.write(write, can_wait=can_wait)
    return target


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
    dtype = rehearse(op, args, kwargs)
    operands = [t for t in tensors if isinstance(t, Sharded)]
    is_undecided = any(map(undecided.is_undecided, operands))
    if is_undecided and undecided.differs_by_rank(source, args, kwargs):
        return NotImplemented
    result = (
        layout.compact(window, dtype) if window.numel else Window.row_major(window.shape, dtype)
    )
    origin = hash((digest.of_name(name_of(op)), window.key))
    store = source.derive(layout.compact_cuts(window, cuts), dtype, source.device, origin)
    store.record(name_of(op), result, digest_of([*args, *kwargs.values()]), replaces=True)
    if is_undecided:
        store.role = Role.UNDECIDED
    can_wait = all(_is_deferred(t) and _pairs_up(t, window) for t in operands)

    def prepare(operand: Tensor) -> Any:
        if not isinstance(operand, Sharded):
            return operand.clone() if can_wait else operand
        if can_wait:
            return View(operand._store.contents, operand._window)
        return _localise(op, operand, lead, cuts)

    args, kwargs = replace(Tensor, prepare, args, kwargs)
    if can_wait:
        store.write(writes.Elementwise(result, op, args, kwargs))
    elif pieces := elementwise.run(op, args, kwargs, result, store.start, store.stop):
        store.recut(store.sharding, store.cuts, elementwise.joined(pieces))
    else:
        store.materialize()  # an empty part; its log does not tell the other ranks' values
    return sharded(store, result)


def _choose_lead(op: Op, tensors: list[Tensor]) -> tuple[Sharded, Cuts] | None:
    """The operand whose owners can compute the result, and its cuts, if it stays sharded."""
    operands = [t for t in tensors if isinstance(t, Sharded)]
    # `torch.where(mask, w, 0.0)` turns its number into a tensor on the way here. In an
    # optimizer's step, a number is the same on all ranks, as a trust ratio is.
    takes_numbers = op is aten.where.self or operands[0]._store.is_unplaced or scope.is_editing()
    if len(operands) < len(tensors) and not (
        takes_numbers and not any(t.dim() for t in tensors if not isinstance(t, Sharded))
    ):
        return None
    # See [Note: editing and computing]. Gradients that are sharded have been averaged already.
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
    for operand in operands:
        store = operand._store
        is_here = store.sharding.shards == 1 and store.sharding.ranks == lead._store.sharding.ranks
        is_here = is_here and store.cuts_for(operand._window) is not None
        if not (operand is lead or is_here or is_aligned(operand, lead, cuts)):
            return None
    return lead, cuts


def _is_deferred(operand: Sharded) -> bool:
    store = operand._store
    is_plain = store.cuts_for(operand._window) is not None and operand.dtype == store.dtype
    return store.is_deferred and is_plain and store.contents.depth < _DEEPEST


def _pairs_up(operand: Sharded, window: Window) -> bool:
    """Whether the elements of `operand` pair with those of a dense `window` in memory order."""
    own = operand._window
    return (
        bool(own.shape) and own.dense and (own.shape, own.stride) == (window.shape, window.stride)
    )


def _localise(op: Op, operand: Sharded, lead: Sharded, cuts: Cuts) -> Any:
    """What this rank needs of an operand. A 0-dim one stays so, for the sake of type promotion."""
    store, window = operand._store, operand._window
    if operand is lead or is_aligned(operand, lead, cuts):
        if window.shape or operand is lead:
            return Part(window, store.local, store.start)
        is_needed = bool(store.pieces(window) and lead._store.pieces(lead._window))
        return store.view(window) if is_needed else store.allocate(1, window.dtype)[0]
    with internals.resolving_lazy_bits():
        return _part(read_values(operand, op).resolve_conj().resolve_neg())


def _part(plain: Tensor) -> Any:
    return Part.of(plain) if plain.dim() else plain
