"""Giving a tensor another storage: `.data = x`, `set_`, and turning a plain tensor sharded."""

import threading
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from shardtensor import digest, internals, layout, transfer
from shardtensor.comm.sharding import Sharding
from shardtensor.dispatch import Args, Kwargs, rule, step
from shardtensor.errors import UnsupportedError
from shardtensor.internals import Op
from shardtensor.layout import Window
from shardtensor.ops import gradients
from shardtensor.ops.recipes import Joined, Recipe
from shardtensor.storage import Storage, copying, replay
from shardtensor.tensor import ShardedTensor, read, rebind, sharded, sharded_class

aten = torch.ops.aten

# The writes that plain tensors' untouched memory is still owed. See [Note: placeholders].
placeholders: "weakref.WeakKeyDictionary[torch.UntypedStorage, Storage]" = (
    weakref.WeakKeyDictionary()
)


_in_use = threading.local()


def cut(plain: Tensor, sharding: Sharding, device: torch.device, identity: int) -> ShardedTensor:
    """This rank's part of a plain tensor that every rank has. Nothing is sent."""
    with internals.outside_user_modes():
        window = layout.compact(Window.of(plain), plain.dtype)
        store = Storage.for_window(window, sharding, device, identity)
        store.lazy = Storage.keep_sources
        owed = placeholders.get(plain.untyped_storage()) if placeholders else None
        if (
            owed is not None
            and not owed.is_materialized
            and Window.of(plain).covers(owed.numel, owed.dtype)
        ):
            store.restart_digest(owed.state)
            store.pending = list(owed.pending)
            if not owed.overwrites and plain.is_cpu:
                # It came from `empty`, and another thread may have filled it unseen.
                store.pending.insert(0, copying(plain, window))
        else:
            if owed is not None:
                settle(plain.untyped_storage())
            store.fill_from(plain, window)
        return sharded(store, window)


def cut_unplaced(
    tensor: ShardedTensor, sharding: Sharding, device: torch.device, identity: int
) -> ShardedTensor:
    """This rank's part of a tensor whose values are still in a file. Only that part is read."""
    with internals.outside_user_modes():
        source, window = tensor._store, tensor._window
        if source.is_materialized or not window.is_row_major or window.dtype != source.dtype:
            return cut(read(tensor, "loading"), sharding, device, identity)
        result = layout.compact(window, window.dtype)
        store = Storage.for_window(result, sharding, device, identity)
        store.lazy = Storage.keep_sources
        store.restart_digest(hash((source.state, window.key)))
        store.pending = [Joined([(Recipe.of(source), window.offset, window.numel)], 1)]
        return sharded(store, result)


def settle(memory: torch.UntypedStorage) -> None:
    """Make the writes that a placeholder's memory is owed."""
    owed = placeholders.pop(memory)
    with internals.outside_user_modes():
        buffer = owed.allocate(0).set_(memory)
        if owed.is_materialized:
            buffer.copy_(owed.local)
    replay(owed.pending, buffer, 0)


@step
def set_data(target: ShardedTensor, source: Tensor) -> None:
    """`target.data = source`"""
    old = target._store
    with internals.without_torch_functions():
        if source.layout != torch.strided or source.is_meta:
            raise RuntimeError(
                "Attempted to set `.data` to a tensor of an incompatible tensor type."
            )
        if target.requires_grad and not (source.is_floating_point() or source.is_complex()):
            raise RuntimeError(
                "A tensor that requires gradients must be floating point or complex."
            )
        if isinstance(source, ShardedTensor) and source._store is old:
            rebind(target, old, source._window)
        elif old.whole is not None:
            _assign_while_gathered(target, source)
        elif isinstance(source, ShardedTensor):
            _replace_storage(target, source)
        else:
            identity = hash((old.identity, digest.of_name("assigned")))
            part = cut(source, old.sharding.sharded, source.device, identity)
            part._store.watch_former_alias(source)
            _replace_storage(target, part)


def _replace_storage(target: ShardedTensor, source: ShardedTensor) -> None:
    old, store = target._store, source._store
    rebind(target, store, source._window)
    store.is_gradient |= old.is_gradient
    if not store.is_owned:
        store.label, store.twin, store.trainer_ref = old.label, old.twin, old.trainer_ref
    if target._is_param:
        take_ownership(target)


def _assign_while_gathered(target: ShardedTensor, source: Tensor) -> None:
    """One rank may be here alone, so the values can change, and the storage cannot."""
    store = target._store
    if (source.shape, source.dtype) != (target.shape, target.dtype):
        raise UnsupportedError(
            f"Inside gathered(), {store.name} cannot take another shape or dtype. Assign it on "
            "every rank, outside the block."
        )
    values = read(source, "assigning .data") if isinstance(source, ShardedTensor) else source
    with torch.no_grad():
        layout.lay(target._window, store.resident).copy_(values)
    store.version += 1


@step
def take_ownership(parameter: ShardedTensor) -> None:
    """Cut the storage of a new parameter by rows, if it is only a result of some computation."""
    store, window = parameter._store, parameter._window
    is_loose = not (store.is_owned or store.is_unplaced) and store.whole is None
    if is_loose and window.covers(store.numel, store.dtype):
        sharding = store.sharding if window.shape else store.sharding.replicated
        transfer.redistribute(
            store, sharding, layout.row_cuts(window, sharding.shards), "Parameter"
        )
    store.is_owned = True


def turn_sharded(tensor: Tensor, store: Storage, window: Window) -> Tensor:
    """Make the very object `tensor` sharded, so all references follow. Returns its former self."""
    with internals.outside_user_modes():
        former = sharded(store, window)
        former.requires_grad = tensor.requires_grad
        cls, is_parameter, gradient = (
            sharded_class(type(tensor)),
            isinstance(tensor, Parameter),
            tensor.grad,
        )
        with internals.keeping_hooks(tensor):
            try:
                internals.swap_implementations(tensor, former)
            except RuntimeError as error:
                raise UnsupportedError(
                    f"{store.name} cannot be sharded while a profiler or autocast holds on to it. "
                    "Shard it before its first use in that block, or after the block."
                ) from error
            tensor.__class__, former.__class__ = cls, Tensor  # type: ignore[assignment]
            vars(tensor).update(vars(former), _is_param=is_parameter)
            vars(former).clear()
            assert isinstance(tensor, ShardedTensor)
            gradients.watch(tensor)
        if (
            gradient is not None
            and gradient.shape == tensor.shape
            and gradient.dtype == tensor.dtype
        ):
            tensor.grad = gradients.allocate(store, window).copy_(gradient.to_dense())
        store.is_owned |= is_parameter
    return former


@rule("view", aten.set_)
def set_storage(op: Op, args: Args, kwargs: Kwargs) -> Any:
    target = args[0]
    if not isinstance(target, ShardedTensor):
        raise UnsupportedError(
            f"A plain tensor cannot be set_() to {args[1]._store.name}, since no rank has all of "
            "its memory. Assign `.data` instead, or use `.full_tensor()`."
        )
    if op is aten.set_.source_Tensor:
        source = args[1]
    else:
        source = op(torch.empty(0, dtype=target.dtype, device=target.device), *args[1:], **kwargs)
    if source.dtype != target.dtype:
        raise RuntimeError(f"Could not set a tensor of {source.dtype} to one of {target.dtype}.")
    set_data(target, source)
    return target


def _share_with_plain(target: Tensor, source: Tensor) -> None:
    """`plain.data = sharded` would leave a plain tensor with no memory, so it turns sharded."""
    if not isinstance(source, ShardedTensor) or isinstance(target, ShardedTensor):
        return
    with internals.without_torch_functions():
        if target.is_meta or target.layout != torch.strided:
            return
        if not target.is_leaf or not internals.is_plain(target):
            raise UnsupportedError(
                f"{source._store.name} is sharded, and can be the `.data` of a plain leaf tensor "
                "only. Assign `.full_tensor()` instead."
            )
        if target.requires_grad and not (source.is_floating_point() or source.is_complex()):
            raise RuntimeError(
                "A tensor that requires gradients must be floating point or complex."
            )
    # Torch goes on to use the former implementation, through a pointer that does not own it.
    _in_use.former = turn_sharded(target, source._store, source._window)


_registration = internals.before_data_is_set(_share_with_plain)
