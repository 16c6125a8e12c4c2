"""The commonest arithmetic, on whole parameters, without a trip through the dispatcher.

An optimizer makes a dozen such calls for each parameter in each step. A call that autograd and
dispatch modes have no interest in goes straight to the local buffers. It leaves the same digest as
the rule in `pointwise.py`, so it does not matter if one rank takes this path and another does not.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardtensor import digest, internals
from shardtensor.comm import callsite
from shardtensor.dispatch import Args, Kwargs
from shardtensor.ops import lanes, like
from shardtensor.tensor import ShardedTensor, sharded


class Shortcut(NamedTuple):
    name: str
    in_place: bool
    replaces: bool
    is_exact: bool


_ARITHMETIC = ("abs", "add", "addcdiv", "addcmul", "div", "lerp", "mul", "neg", "sqrt", "sub")
_OVERWRITING = ("copy_", "fill_", "zero_")

SHORTCUTS: dict[Callable[..., Any], Shortcut] = {
    getattr(owner, name): Shortcut(
        name, name.endswith("_"), name in _OVERWRITING, lanes.rounds_once(name)
    )
    for name in (*_ARITHMETIC, *(f"{name}_" for name in _ARITHMETIC), *_OVERWRITING)
    for owner in ((Tensor,) if name.endswith("_") else (Tensor, torch))
}
SHORTCUTS[Tensor.clone] = Shortcut("clone", False, False, True)


def take(func: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
    """The result of the call, or NotImplemented if it is not of the simplest kind."""
    lead = args[0] if args else None
    if not isinstance(lead, ShardedTensor) or internals.is_dispatch_observed():
        return NotImplemented
    name, in_place, replaces, is_exact = SHORTCUTS[func]
    store, window = lead._store, lead._window
    if not (window.is_simple and window.numel == store.numel and window.dtype is store.dtype):
        return NotImplemented
    if (kwargs or not is_exact) and not lanes.is_even(store.start, store.stop, store.numel):
        return NotImplemented

    parts: list[Tensor | float] = []
    history, records = [], torch.is_grad_enabled()
    for value in args:
        if isinstance(value, ShardedTensor):
            other = value._store
            local = other.settled
            if local is None or (records and value.requires_grad):
                return NotImplemented
            if parts and (
                value._window.key != window.key
                or other is store
                or other.dtype is not store.dtype
                or (other.cuts, other.sharding.key) != (store.cuts, store.sharding.key)
            ):
                return NotImplemented
            parts.append(local)
            history.append(
                0 if in_place and value is lead else hash((other.identity, other.state, window.key))
            )
        elif type(value) in (float, int):
            parts.append(value)
            history.append(digest.of_number(value))
        else:
            return NotImplemented
    for keyword, value in kwargs.items():
        # The dispatcher leaves out an argument that has its default value.
        if keyword not in ("alpha", "value") or type(value) not in (float, int) or value == 1:
            return NotImplemented
        history.append(digest.of_number(value))

    if in_place:
        func(*parts, **kwargs)
        internals.count_write(lead)
        store.record(name, window, hash(tuple(history)), replaces=replaces)
        return lead
    if callsite.is_computing():
        return NotImplemented
    local = func(*parts, **kwargs)
    if local.dtype is not store.dtype:
        return NotImplemented
    origin = hash((digest.of_name(name), window.key))
    if name == "clone":
        name, origin, history = "copy_", like.origin_of(window, window), [0, *history]
    result = store.derive(store.cuts, store.dtype, store.device, origin, local)
    result.record(name, window, hash(tuple(history)), replaces=True)
    result.is_gradient = store.is_gradient and name == "copy_"
    return sharded(result, window)
