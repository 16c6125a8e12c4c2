"""A whole, plain copy of one storage, and carrying writes to it back to the shard."""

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

# For gathered memory that is in use: what finds the copy at a byte's offset, and the buffer.
_marks: dict[int, tuple[Callable[[int], Any], Tensor]] = {}
_write_count = internals.plain_write_count


class Place(NamedTuple):
    """The arguments of a `Window`, which takes longer to make."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    conj: bool
    neg: bool


class SavingCall(Protocol):
    """A `call.Call`, as what it saves for backward sees it."""

    @property
    def saving(self) -> Callable[[], object]: ...
    def resume(self) -> None: ...
    def values_for_backward(
        self, store: Storage, window: Window | Place, dtype: torch.dtype, device: torch.device
    ) -> Tensor: ...


class User(Protocol):
    @property
    def call(self) -> SavingCall: ...


class Holder(Protocol):
    """Whoever has gathered a copy: an `UnshardedUnit`, or a `LoneUnit`."""

    @property
    def users(self) -> Sequence[User]: ...
    def note_write(self, store: Storage, *, is_counted: bool) -> None: ...


class WholeCopy:
    """It is in `buffer` from element `first` of that memory on. Call it `outside_user_modes`."""

    # Whether forward has brought these values, which may then differ by rank.
    is_assigned = False
    # The values at the last look, once the memory is handed out. See [Note: writes to weights].
    _before: Tensor | None = None
    _writes = 0
    # The numpy arrays that the model has made of it.
    arrays: tuple[weakref.ref[Any], ...] = ()

    def __init__(
        self, store: Storage, holder: Holder, buffer: Tensor, first: int, version: int
    ) -> None:
        self.store, self.holder, self.buffer, self._first = store, holder, buffer, first
        self.dtype, self.version = buffer.dtype, version
        # The plain tensors on it that the model was given, each with the one that it stands for.
        self.given: list[tuple[Tensor, Sharded]] = []
        # The views that the model has taken of those. See [Note: watched weights].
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
        """Whether it is the storage's own memory, as for a replica or inside `gathered()`."""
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

    def give(self, plain: Tensor, owner: Sharded, writes: int | None = None) -> None:
        """Count the writes to a tensor: from now on, or since it had had `writes`."""
        self.given.append((plain, owner))
        self._writes += _write_count(plain) if writes is None else writes

    def take_back(self, plain: Tensor | None = None) -> None:
        """Stop counting the writes to one of the given tensors, or to all."""
        self.given = [pair for pair in self.given if plain is not None and pair[0] is not plain]
        self._writes = self._count()

    def overlook_writes(self) -> None:
        """The counted ones have been made on the shards."""
        self._writes = self._count()

    def expose(self) -> None:
        """The memory is being handed out, as by `.data`, and may be written to uncounted."""
        if self._before is None:
            self._before = self.whole.clone()

    def keep_writes(self, op: object = "a write in forward", *, is_last: bool = False) -> None:
        count, before = self._count(), self._before
        if count == self._writes and before is None:
            return
        whole, is_counted, self._writes = self.whole, count != self._writes, count
        if not is_counted and before is not None and memory.have_same_bits(before, whole):
            return
        self._before = None  # writing reads the storage, which comes back here
        self.write_back(op, digest.of_values(whole))
        self._before = None if before is None or is_last else whole.clone()

    def write_back(self, op: object, change: int | None) -> None:
        store = self.store
        if self.is_rounded:
            refuse_rounded_write(store, self.dtype)
        everything = Window.flat(0, store.numel, store.dtype)
        write_back(store, everything, self.whole.to(store.dtype), 0, op, change)
        store.settle()
        self.version = store.digest.version
        self.holder.note_write(store, is_counted=change is not None)

    def renew(self, whole: Tensor) -> None:
        """Take the storage's present values."""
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
    """Have `find` asked about tensors on this memory, with the offset of their first byte."""
    _marks[internals.memory_id(buffer)] = find, buffer


def unmark(buffer: Tensor) -> None:
    _marks.pop(internals.memory_id(buffer), None)


def marked(tensor: Tensor) -> Any:
    """What the mark on a tensor's memory finds, if any. Call this with torch functions off."""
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
    """The sharded tensor with the values that a gathered one shows, if this is one."""
    if isinstance(tensor, Unsharded):
        return tensor.sharded
    with internals.without_torch_functions():
        copy = marked(tensor)
        if not isinstance(copy, WholeCopy) or tensor.dtype is not copy.dtype:
            return None
        return sharded(copy.store, Window(*copy.place_of(tensor)))


def gather_whole(store: Storage, op: object) -> Tensor:
    """All of one storage, flat. If it is wrapped, the ranks need not all ask for it."""
    unit = None if store.is_resident else membership.unit_of(store)
    whole = None if unit is None else unit.gather_one(store, op)
    if whole is None:
        whole = generation.gather(store, op)
    return transfer.fetch_whole(store, op) if whole is None else whole
