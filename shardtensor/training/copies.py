"""A whole, plain copy of one storage, and writing its changes back to the shard."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn, Protocol

import torch
from torch import Tensor

from shardtensor import internals, layout, memory
from shardtensor.errors import UnsupportedError
from shardtensor.layout import Window
from shardtensor.tensor import digest, transfer
from shardtensor.tensor.base import Sharded, Unsharded, sharded
from shardtensor.tensor.fallback import write_back
from shardtensor.tensor.storage import Storage
from shardtensor.training import membership
from shardtensor.training.schedule import generation

# For each gathered buffer in use: a function from a byte offset to the copy there, and the buffer.
_marks: dict[int, tuple[Callable[[int], Any], Tensor]] = {}
_write_count = internals.plain_write_count


class Place(NamedTuple):
    """The fields of a `Window` (a view's place in its storage), which are faster to make."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    conj: bool
    neg: bool


class SavingCall(Protocol):
    """What the saved-tensor hooks need of a `call.Call`."""

    @property
    def saving(self) -> Callable[[], object]: ...
    def resume(self) -> None: ...
    def values_for_backward(
        self, store: Storage, window: Window | Place, dtype: torch.dtype, device: torch.device
    ) -> Tensor: ...


class User(Protocol):
    """A `call.CallPhase`, which holds gathered weights for as long as it runs."""

    @property
    def call(self) -> SavingCall: ...


class Holder(Protocol):
    """The owner of a gathered copy: an `UnshardedUnit` or a `LoneUnit`."""

    @property
    def users(self) -> Sequence[User]: ...
    def note_write(self, store: Storage, *, is_counted: bool) -> None: ...


class WholeCopy:
    """All values of `store`, in the memory of `buffer` from element `first` on.

    Call its methods under `outside_user_modes`.
    """

    # Whether forward has assigned these values to `.data`. They may then differ by rank.
    is_assigned = False
    # A snapshot to compare with, taken by `expose`. See [Note: writes to weights] in `writes.py`.
    _before: Tensor | None = None
    _writes = 0
    # The numpy arrays that the model has made on this memory.
    arrays: tuple[weakref.ref[Any], ...] = ()

    def __init__(
        self, store: Storage, holder: Holder, buffer: Tensor, first: int, version: int
    ) -> None:
        self.store, self.holder, self.buffer, self._first = store, holder, buffer, first
        self.dtype, self.version = buffer.dtype, version
        # The plain tensors on this memory that the model was given, each with its sharded tensor.
        self.given: list[tuple[Tensor, Sharded]] = []
        # The views that the model has taken of those. See [Note: watched weights] in `watched.py`.
        self.views: list[weakref.ref[Tensor]] = []

    @staticmethod
    def on(whole: Tensor, store: Storage, holder: Holder) -> "WholeCopy":
        return WholeCopy(store, holder, whole, int(whole.storage_offset()), store.digest.version)

    @property
    def whole(self) -> Tensor:
        return self.buffer.as_strided((self.store.numel,), (1,), self._first)

    @property
    def is_current(self) -> bool:
        return self.version == self.store.digest.version

    @property
    def is_rounded(self) -> bool:
        return membership.rounds(self.dtype, self.store)

    @property
    def is_on_shards(self) -> bool:
        """Whether the copy is the storage's own memory, as for a replica or inside `gathered()`."""
        store = self.store
        return store.is_resident and (self.dtype, self.buffer.device) == (store.dtype, store.device)

    def view(self, window: Window | Place) -> Tensor:
        """A view of the copy, for a window on its storage."""
        if window.dtype is self.store.dtype and not (window.conj or window.neg):
            return self.buffer.as_strided(window.shape, window.stride, self._first + window.offset)
        dtype = self.dtype if window.dtype is self.store.dtype else window.dtype
        place = window.shape, window.stride, window.offset, dtype, window.conj, window.neg
        return layout.view_in(Window(*place), self.whole)

    def place_of(self, view: Tensor) -> Place:
        """The opposite of `view`."""
        if (dtype := view.dtype) is self.dtype:
            offset, dtype = view.storage_offset() - self._first, self.store.dtype
        else:
            offset = view.storage_offset() - self._first * self.dtype.itemsize // dtype.itemsize
        return Place(view.shape, view.stride(), offset, dtype, view.is_conj(), view.is_neg())  # type: ignore[arg-type]

    def track(self, plain: Tensor, owner: Sharded, writes: int | None = None) -> None:
        """Count the writes to `plain`: from now on, or since its version counter was `writes`."""
        self.given.append((plain, owner))
        self._writes += _write_count(plain) if writes is None else writes

    def untrack(self, plain: Tensor | None = None) -> None:
        """Stop counting the writes to one of the given tensors, or to all."""
        self.given = [pair for pair in self.given if plain is not None and pair[0] is not plain]
        self._writes = self._count()

    def ignore_counted_writes(self) -> None:
        """Forget the writes counted so far, which the caller has made on the shards too."""
        self._writes = self._count()

    def expose(self) -> None:
        """Take a snapshot, since the memory is handed out (as by `.data`) for uncounted writes."""
        if self._before is None:
            self._before = self.whole.clone()

    def write_back_changes(
        self, op: object = "a write in forward", *, is_last: bool = False
    ) -> None:
        """If the copy has been written to, write it back to the shard."""
        count, before = self._count(), self._before
        if count == self._writes and before is None:
            return
        whole, is_counted, self._writes = self.whole, count != self._writes, count
        if not is_counted and before is not None and memory.have_same_bits(before, whole):
            return
        self._before = None  # writing back reads the storage, which calls this method again
        self.write_back(op, digest.of_values(whole))
        self._before = None if before is None or is_last else whole.clone()

    def write_back(self, op: object, change: int | None) -> None:
        """`change` is a checksum of the new values, or None if not all ranks know of the write."""
        store = self.store
        if self.is_rounded:
            refuse_rounded_write(store, self.dtype)
        everything = Window.flat(0, store.numel, store.dtype)
        write_back(store, everything, self.whole.to(store.dtype), 0, op, change)
        store.settle()
        self.version = store.digest.version
        self.holder.note_write(store, is_counted=change is not None)

    def renew(self, whole: Tensor) -> None:
        """Overwrite the copy with `whole`, the storage's current values."""
        if self.whole.data_ptr() != whole.data_ptr():
            internals.get_plain_data(self.whole).copy_(whole)
        self.version = self.store.digest.version
        self._before = None if self._before is None else self.whole.clone()

    def _count(self) -> int:
        count = 0
        for plain, _ in self.given:
            count += _write_count(plain)
        return count


def refuse_rounded_write(store: Storage, dtype: torch.dtype) -> NoReturn:
    raise UnsupportedError(
        f"{store.name} was written to in its {dtype} copy, and keeping that would round its "
        f"{store.dtype} values. Write to it with torch's operators, outside compiled code."
    )


def mark(buffer: Tensor, find: Callable[[int], Any]) -> None:
    """Register a buffer. For a tensor on it, `marked` returns `find(offset of its first byte)`."""
    _marks[internals.memory_id(buffer)] = find, buffer


def unmark(buffer: Tensor) -> None:
    _marks.pop(internals.memory_id(buffer), None)


def marked(tensor: Tensor) -> Any:
    """The copy that a tensor lies in, if any: see `mark`. Call this with torch functions off."""
    try:
        found = _marks.get(internals.memory_id(tensor))
    except RuntimeError:  # it has no memory of its own, as a sparse tensor has none
        return None
    if (
        found is None
        or not tensor.numel()
        or not (type(tensor) is Tensor or internals.is_plain(tensor))
    ):
        return None
    return found[0](int(tensor.storage_offset()) * tensor.itemsize)


def shards_of(tensor: Tensor) -> Sharded | None:
    """For a gathered weight or a view of one, the equivalent sharded tensor. Otherwise None."""
    if isinstance(tensor, Unsharded):
        return tensor.sharded
    with internals.without_torch_functions():
        copy = marked(tensor)
        if not isinstance(copy, WholeCopy) or tensor.dtype is not copy.dtype:
            return None
        return sharded(copy.store, Window(*copy.place_of(tensor)))


def gather_whole(store: Storage, op: object) -> Tensor:
    """Gather one storage as a flat tensor. If it is wrapped, not every rank has to ask for it."""
    unit = None if store.is_resident else membership.unit_of(store)
    whole = None if unit is None else unit.gather_one(store, op)
    if whole is None:
        whole = generation.gather(store, op)
    return transfer.fetch_whole(store, op) if whole is None else whole
