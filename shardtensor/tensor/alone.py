"""Both sides of a read that the other ranks do not come to. See [Note: reading alone]."""

import collections
import contextlib
import functools
import gc
import operator
import threading
import weakref
from collections.abc import Iterable
from typing import Any, ClassVar

import torch
from torch import Tensor

from shardtensor import internals, layout
from shardtensor.comm import handshake, sharding, trace
from shardtensor.comm.agreement import agree
from shardtensor.comm.channel import Channel
from shardtensor.comm.deputy import Deputy, Gone, NotYet, Wish
from shardtensor.comm.reader import Reader
from shardtensor.deferred import evaluate
from shardtensor.errors import DivergenceError
from shardtensor.tensor import building, scope
from shardtensor.tensor.origin import Origin
from shardtensor.tensor.storage import Role, Storage


class Changes(threading.local):
    """Tells deputies' threads when another one may be writing. Use it as a context."""

    # How deep this thread is in it.
    depth = 0
    # For all threads: those that are in it, and how often one has come or gone.
    threads: ClassVar[set[int]] = set()
    count: ClassVar[int] = 0
    # On an accelerator, it marks the end of the last kernel that may have written.
    event: ClassVar[Any] = None

    def __enter__(self) -> None:
        self.depth += 1
        if self.depth == 1:
            Changes.threads.add(threading.get_ident())
            Changes.count += 1

    def __exit__(self, *_: object) -> None:
        self.depth -= 1
        if not self.depth:
            if Storage.accelerator is not None:
                Changes.event = torch.accelerator.current_stream(Storage.accelerator).record_event()
            Changes.count += 1
            Changes.threads.discard(threading.get_ident())

    @staticmethod
    def are_under_way() -> bool:
        return bool(Changes.threads - Reader.waiting_threads)


changes = Changes()
# The copies that have become this rank's own at a step.
own_copies: "weakref.WeakSet[Storage]" = weakref.WeakSet()


def is_read() -> bool:
    """Whether one rank may be here alone. Building, and a forward with gradients, need all."""
    if building.now.ranks or internals.in_backward():
        return False
    return not (torch.is_grad_enabled() and scope.innermost() and scope.is_computing())


def fetch(store: Storage, op: object) -> Tensor:
    """All of a storage, flat, from the deputies. One that only this rank has is computed here."""
    try:
        with internals.outside_user_modes():
            if store.origin is None or not store.origin.is_usable(store):
                return _ask(store, op)
            try:
                return store.origin.compute(functools.partial(_ask, op=op))
            except Gone as first:
                try:
                    return _ask(store, op)  # all ranks may have made it
                except Gone:
                    raise first from None
    except Gone as error:
        raise DivergenceError(
            f"Rank {store.sharding.rank} reads {store.name} alone, and the values that it means "
            f"are gone: {error}\nRead before that, with torch.distributed.barrier() after the "
            "read, or on all ranks. A write must be made on all ranks."
        ) from None


def share_buffers(channel: Channel, first_rank: int, key: int, flat: Tensor) -> bool:
    """For a forward that slow ranks run apart. Returns whether `flat` has got the first rank's."""
    identity = hash((key, channel.meetings))
    if channel.ranks[channel.index] == first_rank:
        channel.reader.buffers[identity] = flat
        Reader.with_kept.add(channel.reader)
        return False
    parts = [(channel.ranks.index(first_rank), Wish(identity, 0, 0, 0, False), flat)]
    try:
        channel.reader.ask_deputies(parts, lambda: "read the first rank's buffers")
    except Gone:  # the first rank does not run this forward
        return False
    return True


def meet_before_step(channel: Channel) -> None:
    """Wait for readers. What only some ranks have computed from the weights becomes their own."""
    results = weakref.WeakSet(s for s in list(Origin.results) if s.sharding.ranks == channel.ranks)
    Origin.results.difference_update(results)
    action = "step an optimizer"
    if agree(channel, action, (), hash(frozenset(_count(results).items()))).is_unanimous:
        return
    if any(store.role is Role.PARAMETER for store in results):
        gc.collect()  # a copy of a model that has been dropped is not worth fetching
    stores = sorted(results, key=lambda store: -store.digest.serial)
    extra = _count(stores) - agree(channel, action, (), _count(stores), merge=operator.and_)
    for store in stores:
        key, op = (store.digest.identity, store.digest.value), "a copy on one rank"
        if extra[key] and store.origin is not None and store.origin.is_usable(store):
            extra[key] -= 1
            trace.record("gather", op, store.name, store.numel * store.dtype.itemsize)
            # If its sources are gone, that is an error only for whoever reads it again.
            with contextlib.suppress(DivergenceError):
                store.recut(sharding.alone(), layout.chunk_cuts(store.numel, 1), fetch(store, op))
                own_copies.add(store)
    agree(channel, action)


def _count(stores: Iterable[Storage]) -> "collections.Counter[tuple[int, int]]":
    return collections.Counter((store.digest.identity, store.digest.value) for store in stores)


def storages_with(identity: int, value: int) -> list[Storage]:
    """Those that have this digest now, oldest first."""
    known = Storage.all.copy().items()
    alike = (ref() for ref, d in known if d.identity == identity and d.value == value)
    return sorted(filter(None, alike), key=lambda store: store.digest.serial)


def keep_for_others(stores: Iterable[Storage], channel: Channel) -> None:
    """Until all ranks next meet, a slower one may still come to read these."""
    for store in stores:
        channel.reader.kept.setdefault(store, [])


def before_write(store: Storage) -> None:
    """Keep the old part of a storage that this rank has read alone."""
    for reader in Reader.with_kept:
        if store in reader.unwritten:
            reader.unwritten.remove(store)
            with internals.outside_user_modes():
                reader.kept[store].append((store.digest.value, store.local.clone()))


def _ask(store: Storage, op: object) -> Tensor:
    if store.is_resident:
        return store.resident.clone()
    channel, local = store.sharding.channel(is_for_reading=True), store.local
    whole = torch.empty(store.numel, dtype=store.dtype, device="cpu")
    identity, value, version = store.digest.identity, store.digest.value, store.digest.version
    alike = [other for other, _ in _holders(identity, value)]
    is_old = store.digest.serial < channel.reader.serial_at_meeting
    wish = Wish(identity, value, alike.index(store), len(alike), is_old)
    parts = [
        (channel.ranks.index(rank), wish, whole[slice(*store.cuts.span(index))])
        for index, rank in enumerate(store.sharding.row)
        if rank != store.sharding.rank
    ]
    channel.reader.ask_deputies(parts, lambda: f"read {store.describe()}")
    whole[store.start : store.stop] = local
    while channel.is_other_thread() and channel.thread in Changes.threads - Reader.waiting_threads:
        handshake.pause(0)  # a write is counted only after it has been made
    if store.digest.version != version:
        raise Gone(f"another of its threads has written to it ({store.digest.describe()})")
    keep_for_others([store], channel)
    channel.reader.unwritten.add(store)
    Reader.with_kept.add(channel.reader)
    return whole.to(store.device)


def _find(wish: Wish, is_waiting: bool) -> Tensor:
    """On a deputy's thread."""
    count = changes.count
    if changes.are_under_way():
        raise NotYet
    if not wish.total:
        for reader in list(Reader.with_kept):
            if (flat := reader.buffers.get(wish.identity)) is not None:
                return flat
        raise Gone("has run no such forward") if is_waiting else NotYet
    holders = _holders(wish.identity, wish.value)
    if len(holders) == wish.total:
        store, old = holders[wish.ordinal]
        part = _to_host(_own_part(store) if old is None else old)
    if changes.count != count or changes.are_under_way():
        raise NotYet
    if len(holders) == wish.total:
        return part
    known = [digest for digest in Storage.all.copy().values() if digest.identity == wish.identity]
    for digest in known:
        if wish.value in list(digest.earlier) and len(holders) < wish.total:
            raise Gone(f"has written to it since ({digest.describe()})")
    freed = (digest for digest in list(Storage.freed) if digest is not None)
    if any((digest.identity, digest.value) == wish[:2] for digest in freed) and not holders:
        raise Gone("has dropped it since, as by zero_grad() or by returning from a function")
    if len(holders) < wish.total and not (is_waiting or (wish.is_old and not known)):
        raise NotYet
    if holders:
        raise Gone("has another number of tensors with its history, and cannot tell which is meant")
    raise Gone(f"has other values ({known[0].describe()})" if known else "has no such tensor")


def _holders(identity: int, value: int) -> list[tuple[Storage, Tensor | None]]:
    """The storages with a digest, oldest first. One that had it comes with its old part."""
    found = []
    for reference, digest in Storage.all.copy().items():
        if digest.identity == identity and (store := reference()) and not store.is_resident:
            kept = [
                pair for reader in list(Reader.with_kept) for pair in reader.kept.get(store, ())
            ]
            parts = (
                [None] if digest.value == value else [part for old, part in kept if old == value]
            )
            found += [(store, part) for part in parts[:1]]
    return sorted(found, key=lambda pair: pair[0].digest.serial)


def _own_part(store: Storage) -> Tensor:
    if (local := store.own_buffer) is not None:
        return local
    return evaluate.fill_range(
        store.contents, store.allocate(store.stop - store.start), store.start
    )


def _to_host(part: Tensor) -> Tensor:
    """The device's usual stream may be waiting for the reader, in the user's own collective."""
    if part.is_cpu:
        return part.detach().clone()
    with torch.Stream(part.device) as stream:
        if (event := changes.event) is not None:
            stream.wait_event(event)
        return part.detach().cpu()


Deputy.find = staticmethod(_find)
