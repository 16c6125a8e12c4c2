"""What happens to a torch function before it reaches the dispatcher.

ATen may decompose one call into different operators depending on the shapes, which differ with each
rank's batch. Gathering operator by operator could then happen in a different order on each rank. So
a call that involves a rank's own data gathers all its sharded arguments here, once and in order.
See [Note: editing and computing] in `scope.py`.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardtensor import internals
from shardtensor.comm import callsite
from shardtensor.internals import Args, Kwargs
from shardtensor.tensor import building, engine, scope
from shardtensor.tensor.base import Sharded
from shardtensor.tensor.dispatch import rule_for, run
from shardtensor.tensor.fallback import read_values
from shardtensor.tensor.functions import Facts, facts_of
from shardtensor.tensor.operands import (
    activation_dtypes,
    empty_plain,
    replace,
    snapshot,
    tensors_in,
    written_names,
)

Function = Callable[..., Any]


def call(func: Function, args: Args, kwargs: Kwargs) -> Any:
    if func in _SPECIAL:
        return _SPECIAL[func](func, *args, **kwargs)
    facts = facts_of(func)
    if kwargs and kwargs.get("out") is not None:
        if not _writes_out_locally(facts):
            return _call_with_plain_out(func, args, kwargs)
    elif facts.reads_values and _uses_local_data(facts, args, kwargs):
        return engine.current.call(func, args, kwargs)
    elif facts.is_like and _draws_on_each_rank(facts) and _is_recorded(tensors_in(args, kwargs)):
        args, kwargs = replace(Sharded, empty_plain, args, kwargs)
    result = func(*args, **kwargs)
    is_marked = kwargs and kwargs.get("requires_grad")
    # `nn.init.eye_` passes `requires_grad` for a view too, but a view's gradient goes to its base.
    if is_marked and isinstance(result, Sharded) and internals.base_of(result) is result:
        engine.current.watch(result)
    return result


def _uses_local_data(facts: Facts, args: Args, kwargs: Kwargs) -> bool:
    """Whether a call is part of forward or backward, or mixes a weight with activations."""
    tensors = tensors_in(args, kwargs)
    weights = [t for t in tensors if isinstance(t, Sharded)]
    if facts.hides_writes and not all(t.requires_grad for t in weights):
        return False
    if scope.is_computing() or _draws_on_each_rank(facts):
        return True
    if not (kwargs.get("sparse") or activation_dtypes(tensors)):
        return False
    return _is_recorded(tensors) or any(map(engine.current.is_cast, weights))


def _draws_on_each_rank(facts: Facts) -> bool:
    return facts.may_draw and not building.now.ranks


def _is_recorded(tensors: list[Tensor]) -> bool:
    return torch.is_grad_enabled() and any(t.requires_grad for t in tensors)


def _writes_out_locally(facts: Facts) -> bool:
    return any(
        rule_for(op).kind == "local" and "out" in written_names(op) for op in facts.overloads
    )


def _call_with_plain_out(func: Function, args: Args, kwargs: Kwargs) -> Any:
    """Run with a plain `out=`: many kernels resize or rebind it if any argument is a subclass."""
    originals: dict[int, tuple[Tensor, Sharded]] = {}

    def plain(out: Sharded) -> Tensor:
        name = f"torch.{func.__name__}"
        values = snapshot(read_values(out, name)) if out.numel() else out.new_empty(out.shape)
        originals[id(values)] = values, out
        return values

    kwargs = {**kwargs, **replace(Sharded, plain, (), {"out": kwargs["out"]})[1]}
    if facts_of(func).hides_writes:
        result = func(*args, **kwargs)
    else:
        result = engine.current.call(func, args, kwargs)
    for values, out in originals.values():
        (out if out.shape == values.shape else out.resize_(values.shape)).copy_(values)
    if isinstance(result, Tensor):
        return originals[id(result)][1] if id(result) in originals else result
    if isinstance(result, tuple):
        return type(result)([originals[id(t)][1] if id(t) in originals else t for t in result])
    return result


def _split_at(func: Function, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Gather the indices, which `tensor_split` reads without going through the dispatcher."""
    args, kwargs = replace(Sharded, lambda t: read_values(t, "torch.tensor_split"), args, kwargs)
    return func(input, *args, **kwargs)


def _to_number(func: Function, tensor: Sharded) -> Any:
    """Call the rule directly, since `torch.tensor([w[0, 0]])` disables subclass dispatch."""
    if tensor._window.numel != 1:
        return func(tensor)
    with internals.without_torch_functions():
        value = run(torch.ops.aten._local_scalar_dense.default, (tensor,), {})
        return func(torch.tensor(value, dtype=tensor.dtype, device="cpu"))


def _set_requires_grad(func: Function, tensor: Sharded, *args: Any, **kwargs: Any) -> Any:
    result = func(tensor, *args, **kwargs)
    engine.current.watch(tensor)
    return result


def _is_leaf(func: Function, tensor: Sharded) -> bool:
    """Detect a new optimizer. Its constructor has no hook, but reads each parameter's `is_leaf`."""
    if (optimizer := callsite.optimizer_being_made()) is not None:
        engine.current.follow(optimizer)
    return func(tensor)


def _differentiate(func: Function, *args: Any, **kwargs: Any) -> Any:
    return engine.current.differentiate(func, args, kwargs)


def _backward(func: Function, tensor: Tensor, gradient: Any = None, **kwargs: Any) -> None:
    inputs = kwargs.get("inputs")
    inputs = list(inputs.values()) if isinstance(inputs, dict) else inputs
    kwargs["inputs"] = inputs if inputs is None or isinstance(inputs, Tensor) else list(inputs)
    _differentiate(torch.autograd.backward, (tensor,), grad_tensors=gradient, **kwargs)


DIFFERENTIATING: dict[Any, Function] = {
    torch.autograd.grad: _differentiate,
    torch.autograd.backward: _differentiate,
    Tensor.backward: _backward,
}
_SPECIAL: dict[Any, Function] = {
    **DIFFERENTIATING,
    Tensor.requires_grad.__set__: _set_requires_grad,  # type: ignore[attr-defined]
    Tensor.is_leaf.__get__: _is_leaf,  # type: ignore[attr-defined]
    Tensor.requires_grad_: _set_requires_grad,
    Tensor.tensor_split: _split_at,
    torch.tensor_split: _split_at,
    **dict.fromkeys(
        [Tensor.__float__, Tensor.__int__, Tensor.__index__, Tensor.__bool__], _to_number
    ),
}
