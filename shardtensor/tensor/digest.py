"""Digests: hashes that are equal on ranks that have done the same thing.

The ranks compare them before data moves. See [Note: agreement] in `comm/agreement.py`.
"""

import functools
import itertools
import weakref
import zlib
from collections.abc import Callable
from types import CodeType

import numpy as np
import torch
import xxhash
from torch import Tensor

from shardtensor import internals, layout, memory
from shardtensor.comm.callsite import Site
from shardtensor.comm.tree import checksum as of_text
from shardtensor.layout import Window

_MASK_NUMEL = 16 << 20
_serials = itertools.count()


class Digest:
    """A storage's `identity`, a hash of how it was made, and a running hash of its writes."""

    # Tells apart deep copies, which have equal identities, so that their gradients are not mixed
    # up.
    twin = 0
    # The running hash. It is equal on ranks that have made the same writes.
    value = 0
    # The number of writes so far, and of those that replaced all values.
    version = overwrites = 0
    # Whether an error has already reported that `value` differs between ranks.
    is_reported = False
    # Callbacks that run once, at the next write.
    watchers: tuple[Callable[[], None], ...] = ()
    _writes = 0
    _last_write: tuple[object, tuple[CodeType, int]] | None = None
    # Part of `value` only until all first values are overwritten, since they may be uninitialised
    # memory that differs between ranks.
    _first_values: "_FirstValues | None" = None

    def __init__(self, identity: int) -> None:
        self.identity = identity
        # The identity of the tensor's original storage, which `.data =` passes on to the new one.
        self.lineage = identity
        # Orders the storages of this process by age.
        self.serial = next(_serials)

    def count_write(self) -> None:
        self.version += 1
        if self.watchers:
            watchers, self.watchers = self.watchers, ()
            for watcher in watchers:
                watcher()

    def watch_weakly(self, method: Callable[[], None]) -> None:
        """Call `method` at the next write, if its object is still alive then.

        Dead and duplicate watchers are dropped here, since a frozen weight would never clear them.
        """
        own = _WeakWatcher(method)
        others = (
            w for w in self.watchers if not isinstance(w, _WeakWatcher) or w.is_alive_and_not(own)
        )
        self.watchers = (*others, own)

    def add(self, change: int, write: tuple[object, tuple[CodeType, int]]) -> None:
        """Count a write, given with its operator and the user's position."""
        self.count_write()
        self._last_write = write
        self.value = self._writes = hash((self._writes, change))
        if self._first_values is not None:
            self.value = hash((self._writes, self._first_values.digest))

    def begin_with(self, values: int, numel: int, position: tuple[CodeType, int]) -> None:
        self._first_values = _FirstValues(values, numel) if numel else None
        self.add(0, ("taking its first values", position))

    def overwrite_part(self, window: Window) -> None:
        if self._first_values is not None and self._first_values.are_gone_after(window):
            self._first_values = None

    def restart(self, value: int) -> None:
        self.count_write()
        self.overwrites += 1
        self.value = self._writes = value
        self._first_values, self.is_reported = None, False

    def copy_from(self, other: "Digest", twin: int) -> None:
        self.twin, self.value, self._writes = twin, other.value, other.value

    def describe(self) -> str:
        if self._last_write is None:
            return "no write"
        op, site = self._last_write[0], Site(*self._last_write[1])
        return f"digest {self.value & 0xFFFFFF:06x}; last {op}\n    at {site}"


class _WeakWatcher:
    def __init__(self, method: Callable[[], None]) -> None:
        self._method = weakref.WeakMethod(method)

    def __call__(self) -> None:
        if (method := self._method()) is not None:
            method()

    def is_alive_and_not(self, other: "_WeakWatcher") -> bool:
        return self._method() is not None and self._method != other._method


class _FirstValues:
    """A hash of a storage's first values, and the views that have been overwritten since."""

    def __init__(self, digest: int, numel: int) -> None:
        self.digest, self._numel = digest, numel
        self._windows: set[Window] = set()
        # Elements not yet overwritten. Views may overlap, so only `_count_left` makes this exact.
        self._left = numel

    def are_gone_after(self, window: Window) -> bool:
        if window.nested and window not in self._windows:
            self._windows.add(window)
            self._left -= window.numel
            if self._left <= 0:
                self._left = sum(map(self._count_left, range(0, self._numel, _MASK_NUMEL)))
        return not self._left

    def _count_left(self, start: int) -> int:
        mask = np.ones(min(_MASK_NUMEL, self._numel - start), bool)
        for window in self._windows:
            for _, part in layout.pieces(window, start, start + len(mask)):
                np.ndarray(part.shape, bool, mask, part.offset - start, part.stride)[...] = False
        return int(np.count_nonzero(mask))


@functools.cache
def of_name(named: object) -> int:
    """The digest of an operator, a dtype or anything else that a fixed name identifies."""
    return of_text(str(named))


def of_values(tensor: Tensor) -> int:
    """The digest of all of a plain tensor's values."""
    if tensor.is_meta or tensor.layout != torch.strided or tensor.is_quantized:
        return 0
    if not internals.computes_values():
        return 0
    return xxhash.xxh3_64_intdigest(memory.host_bytes(tensor), of_name(tensor.dtype)) >> 3


def of_number(value: float) -> int:
    # Python hashes numbers alike in every process, except for NaN, and gives -1 the hash of -2.
    return hash((value, value == -1)) if value == value else 0


def of_argument(value: object) -> int:
    """The digest of an operator's argument that is not a sharded tensor."""
    if isinstance(value, (float, int)):
        return of_number(value)
    if isinstance(value, Tensor):
        is_number = not value.dim() and value.is_cpu and value.is_floating_point()
        return of_number(value.item()) if is_number else of_values(value)
    if isinstance(value, list | tuple):
        return hash(tuple(map(of_argument, value)))
    if isinstance(value, torch.device):
        return of_name(value.type)
    if isinstance(value, torch.Generator):
        return 0
    return zlib.crc32(repr(value).encode())
