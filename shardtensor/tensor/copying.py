"""`copy.copy`, `copy.deepcopy` and pickling of a sharded tensor."""

import copy
import functools
import threading
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from shardtensor import internals, layout
from shardtensor.tensor import digest, transfer
from shardtensor.tensor.base import (
    Place,
    Sharded,
    plain_class,
    sharded,
    user_attributes,
)
from shardtensor.tensor.jobs import Job
from shardtensor.tensor.queue import queue_for
from shardtensor.tensor.storage import Storage

# For each storage: its version when it was last gathered for saving, and the gathered memory.
_gathered: "weakref.WeakKeyDictionary[Storage, tuple[int, weakref.ref]]" = (
    weakref.WeakKeyDictionary()
)


def shallow_copy(tensor: Sharded) -> Tensor:
    result = tensor.detach().requires_grad_(tensor.requires_grad)
    vars(result).update(user_attributes(tensor), _is_param=tensor._is_param)
    return result


def deep_copy(tensor: Sharded, memo: dict[int, Any]) -> Tensor:
    if not tensor.is_leaf:
        raise RuntimeError("Only tensors that are leaves of the graph can be deep-copied.")
    store, window, is_param = tensor._store, tensor._window, tensor._is_param
    if is_param and not window.covers(store.numel, store.dtype):
        with torch.no_grad():
            result = torch.empty_like(tensor).copy_(tensor)
    else:
        # As in torch, copies of other tensors keep their aliasing, but each parameter gets its own
        # memory.
        key = id(tensor.__dict__) if is_param else id(store)
        if store.whole is not None:
            if key not in memo:
                memo[key] = store.whole.clone()
            result = layout.view_in(window, memo[key]).detach()
        elif key in memo:
            result = sharded(memo[key]._store, window)
        else:
            result = _on_a_copy(tensor)
            # Hold a tensor, since the queue may skip filling a storage that has none.
            memo[key] = result.detach()
    if is_param:
        result = Parameter(result, tensor.requires_grad)
        cls: Any = type(tensor) if isinstance(result, Sharded) else plain_class(tensor)
        result.__class__ = cls
        if store.is_under_ddp and isinstance(result, Sharded):
            result._is_copy = True
    else:
        result.requires_grad_(tensor.requires_grad)
        result.grad = copy.deepcopy(tensor.grad, memo)
    if not is_param or plain_class(tensor) is not Parameter:
        result.__dict__.update(copy.deepcopy(user_attributes(tensor), memo))
    return result


def _on_a_copy(tensor: Sharded) -> Sharded:
    """Copy the tensor's storage, and return the same view of the copy."""
    store = tensor._store
    with internals.without_torch_functions():
        queue = queue_for(store, (tensor,))
        other = store.derive(store.cuts, store.dtype, store.device, digest.of_name("copy"))
        result = sharded(other, tensor._window)
        if queue is None:
            other.take_copy_of(store)
        else:
            places = Place.of_all(other), Place.of_all(store)
            # Allocate now, so that a copy which does not fit fails on the line that asks for it.
            memory = None if store.own_buffer is None else store.allocate(store.stop - store.start)
            on_shards = functools.partial(_copy_shard, other, store, memory)
            queue.add(Job("deepcopy", places, {}, (), on_shards, Tensor.copy_))
    return result


def _copy_shard(target: Storage, source: Storage, memory: Tensor | None, *_: object) -> None:
    target.take_copy_of(source, memory)


class SaverCopy:
    """Keeps a gathered copy of a tensor alive while a library saves it through a raw pointer."""

    def __init__(self) -> None:
        self._memory: torch.UntypedStorage | None = None
        self._thread = 0

    def of(self, store: Storage) -> torch.UntypedStorage:
        self._memory = memory = gathered_memory(store, "untyped_storage()")
        self._thread = threading.get_ident()
        store.queue.saver_copies.add(self)
        return memory

    def release(self) -> None:
        """Free the copy at an optimizer's step, unless another thread may still be saving it."""
        if self._thread == threading.get_ident():
            self._memory = None


def gathered_memory(store: Storage, op: object) -> torch.UntypedStorage:
    """Gather a storage for saving. Tied tensors get the same memory for as long as it lives."""
    store.settle()
    version, reference = _gathered.get(store, (None, lambda: None))
    memory = reference() if version == store.digest.version and not store.is_resident else None
    if memory is None:
        with internals.outside_user_modes():
            whole = transfer.fetch_whole(store, op)
            # A rank that saves alone gathers to the CPU, or the whole model would fill its device.
            is_alone = not store.is_resident and store.queue.channel.rounds.was_alone
            memory = (whole.cpu() if is_alone else whole).untyped_storage()
        _gathered[store] = store.digest.version, weakref.ref(memory)
    return memory


def reduce_to_plain(tensor: Sharded, protocol: Any) -> Any:
    """Pickle as a plain tensor, which loads without this library."""
    store = tensor._store
    memory = gathered_memory(store, "pickling or torch.save")
    with internals.outside_user_modes():
        flat = torch.empty(0, dtype=store.dtype, device=memory.device).set_(memory)
        plain = layout.view_in(tensor._window, flat).detach()
        plain = Parameter(plain, False) if tensor._is_param else plain
    plain.__dict__.update(user_attributes(tensor))
    return plain.requires_grad_(tensor.requires_grad).__reduce_ex__(protocol)
