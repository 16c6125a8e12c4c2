"""Where the values of a deferred parameter are. See [Note: deferred parameters].

They are in the storage's log of writes, or else it is *resident*: it has plain memory on its
device. Putting it away hands that memory to the log, on the host. All but `make_plain` are to be
called with torch functions off.
"""

import functools
import threading
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils.hooks import RemovableHandle

from shardtensor import internals
from shardtensor.comm.sharding import alone
from shardtensor.deferred import writes
from shardtensor.deferred.host_values import HostValues, mapped_file
from shardtensor.layout import Window
from shardtensor.tensor import digest, scope
from shardtensor.tensor.base import Sharded, placeholders, plain_class, sharded_class
from shardtensor.tensor.plain import tensors_on, turn_plain
from shardtensor.tensor.rng_sync import kernels_of
from shardtensor.tensor.storage import Role, Storage, is_whole_memory

# Below this, filling a tensor is quicker than putting it off.
LARGE_BYTES = 256 << 10
# This many stay resident on accelerators, for an initialiser that goes back and forth.
_MOST_ON_DEVICES = 3

_on_devices: "list[weakref.ref[Storage]]" = []
# The `id`s of the modules that have no deferred parameters any more, and the hook that sees to it.
_called: set[int] = set()
_hooks: list[RemovableHandle] = []
_lock = threading.RLock()
# One for all, whether or not there is a process group yet.
_sharding = functools.cache(alone)


def is_deferred(tensor: Any) -> bool:
    return issubclass(type(tensor), Sharded) and tensor._store.family is not None


def are_any_deferred() -> bool:
    return any(store.family is not None and tensors_on(store) for store in list(placeholders))


def can_hold(plain: Tensor) -> bool:
    """Whether it is all of some ordinary memory. That of numpy, or of other processes, is not."""
    if plain.layout is not torch.strided or plain.is_meta or plain.is_quantized or plain.is_nested:
        return False
    if plain.nbytes < LARGE_BYTES or plain.is_inference() or not is_whole_memory(plain):
        return False
    return plain.untyped_storage().resizable() or mapped_file(plain) is not None


def resident_on(plain: Tensor, family: object) -> Storage:
    """A storage on the memory of a tensor that it `can_hold`."""
    store = Storage.for_window(Window.of(plain), _sharding(), plain.device, 0)
    store.role, store.lazy, store.family = Role.PLACEHOLDER, True, family
    store.recut(store.sharding, store.cuts, plain.data.as_strided((store.numel,), (1,)).data)
    return store


def put_away(store: Storage) -> None:
    """Unless a plain tensor shares its memory. An initialiser's overwrite then frees that."""
    memory = store.own_buffer
    if memory is None or store.family is None or internals.tensors_on_memory_of(memory) > 1:
        return
    source = HostValues(memory, is_ours=True)
    store.recut(store.sharding, store.cuts, None)
    store.restart(0)
    store.write(writes.Copy(Window.flat(0, store.numel, store.dtype), source))


def note_use(stores: Iterable[Storage]) -> None:
    """Keep the accelerator from filling up with those that have been read."""
    for store in stores:
        if store.is_materialized and store.device.type != "cpu":
            others = (other for other in _on_devices if other() not in (None, store))
            _on_devices[:] = [*others, weakref.ref(store)]
    while len(_on_devices) > _MOST_ON_DEVICES:
        if (oldest := _on_devices.pop(0)()) is not None:
            put_away(oldest)


def load(target: Sharded, plain: Tensor) -> None:
    """Log a copy from a plain tensor of the same shape, into a storage that is not resident."""
    target._store.record("copy_", target._window, 0, replaces=True)
    target._store.write(writes.Copy(target._window, HostValues(plain, is_ours=False)))


def summary_of(tensor: Any) -> int:
    """A hash of a tensor's values or, if they are in a log, of the writes and of what they read."""
    if not is_deferred(tensor):
        return digest.of_values(tensor)
    if (store := tensor._store).is_materialized:
        return digest.of_values(store.view(tensor._window))
    sources = (source.digest for source in writes.host_values_in(store.contents))
    return hash((store.digest.value, digest.of_text(kernels_of(store.device)), *sources))


def before_calls() -> None:
    """There are new deferred parameters. Have a module's call make all of its own plain first.

    Its code may look at their classes, as `TransformerEncoder` does, or give them to autograd
    without a torch function, as a custom function does.
    """
    _called.clear()
    if not _hooks:
        _hooks.append(register_module_forward_pre_hook(_before_call))
        scope.silence_warning_of_global_hooks()


def stop_watching_calls_if_idle() -> None:
    if _hooks and not are_any_deferred():
        _hooks.pop().remove()


def _before_call(module: Module, _: object) -> None:
    if not torch.compiler.is_compiling() and id(module) not in _called:
        _called.update(map(id, internals.submodules(module)))
        make_plain(module.parameters())
        stop_watching_calls_if_idle()


def make_plain(tensors: Iterable[Any]) -> None:
    """End the deferral of those of these that are deferred, and of their views."""
    for tensor in filter(is_deferred, tensors):
        with _lock, internals.unseen():
            if not is_deferred(tensor):  # another thread has come first
                continue
            turn_plain(store := tensor._store)
            store.family = None
            for held_by_a_graph in list(tensors_on(store).values()):
                scope.install_hooks()
                held_by_a_graph.__class__ = sharded_class(plain_class(held_by_a_graph))
