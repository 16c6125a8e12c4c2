"""Where whole, plain weights join autograd's graph.

[Note: the link]
A model computes on plain tensors, and their gradients must reach the sharded leaves. One node
does that: its inputs are sharded tensors, and its outputs their plain values. Autograd runs later
nodes first, so each use has a node of its own. A lasting one would run last, and keep a whole
gradient of every weight until then.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from shardtensor import internals
from shardtensor.internals import Args, Kwargs
from shardtensor.tensor import scope
from shardtensor.tensor.base import Sharded, Unsharded, behind
from shardtensor.tensor.operands import empty_plain, replace
from shardtensor.tensor.storage import Storage

# Is given the sources, their gradients, of which it may take some, and the edges to the sources.
Intake = Callable[[Sequence[Any], list[Tensor | None], Sequence[tuple[Any, int]]], None]


def link(values: Sequence[Tensor], sources: Sequence[Tensor], intake: Intake | None = None) -> None:
    """Make the gradients of the very objects `values` flow to `sources`, which require them."""
    if values:
        if isinstance(first := sources[0], Sharded):
            _Link.note_device(first._store, values[0].device)
        with torch.inference_mode(False):  # which turns autograd on, too
            _Link.apply(list(values), intake, *sources)


def differentiate(func: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
    """Run `autograd.grad` or `autograd.backward` on the leaves that all uses of a weight reach.

    Torch is given edges for them, since it would ask a subclass again what to do.
    """

    def edge(tensor: Tensor) -> Any:
        if type(tensor) in (Tensor, torch.nn.Parameter):
            return tensor
        with internals.without_torch_functions():
            return get_gradient_edge(behind(tensor))

    edges, wanted = replace(Tensor, edge, args, {"inputs": kwargs.get("inputs")})
    options = {**kwargs, **(wanted if "inputs" in kwargs else {})}
    wants_zeros = options.pop("materialize_grads", False)
    with internals.with_torch_functions():
        results = func(*edges, **options)
    if results is None:
        return None
    found = []
    for result, tensor in zip(results, args[1], strict=True):
        if result is None and wants_zeros:
            result = _zeros(behind(tensor), kwargs["create_graph"])
        # Under a policy, forward has the weight in another dtype than the leaf's.
        is_weight = result is not None and isinstance(tensor, Sharded | Unsharded)
        found.append(result.to(tensor.device, _dtype_in_use(tensor)) if is_weight else result)
    return tuple(found)


def _dtype_in_use(weight: Tensor) -> torch.dtype:
    is_forward = scope.innermost() is not None and scope.is_computing()
    copy = weight._store.in_unit() if is_forward and isinstance(weight, Sharded) else None
    return copy.dtype if copy is not None and weight.dtype is copy.store.dtype else weight.dtype


def _zeros(like: Tensor, requires_grad: bool) -> Tensor:
    with internals.without_torch_functions():
        empty = empty_plain(like) if isinstance(like, Sharded) else torch.empty_like(like)
        return empty.zero_().requires_grad_(requires_grad)


class _Link(torch.autograd.Function):
    """Returns the given objects themselves, which makes this node their history."""

    # For each device, a storage that has been linked there.
    _devices: ClassVar[Any] = weakref.WeakValueDictionary()

    @staticmethod
    def note_device(store: Storage, computing: torch.device) -> None:
        """Backward has a thread for each device, and two would start collectives in any order."""
        _Link._devices[store.device] = _Link._devices[computing] = store
        if len(_Link._devices) > 1:
            torch.autograd.set_multithreading_enabled(False)

    @staticmethod
    def forward(
        ctx: Any, values: list[Tensor], intake: Intake | None, *sources: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.intake, ctx.sources = intake, sources if intake else ()
        # See [Note: offload].
        ctx.device = sources[0].device if sources[0].device != values[0].device else None
        return tuple(values)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        wholes = list(gradients)
        if ctx.intake is not None:
            ctx.intake(ctx.sources, wholes, ctx.next_functions)
        if ctx.device is not None:
            wholes = [whole if whole is None else whole.to(ctx.device) for whole in wholes]
        return None, None, *wholes
