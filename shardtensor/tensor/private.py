"""Private copies: the whole tensors that a rank has made or changed without the other ranks.

A private copy is what the rank's replica would be under DDP. The rank's shard stays as it was, for
the other ranks to read. The copy is dropped when it equals the shards again, and becomes the shards
when all ranks have equal copies. Copies are compared at meetings, where all ranks exchange a few
bytes. See [Note: acting alone] in `comm/rounds.py`.
"""

import collections
import functools
import math
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor

from shardtensor import internals
from shardtensor.comm import callsite, sections
from shardtensor.comm.agreement import COPIES_ARE_DUE, HAS_COPIES, NO_COPIES, Difference, agree
from shardtensor.comm.channel import Channel
from shardtensor.errors import DivergenceError
from shardtensor.layout import Window
from shardtensor.tensor import digest, remote
from shardtensor.tensor.base import Sharded
from shardtensor.tensor.storage import Role, Storage

# Copies that differ are compared again after this many meetings. The pause doubles each time.
_FIRST_PAUSE = 4


class Copy:
    """A flat private copy. `checksum` hashes the values in the shards, if there are shards."""

    # The total bytes of all private copies in this process.
    total = 0

    def __init__(self, values: Tensor, checksum: int | None) -> None:
        self.values, self.checksum = values, checksum
        self.last_write: Callable[[], str] = str
        # The storage's version when the copy was last found to differ from the shards.
        self.differs_at = -1
        self.due_at, self.pause = 0, _FIRST_PAUSE
        self._nbytes = values.nbytes
        Copy.total += self._nbytes

    def __del__(self) -> None:
        type(self).total -= self._nbytes

    def difference(self, store: Storage) -> Difference:
        return Difference(store.describe(), self.last_write())


class Replaced:
    """The storage and window that a tensor had before this rank alone assigned to its `.data`."""

    def __init__(self, store: Storage, window: Window) -> None:
        self.store, self.window = store, window
        self.last_write: Callable[[], str] = str
        # The serial and version of the new storage when it was last found to differ from the old.
        self.differs_from: tuple[int, int] | None = None
        store.queue.copies.replaced.add(self)


class Copies:
    """This rank's private copies of the tensors on one mesh."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self.stores: weakref.WeakSet[Storage] = weakref.WeakSet()
        self.replaced: weakref.WeakSet[Replaced] = weakref.WeakSet()
        self._due_at = math.inf

    def __bool__(self) -> bool:
        return bool(self.stores or self.replaced)

    def add(self, store: Storage, values: Tensor, checksum: int | None) -> None:
        store.private, self._due_at = Copy(values, checksum), 0
        self.stores.add(store)

    def drop(self, store: Storage) -> None:
        store.private = None
        self.stores.discard(store)

    def drop_if_restored(self, store: Storage) -> None:
        copy, version = store.private, store.digest.version
        if copy is None or copy.checksum is None or copy.differs_at == version or store.last_use:
            return
        copy.differs_at = version
        with internals.outside_user_modes():
            if digest.of_values(copy.values) == copy.checksum:
                self.drop(store)

    def private_copy_state(self) -> int:
        if not self.stores:
            return NO_COPIES
        return COPIES_ARE_DUE if self._due_at <= self._channel.meetings else HAS_COPIES

    def shard_equal_copies(self, *, is_forced: bool) -> None:
        """Turn the copies that are equal on all ranks into shards. All ranks must call this."""
        channel, kinds = self._channel, self._by_kind()

        def purpose() -> str:
            return "compare their private copies"

        def both(low: dict[int, bool], high: dict[int, bool]) -> dict[int, bool]:
            return {kind: low[kind] or high[kind] for kind in low.keys() & high.keys()}

        now, own = channel.meetings, {}
        due = {k: is_forced or any(s.private.due_at <= now for s in kinds[k]) for k in kinds}
        with sections.Section(), internals.outside_user_modes():
            for kind, is_due in channel.combine(due, both, purpose).items():
                repeats: collections.Counter[int] = collections.Counter()
                for store in kinds[kind] if is_due else ():
                    repeats[checksum := digest.of_values(store.private.values)] += 1
                    own[kind, checksum, repeats[checksum]] = store
            for key in sorted(channel.combine(set(own), set.intersection, purpose)):
                share(own[key], key[1])
        left = [store.private for store in self.stores]
        for copy in left:
            if copy.due_at <= now and not is_forced:
                copy.due_at, copy.pause = channel.meetings + copy.pause, 2 * copy.pause
        self._due_at = min((copy.due_at for copy in left), default=math.inf)

    def _by_kind(self) -> dict[int, list[Storage]]:
        """Group the copies that could be the same tensor on different ranks, newest first.

        A storage with shards is identified by its number. One without may match any that the same
        line of the script made in the same way.
        """
        found = collections.defaultdict(list)
        for store in sorted(self.stores, key=lambda store: -store.digest.serial):
            form = digest.of_name(store.dtype), digest.of_name(store.device.type), store.form
            if store.whole is None:
                kind = store.number or hash((store.site or 0, store.digest.identity, *form))
                found[kind].append(store)
        return found


def begin_with(store: Storage, values: Tensor) -> None:
    """Start a new storage as a private copy. It gets shards once all ranks' copies are equal."""
    store.queue.copies.add(store, values, None)
    store.private.last_write = describe_write("its constructor", callsite.user_position())


def share(store: Storage, checksum: int, part: Tensor | None = None) -> None:
    """Make shards of values that are equal on all ranks, by default their private copies."""
    if part is None:
        part = store.private.values[store.start : store.stop]
    queue = store.queue
    store.restart(checksum)
    if store.own_buffer is None:
        store.recut(store.sharding, store.cuts, part.clone())
    else:
        store.own_buffer.copy_(part)
    queue.copies.drop(store)
    queue.streams.note_writes()
    if store.number is None:
        queue.give_number(store)
        if store.role is Role.PARAMETER and store.digest.lineage == store.digest.identity:
            store.digest.twin = store.number or 0


def describe_write(op: object, position: tuple[Any, int]) -> Callable[[], str]:
    return functools.partial("{} alone\n    at {}".format, op, callsite.Site(*position))


def differences(tensors: Iterable[Any]) -> list[Difference]:
    """List the tensors that this rank has changed alone and not restored."""
    found = []
    with internals.without_torch_functions():
        for tensor in tensors:
            if isinstance(tensor, Sharded) and tensor._store.queue is not None:
                if tensor._replaced is not None:
                    _take_over_if_restored(tensor)
                store, replaced = tensor._store, tensor._replaced
                store.queue.copies.drop_if_restored(store)
                if replaced is not None:
                    number = store.number if store.private is None else None
                    found.append(Difference(store.describe(), replaced.last_write(), number))
                elif store.private is not None:
                    found.append(store.private.difference(store))
    return found


def note_agreement(tensors: Iterable[Any]) -> None:
    """Forget this rank's `.data` assignments, once the ranks' `differences` have matched."""
    for tensor in tensors:
        if isinstance(tensor, Sharded) and tensor._replaced is not None:
            tensor._replaced = None


def require_same(tensors: Sequence[Sharded]) -> None:
    """Raise on all ranks if a write that this rank made alone leaves these tensors different."""
    for tensor in tensors:
        tensor._store.settle(to_write=True)
    differing = (t for t in tensors if t._store.private is not None or t._replaced is not None)
    if (first := next(differing, None)) is not None and differences(tensors):
        action, own = "compare what they have written", functools.partial(differences, tensors)
        agree(first._store.sharding.channel(), action, differences=own)
        note_agreement(tensors)


def before_loading(store: Storage, window: Window) -> None:
    """Drop the private copy of a storage whose shards all ranks are about to load."""
    store.settle(to_write=True)
    if store.private is None or store.whole is not None:
        return
    if store.number is None or not window.covers(store.numel, store.dtype):
        raise DivergenceError(
            f"{store.name} cannot be loaded in parts, since this rank has it to itself: it has "
            f"called {store.private.last_write()}\nDo that on all ranks, or after the load."
        )
    store.queue.copies.drop(store)


def _take_over_if_restored(tensor: Sharded) -> None:
    """Give a tensor its old shards back, if `.data =` has restored the values that it had.

    The new storage takes over the shards, and the old one gets a private copy if it is still in
    use. Other tensors on either storage then go on sharing memory as they would in one process.
    """
    new, replaced = tensor._store, tensor._replaced
    old, state = replaced.store, (new.digest.serial, new.digest.version)
    is_alike = (new.device, new.numel, tensor._window) == (old.device, old.numel, replaced.window)
    is_shared = old.number is not None and old.private is None and new.dtype is old.dtype
    if not (is_alike and is_shared and new.private and new.number is None):
        return
    if new.last_use or old.last_use or replaced.differs_from == state:
        return
    replaced.differs_from = state
    with internals.outside_user_modes():
        before = remote.whole(old, "comparing with the shards")
        if digest.of_values(before) != digest.of_values(new.private.values):
            return
    with new.queue.lock:
        new.queue.copies.drop(new)
        new.take_shard_of(old)
        if old.has_tensors:
            old.queue.copies.add(old, before.clone() if old.is_resident else before, None)
            old.private.last_write = replaced.last_write
    tensor._replaced = None
