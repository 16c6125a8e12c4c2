"""The rule for elementwise operators, fills and copies: each rank works on its own elements."""

import functools
from typing import Any

import torch
from torch import Tensor

from shardtensor import digest, internals, layout
from shardtensor.comm import callsite
from shardtensor.dispatch import Args, Kwargs, rule
from shardtensor.internals import Op
from shardtensor.layout import Cuts, Window
from shardtensor.ops import lanes, recipes
from shardtensor.ops.operands import (
    digest_of,
    is_aligned,
    is_laid_out_as,
    name_of,
    overloads_named,
    part_of,
    rehearse,
    replace,
    run_in,
    run_of,
    tensors_in,
    written_names,
)
from shardtensor.tensor import ShardedTensor, read, sharded

aten = torch.ops.aten

# Where torch's `pointwise` tag is missing, and where it is wrong for our purpose.
_UNTAGGED = {"copy", "fill", "floor_divide", "gelu", "hardswish", "masked_fill", "zero"}
_MISTAGGED = {"clone", "equal", "frexp"}
OVERWRITING = {aten.copy_.default, aten.fill_.Scalar, aten.fill_.Tensor, aten.zero_.default}


def is_pointwise(op: Op) -> bool:
    name, schema = name_of(op), internals.schema(op)
    functional = name.removesuffix("_") if not name.endswith("__") else name.replace("__i", "__")
    if op.namespace != "aten" or functional in _MISTAGGED:
        return False
    if [str(result.type) for result in schema.returns] != ["Tensor"]:
        return False
    if torch.Tag.nondeterministic_seeded in op.tags or written_names(op) not in (
        (),
        ("self",),
        ("out",),
    ):
        return False
    tags = (tag for overload in overloads_named(functional) for tag in overload.tags)
    is_twin = (
        bool(written_names(op)) and functional not in ("max", "min") and torch.Tag.pointwise in tags
    )
    return torch.Tag.pointwise in op.tags or is_twin or functional in _UNTAGGED


@rule("local", where=is_pointwise)
def pointwise(op: Op, args: Args, kwargs: Kwargs) -> Any:
    written = written_names(op)
    if not written:
        return _compute(op, args, kwargs)
    target = args[0] if written[0] == "self" else kwargs["out"]
    return _write(op, args, kwargs, target) if isinstance(target, ShardedTensor) else NotImplemented


def _write(op: Op, args: Args, kwargs: Kwargs, target: ShardedTensor) -> Any:
    store, window = target._store, target._window
    cuts = store.cuts_for(window)
    if cuts is None:
        return NotImplemented
    tensors = tensors_in(args, kwargs)
    others = [t for t in tensors if t is not target]
    if others and not _can_read_while_writing(others, target, exact_shape="out" in kwargs):
        return NotImplemented
    rehearse(op, args, kwargs)
    history = digest_of([*args, *kwargs.values()], skip=target)
    sources = [t for t in others if isinstance(t, ShardedTensor)]
    replaces = op in OVERWRITING and len(tensors) == len(others) + 1
    replaces = replaces and not any(t._store is store for t in sources)

    is_all = not store.is_materialized and window.covers(store.numel, store.dtype)
    if sources and is_all and recipes.can_defer(others, window):
        derived = recipes.Derived(op, args, kwargs, store.numel, target)
        store.record(name_of(op), window, history, replaces=replaces)
        store.write(derived)
        return target

    can_wait = window.dtype == store.dtype and (
        not others or (not sources and store.can_keep(*others))
    )

    def prepare(operand: Tensor) -> Tensor | Window:
        if operand is target:
            return window  # a pending write must not keep its own storage alive
        if not isinstance(operand, ShardedTensor):
            return operand.clone() if can_wait else operand
        if is_aligned(operand, target, cuts):
            return operand
        if store.sharding.index is None and operand._store.sharding.index is None:
            return torch.empty((), dtype=operand.dtype)  # this rank has nothing to write
        with internals.resolving_lazy_bits():
            return read(operand, op).resolve_conj().resolve_neg()

    args, kwargs = replace(Tensor, prepare, args, kwargs)
    store.record(name_of(op), window, history, replaces=replaces)
    store.write(functools.partial(_apply, op, args, kwargs, window), can_wait=can_wait)
    return target


def _can_read_while_writing(
    operands: list[Tensor], target: ShardedTensor, exact_shape: bool
) -> bool:
    """Whether the operands broadcast to the target, and are safe from the writes to it."""
    window, fills_shape = target._window, not exact_shape
    for operand in operands:
        if isinstance(operand, ShardedTensor):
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


def _apply(op: Op, args: Args, kwargs: Kwargs, window: Window, buffer: Tensor, start: int) -> None:
    """Run an in-place call, in which `window` stands for the target, on a range of its storage."""
    stop = start + buffer.shape[0]
    if window.dense and window.shape and window.dtype == buffer.dtype:
        operands = tensors_in(args, kwargs)
        if all(is_laid_out_as(operand, window) for operand in operands):
            first, last = layout.count_below(window, start), layout.count_below(window, stop)
            own = run_in(buffer, start, window, first, last)
            args, kwargs = replace(
                (Tensor, Window),
                lambda t: own if t is window else run_of(t, first, last),
                args,
                kwargs,
            )
            lanes.run(op, args, kwargs, first, last, window.numel)
            return
    size, new_size = buffer.itemsize, window.dtype.itemsize
    for box, piece in layout.pieces(window, start * size // new_size, stop * size // new_size):
        own = layout.lay(piece, buffer, start)

        def part(operand: Any, own: Tensor = own, box: layout.Box = box) -> Tensor:
            return own if operand is window else part_of(operand, window.shape, box)

        piece_args, piece_kwargs = replace((Tensor, Window), part, args, kwargs)
        op(*piece_args, **piece_kwargs)


def _compute(op: Op, args: Args, kwargs: Kwargs) -> Any:
    tensors = tensors_in(args, kwargs)
    found = _choose_lead(op, tensors)
    if found is None:
        return NotImplemented
    lead, cuts = found
    source, window = lead._store, lead._window
    dtype = rehearse(op, args, kwargs)
    result = (
        layout.compact(window, dtype) if window.numel else Window.row_major(window.shape, dtype)
    )
    origin = hash((digest.of_name(name_of(op)), window.key))
    store = source.derive(layout.compact_cuts(window, cuts), dtype, source.device, origin)
    store.record(name_of(op), result, digest_of([*args, *kwargs.values()]), replaces=True)
    if recipes.can_defer(tensors, window):
        store.write(recipes.Derived(op, args, kwargs, store.numel, None))
        return sharded(store, result)

    def localise(operand: ShardedTensor) -> Tensor:
        return operand if is_aligned(operand, lead, cuts) else read(operand, op)

    if len(tensors) > 1:
        args, kwargs = replace(ShardedTensor, localise, args, kwargs)
        tensors = tensors_in(args, kwargs)
    if window.dense and window.shape and all(is_laid_out_as(t, window) for t in tensors):
        first, last = store.start, store.stop
        args, kwargs = replace(Tensor, lambda t: run_of(t, first, last), args, kwargs)
        store.recut(
            store.sharding, store.cuts, lanes.run(op, args, kwargs, first, last, store.numel)
        )
    else:
        for box, _ in source.pieces(window):
            part = functools.partial(part_of, shape=window.shape, box=box)
            piece_args, piece_kwargs = replace(Tensor, part, args, kwargs)
            store.view(result.select(box)).copy_(op(*piece_args, **piece_kwargs))
    return sharded(store, result)


def _choose_lead(op: Op, tensors: list[Tensor]) -> tuple[ShardedTensor, Cuts] | None:
    """The operand whose owners can compute the result, and its cuts, if it stays sharded."""
    operands = [t for t in tensors if isinstance(t, ShardedTensor)]
    # `torch.where(mask, w, 0.0)` turns its number into a tensor on the way here.
    if len(operands) < len(tensors) and (
        op is not aten.where.self
        or any(t.dim() for t in tensors if not isinstance(t, ShardedTensor))
    ):
        return None
    # See [Note: editing and computing]. Gradients that are sharded have been averaged already.
    if callsite.is_computing() and not (
        op is aten.add.Tensor and all(t._store.is_gradient for t in operands)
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
