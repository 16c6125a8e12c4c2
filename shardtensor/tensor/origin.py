"""How a temporary was computed, for a rank that has made it alone. See [Note: reading alone].

`p.grad.pow(2)` on one rank gives a sharded tensor of which no other rank has a part. Its origin
names the operators and the values that they read, and keeps none of their memory.
"""

import weakref
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor

from shardtensor import internals, layout
from shardtensor.internals import Args, Kwargs, Op
from shardtensor.layout import Window
from shardtensor.tensor.base import Sharded
from shardtensor.tensor.operands import replace, written_names
from shardtensor.tensor.storage import Storage

_LONGEST = 128
_MOST_PLAIN_ELEMENTS = 1024

Fetch = Callable[[Storage], Tensor]


def _mark(store: Storage) -> object:
    """Equal at two times only if nothing can have written to the storage in between.

    A digest cannot tell that, since different writes may have the same one.
    """
    local = store.own_buffer if store.is_exposed else None
    if local is not None and internals.tensors_on_memory_of(local) > 1:
        return object()  # the script holds this rank's part, and may write to it at any time
    return store.digest.version, store.exposures


class _Source:
    """A window on a storage, with the values that it has now."""

    def __init__(self, store: Storage, window: Window) -> None:
        self.window, self.store, self._mark = window, weakref.ref(store), _mark(store)
        origin = store.origin
        self.origin = origin if origin is not None and origin.mark == self._mark else None

    def is_usable(self) -> bool:
        return self._is_unchanged() or (self.origin is not None and self.origin.is_usable())

    def flat(self, fetch: Fetch) -> Tensor:
        if self.origin is not None and self.origin.is_usable():
            return self.origin.compute(fetch)
        return fetch(self.store())  # type: ignore[arg-type]

    def _is_unchanged(self) -> bool:
        return (store := self.store()) is not None and _mark(store) == self._mark


class Origin:
    """One operator. Make it before the call, and `give` it to the result."""

    # The storages that have been given one since the ranks last met for an optimizer's step.
    results: ClassVar["weakref.WeakSet[Storage]"] = weakref.WeakSet()

    def __init__(self, op: Op, args: Args, kwargs: Kwargs) -> None:
        self.mark: object = None
        self.length, self._op = 1, op
        self._sources: list[_Source] = []
        self._args, self._kwargs = replace(Tensor, self._remember, args, kwargs)

    def give(self, result: Sharded) -> None:
        store = result._store
        store.origin = None
        is_lost = written_names(self._op) and self._sources[0].origin is None
        if self.length <= _LONGEST and not is_lost:
            self.mark, self._window, self._size = _mark(store), result._window, store.numel
            self._dtype, self._device, store.origin = store.dtype, store.device, self
            Origin.results.add(store)

    def reads(self, store: Storage) -> bool:
        return any(source.store() is store for source in self._sources)

    def is_usable(self, store: Storage | None = None) -> bool:
        is_current = store is None or _mark(store) == self.mark
        return is_current and all(source.is_usable() for source in self._sources)

    def compute(self, fetch: Fetch) -> Tensor:
        """All of the result's storage, flat."""
        flats = {source: source.flat(fetch) for source in self._sources}
        args, kwargs = replace(
            _Source, lambda s: layout.lay(s.window, flats[s]), self._args, self._kwargs
        )
        result = self._op(*args, **kwargs)
        if written_names(self._op):
            return flats[self._args[0]]
        flat = torch.empty(self._size, dtype=self._dtype, device=self._device)
        layout.lay(self._window, flat).copy_(result)
        return flat

    def _remember(self, tensor: Tensor) -> Any:
        if not isinstance(tensor, Sharded):
            self.length += _LONGEST * (tensor.numel() > _MOST_PLAIN_ELEMENTS)
            return tensor.clone() if self.length <= _LONGEST else None
        self._sources.append(source := _Source(tensor._store, tensor._window))
        self.length += source.origin.length if source.origin else 0
        return source
