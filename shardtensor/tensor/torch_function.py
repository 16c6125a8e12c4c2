"""What happens to a torch function before it reaches the dispatcher.

ATen splits one call into different operators for different local shapes, so gathers made operator
by operator could come in another order on each rank. Where ranks have their own data, a call
therefore gathers its sharded arguments here, once and in order. See [Note: editing and computing].
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardtensor import internals
from shardtensor.comm import callsite
from shardtensor.internals import Args, Kwargs
from shardtensor.tensor import building, editing, gathered_call, gradients
from shardtensor.tensor.dispatch import rule_for, run
from shardtensor.tensor.fallback import read_values
from shardtensor.tensor.operands import (
    overloads_named,
    replace,
    stand_in,
    tensors_in,
    written_names,
)
from shardtensor.tensor.sharded_tensor import ShardedTensor

Function = Callable[..., Any]

_OPERATOR_MODULES = ("torch.nn.functional", "torch.functional")
_REFLECTED = {"__rsub__", "__rdiv__", "__rtruediv__", "__rpow__", "__rmatmul__", "__rmod__"}
# A view can take the batch size, which would make later copies differ by rank.
_BROADCASTS = {"expand", "expand_as", "broadcast_to", "broadcast_tensors"}


@functools.lru_cache(maxsize=4096)
def reads_values(func: Function) -> bool:
    """Whether `func` always computes new tensors from the values of its arguments.

    A wrong "no" costs only speed, since the dispatcher's rules are right for every operator.
    """
    name = getattr(func, "__name__", "").partition(".")[0]
    if name in _REFLECTED or name in _BROADCASTS:
        return True
    if func is internals.flatten_rnn_weights:
        return False
    if name.startswith("new_") or name.endswith(("_", "_like", "_as")):
        return False
    overloads = overloads_named(name)
    if not overloads:
        return getattr(func, "__module__", "") in _OPERATOR_MODULES
    results = (str(result.type) for op in overloads for result in internals.schema(op).returns)
    return any("Tensor" in result for result in results) and not any(op.is_view for op in overloads)


@functools.lru_cache(maxsize=4096)
def may_draw(func: Function) -> bool:
    """Whether `func` may make noise. What is written in Python, such as Gumbel's, does not tell."""
    overloads = overloads_named(getattr(func, "__name__", "").partition(".")[0])
    if not overloads:
        return getattr(func, "__module__", "") == "torch.nn.functional"
    return any(torch.Tag.nondeterministic_seeded in op.tags for op in overloads)


def call(func: Function, args: Args, kwargs: Kwargs) -> Any:
    if func in _SPECIAL:
        return _SPECIAL[func](func, *args, **kwargs)
    if kwargs and kwargs.get("out") is not None:
        if not _writes_out_locally(func):
            return gathered_call.call_with_plain_out(func, args, kwargs)
    elif reads_values(func) and _uses_local_data(func, args, kwargs):
        return gathered_call.call_on_copies(func, args, kwargs)
    elif getattr(func, "__name__", "").endswith("_like") and _is_for_this_rank(func, args, kwargs):
        args, kwargs = replace(ShardedTensor, stand_in, args, kwargs)
    result = func(*args, **kwargs)
    if kwargs and kwargs.get("requires_grad") and isinstance(result, ShardedTensor):
        gradients.watch(result)
    return result


def _uses_local_data(func: Function, args: Args, kwargs: Kwargs) -> bool:
    """Whether a call is part of forward or backward, or mixes a weight with activations."""
    tensors = tensors_in(args, kwargs)
    weights = [t for t in tensors if isinstance(t, ShardedTensor)]
    if func.__name__ in gathered_call.HIDDEN_WRITES and not all(t.requires_grad for t in weights):
        return False
    if editing.is_computing() or (may_draw(func) and not building.now.ranks):
        return True
    if not (kwargs.get("sparse") or gathered_call.activation_dtypes(tensors)):
        return _is_for_this_rank(func, args, kwargs)
    return _is_recorded(tensors) or any(map(gathered_call.compute_dtype, weights))


def _is_for_this_rank(func: Function, args: Args, kwargs: Kwargs) -> bool:
    """Whether autograd records noise, or the work of a module's method, outside a module call."""
    if building.now.ranks or not _is_recorded(tensors_in(args, kwargs)):
        return False
    return may_draw(func) or callsite.in_module_method()


def _is_recorded(tensors: list[Tensor]) -> bool:
    return torch.is_grad_enabled() and any(t.requires_grad for t in tensors)


@functools.lru_cache(maxsize=1024)
def _writes_out_locally(func: Function) -> bool:
    overloads = overloads_named(getattr(func, "__name__", ""))
    return any(rule_for(op).kind == "local" and "out" in written_names(op) for op in overloads)


def _split_at(func: Function, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    """`tensor_split` reads the memory of its indices without asking the dispatcher."""
    args, kwargs = replace(
        ShardedTensor, lambda t: read_values(t, "torch.tensor_split"), args, kwargs
    )
    return func(input, *args, **kwargs)


def _to_number(func: Function, tensor: ShardedTensor) -> Any:
    """`torch.tensor([w[0, 0]])` converts its entries with subclass dispatch switched off."""
    if tensor._window.numel != 1:
        return func(tensor)
    with internals.without_torch_functions():
        value = run(torch.ops.aten._local_scalar_dense.default, (tensor,), {})
        return func(torch.tensor(value, dtype=tensor.dtype, device="cpu"))


def _set_requires_grad(func: Function, tensor: ShardedTensor, *args: Any, **kwargs: Any) -> Any:
    result = func(tensor, *args, **kwargs)
    gradients.watch(tensor)
    return result


_SPECIAL: dict[Any, Function] = {
    Tensor.requires_grad.__set__: _set_requires_grad,  # type: ignore[attr-defined]
    Tensor.requires_grad_: _set_requires_grad,
    Tensor.tensor_split: _split_at,
    torch.tensor_split: _split_at,
    **dict.fromkeys(
        [Tensor.__float__, Tensor.__int__, Tensor.__index__, Tensor.__bool__], _to_number
    ),
}
