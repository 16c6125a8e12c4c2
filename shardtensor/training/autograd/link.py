"""Where whole, plain weights join autograd's graph.

[Note: the link]
A model computes on plain tensors, and their gradients must reach the sharded leaves. A *link* is
the autograd node that does this: its inputs are sharded tensors, and its outputs their plain
values. The weights of a unit, which are gathered together, share one link. It waits for all their
gradients, and meanwhile a kernel may overwrite the memory of one. So each weight also has a node
that runs as soon as its gradient is made, as a leaf's accumulator does, and copies it if need be.

A unit's nodes are reused from step to step. But a call that comes before an earlier call's backward
gets new ones. Otherwise every weight's whole gradient would wait for the last call's backward.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from shardtensor import internals
from shardtensor.comm import process
from shardtensor.internals import Args, Kwargs
from shardtensor.tensor import scope
from shardtensor.tensor.base import Sharded, Unsharded, sharded_of
from shardtensor.tensor.operands import empty_plain, replace
from shardtensor.tensor.storage import Storage
from shardtensor.training import membership

# A function that gets the gradients of a link's values, and sets those that it takes to None.
Intake = Callable[[list[Tensor | None]], None]

# For a gradient up to this size, copying is faster than checking whether its memory is shared.
LARGEST_ALWAYS_COPIED = 1 << 15
_LENT = "shardtensor has lent the leaf's hooks"
# For each device, a storage that has been linked there.
_devices = process.owned(weakref.WeakValueDictionary[torch.device, Storage]())


def link(values: Sequence[Tensor], sources: Sequence[Tensor], intake: Intake | None = None) -> None:
    """Make gradients flow from `values`, which get the link as their `grad_fn`, to `sources`."""
    if isinstance(first := sources[0], Sharded):
        _note_devices(first._store, values[0].device)
    with torch.inference_mode(False):  # this also turns grad mode on
        _Link.apply(list(values), intake, *sources)


def link_unit(
    values: Sequence[Tensor], sources: Sequence[Tensor], intake: Intake | None = None
) -> Any:
    """Like `link`, but also copy each gradient whose memory may be shared, as soon as it is made.

    Returns the link's node. Call this with torch functions off.
    """
    with internals.outside_user_modes(), torch.enable_grad():
        link(values, sources, intake)
        internals.run_early(node := internals.get_grad_fn(values[0]))
        for weight in values:
            with internals.keeping_write_count(weight):
                if weight.numel() > LARGEST_ALWAYS_COPIED or weight.itemsize == 1:
                    _CountReferences.apply(weight, _copy_if_shared)
                else:
                    _always_copy(weight)
            internals.run_early(internals.get_grad_fn(weight))
    return node


def differentiate(func: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
    """Run `autograd.grad` or `autograd.backward` on the leaves that all uses of a weight reach.

    Torch gets gradient edges, since tensor subclasses would send the call back here.
    """

    def edge(tensor: Tensor) -> Any:
        if type(tensor) in (Tensor, torch.nn.Parameter):
            return tensor
        with internals.without_torch_functions():
            return get_gradient_edge(sharded_of(tensor))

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
            result = _zeros(sharded_of(tensor), kwargs["create_graph"])
        is_weight = result is not None and isinstance(tensor, Sharded | Unsharded)
        found.append(result.to(*_as_in_use(tensor)) if is_weight else result)
    return tuple(found)


def lend_hooks(weights: Sequence[Tensor], leaves: Sequence[Sharded]) -> None:
    """Let the user's hooks on each leaf also run at its weight's own node.

    A custom function may ask `autograd.grad` for the gradient of a weight that it has saved. That
    call stops at the weight's own node, short of the leaf whose hooks torch would run in one
    process. Call this with torch functions off.
    """
    if internals.most_gradient_hooks(leaves) < 2:  # one hook is our own
        return
    for weight, leaf in zip(weights, leaves, strict=True):
        node = internals.get_grad_fn(weight)
        if node and len(internals.gradient_hooks(leaf)) > 1 and _LENT not in node.metadata:
            node.metadata[_LENT], (link_node, _) = True, node.next_functions[0]
            run = functools.partial(_run_lent_hooks, weakref.ref(leaf), link_node)
            internals.add_tensor_hook(node, run)


def _run_lent_hooks(leaf: Callable[[], Any], link_node: Any, gradient: Any) -> Tensor | None:
    if gradient is None or internals.will_accumulate(link_node):
        return None
    with internals.without_torch_functions():
        hooks = list(internals.gradient_hooks(leaf()).values())
    for hook in hooks:
        gradient = gradient if (changed := hook(gradient)) is None else changed
    return gradient


def _as_in_use(weight: Tensor) -> tuple[torch.device, torch.dtype]:
    """Under offload or a precision policy, forward sees another device or dtype than the leaf's."""
    is_forward = scope.innermost() is not None and scope.is_computing()
    if not (is_forward and isinstance(weight, Sharded)):
        return weight.device, weight.dtype
    store = weight._store
    cast = membership.cast_dtype(store) if weight.dtype is store.dtype else None
    return membership.offload_device(store) or weight.device, cast or weight.dtype


def _zeros(like: Tensor, requires_grad: bool) -> Tensor:
    with internals.without_torch_functions():
        empty = empty_plain(like) if isinstance(like, Sharded) else torch.empty_like(like)
        return empty.zero_().requires_grad_(requires_grad)


def _always_copy(weight: Tensor) -> None:
    """Add a node that copies the gradient. Of torch's own, that of `mul_(1)` is the cheapest."""
    values = internals.get_plain_data(weight)
    # Run `mul_` on scratch memory, so that the weight's values stay untouched.
    internals.set_plain_data(weight, values.new_empty(values.shape))
    torch.ops.aten.mul_.Scalar(weight, 1)
    internals.set_plain_data(weight, values)


def _note_devices(store: Storage, computing: torch.device) -> None:
    """Run backward on one thread if several devices are used, to keep the collectives in order."""
    _devices[store.device] = _devices[computing] = store
    if len(_devices) > 1 and torch.autograd.is_multithreading_enabled():
        torch.autograd.set_multithreading_enabled(False)
        process.at_end(lambda: torch.autograd.set_multithreading_enabled(True))


class _Link(torch.autograd.Function):
    """Returns the given objects themselves, which makes this node their `grad_fn`."""

    @staticmethod
    def forward(
        ctx: Any, values: list[Tensor], intake: Intake | None, *sources: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        # Under offload, the sharded leaves are on another device than their values.
        ctx.device = sources[0].device if sources[0].device != values[0].device else None
        ctx.intake = intake
        return tuple(values)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        wholes = list(gradients)
        if ctx.intake is not None:
            ctx.intake(wholes)
        if ctx.device is not None:
            wholes = [whole if whole is None else whole.to(ctx.device) for whole in wholes]
        return None, None, *wholes


class _CountReferences(torch.autograd.Function):
    """Passes the gradient of `weight` through `take`, along with its reference counts."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, take: Callable[[Tensor, object], Tensor]) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.mark_dirty(weight)
        ctx.take = take
        return weight

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None]:
        if gradient is None or gradient.layout is not torch.strided:
            return gradient, None
        counts = internals.reference_counts(gradient) if type(gradient) is Tensor else None
        return ctx.take(gradient, counts), None


def _copy_if_shared(gradient: Tensor, counts: object) -> Tensor:
    """Copy a gradient unless it is new. A kernel may return its input, or its workspace."""
    is_ours = counts in _fresh_counts() and gradient.untyped_storage().resizable()
    return gradient if is_ours else gradient.clone()


@functools.cache
def _fresh_counts() -> frozenset[object]:
    """The reference counts of a new gradient or a view of one.

    Measured, as they vary by version.
    """
    seen = set()

    def note(gradient: Tensor, counts: object) -> Tensor:
        seen.add(counts)
        return gradient

    with internals.outside_dispatch_modes(), internals.outside_user_modes(), torch.enable_grad():
        ones = torch.ones(2, 2, device="cpu")
        weight = _CountReferences.apply(ones.clone().requires_grad_().clone(), note)
        for view in (weight, weight.t()):
            (-view).backward(ones)
    return frozenset(seen)
