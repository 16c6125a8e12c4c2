"""A whole, plain copy of one storage, and carrying writes to it back to the shard.

Writes cost nothing to look for: autograd counts those in place, and whoever hands out the memory
uncounted says so. Only after such a sign are values compared.
"""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from shardtensor import internals, layout
from shardtensor.errors import UnsupportedError
from shardtensor.layout import Window
from shardtensor.memory import as_array
from shardtensor.tensor import digest, transfer
from shardtensor.tensor.base import FromShards, Sharded, Unsharded, sharded
from shardtensor.tensor.fallback import write_back
from shardtensor.tensor.storage import Storage
from shardtensor.training.schedule import generation

# The attribute of gathered memory that finds the copy at a byte's offset.
_MARK = "_shardtensor_copy_at"
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_write_count = internals.plain_write_count


class Place(NamedTuple):
    """The arguments of a `Window`, which takes longer to make."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    conj: bool
    neg: bool


class WholeCopy:
    """Call its methods `outside_user_modes`."""

    def __init__(
        self, store: Storage, dtype: torch.dtype, unit: Any, device: torch.device | None = None
    ) -> None:
        self.store, self.dtype, self.unit, self.device = store, dtype, unit, device or store.device
        # See [Note: rounded weights].
        self.is_rounded = dtype != store.dtype and torch.promote_types(dtype, store.dtype) != dtype
        # Whether forward has brought these values, which may then differ by rank.
        self.is_assigned = False
        self.buffer: Tensor | None = None
        self._first = self.version = 0
        # The plain tensors on it that the model was given, each with the one that it stands for.
        self.given: list[tuple[Tensor, Sharded]] = []
        # The views of those that are watched. See [Note: watched weights].
        self.views: list[weakref.ref[Tensor]] = []
        self._writes = 0
        self._before: Tensor | None = None
        self._aliases: list[weakref.ref[Tensor]] = []

    @property
    def whole(self) -> Tensor:
        assert self.buffer is not None
        return self.buffer.as_strided((self.store.numel,), (1,), self._first)

    @property
    def is_current(self) -> bool:
        return self.version == self.store.digest.version

    def attach(self, buffer: Tensor, start: int = 0) -> None:
        """The copy is in `buffer` from element `start` on."""
        self.buffer, self.version = buffer, self.store.digest.version
        self._first = int(buffer.storage_offset()) + start

    def lay(self, window: Window | Place) -> Tensor:
        """A view of the copy, for a window on its storage."""
        assert self.buffer is not None
        if window.dtype is self.store.dtype and not (window.conj or window.neg):
            return self.buffer.as_strided(window.shape, window.stride, self._first + window.offset)
        dtype = self.dtype if window.dtype is self.store.dtype else window.dtype
        place = window.shape, window.stride, window.offset, dtype, window.conj, window.neg
        return layout.lay(Window(*place), self.whole)

    def place_of(self, view: Tensor) -> Place:
        """The opposite of `lay`."""
        offset = view.storage_offset() - self._first * self.dtype.itemsize // view.itemsize
        dtype = self.store.dtype if view.dtype is self.dtype else view.dtype
        return Place(view.shape, view.stride(), int(offset), dtype, view.is_conj(), view.is_neg())

    def give(self, plain: Tensor, owner: Sharded) -> None:
        self.given.append((plain, owner))
        self._writes += _write_count(plain)

    def take_back(self, plain: Tensor | None = None) -> None:
        """Stop counting the writes to one of the given tensors, or to all."""
        self.given = [pair for pair in self.given if plain is not None and pair[0] is not plain]
        self._writes = self._count()

    def overlook_writes(self) -> None:
        """The counted ones have been made on the shards."""
        self._writes = self._count()

    def expose(self, alias: Tensor | None = None) -> None:
        """The memory may now be written to uncounted, through `alias` also after the call."""
        if self._before is None:
            self._before = self.whole.clone()
        if alias is not None:
            self._aliases.append(weakref.ref(alias))

    def keep_writes(self, op: object = "a write in forward", *, is_last: bool = False) -> None:
        count, before = self._count(), self._before
        if count == self._writes and before is None:
            return
        whole, is_counted, self._writes = self.whole, count != self._writes, count
        if not is_counted and before is not None and have_same_bits(before, whole):
            return
        self._before = None  # writing reads the storage, which comes back here
        self.write_back(op, digest.of_values(whole))
        self._before = None if before is None or is_last else whole.clone()

    def write_back(self, op: object, change: int | None) -> None:
        store = self.store
        if self.is_rounded:
            self.refuse_write()
        everything = Window.flat(0, store.numel, store.dtype)
        write_back(store, everything, self.whole.to(store.dtype), 0, op, change)
        store.settle()
        self.version = store.digest.version
        self.unit.note_write(store, is_counted=change is not None)

    def refuse_write(self) -> NoReturn:
        raise UnsupportedError(
            f"{self.store.name} was written to in its {self.dtype} copy, and keeping that would "
            f"round its {self.store.dtype} values. Write to it with torch's operators."
        )

    def renew(self, whole: Tensor) -> None:
        """Take the storage's present values."""
        if self.whole.data_ptr() != whole.data_ptr():
            internals.get_plain_data(self.whole).copy_(whole)
        self.version = self.store.digest.version
        self._before = None if self._before is None else self.whole.clone()

    def detach(self) -> None:
        if self._aliases or self.views:
            for alias in (reference() for reference in self._aliases):
                if alias is not None and not self.store.is_resident:
                    self.store.watch_former_alias(alias)
            for view in (reference() for reference in self.views):
                if isinstance(view, FromShards):
                    view.__class__ = Tensor
            self._aliases, self.views = [], []
        self.buffer = self._before = None
        self.given, self._writes = [], 0

    def _count(self) -> int:
        count = 0
        for plain, _ in self.given:
            count += _write_count(plain)
        return count


def mark(buffer: Tensor, find: Callable[[int], Any]) -> None:
    """Have `find` asked about tensors on this memory, with the offset of their first byte."""
    setattr(buffer.untyped_storage(), _MARK, find)


def unmark(buffer: Tensor) -> None:
    vars(buffer.untyped_storage()).pop(_MARK, None)


def marked(tensor: Tensor) -> Any:
    """What the mark on a tensor's memory finds, if any. Call this with torch functions off."""
    is_strided = tensor.layout is torch.strided and not tensor.is_nested
    if not (is_strided and internals.is_plain(tensor)) or internals.is_transformed(tensor):
        return None
    find = getattr(tensor.untyped_storage(), _MARK, None)
    return find(tensor.storage_offset() * tensor.itemsize) if find and tensor.numel() else None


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
    """All of one storage, flat. Within a wrapped pass, the ranks need not all ask for it."""
    copy = None if store.is_resident else store.in_unit()
    whole = copy.unit.transfers.gather_one(store, op) if copy and copy.store is store else None
    if whole is None:
        generation.before_gather(store)
        whole = transfer.fetch_whole(store, op)
    return whole


def have_same_bits(first: Tensor, second: Tensor) -> bool:
    if not internals.computes_values():
        return True
    if first.is_complex():
        first, second = (torch.view_as_real(t.resolve_conj()) for t in (first, second))
    a, b = first.view(_WORDS[first.itemsize]), second.view(_WORDS[first.itemsize])
    is_long = a.is_cpu and a.numel() > 1024  # where numpy's loop is several times faster
    return bool((as_array(a) == as_array(b)).all()) if is_long else torch.equal(a, b)
