"""Where whole, plain weights join autograd's graph.

[Note: the link]
A model computes on plain tensors, and their gradients must reach the sharded leaves. A node for
each weight does that: its input is the sharded tensor, and its output the plain values. In a unit,
that node runs as soon as the weight's gradient is complete, as a leaf's accumulator does, since the
next kernel may overwrite that memory. It lasts from step to step. But a call that comes before an
earlier one's backward gets new nodes, or a whole gradient of every weight would wait for the last.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from shardtensor import internals
from shardtensor.comm import process
from shardtensor.internals import Args, Kwargs
from shardtensor.tensor import scope
from shardtensor.tensor.base import Sharded, Unsharded, behind
from shardtensor.tensor.operands import empty_plain, replace
from shardtensor.tensor.storage import Storage
from shardtensor.training import membership

# The `reference_counts` of a gradient as it arrives.
Counts = tuple[int, ...]

# For each device, a storage that has been linked there.
_devices = process.owned(weakref.WeakValueDictionary[torch.device, Storage]())


class Intake(Protocol):
    # Whether it is worth finding out that a gradient needs no copy.
    is_large: bool

    def take(self, gradient: Tensor | None, counts: Counts | None) -> Tensor | None:
        """Returns what autograd is to pass on."""


def link(values: Tensor, source: Tensor, intake: Intake | None = None) -> None:
    """Make the gradient of the very object `values` flow to `source`, which requires one."""
    if isinstance(source, Sharded):
        _note_devices(source._store, values.device)
    with torch.inference_mode(False):  # which turns autograd on, too
        _Link.apply([values], intake, source)


def is_ours_alone(gradient: Tensor, counts: Counts | None) -> bool:
    """Whether nobody else can write to a gradient, as a kernel could to its workspace."""
    return (
        counts is not None and counts in _fresh_counts() and gradient.untyped_storage().resizable()
    )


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
    if is_forward and isinstance(weight, Sharded) and weight.dtype is weight._store.dtype:
        return membership.cast_dtype(weight._store) or weight.dtype
    return weight.dtype


def _zeros(like: Tensor, requires_grad: bool) -> Tensor:
    with internals.without_torch_functions():
        empty = empty_plain(like) if isinstance(like, Sharded) else torch.empty_like(like)
        return empty.zero_().requires_grad_(requires_grad)


def _note_devices(store: Storage, computing: torch.device) -> None:
    """Backward has a thread for each device, and two would start collectives in any order."""
    _devices[store.device] = _devices[computing] = store
    if len(_devices) > 1 and torch.autograd.is_multithreading_enabled():
        torch.autograd.set_multithreading_enabled(False)
        process.at_end(lambda: torch.autograd.set_multithreading_enabled(True))


@functools.cache
def _fresh_counts() -> frozenset[Counts | None]:
    """Those of a new gradient, and of a view of one. They differ by version, so this tries it."""
    seen = []

    class Probe:
        is_large = True

        def take(self, gradient: Tensor | None, counts: Counts | None) -> None:
            seen.append(counts)

    with internals.outside_dispatch_modes(), internals.outside_user_modes(), torch.enable_grad():
        source, values = torch.ones(2, 2, 2, device="cpu").data
        link(values := values.clone(), source.clone().requires_grad_(), Probe())
        for view in (values, values.t()):
            (-view).backward(source)
    return frozenset(seen)


class _Link(torch.autograd.Function):
    """Returns the given object itself, which makes this node its history."""

    @staticmethod
    def forward(ctx: Any, values: list[Tensor], intake: Intake | None, source: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        # See [Note: offload].
        ctx.intake, ctx.device = (
            intake,
            source.device if source.device != values[0].device else None,
        )
        return values[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[None, None, Tensor | None]:
        if (intake := ctx.intake) is not None:
            is_counted = intake.is_large and type(gradient) is Tensor
            is_counted = is_counted and gradient.layout is torch.strided  # type: ignore[union-attr]
            counts = internals.reference_counts(gradient) if is_counted else None  # type: ignore[arg-type]
            gradient = intake.take(gradient, counts)
        if gradient is not None and ctx.device is not None:
            gradient = gradient.to(ctx.device)
        return None, None, gradient
