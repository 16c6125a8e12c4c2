"""The plain `x` of `p.data = x`, which in one process would go on sharing the memory of `p`."""

import warnings
import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor

from shardtensor import internals
from shardtensor.comm import callsite
from shardtensor.tensor.base import Sharded, former_placeholders
from shardtensor.tensor.storage import Storage, is_whole_memory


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


def warn_if_left_behind(store: Storage, source: Tensor) -> None:
    """Warn at the first write to `store`, if the memory of `source` is still in use then.

    It is no error, since a program may never read that again, as with a state dict that it loaded.
    """
    with internals.without_torch_functions():
        if not isinstance(source, Sharded) and store.is_resident and is_whole_memory(source):
            return  # the storage is that very memory
        is_in_use = _watch_memory(source)
    owner, site = weakref.proxy(store), callsite.user_site()

    def warn() -> None:
        if is_in_use():
            warnings.warn_explicit(
                f"{owner.name} is being written to, and the plain tensor that was assigned to its "
                "`.data` here still exists. In one process that would change too, but it cannot "
                "follow a sharded tensor. To tie the two, assign the other way round. To keep "
                "them apart, assign a `.clone()`.",
                UserWarning,
                site.code.co_filename,
                site.number,
            )

    store.digest.on_next_write = warn


def _watch_memory(source: Tensor) -> Callable[[], bool]:
    if isinstance(source, Sharded):
        store, digest = weakref.ref(source._store), source._store.digest
        return lambda: store() is not None or digest in former_placeholders
    memory = weakref.ref(source.untyped_storage())
    return lambda: memory() is not None
