"""Where the values of a deferred parameter are. See [Note: deferred parameters].

Either they are described by the storage's log of writes ([Note: deferred contents]), or the storage
is materialized: it has plain memory on its device. `move_to_log` moves that memory to the host and
makes it the log's first entry. Call every function but `make_plain` with torch functions disabled.
"""

import functools
import threading
import weakref
from collections.abc import Iterable
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils.hooks import RemovableHandle

from shardtensor import internals
from shardtensor.comm.sharding import single_rank
from shardtensor.deferred import writes
from shardtensor.deferred.host_values import HostValues, mapped_file
from shardtensor.layout import Window
from shardtensor.tensor import digest, scope
from shardtensor.tensor.base import Sharded, placeholders, plain_class, sharded_class
from shardtensor.tensor.plain import tensors_on, turn_plain
from shardtensor.tensor.rng_sync import kernels_of
from shardtensor.tensor.storage import Role, Storage, spans_its_memory

# A smaller tensor is quicker to fill than to defer.
SMALLEST_BYTES = 256 << 10
# How many storages stay materialized on accelerators, for initialisers that alternate among a few.
_MOST_ON_DEVICES = 3

_on_devices: "list[weakref.ref[Storage]]" = []
# The `id`s of modules whose parameters have been made plain, and the forward hook that does it.
_called: set[int] = set()
_hooks: list[RemovableHandle] = []
_lock = threading.RLock()
# All deferred parameters share one single-rank sharding, which needs no process group.
_sharding = functools.cache(single_rank)


class MadePlain:
    """The storages that were deferred and have turned plain."""

    count = 0
    families: ClassVar["weakref.WeakKeyDictionary[torch.UntypedStorage, object]"] = (
        weakref.WeakKeyDictionary()
    )


def is_deferred(tensor: Any) -> bool:
    return issubclass(type(tensor), Sharded) and tensor._store.family is not None


def family_of(tensor: Any) -> object:
    """What a parameter has in common with its copies, also after it has turned plain, or None."""
    if isinstance(tensor, Sharded):
        return tensor._store.family
    return MadePlain.families.get(tensor.untyped_storage())


def are_any_deferred() -> bool:
    return any(store.family is not None and tensors_on(store) for store in list(placeholders))


def can_hold(plain: Tensor) -> bool:
    """Whether `plain` is large and spans memory that we can take over, unlike numpy's."""
    if plain.layout is not torch.strided or plain.is_meta or plain.is_quantized or plain.is_nested:
        return False
    if plain.nbytes < SMALLEST_BYTES or plain.is_inference() or not spans_its_memory(plain):
        return False
    return plain.untyped_storage().resizable() or mapped_file(plain) is not None


def materialized_on(plain: Tensor, family: object) -> Storage:
    """Return a materialized storage on the memory of a tensor that `can_hold` accepts."""
    store = Storage.for_window(Window.of(plain), _sharding(), plain.device, 0)
    store.role, store.lazy, store.family = Role.PLACEHOLDER, True, family
    store.recut(store.sharding, store.cuts, plain.data.as_strided((store.numel,), (1,)).data)
    return store


def move_to_log(store: Storage) -> None:
    """Hand the memory to the log, where an overwrite frees it, unless a plain tensor shares it."""
    memory = store.own_buffer
    if memory is None or store.family is None or internals.tensors_on_memory_of(memory) > 1:
        return
    source = HostValues(memory, is_ours=True)
    store.recut(store.sharding, store.cuts, None)
    store.restart(0)
    store.write(writes.Copy(Window.flat(0, store.numel, store.dtype), source))


def note_use(stores: Iterable[Storage]) -> None:
    """Mark storages as just used, and move the oldest on accelerators to their logs."""
    for store in stores:
        if store.is_materialized and store.device.type != "cpu":
            others = (other for other in _on_devices if other() not in (None, store))
            _on_devices[:] = [*others, weakref.ref(store)]
    while len(_on_devices) > _MOST_ON_DEVICES:
        if (oldest := _on_devices.pop(0)()) is not None:
            move_to_log(oldest)


def load(target: Sharded, plain: Tensor) -> None:
    """Log a copy from a plain tensor of the same shape, into a storage that is not materialized."""
    target._store.record("copy_", target._window, 0, replaces=True)
    target._store.write(writes.Copy(target._window, HostValues(plain, is_ours=False)))


def summary_of(tensor: Any) -> int:
    """Hash a tensor's values or, if it has only a log, the logged writes and their sources."""
    if not is_deferred(tensor):
        return digest.of_values(tensor)
    if (store := tensor._store).is_materialized:
        return digest.of_values(store.view(tensor._window))
    sources = (source.digest for source in writes.host_values_in(store.contents))
    return hash((store.digest.value, digest.of_text(kernels_of(store.device)), *sources))


def make_plain_at_next_call() -> None:
    """Arrange for the next call of any module to make its deferred parameters plain first.

    Call this whenever parameters are deferred. A forward may look at their classes, as
    `TransformerEncoder`'s does, or pass them to autograd without a torch function, as a custom
    `autograd.Function` does.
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
    """Turn the deferred tensors among `tensors` plain, together with their views."""
    for tensor in filter(is_deferred, tensors):
        with _lock, internals.unseen():
            if not is_deferred(tensor):  # another thread has made it plain meanwhile
                continue
            turn_plain(store := tensor._store)
            MadePlain.families[store.local.untyped_storage()] = store.family
            MadePlain.count += 1
            store.family = None
            for held_by_a_graph in list(tensors_on(store).values()):
                scope.install_hooks()
                held_by_a_graph.__class__ = sharded_class(plain_class(held_by_a_graph))
