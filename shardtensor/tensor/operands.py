"""Reading an operator's arguments, and finding the part of each that this rank works on.

`layout.py` explains windows, cuts and boxes. A digest is a hash that the ranks compare.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from shardtensor import internals, layout
from shardtensor.internals import Args, Kwargs, Op
from shardtensor.layout import Box, Cuts, Window
from shardtensor.tensor import digest
from shardtensor.tensor.base import Placed, Sharded


def tensors_in(args: Sequence[Any], kwargs: Kwargs | None = None) -> list[Tensor]:
    found = []
    for value in (*args, *kwargs.values()) if kwargs else args:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += tensors_in(value)
    return found


def activation_dtypes(tensors: Sequence[Tensor]) -> set[torch.dtype]:
    """Return the dtypes of the plain floating-point tensors that are not 0-dim."""
    plain = (t for t in tensors if not isinstance(t, Sharded))
    return {t.dtype for t in plain if t.is_floating_point() and t.dim()}


def replace(
    kind: Any, function: Callable[[Any], Any], args: Args, kwargs: Kwargs
) -> tuple[Args, Kwargs]:
    """Apply `function` to the arguments of this `kind`, also inside lists."""
    return (
        _replaced(kind, function, args),
        {name: _replaced(kind, function, [value])[0] for name, value in kwargs.items()},
    )


def _replaced(kind: Any, function: Callable[[Any], Any], values: Any) -> Any:
    # A recursive closure would be a reference cycle, and would keep gathered buffers alive.
    result = []
    for value in values:
        if isinstance(value, kind):
            value = function(value)
        elif type(value) in (list, tuple):
            value = _replaced(kind, function, value)
        result.append(value)
    return type(values)(result)


def by_name(op: Op, args: Args, kwargs: Kwargs) -> Kwargs:
    """Every argument of a call, defaults included."""
    defaults = _defaults(op)
    return {**defaults, **dict(zip(defaults, args, strict=False)), **kwargs}


@functools.cache
def _defaults(op: Op) -> Kwargs:
    return {argument.name: argument.default_value for argument in internals.schema(op).arguments}


@functools.cache
def written_names(op: Op) -> tuple[str, ...]:
    """The arguments that the schema of `op` says it writes to."""
    arguments = internals.schema(op).arguments
    return tuple(a.name for a in arguments if a.alias_info and a.alias_info.is_write)


@functools.cache
def name_of(op: Op) -> str:
    return op.overloadpacket.__name__


def overloads_named(name: str) -> list[Op]:
    """The overloads of the ATen operator that a Python function of this name stands for."""
    packet = getattr(torch.ops.aten, name, None) if name.isidentifier() else None
    return [getattr(packet, overload) for overload in getattr(packet, "overloads", list)()]


def digest_of(values: Sequence[Any], skip: object = None) -> int:
    """Hash arguments: a sharded tensor by its identity and writes, and a plain one by value."""
    parts = []
    for value in values:
        if value is skip:
            part = 0
        elif isinstance(value, Placed):
            store, window = value._store, value._window
            if store.private is not None and store.whole is None:
                part = digest.of_values(layout.view_in(window, store.private.values))
            # Gathered tensors and filled placeholders are hashed by value too, since they can be
            # written to without our knowledge, as through numpy.
            elif store.whole is None and not (store.is_unplaced and store.is_materialized):
                part = hash((store.digest.identity, store.digest.value, window.key))
            else:
                part = digest.of_values(layout.view_in(window, store.resident))
        elif isinstance(value, (list, tuple)):
            part = digest_of(value, skip)
        else:
            part = digest.of_argument(value)
        parts.append(part)
    return hash(tuple(parts))


def is_device_number(value: Any) -> bool:
    return type(value) is Tensor and not value.is_cpu and value.numel() == 1


def is_aligned(operand: Placed, lead: Placed, lead_cuts: Cuts) -> bool:
    """Whether every rank holds all of `operand` that pairs with its part of `lead`."""
    store, window = operand._store, operand._window
    cuts = store.cuts_for(window)
    if cuts is None or not store.sharding.matches(lead._store.sharding):
        return False
    if cuts == lead_cuts and window.key == lead._window.key:
        return True
    return layout.same_owners(lead._window, lead_cuts, window, cuts)


def part_of(operand: Tensor, shape: torch.Size, box: Box) -> Tensor:
    """Return one box of a plain or aligned operand, after broadcasting it to `shape`.

    A 0-dim operand stays 0-dim, since type promotion treats it differently.
    """
    if isinstance(operand, Sharded):
        window = operand._window
        return operand._store.view(
            layout.expand(window, shape).select(box) if window.shape else window
        )
    return operand.expand(shape)[box] if operand.dim() else operand


def dry_run(op: Op, args: Args, kwargs: Kwargs) -> torch.dtype:
    """Run an elementwise call on tiny samples, and return the dtype of its result.

    This makes bad arguments raise at the call and on every rank, even on a rank that has nothing to
    write or that writes later.
    """
    options = tuple((name, _signature(value)) for name, value in kwargs.items())
    return _dry_run(op, tuple(map(_signature, args)), options, torch.get_default_dtype())


def _signature(value: Any) -> tuple[Any, ...]:
    if isinstance(value, Sharded):
        return Tensor, value._window.dtype, bool(value._window.shape), value._store.device
    if isinstance(value, Tensor):
        return Tensor, value.dtype, value.dim() > 0, value.device
    return type(value), value


@functools.lru_cache(maxsize=4096)
def _dry_run(op: Op, args: Args, kwargs: Args, default_dtype: torch.dtype) -> torch.dtype:
    def sample(kind: type, *facts: Any) -> Any:
        if kind is not Tensor:
            return facts[0]
        dtype, has_dims, device = facts
        return torch.ones((1,) * has_dims, dtype=dtype, device=device)

    return op(*(sample(*a) for a in args), **{name: sample(*v) for name, v in kwargs}).dtype


@functools.lru_cache(maxsize=8192)
def window_like(window: Window, dtype: torch.dtype, order: torch.memory_format | None) -> Window:
    order = order or torch.preserve_format
    if order == torch.preserve_format and window.nested:
        return layout.compact(window, dtype)
    meta = torch.empty_strided(window.shape, window.stride, dtype=dtype, device="meta")
    return Window.of(torch.empty_like(meta, memory_format=order))


def empty_plain(like: Sharded, device: str | None = None) -> Tensor:
    """An unwritten plain tensor that is laid out as a copy of `like` would be."""
    window = window_like(like._window, like.dtype, None)
    return torch.empty_strided(
        window.shape, window.stride, dtype=like.dtype, device=device or like.device
    )


def span_of(plain: Tensor) -> Tensor:
    """The memory from a tensor's first element to its last, with any gaps."""
    window = Window.of(plain)
    return plain.as_strided((window.end - window.offset,), (1,))


def snapshot(plain: Tensor) -> Tensor:
    """Copy a tensor with its strides, since they decide which loop a kernel runs."""
    return span_of(plain).clone().as_strided(plain.shape, plain.stride())
