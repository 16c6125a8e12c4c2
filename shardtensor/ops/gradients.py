"""From each rank's whole gradient to its shard of the mean.

Backward computes plain, whole gradients from the rank's own batch. A hook on each leaf averages
and scatters them, which covers operators, checkpointing and custom functions alike. A gradient
that is sharded already has been averaged already.
"""

import functools
import warnings
import weakref
from typing import Any

import torch
from torch import Tensor

from shardtensor import digest, internals, layout, transfer
from shardtensor.comm import callsite, world
from shardtensor.comm.agreement import agree
from shardtensor.errors import UnsupportedError
from shardtensor.layout import Window
from shardtensor.storage import Storage
from shardtensor.tensor import ShardedTensor, read, sharded

_CHECKED_KEY = "shardtensor checked"

# The parameters inside `no_sync()`, by the identity of their attribute dictionaries.
unsynced: dict[int, ShardedTensor] = {}


def watch(tensor: ShardedTensor) -> None:
    """Average the gradients of a leaf. Autograd takes a hook only while `requires_grad` is set."""
    if not tensor._is_watched and tensor.requires_grad and tensor.is_leaf:
        tensor._is_watched = True
        # The hook holds the attributes and not the tensor, which would make a cycle.
        tensor.register_hook(functools.partial(_on_gradient, vars(tensor)))


def warn_of_plain_parameters() -> None:
    """Look, once in each training forward, for parameters whose gradients nobody averages."""
    frame = callsite.module_call(outermost=True) if torch.is_grad_enabled() else None
    if frame is None or _CHECKED_KEY in frame.f_locals:
        return
    frame.f_locals[_CHECKED_KEY] = True
    model = frame.f_locals["self"]
    if isinstance(model, torch.nn.parallel.DistributedDataParallel):
        return
    trained = [(name, p) for name, p in model.named_parameters() if p.requires_grad]
    plain = [name for name, p in trained if not isinstance(p, ShardedTensor)]
    if plain and world.size() > 1:
        warnings.warn(
            f"{plain[0]} is a plain trainable parameter in a sharded model ({len(plain)} in all). "
            "Its gradient is not averaged, so the ranks' copies will drift apart. Call "
            "shardtensor.shard(model) or shardtensor.wrap(model) after adding parameters.",
            stacklevel=2,
        )


def stand_in(tensor: ShardedTensor, values: Tensor) -> Tensor:
    """The plain `values` of `tensor`, in its place in the autograd graph."""
    if tensor.requires_grad and torch.is_grad_enabled():
        return _StandIn.apply(tensor, [values])
    return values


def allocate(store: Storage, window: Window) -> ShardedTensor:
    """An unwritten gradient for a window, with the same owners."""
    result = layout.compact(window, window.dtype)
    cuts = layout.rescale(store.cuts, store.dtype.itemsize, window.dtype.itemsize)
    if cuts is not None and window.nested:
        cuts = layout.compact_cuts(window, cuts)
    else:
        cuts = layout.row_cuts(result, store.sharding.shards)
    origin = hash((digest.of_name("gradient"), window.key, store.twin))
    gradient = store.derive(cuts, window.dtype, store.device, origin)
    gradient.is_gradient, gradient.lazy = True, False
    return sharded(gradient, result)


def flatten(gradient: Tensor, window: Window) -> Tensor:
    """A whole gradient in the memory order of the dense `window`."""
    gradient = gradient.detach().resolve_conj().resolve_neg()
    if gradient.stride() != window.stride:
        gradient = gradient.new_empty_strided(window.shape, window.stride).copy_(gradient)
    return gradient.as_strided((window.numel,), (1,))


def mark_reduced(store: Storage) -> None:
    """Make the digest differ from that of every other gradient, and of this one a step ago."""
    serial = store.sharding.channel().exchanges
    store.record("backward", Window.flat(0, store.numel, store.dtype), serial, replaces=True)


def take_held_back(attributes: dict[str, Any]) -> Tensor | None:
    """The flat gradient that a parameter has accumulated under `no_sync()`, to reduce it now."""
    parameter, placeholder = attributes.pop("_held_back", (None, None))
    gradient = None if parameter is None else parameter.grad
    if not isinstance(gradient, ShardedTensor):
        return None
    whole, gradient._store.unreduced = gradient._store.unreduced, None
    if whole is not None and gradient._store is placeholder:
        parameter.grad = None  # as on the ranks that have not used the parameter
    return whole


def _on_gradient(attributes: dict[str, Any], gradient: Tensor | None) -> Tensor | None:
    if gradient is None or isinstance(gradient, ShardedTensor):
        return None
    store, window = attributes["_store"], attributes["_window"]
    if gradient.layout != torch.strided:
        raise UnsupportedError(
            f"A custom backward gave {store.name} a sparse gradient. Return `.to_dense()` from it."
        )
    with internals.without_torch_functions():
        is_involved = id(attributes) in unsynced or "_held_back" in attributes
        if is_involved and internals.will_accumulate():
            if id(attributes) in unsynced:
                return _hold_back(unsynced[id(attributes)], gradient)
            if (earlier := take_held_back(attributes)) is not None:
                gradient = gradient + layout.lay(layout.compact(window, window.dtype), earlier)
        return _Average.apply(gradient, store, window)


def _hold_back(parameter: ShardedTensor, whole: Tensor) -> Tensor:
    """Keep a gradient on this rank until the next reduction, or until someone reads `.grad`."""
    store, window = parameter._store, parameter._window
    _, placeholder = vars(parameter).get("_held_back", (None, None))
    if parameter.grad is None:
        parameter.grad = zeros = allocate(store, window)
        zeros.zero_()
        placeholder = zeros._store
    elif placeholder is not None and placeholder.unreduced is None:
        placeholder = None  # it has been read since, and holds a real sum
    total = parameter.grad
    if not isinstance(total, ShardedTensor):
        return _Average.apply(whole, store, window)
    flat, kept = flatten(whole, total._window), total._store
    kept.unreduced = flat.clone() if kept.unreduced is None else kept.unreduced.add_(flat)
    kept.arrival = functools.partial(_reduce_held_back, weakref.ref(kept))
    vars(parameter)["_held_back"] = parameter, placeholder
    # Autograd must add something. That is no write to agree on: other ranks may not get here.
    internals.after_backward(kept.unrecorded())
    return allocate(store, window).zero_()


def _reduce_held_back(reference: "weakref.ref[Storage]") -> None:
    store = reference()
    if store is None or internals.is_accumulating_gradient():
        return
    whole, store.unreduced, store.arrival = store.unreduced, None, None
    if whole is not None:
        window = Window.flat(0, store.numel, store.dtype)
        with internals.outside_user_modes():
            mean = _average(whole, store, window)._store
            store.local.add_(mean.local)
        store.record("backward", window, mean.state)


def _average(whole: Tensor, store: Storage, window: Window) -> ShardedTensor:
    result = allocate(store, window)
    target = result._store
    target.sharding.require_member(store.name)
    # Replicas are never gathered, so this is where a difference between them comes to light.
    replicas = [store] if store.is_resident and store.whole is None else []
    agree(target.sharding.channel(), "average", [target], written=replicas)
    mark_reduced(target)
    transfer.start_average([target], [flatten(whole, result._window)], "backward")()
    return result


class _StandIn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: ShardedTensor, values: list[Tensor]) -> Tensor:
        return values[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient if gradient.layout == torch.strided else gradient.to_dense(), None


class _Average(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: Tensor, store: Storage, window: Window) -> ShardedTensor:
        ctx.place = store, window
        return _average(whole, store, window)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        """Every rank's loss depends on the mean, so each gets the mean of their gradients."""
        if not isinstance(gradient, ShardedTensor):
            gradient = _Average.apply(gradient, *ctx.place)
        assert isinstance(gradient, ShardedTensor)
        return stand_in(gradient, read(gradient, "backward")), None, None
