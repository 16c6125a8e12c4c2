"""Elementwise calls on whole parameters, without a trip through the dispatcher.

An optimizer makes a dozen such calls for each parameter in each step. A call that autograd and
dispatch modes have no interest in goes straight to the local buffers. It leaves the same digest as
the rule in `pointwise.py`, so it does not matter if one rank takes this path and another does not.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardtensor import digest, internals, layout
from shardtensor.comm import callsite
from shardtensor.dispatch import Args, Kwargs
from shardtensor.internals import Op
from shardtensor.ops import lanes, like
from shardtensor.ops.operands import overloads_named
from shardtensor.ops.pointwise import OVERWRITING, is_pointwise
from shardtensor.tensor import ShardedTensor, sharded

Function = Callable[..., Any]

# To the dispatcher, these are a new tensor and a `copy_`.
_COPIES = ("clone", "to", "bfloat16", "double", "float", "half")


class Shortcut(NamedTuple):
    name: str
    # The dispatcher leaves out an argument that has its default value, so these have none.
    most_args: float
    in_place: bool
    replaces: bool
    is_exact: bool
    is_copy: bool = False


@functools.lru_cache(maxsize=4096)
def find(func: Function) -> Shortcut | None:
    """The shortcut for a function that passes its arguments, as they are, to one operator."""
    name = getattr(func, "__name__", "")
    if name.startswith("_") or func not in (vars(torch).get(name), getattr(Tensor, name, None)):
        return None
    if name in _COPIES:
        return Shortcut("copy_", 2, False, False, True, is_copy=True)
    overloads = [op for op in overloads_named(name) if _starts_with_tensor(op)]
    if not overloads or any(internals.is_composite(op) or not is_pointwise(op) for op in overloads):
        return None
    most_args = min(map(_first_with_default, overloads))
    replaces = not OVERWRITING.isdisjoint(overloads)
    return Shortcut(name, most_args, name.endswith("_"), replaces, lanes.rounds_once(name))


def _starts_with_tensor(op: Op) -> bool:
    return [str(argument.type) for argument in internals.schema(op).arguments[:1]] == ["Tensor"]


def _first_with_default(op: Op) -> float:
    arguments = internals.schema(op).arguments
    return next((i for i, a in enumerate(arguments) if a.default_value is not None), math.inf)


def take(shortcut: Shortcut, func: Function, args: Args, kwargs: Kwargs) -> Any:
    """The result of the call, or NotImplemented if it is not of the simplest kind."""
    lead = args[0] if args else None
    if not isinstance(lead, ShardedTensor) or internals.is_dispatch_observed():
        return NotImplemented
    name, most_args, in_place, replaces, is_exact, is_copy = shortcut
    store, window = lead._store, lead._window
    is_all = window.is_simple and window.numel == store.numel and window.dtype is store.dtype
    # With nothing to work on, a kernel may not raise what it does on the other ranks.
    if not is_all or store.start == store.stop or len(args) > most_args:
        return NotImplemented

    parts: list[Any] = []
    history, records = [], torch.is_grad_enabled()
    for value in args:
        if isinstance(value, ShardedTensor):
            other = value._store
            local = other.settled
            if local is None or (records and value.requires_grad):
                return NotImplemented
            if parts and (
                is_copy
                or value._window.key != window.key
                or other is store
                or other.dtype is not store.dtype
                or other.cuts != store.cuts
                or other.sharding.key != store.sharding.key
            ):
                return NotImplemented
            parts.append(local)
            history.append(
                0 if in_place and value is lead else hash((other.identity, other.state, window.key))
            )
        elif is_copy and type(value) is torch.dtype:
            parts.append(value)
        elif not is_copy and type(value) in (float, int):
            parts.append(value)
            history.append(digest.of_number(value))
        else:
            return NotImplemented
    for keyword, value in kwargs.items():
        if keyword not in ("alpha", "value") or type(value) not in (float, int) or value == 1:
            return NotImplemented
        history.append(digest.of_number(value))
    if not in_place and callsite.is_computing():
        return NotImplemented

    span = store.start, store.stop, store.numel
    if (is_exact and not kwargs) or lanes.is_even(*span) or not parts[0].is_cpu:
        local = func(*parts, **kwargs)
    else:
        local = lanes.run_padded(func, tuple(parts), kwargs, *span)
    if in_place:
        internals.count_write(lead)
        store.record(name, window, hash(tuple(history)), replaces=replaces)
        return lead
    if local is parts[0]:  # a cast to the dtype that it has
        return lead
    dtype = local.dtype
    made = window if dtype is store.dtype else layout.compact(window, dtype)
    if is_copy:
        origin, history = like.origin_of(window, made), [0, *history]
    else:
        origin = hash((digest.of_name(name), window.key))
    result = store.derive(store.cuts, dtype, store.device, origin, local)
    result.record(name, made, hash(tuple(history)), replaces=True)
    result.is_gradient = is_copy and store.is_gradient
    return sharded(result, made)
