"""The plain `x` of `p.data = x`, which in one process would go on sharing the memory of `p`."""

import warnings
import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor

from shardtensor import internals
from shardtensor.comm import callsite
from shardtensor.tensor.base import Sharded, former_placeholders
from shardtensor.tensor.storage import Storage

# For each source's memory, and each offset in it: the storages that were cut from there.
_cut_from: "weakref.WeakKeyDictionary[Any, dict[int, Any]]" = weakref.WeakKeyDictionary()
# With it, the default filter shows one warning for each line of the user's.
_shown: dict[str, Any] = {}

_LEFT_BEHIND = (
    "A sharded tensor whose `.data` was assigned here is being written to, and the plain tensor "
    "that it was given still exists, or was given to another one too. In one process that would "
    "change as well, but it cannot follow a sharded tensor. To tie them, assign the sharded "
    "tensor's `.data` to the other. To keep them apart, assign a `.clone()`."
)


def raise_if_written(store: Storage, source: Tensor) -> None:
    """Make reads of `store` raise once `source` has been written to."""
    if not isinstance(source, Sharded):
        store.watch_former_alias(source)
        return
    writes, reference = source._store.digest, weakref.ref(source)
    version = writes.version

    def has_changed() -> bool:
        now: Any = reference()
        is_plain = now is not None and not isinstance(now, Sharded)
        return writes.version != version or (is_plain and internals.write_count(now) > 0)

    store.source_has_changed = has_changed


def note_cut(store: Storage, source: Tensor) -> "weakref.WeakSet[Storage]":
    """Count `store` among the storages that were cut from `source`, and return them."""
    with internals.without_torch_functions():
        memory = source._store if isinstance(source, Sharded) else source.untyped_storage()
        offset = int(source.storage_offset())
    stores = _cut_from.setdefault(memory, {}).setdefault(offset, weakref.WeakSet())
    stores.add(store)
    return stores


def warn_if_left_behind(store: Storage, source: Tensor) -> None:
    """Warn at the first write to `store`, if the memory of `source` is still in use then.

    It is no error, since a program may never read that again, as with a state dict that it loaded.
    """
    with internals.without_torch_functions():
        if not isinstance(source, Sharded) and _lies_on(store, source):
            return
        is_in_use = _watch_memory(source)
    reference, siblings, site = weakref.ref(store), note_cut(store, source), callsite.user_site()

    def check() -> None:
        if (written := reference()) is None or not (len(siblings) > 1 or is_in_use()):
            return
        # Deferred contents keep their source alive themselves, so it is too early to tell.
        if written.is_deferred and len(siblings) == 1:
            written.digest.on_next_write = check
        else:
            file = site.code.co_filename
            shown = _shown.setdefault(file, {})
            warnings.warn_explicit(_LEFT_BEHIND, UserWarning, file, site.number, registry=shown)

    store.digest.on_next_write = check


def _lies_on(store: Storage, plain: Tensor) -> bool:
    buffer = store.own_buffer
    return buffer is not None and buffer.untyped_storage() is plain.untyped_storage()


def _watch_memory(source: Tensor) -> Callable[[], bool]:
    if isinstance(source, Sharded):
        store, digest = weakref.ref(source._store), source._store.digest
        return lambda: store() is not None or digest in former_placeholders
    memory = weakref.ref(source.untyped_storage())
    return lambda: memory() is not None
