"""What each of torch's Python functions does, as far as the schemas of its operators tell."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from shardtensor import internals
from shardtensor.tensor.operands import overloads_named, written_names

Function = Callable[..., Any]

_NAMESPACES = (torch, Tensor, functional, torch.linalg, torch.special, torch.fft)
_REFLECTED = {"__rsub__", "__rdiv__", "__rtruediv__", "__rpow__", "__rmatmul__", "__rmod__"}
# These views are gathered as if they computed: their shape may include the rank's batch size, so a
# sharded copy of one would differ between ranks.
_BROADCASTS = {"expand", "expand_as", "broadcast_to", "broadcast_tensors"}
_HIDDEN_WRITES = {
    "batch_norm",
    "native_batch_norm",
    "_native_batch_norm_legit",
    "_batch_norm_with_update",
    "instance_norm",
}


class Facts(NamedTuple):
    """What a torch function does. All flags are false if it is not one of torch's operators."""

    overloads: tuple[internals.Op, ...] = ()
    # Whether it always computes new tensors from the values of its arguments. A wrong "no" costs
    # only speed, since the dispatcher's rules are right for every operator.
    reads_values: bool = False
    # Whether it may draw random numbers. We assume so for Python functions in `nn.functional`, such
    # as `gumbel_softmax`, which have no schema to tell.
    may_draw: bool = False
    # Whether it takes only the shape of its argument, as `zeros_like` does.
    is_like: bool = False
    # Whether it writes to arguments without declaring so. Only `fallback.py` handles such writes.
    hides_writes: bool = False
    # Whether it writes values to its first argument.
    writes: bool = False


@functools.lru_cache(maxsize=4096)
def facts_of(func: Function) -> Facts:
    name = _operator_name(func)
    if name is None or func is internals.flatten_rnn_weights:
        return Facts()
    overloads = tuple(overloads_named(name))
    if overloads:
        results = (str(result.type) for op in overloads for result in internals.schema(op).returns)
        reads = any("Tensor" in r for r in results) and not any(op.is_view for op in overloads)
        draws = any(torch.Tag.nondeterministic_seeded in op.tags for op in overloads)
    else:
        draws = getattr(functional, name, None) is func
        reads = draws or getattr(torch.functional, name, None) is func
    reads = reads and not (name.startswith("new_") or name.endswith(("_", "_like", "_as")))
    reads = reads or name in _REFLECTED or name in _BROADCASTS
    writes = name == "__setitem__" or any(
        "self" in written_names(op) and torch.Tag.inplace_view not in op.tags for op in overloads
    )
    writes = writes and name.endswith("_") and name != "requires_grad_"
    return Facts(
        overloads,
        reads,
        draws,
        name.endswith("_like"),
        name in _HIDDEN_WRITES,
        writes,
    )


def _operator_name(func: Function) -> str | None:
    """Return the name of `func` if it is torch's own function of that name, and no lookalike."""
    name = getattr(func, "__name__", "").partition(".")[0]
    for namespace in (*_NAMESPACES, *internals.BINDINGS, torch.functional):
        if getattr(namespace, name, None) is func:
            return name
    if (
        getattr(Tensor, f"__{name}__", None) is func
        or getattr(Tensor, f"__i{name[:-1]}__", None) is func
    ):
        return name  # such as `**`, whose Python wrapper has the name `pow`
    packet = getattr(func, "overloadpacket", func)
    return name if name.isidentifier() and getattr(torch.ops.aten, name, None) is packet else None
